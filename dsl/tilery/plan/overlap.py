"""Makes an op's result what it would be if its inputs were read first, as NumPy's is.

An input is copied if it shares memory with an output, unless all of it is provably read in time.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Any

import numpy as np

from tilery.frontend.signature import Signature
from tilery.plan.evaluation import Evaluation
from tilery.plan.plan import CallFrame, Fill, Plan, PlannedLaunch
from tilery.plan.scope import View
from tilery_compiler.diagnostics import CallError

#: The verdicts that a plan remembers, each for some distances between its arrays.
_VERDICTS_KEPT = 256
#: Whether two strided arrays share an element is NP-hard. NumPy gives up after this many steps.
_MOST_WORK = 100_000


class OverlapCheck:
    """Gives, for a call of `plan`, the names of the inputs that it must copy first."""

    def __init__(self, plan: Plan, signature: Signature, passed: Mapping[str, View]) -> None:
        self._actions, self._parameters = plan.actions, signature.by_name
        self._outputs = {name for name in passed if self._parameters[name].access != "in"}
        # What is copied anyway is read before the first launch, and written after the last.
        copied = {copy.source for copy in plan.copies}
        #: An array, an output, and the distances from the first to the second at which they meet.
        self._pairs: list[tuple[View, View, range]] = []
        views = sorted(passed.values(), key=lambda view: view.name in self._outputs)
        for one, other in combinations((v for v in views if not v.layout.is_empty), 2):
            is_direct = other.name in self._outputs and copied.isdisjoint((one.slot, other.slot))
            if is_direct or one.name in self._outputs:
                (start, stop), (first, last) = one.layout.extent, other.layout.extent
                self._pairs.append((one, other, range(start - last + 1, stop - first)))
        self._verdicts: dict[tuple[int, int, int], bool] = {}
        self.is_needed = bool(self._pairs)

    def __call__(self, frame: CallFrame) -> frozenset[str]:
        return frozenset(self._overwritten(frame))

    def _overwritten(self, frame: CallFrame) -> Iterator[str]:
        for one, other, near in self._pairs:
            address = frame.addresses[one.slot]  # 0 in a call that is only planned
            if address and (distance := frame.addresses[other.slot] - address) in near:
                key = one.slot, other.slot, distance
                if (is_safe := self._verdicts.get(key)) is None:
                    if len(self._verdicts) >= _VERDICTS_KEPT:
                        self._verdicts.clear()
                    is_safe = self._verdicts[key] = self._is_safe(frame, one, other, distance)
                if not is_safe:
                    yield one.name

    def _is_safe(self, frame: CallFrame, one: View, other: View, distance: int) -> bool:
        if not _may_share(_as_numpy(frame, one), _as_numpy(frame, other)):
            return True
        if one.name in self._outputs:
            message = f"`{one.name}` and `{other.name}` are both written, but they share memory"
            span, hint = self._parameters[other.name].span, "give each an array of its own"
            raise CallError("argument-overlap", message, span, help=hint)
        is_written = False
        for action in self._actions:
            if isinstance(action, Fill):
                is_written |= action.slot == other.slot
                continue
            if isinstance(action, Evaluation):
                if is_written and one.slot in action.read:
                    return False
                is_written |= other.slot in action.written
                continue
            written = action.variant().written
            sources = [p.place for p in action.pointers if p.slot == one.slot]
            targets = [p.place for p in action.pointers if p.slot == other.slot]
            writes = not written.isdisjoint(targets)
            if sources and (
                is_written or (writes and not _reads_first(action, sources, targets, distance))
            ):
                return False
            is_written |= writes
        return True


def _reads_first(
    launch: PlannedLaunch, sources: list[int], targets: list[int], distance: int
) -> bool:
    from tilery_compiler.analysis.dependence import reads_before_writing
    from tilery_compiler.passes.arrays import with_pointers

    function = launch.variant().compilation.function()
    pointers, fixed = {pointer.place for pointer in launch.pointers}, launch.fixed_arguments
    known = {n: int(x) for n, x in fixed.items() if isinstance(x, int) and n not in pointers}
    known |= dict.fromkeys(sources, 0) | dict.fromkeys(targets, distance)
    return reads_before_writing(with_pointers(function), launch.grid, known, sources, targets)


def _as_numpy(frame: CallFrame, view: View) -> Any:
    """Its memory may be a GPU's, so it must not be read."""
    layout, slot = view.layout, view.slot
    if not layout.native:  # Its layout's strides may be rounded.
        return frame.kinds[slot].as_numpy(frame.handles[slot])
    return layout.at(frame.addresses[slot])


def _may_share(one: Any, other: Any) -> bool:
    try:
        return bool(np.shares_memory(one, other, max_work=_MOST_WORK))  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:
        return True
