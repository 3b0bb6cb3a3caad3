"""`autotune` and `heuristics`: kernels whose constants are chosen at the launch.

Libraries subclass `Autotuner`, so its attributes and `_bench` have Triton's names.
"""

from __future__ import annotations

import copy
import json
import math
import os
import sys
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any, Self, SupportsIndex, TypeAlias

import numpy as np

from tilery.arrays.kinds import NUMPY, kind_of
from tilery.arrays.wrappers import TensorDescriptor, opened
from tilery.launch.native.store import is_under_dynamo
from tilery.launch.tracing import is_tracing
from tilery.plan.settings import launch_target
from tilery.plan.values import identity, shown
from tilery.runtime import interception
from tilery.runtime.compiled import GridLike
from tilery.runtime.kernel import Kernel, KernelInterface, found_by_name
from tilery.runtime.trials import QUANTILES, UNFIT, Named, Trials, Unrepeatable, each_that_fits
from tilery.runtime.tuned_shortcuts import TunedShortcuts
from tilery_compiler.cache import current_cache, digest
from tilery_compiler.diagnostics import CallError, TileryError, did_you_mean
from tilery_compiler.settings import flag

Hook: TypeAlias = Callable[..., object]

_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "ir_override")
_UNTIMED = ", untimed, since what it writes cannot be restored"


