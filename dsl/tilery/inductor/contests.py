"""Picks between a kernel of Tilery's and one of PyTorch's, by timing both on a real call.

Which is faster depends on the processor's make as much as on the sizes. The verdict is kept in the
disk cache, so that later processes time nothing and round alike, unless the timings were unsteady.
"""

from __future__ import annotations

import logging
import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tilery.inductor.constants import PackedWeights
from tilery.inductor.garbage import without_collections
from tilery.runtime.timing import wall_seconds
from tilery_compiler.backend.target import DeviceProperties
from tilery_compiler.cache import code_digest, current_cache, digest
from tilery_compiler.diagnostics import CallError, CompileError

_log = logging.getLogger("tilery")

#: Tilery plans each new set of sizes in Python. Where sizes vary, a call is charged this for that.
_PLANNING = 200e-6
#: In seconds. A call that cannot be shortened by this would never repay a compile.
_LEAST_GAIN = 30e-6
#: PyTorch must win by this. A race finds its weights in the cache, which in a model they seldom
#: are, and that flatters PyTorch's kernels more than Tilery's, which prefetch them.
_MARGIN = 1.05
#: On a machine with nothing else to do, a median is within this of the best time.
_STEADY = 1.2
_RACE_SECONDS = 0.02
_LEAST_TURNS, _MOST_TURNS = 3, 9


def require(holds: bool, what: str) -> None:
    """How a rival refuses a call, which it must do before it writes anything."""
    if not holds:
        raise CallError("argument-kind", f"Tilery's kernel needs {what}")


def require_floats(x: torch.Tensor) -> None:
    require(x.dtype in (torch.float32, torch.bfloat16, torch.float16), "floats of 16 or 32 bits")


@dataclass
class Contest:
    """Both kernels must give the same result, also if they are called again."""

    name: str
    #: Gives the function that makes a call, and others with its sizes and strides.
    ours: Callable[..., Callable[..., Any]]
    theirs: Callable[..., Any]
    #: Otherwise ours takes every call that it can.
    is_timed: bool
    varies: bool
    #: What must follow theirs. It takes the result and the call's keywords.
    after: Callable[..., None] | None = None
    #: Whatever else tells this contest from others with such arguments.
    settings: Hashable = ()
    packed: PackedWeights | None = None
    #: Once sizes that do not vary have been seen, what makes every call.
    _settled: Callable[..., Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._settled:
            return self._settled(*args, **kwargs)
        try:
            is_ours = not self.is_timed or self._wins(args, kwargs)
            kernel = self.ours(*args, **kwargs) if is_ours else self._all_of_theirs
            result = kernel(*args, **kwargs)
        except (CallError, CompileError) as error:
            _log.info("`%s` is left to PyTorch: %s", self.name, error.diagnostic.message)
            self._settled = self._all_of_theirs
            return self._settled(*args, **kwargs)
        self._settled = None if self.varies else kernel
        return result

    def _all_of_theirs(self, *args: Any, **kwargs: Any) -> Any:
        result = self.theirs(*args, **kwargs)
        if self.after:
            self.after(result, kwargs)
        return result

    def _wins(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        values = tuple(_described(x, self.varies) for x in (*args, *kwargs.values()))
        kind = self.name, self.varies, self.settings, self.packed is None
        verdict = _verdict((*kind, *kwargs, *values))
        if verdict.is_ours is None:
            # PyTorch watches a graph's first call with a mode, which would slow ours the most.
            with _disable_current_modes(), without_collections():
                verdict.record(*self._decide(args, kwargs, values))
            if self.packed:
                self.packed.clear()  # of the loser's
        return bool(verdict.is_ours)

    def _decide(self, args: Sequence[Any], kwargs: Mapping[str, Any], what: object) -> _Outcome:
        bare, whole = (partial(f, *args, **kwargs) for f in (self.theirs, self._all_of_theirs))
        # What follows theirs is also Tilery's, so it too is planned and compiled.
        charge = _PLANNING if self.varies and not self.after else 0
        if not self.after and min(wall_seconds(bare), wall_seconds(bare)) < _LEAST_GAIN + charge:
            return _Outcome(is_ours=False, is_sure=True)
        ours = partial(self.ours(*args, **kwargs), *args, **kwargs)
        # The first call compiles, and the second is recorded for native code to repeat.
        ours(), ours()
        outcome = self._race(ours, bare, charge, what)
        # What follows theirs is compiled only if it can matter.
        if self.after and not outcome.is_ours:
            whole(), whole()
            return self._race(ours, whole, charge, what)
        return outcome

    def _race(
        self, ours: Callable[[], Any], theirs: Callable[[], Any], charge: float, what: object
    ) -> _Outcome:
        turns: list[tuple[float, float]] = []
        stop = time.perf_counter() + _RACE_SECONDS
        while len(turns) < (_MOST_TURNS if time.perf_counter() < stop else _LEAST_TURNS):
            turns.append((wall_seconds(ours) + charge, wall_seconds(theirs)))
        times = [*zip(*turns, strict=True)]
        mine, other = map(min, times)
        message = "`%s` takes %.3f ms in Tilery and %.3f ms in PyTorch, for %s"
        _log.info(message, self.name, mine * 1e3, other * 1e3, what)
        is_steady = all(statistics.median(each) < _STEADY * min(each) for each in times)
        return _Outcome(mine < other * _MARGIN, is_steady)


class _Outcome(NamedTuple):
    is_ours: bool
    #: Otherwise it holds only for this process.
    is_sure: bool


def _described(value: object, roughly: bool) -> object:
    """Sizes that vary share a verdict with those up to twice as large."""
    if not isinstance(value, torch.Tensor):
        return tuple(value) if isinstance(value, list) else value
    shape = tuple(1 << n.bit_length() >> 1 for n in value.shape) if roughly else (*value.shape,)
    return value.dtype, shape, tuple(min(stride, 2) for stride in value.stride())


class _Verdict:
    def __init__(self, call: tuple[object, ...]) -> None:
        machine = DeviceProperties.of("cpu"), torch.__version__, torch.get_num_threads()
        code = code_digest(), code_digest(Path(__file__).parents[1])
        self._key = digest("race", *code, repr(machine), repr(call))
        saved = current_cache().get(self._key)
        self.is_ours = None if saved is None else saved == b"True"

    def record(self, is_ours: bool, is_sure: bool) -> None:
        self.is_ours = is_ours
        if is_sure:
            current_cache().put(self._key, str(is_ours).encode())


_verdict = lru_cache(maxsize=4096)(_Verdict)
