"""`autotune`: a kernel whose constants are chosen by timing them at its first launch.

Libraries subclass `Autotuner`, so its attributes and `_bench` have Triton's names.
"""

from __future__ import annotations

import json
import math
import os
import sys
import time
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from tilery.arrays.kinds import NUMPY, kind_of
from tilery.arrays.tracing import is_tracing
from tilery.arrays.values import identity, shown
from tilery.arrays.wrappers import TensorDescriptor, opened
from tilery.launch.dispatch import Call
from tilery.launch.executor import fill
from tilery.launch.native.guards import Observations
from tilery.launch.native.records import Assignment, Choice
from tilery.launch.native.store import Shortcuts, is_under_dynamo
from tilery.plan import targets
from tilery.plan.settings import device_target, launch_target
from tilery.plan.targets import DEFAULT_TARGET
from tilery.runtime import interception
from tilery.runtime.compiled import CompiledKernel, GridLike
from tilery.runtime.decorators import Config, Decorated, Hook, Named, parameters_of
from tilery.runtime.decorators import Heuristics as Heuristics  # Stored pickles find it here.
from tilery.runtime.kernel import Kernel
from tilery.runtime.postponing import postponing
from tilery.runtime.snapshots import Snapshots
from tilery.runtime.timing import repeated
from tilery.runtime.tuner import Tuner
from tilery_compiler.analysis.memory import MemoryAnalysis
from tilery_compiler.backend.devices import DeviceExecutable
from tilery_compiler.backend.target import CHECKED, target_named
from tilery_compiler.cache import current_cache, digest
from tilery_compiler.diagnostics import CallError, TileryError, did_you_mean
from tilery_compiler.ir.ops import WRITERS, writes_by_assembly
from tilery_compiler.ir.types import Array, float_info
from tilery_compiler.settings import flag
from tilery_compiler.system import HOST
from tilery_compiler.workers import CompileBatch

#: The default timer runs a config for this long, after a first launch.
SECONDS_PER_CANDIDATE = 0.05
#: It stops after so many runs if each took this many times as long as the best config does.
_FIRST_RUNS, _CLEARLY_SLOWER = 8, 1.1
_QUANTILES = (0.5, 0.2, 0.8)
#: The errors that rule out one config rather than the call.
_UNFIT = ("out-of-resources", "out-of-memory", "static-assert", "limit")
_UNTIMED = ", untimed, since what it writes cannot be restored"


class Autotuner(Decorated):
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
    def _shortcuts(self) -> _TunedShortcuts:
        return _TunedShortcuts(self)

    def warmup(self, *args: Any, grid: Any = None, **kwargs: Any) -> list[Any]:
        """Compiles every candidate that fits."""
        fitting = Tuner[Config](_UNFIT).each_that_fits(
            self._pruned(self._by_name(args, {}), kwargs),
            lambda config: self.fn.warmup(*args, grid=grid, **(config.all_kwargs() | kwargs)),
        )
        return [compiled for _, compiled in fitting]

    def prune_configs(self, kwargs: Named) -> list[Config]:
        return self._pruned(self.nargs or {}, kwargs)

    def _bench(self, *args: Any, config: Config, grid: Any, **kwargs: Any) -> list[float]:
        """A config's median milliseconds, and two more quantiles. Infinite if it cannot run."""
        kwargs.pop("warmup", None)
        try:
            with (trials := _Trials(self, grid, args, kwargs)).saved:
                return trials.milliseconds(config)
        except TileryError as error:
            if error.diagnostic.code not in _UNFIT:
                raise
        except _Unrepeatable:
            pass
        return [math.inf] * len(_QUANTILES)

    def _zero(self, named: Named, reset_only: bool = False) -> None:
        for name in (name for name in self.reset_to_zero if named.get(name) is not None):
            kind, handle = opened(name, named[name])
            if not kind.layout(name, handle).writable:
                message = f"`{name}` is in `reset_to_zero`, but the array is read-only"
                raise CallError("argument-read-only", message, help="pass a copy")
            fill(kind, handle, 0)

    def _reset(self, named: Named, **settings: bool) -> None:
        if getattr(self.pre_hook, "__func__", None) is not Autotuner._zero:
            self.pre_hook(named, **settings)
        self._zero(named)

    def _key(self, named: Named) -> Hashable:
        """As Triton's: the values of `key`, and the arrays' types. Other targets add their name."""
        values = [_key_part(named[name]) for name in self.keys if name in named]
        types = [_type_name(value.dtype) for value in named.values() if hasattr(value, "dtype")]
        name = _target_of(named)
        return (*values, *types) if name == DEFAULT_TARGET else (*values, *types, name)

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
        with (trials := _Trials(self, grid, args, kwargs)).saved:
            try:
                if target_named(_target_of(named)).interprets:
                    winner = trials.compare(configs)  # Its times would mean nothing.
                else:
                    winner = self._remembered(trials, configs, key) if configs[1:] else configs[0]
            except _Unrepeatable:
                winner, remark = trials.first_that_fits(configs), _UNTIMED
            trials.saved.restore()
            self.bench_time = time.perf_counter() - start
            self._reset(named | winner.all_kwargs(), reset_only=True)
        if flag("TILERY_EXPLAIN") or flag("TRITON_PRINT_AUTOTUNING"):
            sys.stderr.write(f"tilery: `{self.__name__}` is tuned to {winner}{remark}\n")
        return winner

    def _remembered(self, trials: _Trials, configs: list[Config], key: Hashable) -> Config:
        if not self.cache_results:
            return trials.fastest(configs)
        # The hash of one candidate stands for the source, its helpers and the machine.
        with postponing():
            _, compiled = next(Tuner[Config](_UNFIT).each_that_fits(configs, trials.compile))
        threads = os.environ.get("TILERY_NUM_THREADS", ""), str(HOST.cores())
        code, disk = getattr(compiled, "hash", ""), current_cache()
        name = digest("winner", code, *threads, repr(key), *map(str, configs))
        if data := disk.get(name):
            return configs[int(json.loads(data))]
        winner = trials.fastest(configs)
        disk.put(name, json.dumps(configs.index(winner)).encode())
        return winner


