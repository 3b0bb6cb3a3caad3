"""Picks between a kernel of Tilery's and one of PyTorch's, by timing both on a real call.

Which is faster depends on the processor's make as much as on the sizes. The verdict is kept in the
disk cache, so that later processes time nothing and round alike.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tilery.inductor.garbage import without_collections
from tilery.runtime.timing import wall_seconds
from tilery_compiler.backend.target import DeviceProperties, target_named
from tilery_compiler.cache import code_digest, current_cache, digest
from tilery_compiler.diagnostics import CallError, CompileError
from tilery_compiler.ir.types import F32

_log = logging.getLogger("tilery")

#: The share of the processor's peak that Tilery's products can be expected to reach.
_REACH = 0.85
#: Tilery plans each new set of sizes in Python. Where sizes vary, a call is charged this for that.
_PLANNING = 200e-6
#: In seconds. A call that cannot be shortened by this would never repay a compile.
_LEAST_GAIN = 30e-6
#: Tilery must win by this, so that noise decides little.
_MARGIN = 1.03
_RACE_SECONDS = 0.02
_LEAST_TURNS, _MOST_TURNS = 2, 9


def require(holds: bool, what: str) -> None:
    """How a rival refuses a call, which it must do before it writes anything."""
    if not holds:
        raise CallError("argument-kind", f"Tilery's kernel needs {what}")


def require_floats(x: torch.Tensor) -> None:
    require(x.dtype in (torch.float32, torch.bfloat16, torch.float16), "floats of 16 or 32 bits")


class Rival(NamedTuple):
    """A kernel of Tilery's. Both functions take the arguments of PyTorch's."""

    run: Callable[..., Any]
    multiply_adds: Callable[..., int]
    #: A letter for each axis of its result, if it takes an epilogue.
    axes: str = ""


@dataclass
class Contest:
    """Both kernels must give the same result, also if they are called again."""

    ours: Rival
    theirs: Callable[..., Any]
    #: Otherwise ours takes every call that it can.
    is_timed: bool
    varies: bool
    #: Further keywords for ours.
    fixed: Mapping[str, Any] = field(default_factory=dict)
    _is_ours: bool | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_ours = self._is_ours
        if is_ours is None:
            is_ours = not self.is_timed or self._wins(args, kwargs)
            self._is_ours = None if self.varies else is_ours
        if is_ours:
            try:
                return self.ours.run(*args, **kwargs, **self.fixed)
            except (CallError, CompileError) as error:
                self._refused(error)
                self._is_ours = False
        return self.theirs(*args, **kwargs)

    @property
    def _name(self) -> str:
        return self.ours.run.__name__

    def _refused(self, error: CallError | CompileError) -> None:
        _log.info("`%s` is left to PyTorch: %s", self._name, error.diagnostic.message)

    def _wins(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        keywords = {**kwargs, **self.fixed}
        values = tuple(_described(x, self.varies) for x in (*args, *keywords.values()))
        verdict = _verdict((self._name, self.varies, *keywords, *values))
        if verdict.is_ours is None:
            ours = partial(self.ours.run, *args, **keywords)
            theirs = partial(self.theirs, *args, **kwargs)
            # Some processors multiply two floats of 16 bits in the time of one of 32.
            work = self.ours.multiply_adds(*args, **kwargs) * args[0].itemsize / F32.size
            # PyTorch watches a graph's first call with a mode, which would slow ours the most.
            with _disable_current_modes(), without_collections():
                verdict.record(self._has_room(theirs, work) and self._race(ours, theirs, values))
        return bool(verdict.is_ours)

    def _has_room(self, theirs: Callable[[], Any], work: float) -> bool:
        """Whether PyTorch is so far from the processor's peak that ours is worth compiling."""
        taken = min(wall_seconds(theirs) for _ in range(_LEAST_TURNS))
        spare = taken - _LEAST_GAIN - self._charge
        return spare > 0 and spare > work / (_REACH * _peak())

    @property
    def _charge(self) -> float:
        return _PLANNING if self.varies else 0

    def _race(self, ours: Callable[[], Any], theirs: Callable[[], Any], what: object) -> bool:
        try:
            # The first call compiles, and the second is recorded for native code to repeat.
            ours(), ours()
        except (CallError, CompileError) as error:
            self._refused(error)
            return False
        turns: list[tuple[float, float]] = []
        stop = time.perf_counter() + _RACE_SECONDS
        while len(turns) < (_MOST_TURNS if time.perf_counter() < stop else _LEAST_TURNS):
            turns.append((wall_seconds(ours), wall_seconds(theirs)))
        mine, other = map(min, zip(*turns, strict=True))
        message = "`%s` takes %.3f ms in Tilery and %.3f ms in PyTorch, for %s"
        _log.info(message, self._name, mine * 1e3, other * 1e3, what)
        return bool((mine + self._charge) * _MARGIN < other)


@cache
def _peak() -> float:
    """In multiply-adds a second. Each process finds its own, under the load that it races in."""
    peaks = target_named("cpu").profiler().peaks(F32, 0, 0)
    assert peaks
    return peaks.operations / 2


def _described(value: object, roughly: bool) -> object:
    """Sizes that vary share a verdict with those up to twice as large."""
    if not isinstance(value, torch.Tensor):
        return tuple(value) if isinstance(value, list) else value
    if value.is_mkldnn:
        return None
    shape = tuple(1 << n.bit_length() >> 1 for n in value.shape) if roughly else (*value.shape,)
    return value.dtype, shape, tuple(min(stride, 2) for stride in value.stride())


class _Verdict:
    def __init__(self, call: tuple[object, ...]) -> None:
        machine = DeviceProperties.of("cpu"), torch.__version__, torch.get_num_threads()
        code = code_digest(), code_digest(Path(__file__).parents[1])
        self._key = digest("race", *code, repr(machine), repr(call))
        saved = current_cache().get(self._key)
        self.is_ours = None if saved is None else saved == b"True"

    def record(self, is_ours: bool) -> None:
        self.is_ours = is_ours
        current_cache().put(self._key, str(is_ours).encode())


_verdict = lru_cache(maxsize=4096)(_Verdict)
