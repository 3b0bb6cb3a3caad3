"""`autotune` and `heuristics`: kernels whose constants are chosen at the launch."""

from __future__ import annotations

import json
import os
import sys
import time
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tilery.runtime.arrays import kind_of
from tilery.runtime.compiled import CompiledKernel
from tilery.runtime.kernel import KernelInterface
from tilery.runtime.python_dispatch import unpack
from tilery.runtime.targets import current_target
from tilery.runtime.values import float_info, identity
from tilery.runtime.wrappers import opened
from tilery_compiler.backend import OutOfResources
from tilery_compiler.cache import current_cache, digest
from tilery_compiler.diagnostics import CallError, CompileError, TileryError, did_you_mean
from tilery_compiler.ir.types import Array

Named: TypeAlias = dict[str, Any]
Hook: TypeAlias = Callable[..., object]

#: The default timer runs a candidate for this long, and at least twice.
SECONDS_PER_CANDIDATE = 0.05
_QUANTILES = (0.5, 0.2, 0.8)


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
        names = ("num_warps", "num_stages", "num_ctas", "maxnreg", "ir_override")
        options = {name: getattr(self, name) for name in names}
        return {name: value for name, value in options.items() if value is not None} | self.kwargs

    def __str__(self) -> str:
        return ", ".join(f"{name}: {value}" for name, value in self.all_kwargs().items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(frozenset(self.kwargs))


class _Decorated(KernelInterface):
    def __init__(self, fn: Any, arg_names: Sequence[str]) -> None:
        self.fn, self.arg_names = fn, list(arg_names)
        self.base_fn = fn
        while hasattr(self.base_fn, "fn"):
            self.base_fn = self.base_fn.fn
        self.__name__ = getattr(self.base_fn, "__name__", "kernel")

    def _by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Named:
        return dict(zip(self.arg_names, args, strict=False), **kwargs)


class Heuristics(_Decorated):
    def __init__(
        self, fn: Any, arg_names: Sequence[str], values: Mapping[str, Callable[[Named], Any]]
    ) -> None:
        super().__init__(fn, arg_names)
        self.values = values

    def run(self, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        for name, choose in self.values.items():
            kwargs[name] = choose(self._by_name(args, kwargs))
        return self.fn.run(*args, grid=grid, warmup=warmup, **kwargs)


@dataclass
class _Trials:
    """Runs of one call with different configs, each on the arguments as they came."""

    tuner: Autotuner
    grid: Any
    args: tuple[Any, ...]
    kwargs: Named
    restorers: dict[str, Callable[[], object]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.named = self.tuner._by_name(self.args, self.kwargs)
        self.arrays: Named = {}
        for name, value in self.named.items():
            unpack(name, value, self.arrays)

    def compile(self, config: Config) -> CompiledKernel | None:
        """Also saves what the kernel writes, before anything has."""
        self.save([*self.tuner.restore_value, *self.tuner.reset_to_zero])
        if config.pre_hook:
            # It may change what compiles, such as a descriptor's block, or write to any array.
            self.save(self.arrays)
            config.pre_hook(self.named | config.all_kwargs())
        compiled: CompiledKernel | None = self._run(config, warmup=True)
        self.save(getattr(compiled, "_written", self.arrays))
        return compiled

    def save(self, names: Iterable[str]) -> None:
        for name in (name for name in names if name not in self.restorers):
            if name in self.arrays and kind_of(self.arrays[name].__class__):
                kind, handle = opened(name, self.arrays[name])
                if kind.layout(name, handle).writable:
                    self.restorers[name] = kind.snapshot(handle)

    def restore(self) -> None:
        # Of arrays that share memory, the one that was saved first has the oldest bytes.
        for restore in reversed(self.restorers.values()):
            restore()

    def view(self, name: str) -> Array:
        kind, handle = opened(name, self.arrays[name])
        return kind.as_numpy(handle)

    def reset(self, named: Named, *, reset_only: bool = False) -> None:
        if self.tuner.pre_hook:
            self.tuner.pre_hook(named, **({"reset_only": True} if reset_only else {}))
        for name in (name for name in self.tuner.reset_to_zero if name in self.arrays):
            self.view(name)[...] = 0

    def launch(self, config: Config) -> float:
        """Gives the seconds of the launch alone."""
        named, problem = self.named | config.all_kwargs(), None
        self.restore()
        if config.pre_hook:
            config.pre_hook(named)
        self.reset(named)
        start = time.perf_counter()
        try:
            self._run(config, warmup=False)
            return time.perf_counter() - start
        except Exception as error:
            problem = error
            raise
        finally:
            if self.tuner.post_hook:
                self.tuner.post_hook(named, exception=problem)

    def milliseconds(self, config: Config) -> float:
        if self.tuner.do_bench:
            timed = self.tuner.do_bench(partial(self.launch, config), quantiles=_QUANTILES)
            return float(np.ravel(timed)[0])
        stop = time.perf_counter() + SECONDS_PER_CANDIDATE
        times = [self.launch(config), self.launch(config)]
        while time.perf_counter() < stop:
            times.append(self.launch(config))
        return 1000 * float(np.median(times[1:]))

    def _run(self, config: Config, *, warmup: bool) -> Any:
        kwargs = config.all_kwargs() | self.kwargs
        return self.tuner.fn.run(*self.args, grid=self.grid, warmup=warmup, **kwargs)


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
        self.reset_to_zero, self.restore_value = (
            list(reset_to_zero or ()),
            list(restore_value or ()),
        )
        self.pre_hook, self.post_hook, self.do_bench = pre_hook, post_hook, do_bench
        self._pruning = prune_configs_by or {}
        self.cache_results = do_bench is None if cache_results is None else cache_results
        #: The winner for each key.
        self.cache: dict[Hashable, Config] = {}
        self.best_config: Config | None = None
        #: The milliseconds of each candidate, in the latest search.
        self.configs_timings: dict[Config, float] = {}
        for name in (*self.reset_to_zero, *self.restore_value):
            if name not in self.arg_names:
                message = f"`{self.__name__}` has no parameter `{name}`"
                raise CallError("unknown-argument", message, help=did_you_mean(name, arg_names))

    def run(self, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        named, config = self._by_name(args, kwargs), self.configs[0]
        if len(self.configs) > 1:
            key = self._key(named)
            if key in self.cache:
                config = self.cache[key]
            elif not warmup:
                config = self.cache[key] = self._choose(_Trials(self, grid, args, kwargs), key)
        self._refuse_conflicts(config, named)
        self.best_config, chosen = config, config.all_kwargs()
        if config.pre_hook and not warmup:
            config.pre_hook(named | chosen)
        return self.fn.run(*args, grid=grid, warmup=warmup, **(chosen | kwargs))

    def warmup(self, *args: Any, grid: Any = None, **kwargs: Any) -> list[Any]:
        """Compiles every candidate."""
        configs = self._candidates(args, kwargs)
        return [self.fn.warmup(*args, grid=grid, **(c.all_kwargs() | kwargs)) for c in configs]

    def _key(self, named: Named) -> Hashable:
        def part(value: Any) -> Hashable:
            return identity(value) if kind_of(value.__class__) is None else tuple(value.shape)

        types = (getattr(value, "dtype", None) for value in named.values())
        values = (part(named[name]) for name in self.keys if name in named)
        return current_target(), *values, *(dtype for dtype in types if dtype is not None)

    def _refuse_conflicts(self, config: Config, named: Named) -> None:
        for name in (name for name in config.kwargs if name in named):
            message = f"`{name}` is given by the call and by a config of `{self.__name__}`"
            raise CallError("repeated-argument", message, help="leave it out of one")

    def _candidates(self, args: Sequence[Any], kwargs: Named) -> list[Config]:
        configs, positional = self.configs, self._by_name(args, {})
        if prune := self._pruning.get("early_config_prune"):
            configs = list(prune(configs, positional, **kwargs))
        if model := self._pruning.get("perf_model"):
            count = self._pruning.get("top_k") or 1.0
            count = max(1, int(count * len(self.configs))) if isinstance(count, float) else count
            estimates = [model(**(positional | c.all_kwargs() | kwargs)) for c in configs]
            configs = [configs[i] for i in np.argsort(estimates, kind="stable")[:count]]
        if not configs:
            raise CallError("no-config", f"pruning leaves `{self.__name__}` no config")
        return configs

    def _choose(self, trials: _Trials, key: Hashable) -> Config:
        configs = self._candidates(trials.args, trials.kwargs)
        for config in configs:
            self._refuse_conflicts(config, trials.named)
        try:
            if current_target() == "interpreter":
                winner = self._compare(trials, configs)
            else:
                winner = self._remembered(trials, configs, key) if configs[1:] else configs[0]
        finally:
            trials.restore()
        trials.reset(trials.named | winner.all_kwargs(), reset_only=True)
        if "1" in map(os.environ.get, ("TILERY_EXPLAIN", "TRITON_PRINT_AUTOTUNING")):
            sys.stderr.write(f"tilery: `{self.__name__}` is tuned to {winner}\n")
        return winner

    def _remembered(self, trials: _Trials, configs: list[Config], key: Hashable) -> Config:
        if not self.cache_results:
            return self._fastest(trials, configs)
        # The hash of one candidate stands for the source, its helpers and the machine.
        compiled = next(iter(self._each(configs, trials.compile, only_first=True).values()))
        threads = os.environ.get("TILERY_NUM_THREADS", ""), str(os.cpu_count())
        code = getattr(compiled, "hash", "")
        disk, name = (
            current_cache(),
            digest("winner", code, *threads, repr(key), *map(str, configs)),
        )
        if data := disk.get(name):
            return configs[int(json.loads(data))]
        winner = self._fastest(trials, configs)
        disk.put(name, json.dumps(configs.index(winner)).encode())
        return winner

    def _fastest(self, trials: _Trials, configs: list[Config]) -> Config:
        by_code: dict[Hashable, float] = {}

        def measure(config: Config) -> float:
            code = getattr(trials.compile(config), "hash", None)
            if code is None or self.do_bench:
                return trials.milliseconds(config)
            # Configs that differ only in options that the target ignores are one candidate.
            same = code, identity(config.kwargs), config.pre_hook
            if same not in by_code:
                by_code[same] = trials.milliseconds(config)
            return by_code[same]

        self.configs_timings = timings = self._each(configs, measure)
        return min(timings, key=timings.__getitem__)

    def _compare(self, trials: _Trials, configs: list[Config]) -> Config:
        """The interpreter's times mean nothing, so it checks that the configs agree."""
        expected: dict[str, tuple[Config, Array]] = {}

        def check(config: Config) -> None:
            written = getattr(trials.compile(config), "_written", ())
            trials.launch(config)
            for name in (name for name in written if name in trials.arrays):
                first, values = expected.setdefault(name, (config, trials.view(name).copy()))
                if not _agree(trials.view(name), values):
                    message = f"`{self.__name__}` gives another `{name}` with ({config})"
                    warnings.warn(f"{message} than with ({first})", RuntimeWarning, stacklevel=2)

        return next(iter(self._each(configs, check)))

    @staticmethod
    def _each(
        configs: list[Config], attempt: Callable[[Config], Any], *, only_first: bool = False
    ) -> dict[Config, Any]:
        """The results for the configs that fit. If none does, raises the first one's error."""
        results: dict[Config, Any] = {}
        refusals: list[TileryError] = []
        for config in configs:
            try:
                results[config] = attempt(config)
            except (OutOfResources, CompileError) as error:
                if error.diagnostic.code not in ("out-of-resources", "static-assert", "limit"):
                    raise
                refusals.append(error)
            if results and only_first:
                break
        if not results:
            raise refusals[0]
        return results


def _agree(actual: Array, expected: Array) -> bool:
    """Floats may differ as sums in another order do."""
    dtype = opened("", expected)[0].layout("", expected).dtype
    if not dtype.is_float:
        return bool(np.array_equal(actual, expected))
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    tolerance = float(float_info(dtype).eps) ** 0.5
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return bool(np.allclose(actual, expected, 0, tolerance * scale, equal_nan=True))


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
        fn, fn.arg_names, configs, key, reset_to_zero, restore_value, **settings
    )


def heuristics(values: Mapping[str, Callable[[Named], Any]]) -> Callable[[Any], Heuristics]:
    """Decorates a kernel: each constant is a function of the arguments, by name."""
    return lambda fn: Heuristics(fn, fn.arg_names, values)
