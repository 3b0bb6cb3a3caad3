"""Shortcuts for `kernel[grid](...)` under `autotune`: the winner is recorded with the launch."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from tilery.launch.native.guards import Observations
from tilery.launch.native.records import Assignment, Choice
from tilery.launch.native.store import Shortcuts
from tilery.launch.tracing import is_tracing
from tilery.runtime import interception
from tilery.runtime.kernel import Kernel

if TYPE_CHECKING:
    from tilery.runtime.autotuning import Autotuner, Config


class TunedShortcuts:
    """For a tuner that directly wraps a kernel. `run` is its method as first defined."""

    def __init__(self, tuner: Autotuner, run: object) -> None:
        self._tuner, self._run, self._keys = tuner, run, tuner.keys
        self._kernel: Kernel = tuner.fn
        self._shortcuts = Shortcuts(self._kernel.dispatcher, self._is_plain, tuner.keys)
        self.entry = self._shortcuts.entry(self._launch)

    def _is_plain(self, seen: Observations) -> bool:
        tuner, own = self._tuner, vars(self._tuner)
        return (
            seen.attribute(type(tuner), "run") is self._run
            and seen.item(own, "run") is None
            and seen.item(own, "fn") is self._kernel
            and seen.item(own, "keys") is self._keys
            and type(tuner.cache) is dict
            and self._kernel._allows_shortcuts(seen)
        )

    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        tuner, kernel = self._tuner, self._kernel
        if is_tracing():
            return interception.interceptor.traced_launch(tuner, grid)(*args, **kwargs)
        if not self._is_plain(Observations()):
            return tuner.run(*args, grid=grid, warmup=False, **kwargs)
        named = tuner._by_name(args, kwargs)
        config = tuner._config_for(named, grid, args, kwargs)
        if config.pre_hook:
            return tuner.run(*args, grid=grid, **kwargs)
        # The caller's keywords win, and take the first slots.
        everything = kwargs | config.all_kwargs() | kwargs
        if launched := kernel._launch(kernel.dispatcher, None, grid, args, everything):
            choice = partial(self._choice, named, config)
            self._shortcuts.learn(launched.call, (grid, *args), kwargs, launched.compiled, choice)
        return launched and launched.compiled

    def _choice(self, named: dict[str, Any], config: Config) -> Choice:
        tuner, seen = self._tuner, Observations()
        if len(seen.item(vars(tuner), "configs")) > 1:
            seen.item(seen.item(vars(tuner), "cache"), tuner._key(named))
        else:
            seen.call(lambda: len(tuner.configs) == 1 and tuner.configs[0] is config)
        for name in config.kwargs:
            seen.item(config.kwargs, name)
        for name in ("kwargs", "pre_hook"):
            seen.item(vars(config), name)
        return Choice(seen.guards, (Assignment(tuner, "best_config", config),))
