"""Runs one call with several configs, each on the arguments as they came."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import starmap
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tilery.arrays.kinds import ANYWHERE, NUMPY, ArrayKind, kind_of
from tilery.arrays.wrappers import opened
from tilery.plan.options import stream_handle
from tilery.plan.values import float_info, identity
from tilery.runtime.compiled import CompiledKernel
from tilery.runtime.python_dispatch import unpack
from tilery_compiler.analysis.memory import MemoryAnalysis
from tilery_compiler.diagnostics import TileryError
from tilery_compiler.driver import FIRST_STAGE
from tilery_compiler.ir.core import Function
from tilery_compiler.ir.ops import WRITERS
from tilery_compiler.ir.types import Array
from tilery_compiler.targets.nvidia.runtime.stream import DEFAULT, Stream

if TYPE_CHECKING:
    from tilery.runtime.autotuning import Autotuner, Config

Named: TypeAlias = dict[str, Any]

#: The default timer runs a candidate for this long, and at least twice.
SECONDS_PER_CANDIDATE = 0.05
QUANTILES = (0.5, 0.2, 0.8)
#: The errors that rule out one config rather than the call.
UNFIT = ("out-of-resources", "out-of-memory", "static-assert", "limit")


class Unrepeatable(Exception):
    """What the kernel writes could not be put back, so it may run only once."""


class Trials:
    """A context manager, which leaves the arguments as it found them."""

    def __init__(self, tuner: Autotuner, grid: Any, args: Sequence[Any], kwargs: Named) -> None:
        self._tuner, self._grid, self._args, self._kwargs = tuner, grid, args, dict(kwargs)
        self._named = dict(zip(tuner.arg_names, args, strict=False), **kwargs)
        #: None for an array that could not be saved.
        self._restorers: dict[str, Callable[[], object] | None] = {}
        self._is_changed = False
        leaves: Named = {}
        for name, value in self._named.items():
            unpack(name, value, leaves)
        self._arrays = {name: v for name, v in leaves.items() if kind_of(v.__class__)}
        first: tuple[ArrayKind, Any] = next(starmap(opened, self._arrays.items()), (NUMPY, None))
        self._kind, self._first = first
        # Trials are timed and undone on the arrays' stream, in order with the caller's.
        self._callers: Stream | None = None
        is_option = self._kind.is_on_device and "stream" not in tuner.arg_names
        if is_option and (given := self._kwargs.pop("stream", None)) is not None:
            self._callers = Stream(self._first.stream.device, stream_handle(given) or DEFAULT)

    def __enter__(self) -> Trials:
        if self._callers:
            self._first.stream.follow(self._callers)
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()
        if self._callers:
            self._callers.follow(self._first.stream)

    def compile(self, config: Config) -> CompiledKernel | None:
        if config.pre_hook:
            # It may change what compiles, such as a descriptor's block, or write to any array.
            self._save(self._arrays)
            self._is_changed = True
            config.pre_hook(self._named | config.all_kwargs())
        compiled: CompiledKernel | None = self._run(config, warmup=True)
        return compiled

    def first_that_fits(self, configs: list[Config]) -> Config:
        """Launches none of them."""

        def load(config: Config) -> None:
            if isinstance(compiled := self.compile(config), CompiledKernel):
                executable: Any = compiled._variant.executable
                if self._kind.is_on_device:
                    executable.on(self._first.stream.device)

        return next(iter(each_that_fits(configs, load, only_first=True)))

    def _prepare(self, config: Config) -> CompiledKernel | None:
        """Compiles, and saves what the kernel writes before anything has."""
        tuner, compiled = self._tuner, self.compile(config)
        written = [*getattr(compiled, "_written", self._arrays), *tuner.restore_value]
        self._save([*written, *tuner.reset_to_zero])
        # As in Triton, whoever gives the tuner a hook takes over the undoing.
        if not (tuner.user_defined_pre_hook or tuner.user_defined_post_hook) and (
            _writes_by_address(compiled) or not all(self._restorers.get(n, True) for n in written)
        ):
            raise Unrepeatable
        return compiled

    def milliseconds(self, config: Config) -> list[float]:
        """The `QUANTILES` of a config that has been prepared."""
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
            code = getattr(self._prepare(config), "hash", None)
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
            written = getattr(self._prepare(config), "_written", ())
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
                self.restore()  # It may share memory with an array that has been written.
                self._restorers[name] = None
                if kind.allocation(handle) is not ANYWHERE:
                    with suppress(MemoryError):
                        self._restorers[name] = kind.snapshot(handle)

    def restore(self) -> None:
        """Undoes the trials so far."""
        for restore in filter(None, self._restorers.values()) if self._is_changed else ():
            restore()
        self._is_changed = False

    def _launch(self, config: Config) -> float:
        """Gives the seconds of the launch alone."""
        named = self._named | config.all_kwargs()
        self.restore()
        self._is_changed = True
        if config.pre_hook:
            config.pre_hook(named)
        self._tuner._reset(named)
        try:
            seconds = self._kind.seconds(self._first, partial(self._run, config, warmup=False))
        except BaseException as error:
            self._tuner.post_hook(named, exception=error)
            raise
        self._tuner.post_hook(named, exception=None)
        return seconds

    def _run(self, config: Config, *, warmup: bool) -> Any:
        kwargs = config.all_kwargs() | self._kwargs
        return self._tuner.fn.run(*self._args, grid=self._grid, warmup=warmup, **kwargs)


def each_that_fits(
    configs: list[Config], attempt: Callable[[Config], Any], *, only_first: bool = False
) -> dict[Config, Any]:
    """The results by config. If none fits, raises the first one's error."""
    results: dict[Config, Any] = {}
    refusal = None
    try:
        for config in configs:
            try:
                results[config] = attempt(config)
            except TileryError as error:
                if error.diagnostic.code not in UNFIT:
                    raise
                refusal = refusal or error
            if results and only_first:
                break
        if refusal and not results:
            raise refusal
        return results
    finally:
        del refusal  # Its traceback holds this frame, and that cycle would hold the arguments.


def _writes_by_address(compiled: object) -> bool:
    """Whether it writes through a pointer made from an integer, as from a table of addresses."""
    if not isinstance(compiled, CompiledKernel):
        return False
    function = compiled._variant.compilation.artifact(FIRST_STAGE)
    assert isinstance(function, Function)
    memory, writes = (
        MemoryAnalysis(function),
        (o for o in function.body.walk() if o.kind in WRITERS),
    )
    return any(None in memory.origins(op.args[0]) for op in writes)


def _agree(actual: Array, expected: Array) -> bool:
    """Floats may differ as sums in another order do."""
    dtype = NUMPY.layout("", expected).dtype
    if not dtype.is_float:
        return bool(np.array_equal(actual, expected))
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    tolerance = float(float_info(dtype).eps) ** 0.5
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return bool(np.allclose(actual, expected, 0, tolerance * scale, equal_nan=True))