@dataclass(eq=False)
class Config:
    """Values for a kernel's constants, with options. `pre_hook` gets the arguments by name."""

    kwargs: dict[str, Any]
    num_warps: int | None = 4
    num_stages: int | None = 3
    num_ctas: int | None = 1
    maxnreg: int | None = None
    pre_hook: Hook | None = None
    ir_override: str | None = None

    def all_kwargs(self) -> dict[str, Any]:
        options = vars(self)
        return {name: options[name] for name in _OPTIONS if options[name] is not None} | self.kwargs

    def __str__(self) -> str:
        return ", ".join(f"{name}: {value}" for name, value in self.all_kwargs().items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(frozenset(self.kwargs))


class _Decorated(KernelInterface):
    def __init__(self, fn: Any, arg_names: Sequence[str]) -> None:
        self.fn, self.arg_names = fn, list(arg_names)
        self.__name__ = getattr(self.base_fn, "__name__", "kernel")

    @cached_property
    def base_fn(self) -> Any:
        inner = self.fn
        while hasattr(inner, "fn"):
            inner = inner.fn
        return inner

    def __getitem__(self, grid: GridLike) -> Callable[..., Any]:
        if is_tracing():
            return interception.interceptor.traced_launch(self, grid)
        return partial(self.run, grid=grid, warmup=False)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        return found_by_name(self, self.base_fn) or super().__reduce_ex__(protocol)

    def __getstate__(self) -> dict[str, Any]:
        """Without what is made when needed. Shortcuts serve only the tuner that recorded them."""
        return {n: value for n, value in vars(self).items() if n not in ("_shortcuts", "base_fn")}

    def __copy__(self) -> Self:
        vars(twin := object.__new__(type(self))).update(self.__getstate__())
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy has lists and dicts of its own. It shares the kernel, hooks and constants."""
        memo[id(self)] = twin = copy.copy(self)
        for name, value in vars(twin).items():
            vars(twin)[name] = _copied(value, memo)
        return twin

    def _by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Named:
        return dict(zip(self.arg_names, args, strict=False), **kwargs)


class Heuristics(_Decorated):
    def __init__(
        self, fn: Any, arg_names: Sequence[str], values: Mapping[str, Callable[[Named], Any]]
    ) -> None:
        super().__init__(fn, arg_names)
        self.values = values

    def run(self, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        named = self._by_name(args, kwargs)
        for name, choose in self.values.items():
            kwargs[name] = named[name] = choose(named)
        return self.fn.run(*args, grid=grid, warmup=warmup, **kwargs)


class Autotuner(_Decorated):
    """Launches with the config that was fastest for these types and values of `key`."""

    def __init__(
        self,
        fn: Any,
        arg_names: Sequence[str],
        configs: Sequence[Config],
        key: Sequence[str],
        reset_to_zero: Sequence[str] | None = None,
        restore_value: Sequence[str] | None = None,
        pre_hook: Hook | None = None,
        post_hook: Hook | None = None,
        prune_configs_by: Mapping[str, Any] | None = None,
        warmup: int | None = None,
        rep: int | None = None,
        use_cuda_graph: bool = False,
        do_bench: Callable[..., Any] | None = None,
        cache_results: bool | None = None,
    ) -> None:
        super().__init__(fn, arg_names)
        self.configs, self.keys = list(configs) or [Config({})], list(key)
        self.reset_to_zero = list(reset_to_zero or ())
        self.restore_value = list(restore_value or ())
        self.user_defined_pre_hook, self.user_defined_post_hook = bool(pre_hook), bool(post_hook)
        self.pre_hook: Hook = pre_hook or self._zero
        self.post_hook: Hook = post_hook or _nothing
        pruning = prune_configs_by or {}
        self.early_config_prune = pruning.get("early_config_prune")
        self.perf_model, self.configs_top_k = pruning.get("perf_model"), pruning.get("top_k", 1.0)
        self.do_bench = do_bench
        is_kept = flag("TRITON_CACHE_AUTOTUNING", do_bench is None)
        self.cache_results = is_kept if cache_results is None else cache_results
        #: The winner for each key.
        self.cache: dict[Hashable, Config] = {}
        self.best_config: Config | None = None
        #: Of the latest search: each candidate's milliseconds, as `_bench` gives, and its seconds.
        self.configs_timings: dict[Config, list[float]] = {}
        self.bench_time = 0.0
        #: The positional arguments by name, which `prune_configs` passes on.
        self.nargs: Named | None = None
        for config in (config for config in self.configs if not hasattr(config, "all_kwargs")):
            message = f"`configs` must hold `Config`s, but it holds {shown(config)}"
            raise CallError("bad-option", message)
        count = self.configs_top_k or 1
        if not (
            count > 0
            if isinstance(count, int | np.integer)
            else isinstance(count, float) and 0 < count <= 1
        ):
            message = f"`top_k` must be a count, or a share up to 1.0, but it is {shown(count)}"
            raise CallError("bad-option", message)
        for name in (*self.keys, *self.reset_to_zero, *self.restore_value):
            if name not in self.arg_names:
                message = f"`{self.__name__}` has no parameter `{name}`"
                raise CallError("unknown-argument", message, help=did_you_mean(name, arg_names))

    def run(self, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        named = self._by_name(args, kwargs)
        config = self._config_for(named, grid, args, kwargs, may_tune=not warmup)
        if config.pre_hook and not warmup:
            config.pre_hook(named | config.all_kwargs())
        return self.fn.run(*args, grid=grid, warmup=warmup, **(config.all_kwargs() | kwargs))

    def _config_for(
        self, named: Named, grid: Any, args: Sequence[Any], kwargs: Named, *, may_tune: bool = True
    ) -> Config:
        config = self.configs[0]
        if len(self.configs) > 1:
            key = self._key(named)
            if key in self.cache:
                config = self.cache[key]
            elif may_tune:
                config = self.cache[key] = self._choose(key, grid, args, kwargs)
        self._refuse_conflicts(config, named)
        self.best_config = config
        return config

    def __getitem__(self, grid: GridLike) -> Callable[..., Any]:
        if is_under_dynamo() or type(self) is not Autotuner or not isinstance(self.fn, Kernel):
            return super().__getitem__(grid)
        return partial(self._shortcuts.entry.call, grid)

    @cached_property
    def _shortcuts(self) -> TunedShortcuts:
        return TunedShortcuts(self, _RUN)

    def warmup(self, *args: Any, grid: Any = None, **kwargs: Any) -> list[Any]:
        """Compiles every candidate that fits."""
        compiled = each_that_fits(
            self._pruned(self._by_name(args, {}), kwargs),
            lambda config: self.fn.warmup(*args, grid=grid, **(config.all_kwargs() | kwargs)),
        )
        return list(compiled.values())

    def prune_configs(self, kwargs: Named) -> list[Config]:
        return self._pruned(self.nargs or {}, kwargs)

    def _bench(self, *args: Any, config: Config, grid: Any, **kwargs: Any) -> list[float]:
        """A config's median milliseconds, and two more quantiles. Infinite if it cannot run."""
        kwargs.pop("warmup", None)
        try:
            with Trials(self, grid, args, kwargs) as trials:
                return trials.timings([config])[config]
        except TileryError as error:
            if error.diagnostic.code not in UNFIT:
                raise
        except Unrepeatable:
            pass
        return [math.inf] * len(QUANTILES)

    def _zero(self, named: Named, reset_only: bool = False) -> None:
        for name in (name for name in self.reset_to_zero if named.get(name) is not None):
            kind, handle = opened(name, named[name])
            if not kind.layout(name, handle).writable:
                message = f"`{name}` is in `reset_to_zero`, but the array is read-only"
                raise CallError("argument-read-only", message, help="pass a copy")
            kind.fill(handle, 0)

    def _reset(self, named: Named, **settings: bool) -> None:
        if getattr(self.pre_hook, "__func__", None) is not Autotuner._zero:
            self.pre_hook(named, **settings)
        self._zero(named)

    def _key(self, named: Named) -> Hashable:
        """As Triton's: the values of `key`, and the arrays' types. Other targets add their name."""
        values = [_key_part(named[name]) for name in self.keys if name in named]
        types = [_type_name(value.dtype) for value in named.values() if hasattr(value, "dtype")]
        name = _target_of(named)
        return (*values, *types) if name == "cpu" else (*values, *types, name)

    def _refuse_conflicts(self, config: Config, named: Named) -> None:
        if not named.keys().isdisjoint(config.kwargs):
            name = min(named.keys() & config.kwargs)
            message = f"`{name}` is given by the call and by a config of `{self.__name__}`"
            raise CallError("repeated-argument", message, help="leave it out of one")

    def _pruned(self, positional: Named, kwargs: Named) -> list[Config]:
        configs = self.configs
        if self.early_config_prune:
            configs = list(self.early_config_prune(configs, positional, **kwargs))
        if self.perf_model:
            count = self.configs_top_k or 1.0
            count = max(1, int(count * len(configs))) if isinstance(count, float) else count
            estimates = [self.perf_model(**(positional | c.all_kwargs() | kwargs)) for c in configs]
            configs = [configs[i] for i in np.argsort(estimates, kind="stable")[:count]]
        if not configs:
            raise CallError("no-config", f"pruning leaves `{self.__name__}` no config")
        return configs

    def _choose(self, key: Hashable, grid: Any, args: Sequence[Any], kwargs: Named) -> Config:
        named, start, remark = self._by_name(args, kwargs), time.perf_counter(), ""
        self.nargs = self._by_name(args, {})
        try:
            configs = self.prune_configs(kwargs)
        finally:
            self.nargs = None
        for config in configs:
            self._refuse_conflicts(config, named)
        with Trials(self, grid, args, kwargs) as trials:
            try:
                if _target_of(named) == "interpreter":
                    winner = trials.compare(configs)  # Its times would mean nothing.
                else:
                    winner = self._remembered(trials, configs, key) if configs[1:] else configs[0]
            except Unrepeatable:
                winner, remark = trials.first_that_fits(configs), _UNTIMED
            trials.restore()
            self.bench_time = time.perf_counter() - start
            self._reset(named | winner.all_kwargs(), reset_only=True)
        if flag("TILERY_EXPLAIN") or flag("TRITON_PRINT_AUTOTUNING"):
            sys.stderr.write(f"tilery: `{self.__name__}` is tuned to {winner}{remark}\n")
        return winner

    def _remembered(self, trials: Trials, configs: list[Config], key: Hashable) -> Config:
        if not self.cache_results:
            return self._fastest(trials, configs)
        # The hash of one candidate stands for the source, its helpers and the machine.
        (compiled,) = each_that_fits(configs, trials.compile, only_first=True).values()
        threads = os.environ.get("TILERY_NUM_THREADS", ""), str(os.cpu_count())
        code, disk = getattr(compiled, "hash", ""), current_cache()
        name = digest("winner", code, *threads, repr(key), *map(str, configs))
        if data := disk.get(name):
            return configs[int(json.loads(data))]
        winner = self._fastest(trials, configs)
        disk.put(name, json.dumps(configs.index(winner)).encode())
        return winner

    def _fastest(self, trials: Trials, configs: list[Config]) -> Config:
        self.configs_timings = timings = trials.timings(configs)
        return min(timings, key=timings.__getitem__)


_RUN = Autotuner.run


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    if type(value) is list:
        return [_copied(part, memo) for part in value]
    if type(value) is dict:
        return {key: _copied(part, memo) for key, part in value.items()}
    if isinstance(value, Config) and id(value) not in memo:
        memo[id(value)] = twin = copy.copy(value)
        twin.kwargs = dict(value.kwargs)
    return copy.deepcopy(value, memo) if isinstance(value, Config | _Decorated) else value


def _nothing(named: Named, exception: object) -> None:
    pass


def _target_of(named: Named) -> str:
    """That of the first array's GPU, if it is on one."""
    for name, value in named.items():
        if isinstance(value, TensorDescriptor):
            value = value.base
        if (kind := kind_of(value.__class__)) is None:
            continue
        if kind is NUMPY or getattr(value, "is_cpu", False):
            break
        kind, handle = opened(name, value)
        return str(handle.stream.device.target) if kind.is_on_device else launch_target()
    return launch_target()


def _key_part(value: Any) -> Hashable:
    if value is None or isinstance(value, int | str):
        return value
    return identity(value) if kind_of(value.__class__) is None else tuple(value.shape)


_type_name = lru_cache(maxsize=64)(str)


def _parameters_of(fn: Any) -> list[str]:
    if not hasattr(fn, "arg_names"):
        message = f"only a kernel can be tuned, but this is {shown(fn)}"
        raise CallError("bad-kernel", message, help="put `@tilery.jit` below this decorator")
    return list(fn.arg_names)


def autotune(
    configs: Sequence[Config],
    key: Sequence[str],
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    **settings: Any,
) -> Callable[[Any], Autotuner]:
    """Decorates a kernel. The other arguments are those of `Autotuner`."""
    settings["prune_configs_by"] = prune_configs_by
    return lambda fn: Autotuner(
        fn, _parameters_of(fn), configs, key, reset_to_zero, restore_value, **settings
    )


def heuristics(values: Mapping[str, Callable[[Named], Any]]) -> Callable[[Any], Heuristics]:
    """Decorates a kernel: each constant is a function of the arguments, by name."""
    return lambda fn: Heuristics(fn, _parameters_of(fn), values)