_RUN = Autotuner.run


class _TunedShortcuts:
    """For a tuner that directly wraps a kernel: the winner is recorded with the launch."""

    def __init__(self, tuner: Autotuner) -> None:
        self._tuner, self._keys = tuner, tuner.keys
        self._kernel: Kernel = tuner.fn
        self._shortcuts = Shortcuts(self._kernel.dispatcher, self._is_plain, tuner.keys)
        self.entry = self._shortcuts.entry(self._launch)

    def _is_plain(self, seen: Observations) -> bool:
        tuner, own = self._tuner, vars(self._tuner)
        return (
            seen.attribute(type(tuner), "run") is _RUN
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
        choice = partial(self._choice, named, config)

        def learn(call: Call, result: object) -> None:
            self._shortcuts.learn(call, (grid, *args), kwargs, result, choice)

        return kernel._launch(kernel.dispatcher, None, grid, args, everything, learn)

    def _choice(self, named: Named, config: Config) -> Choice:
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


class _Unrepeatable(Exception):
    """What the kernel writes could not be put back, so it may run only once."""


class _Trials:
    """Runs one call with several configs. Within `saved`, each gets the arguments as they came."""

    def __init__(self, tuner: Autotuner, grid: Any, args: Sequence[Any], kwargs: Named) -> None:
        self._tuner, self._grid, self._args, self._kwargs = tuner, grid, args, dict(kwargs)
        self._named = tuner._by_name(args, kwargs)
        stream = None if "stream" in tuner.arg_names else self._kwargs.pop("stream", None)
        self.saved = Snapshots(self._named, stream)
        self._by_code: dict[Hashable, list[float]] = {}

    def fastest(self, configs: list[Config]) -> Config:
        timings: dict[Config, list[float]] = {}

        def median(config: Config) -> float:
            timings[config] = self.milliseconds(config)
            return timings[config][0] / 1000

        self._compile_ahead(configs)
        winner = Tuner[Config](_UNFIT).search(configs, median)
        self._tuner.configs_timings = timings
        return winner.candidate

    def _compile_ahead(self, configs: list[Config]) -> None:
        """Errors wait for each config's own turn, and so do hooks, which may change descriptors."""
        has_descriptor = any(isinstance(x, TensorDescriptor) for x in self._named.values())
        with CompileBatch() as batch, postponing(batch.add):
            for config in (c for c in configs if not (c.pre_hook and has_descriptor)):
                with suppress(TileryError):
                    self._run(config, warmup=True)

    def first_that_fits(self, configs: list[Config]) -> Config:
        """Launches none of them."""

        def load(config: Config) -> None:
            if isinstance(compiled := self.compile(config), CompiledKernel):
                executable = compiled._variant.executable
                if self.saved.stream and isinstance(executable, DeviceExecutable):
                    executable.on(self.saved.stream.device)

        return next(Tuner[Config](_UNFIT).each_that_fits(configs, load))[0].candidate

    def compare(self, configs: list[Config]) -> Config:
        """Warns of the configs whose results differ from those of the first, which it gives."""
        expected: dict[str, tuple[Config, Array]] = {}

        def check(config: Config) -> float:
            written = getattr(self._prepare(config), "_written", ())
            self._launch(config)
            for name in (name for name in written if name in self.saved.arrays):
                kind, handle = opened(name, self.saved.arrays[name])
                actual = kind.as_numpy(handle)
                first, values = expected.setdefault(name, (config, actual.copy()))
                if not _agree(actual, values):
                    message = f"`{self._tuner.__name__}` gives another `{name}` with ({config})"
                    warnings.warn(f"{message} than with ({first})", RuntimeWarning, stacklevel=2)
            return 0

        return Tuner[Config](_UNFIT).search(configs, check).candidate

    def compile(self, config: Config) -> CompiledKernel | None:
        if config.pre_hook:
            # It may change what compiles, such as a descriptor's block, or write to any array.
            self.saved.save(self.saved.arrays)
            self.saved.is_changed = True
            config.pre_hook(self._named | config.all_kwargs())
        compiled: CompiledKernel | None = self._run(config, warmup=True)
        return compiled

    def milliseconds(self, config: Config) -> list[float]:
        """The `_QUANTILES` of its times."""
        code, launch = getattr(self._prepare(config), "hash", None), partial(self._launch, config)
        if self._tuner.do_bench:
            return list(map(float, np.ravel(self._tuner.do_bench(launch, quantiles=_QUANTILES))))
        # Configs that differ only in options that the target ignores are one candidate.
        same = code, identity(config.kwargs), config.pre_hook
        if code is None or same not in self._by_code:
            launch()
            times = repeated(launch, SECONDS_PER_CANDIDATE, _FIRST_RUNS)
            best = min((known[0] for known in self._by_code.values()), default=math.inf) / 1000
            if len(times) == _FIRST_RUNS and min(times) < _CLEARLY_SLOWER * best:
                times += repeated(launch, SECONDS_PER_CANDIDATE)
            self._by_code[same] = (1000 * np.quantile(times, _QUANTILES)).tolist()
        return self._by_code[same]

    def _prepare(self, config: Config) -> CompiledKernel | None:
        """Compiles, and saves what the kernel writes before anything has."""
        tuner, saved, compiled = self._tuner, self.saved, self.compile(config)
        # As in Triton, whoever gives the tuner a hook takes over what cannot be restored here.
        has_hooks = tuner.user_defined_pre_hook or tuner.user_defined_post_hook
        written = getattr(compiled, "_written", dict.fromkeys(saved.arrays, True))
        saved.save(tuner.reset_to_zero)
        is_saved = saved.save([*written, *tuner.restore_value])
        if not has_hooks and (not is_saved or _writes_by_address(compiled)):
            raise _Unrepeatable
        views = [name for name, is_raw in written.items() if is_raw and name in saved.partly_saved]
        if views and not self._stays_in_bounds(config):
            is_saved = saved.save(views, with_base=True)
        if not (has_hooks or is_saved):
            raise _Unrepeatable
        return compiled

    def _stays_in_bounds(self, config: Config) -> bool:
        """Whether raw pointers keep to their views. Checked code stops before one leaves."""
        target = target_named(launch_target())
        if target.checks:
            return flag("TILERY_CHECK", True)
        try:
            with targets.target(target.name + CHECKED):
                self._launch(config)
        except TileryError:
            return False
        return True

    def _launch(self, config: Config) -> float:
        """Gives the seconds of the launch alone."""
        named = self._named | config.all_kwargs()
        self.saved.restore()
        self.saved.is_changed = True
        if config.pre_hook:
            config.pre_hook(named)
        self._tuner._reset(named)
        try:
            seconds = self.saved.clock(partial(self._run, config, warmup=False))
        except BaseException as error:
            self._tuner.post_hook(named, exception=error)
            raise
        self._tuner.post_hook(named, exception=None)
        return seconds

    def _run(self, config: Config, *, warmup: bool) -> Any:
        kwargs = config.all_kwargs() | self._kwargs
        return self._tuner.fn.run(*self._args, grid=self._grid, warmup=warmup, **kwargs)


def _writes_by_address(compiled: object) -> bool:
    """Whether it writes through a pointer made from an integer, as from a table of addresses."""
    if not isinstance(compiled, CompiledKernel):
        return False
    function = compiled._variant.compilation.function()
    origins = MemoryAnalysis(function).origins
    return any(
        writes_by_assembly(op) or (op.kind in WRITERS and None in origins(op.args[0]))
        for op in function.body.walk()
    )


def _agree(actual: Array, expected: Array) -> bool:
    """Floats may differ as sums in another order do."""
    dtype = NUMPY.layout("", expected).dtype
    if not dtype.is_float:
        return bool(np.array_equal(actual, expected))
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    tolerance = float(float_info(dtype).eps) ** 0.5
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return bool(np.allclose(actual, expected, 0, tolerance * scale, equal_nan=True))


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
        return device_target(handle.stream.device).name if kind.is_on_device else launch_target()
    return launch_target()


def _key_part(value: Any) -> Hashable:
    if value is None or isinstance(value, int | str):
        return value
    return identity(value) if kind_of(value.__class__) is None else tuple(value.shape)


_type_name = lru_cache(maxsize=64)(str)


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
        fn, parameters_of(fn), configs, key, reset_to_zero, restore_value, **settings
    )
