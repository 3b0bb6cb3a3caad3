"""Runs one call with several configs, each on the arguments as they came."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tilery.runtime.arrays import NUMPY, kind_of
from tilery.runtime.compiled import CompiledKernel
from tilery.runtime.python_dispatch import unpack
from tilery.runtime.values import float_info, identity
from tilery.runtime.wrappers import opened
from tilery_compiler.diagnostics import TileryError
from tilery_compiler.ir.types import Array

if TYPE_CHECKING:
    from tilery.runtime.autotuning import Autotuner, Config

Named: TypeAlias = dict[str, Any]

#: The default timer runs a candidate for this long, and at least twice.
SECONDS_PER_CANDIDATE = 0.05
QUANTILES = (0.5, 0.2, 0.8)
#: The errors that rule out one config rather than the call.
UNFIT = ("out-of-resources", "out-of-memory", "static-assert", "limit")


class Trials:
    """A context manager, which leaves the arguments as it found them."""

    def __init__(self, tuner: Autotuner, grid: Any, args: Sequence[Any], kwargs: Named) -> None:
        self._tuner, self._grid, self._args, self._kwargs = tuner, grid, args, kwargs
        self._named = dict(zip(tuner.arg_names, args, strict=False), **kwargs)
        self._restorers: dict[str, Callable[[], object]] = {}
        leaves: Named = {}
        for name, value in self._named.items():
            unpack(name, value, leaves)
        self._arrays = {name: v for name, v in leaves.items() if kind_of(v.__class__)}

    def __enter__(self) -> Trials:
        return self

    def __exit__(self, *_: object) -> None:
        self._restore()

    def compile(self, config: Config) -> CompiledKernel | None:
        """Also saves what the kernel writes, before anything has."""
        self._save([*self._tuner.restore_value, *self._tuner.reset_to_zero])
        if config.pre_hook:
            # It may change what compiles, such as a descriptor's block, or write to any array.
            self._save(self._arrays)
            config.pre_hook(self._named | config.all_kwargs())
        compiled: CompiledKernel | None = self._run(config, warmup=True)
        self._save(getattr(compiled, "_written", self._arrays))
        return compiled

    def milliseconds(self, config: Config) -> list[float]:
        """The `QUANTILES` of a config that has been compiled."""
        if self._tuner.do_bench:
            timed = self._tuner.do_bench(partial(self._launch, config), quantiles=QUANTILES)
            return [float(figure) for figure in np.ravel(timed)]
        stop = time.perf_counter() + SECONDS_PER_CANDIDATE
        times = [self._launch(config), self._launch(config)]
        while time.perf_counter() < stop:
            times.append(self._launch(config))
        return [1000 * float(seconds) for seconds in np.quantile(times[1:], QUANTILES)]

    def timings(self, configs: list[Config]) -> dict[Config, list[float]]:
        by_code: dict[Hashable, list[float]] = {}

        def measure(config: Config) -> list[float]:
            code = getattr(self.compile(config), "hash", None)
            if code is None or self._tuner.do_bench:
                return self.milliseconds(config)
            # Configs that differ only in options that the target ignores are one candidate.
            same = code, identity(config.kwargs), config.pre_hook
            if same not in by_code:
                by_code[same] = self.milliseconds(config)
            return by_code[same]

        return each_that_fits(configs, measure)

    def compare(self, configs: list[Config]) -> Config:
        """Warns of the configs whose results differ from those of the first, which it gives."""
        expected: dict[str, tuple[Config, Array]] = {}

        def check(config: Config) -> None:
            written = getattr(self.compile(config), "_written", ())
            self._launch(config)
            for name in (name for name in written if name in self._arrays):
                kind, handle = opened(name, self._arrays[name])
                actual = kind.as_numpy(handle)
                first, values = expected.setdefault(name, (config, actual.copy()))
                if not _agree(actual, values):
                    message = f"`{self._tuner.__name__}` gives another `{name}` with ({config})"
                    warnings.warn(f"{message} than with ({first})", RuntimeWarning, stacklevel=2)

        return next(iter(each_that_fits(configs, check)))

    def _save(self, names: Iterable[str]) -> None:
        for name in (name for name in names if name in self._arrays):
            kind, handle = opened(name, self._arrays[name])
            if name not in self._restorers and kind.layout(name, handle).writable:
                self._restore()  # It may share memory with an array that has been written.
                self._restorers[name] = kind.snapshot(handle)

    def _restore(self) -> None:
        for restore in self._restorers.values():
            restore()

    def _launch(self, config: Config) -> float:
        """Gives the seconds of the launch alone."""
        named, problem = self._named | config.all_kwargs(), None
        self._restore()
        if config.pre_hook:
            config.pre_hook(named)
        self._tuner._reset(named)
        kind, handle = next((opened(*array) for array in self._arrays.items()), (NUMPY, None))
        try:
            return kind.seconds(handle, partial(self._run, config, warmup=False))
        except Exception as error:
            problem = error
            raise
        finally:
            self._tuner.post_hook(named, exception=problem)

    def _run(self, config: Config, *, warmup: bool) -> Any:
        kwargs = config.all_kwargs() | self._kwargs
        return self._tuner.fn.run(*self._args, grid=self._grid, warmup=warmup, **kwargs)


def each_that_fits(
    configs: list[Config], attempt: Callable[[Config], Any], *, only_first: bool = False
) -> dict[Config, Any]:
    """The results by config. If none fits, raises the first one's error."""
    results: dict[Config, Any] = {}
    refusals: list[TileryError] = []
    for config in configs:
        try:
            results[config] = attempt(config)
        except TileryError as error:
            if error.diagnostic.code not in UNFIT:
                raise
            refusals.append(error)
        if results and only_first:
            break
    if not results:
        raise refusals[0]
    return results


def _agree(actual: Array, expected: Array) -> bool:
    """Floats may differ as sums in another order do."""
    dtype = NUMPY.layout("", expected).dtype
    if not dtype.is_float:
        return bool(np.array_equal(actual, expected))
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    tolerance = float(float_info(dtype).eps) ** 0.5
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return bool(np.allclose(actual, expected, 0, tolerance * scale, equal_nan=True))
