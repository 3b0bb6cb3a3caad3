"""Along which axes a value has lanes of its own, even where there is only one.

With `i = arange(1)`, both `x[i][:, None]` and `x[i][None, :]` have the shape [1, 1]. The first
runs along axis 0 alone, as it would with any other block.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

from tilery.frontend.padding.graph import DataFlow, axis_groups
from tilery.language.context import AxisSources, PaddingNotes
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Operation, Value
from tilery_compiler.ir.types import Shape

_Axis: TypeAlias = tuple[Value, int]


class Axes:
    def __init__(self, graph: DataFlow, notes: PaddingNotes) -> None:
        self._graph, self.notes = graph, notes
        self._sorts = {sort.result: sort for sort in notes.sorts}
        self._known: dict[_Axis, bool] = {}

    def of(self, value: Value) -> list[int]:
        return [axis for axis in range(len(value.shape)) if self.runs_along(value, axis)]

    def runs_along(self, value: Value, axis: int) -> bool:
        """An axis of size 1 counts if it comes from an `arange`, or is cut from a longer one."""
        if not value.shape:
            return False
        seen, pending = set[_Axis](), [(value, axis)]
        while pending:
            tile, place = each = pending.pop()
            is_iota = tile.op is not None and tile.op.kind is ops.IOTA
            if is_iota or tile.shape[place] > 1 or self._known.get(each):
                self._known[value, axis] = True
                return True
            if each not in seen and each not in self._known:
                seen.add(each)
                pending += self._origins(tile, place)
        self._known |= dict.fromkeys(seen, False)
        return False

    def _origins(self, value: Value, axis: int) -> Sequence[_Axis]:
        if sort := self._sorts.get(value):
            return [(sort.entry.result, axis)]
        last = len(value.shape) - 1
        match op := value.op:
            case Operation(ops.RESHAPE, [x]):
                return [(x, source) for source in self.sources(op)[axis]]
            case Operation(ops.PERMUTE, [x]):
                return [(x, op.attrs["order"][axis])]
            case Operation(ops.REDUCE):
                return [(x, axis + (axis >= op.attrs["axis"])) for x in op.args]
            case Operation(ops.GATHER, [_, indices]) if axis == op.attrs["axis"]:
                return [(indices, axis)]
            case Operation(ops.DOT, [a, b, total]) if axis >= last - 1:
                return [(b if axis == last else a, axis), (total, axis)]
        sources = self._graph.sources(value) if op or value in self._graph.blocks else []
        aligned = ((x, axis + len(x.shape) - len(value.shape)) for x in sources)
        return [(x, place) for x, place in aligned if place >= 0]

    def sources(self, reshape: Operation) -> AxisSources:
        if (noted := self.notes.reshapes.get(reshape)) is not None:
            return noted
        old, new = reshape.args[0].shape, reshape.result.shape
        if reshape in self.notes.reshapes:
            return _regrouped(old, new)
        # Broadcasting lines shapes up at their ends.
        if all(x == y for x, y in zip(old[::-1], new[::-1], strict=False)):
            places = range(len(old) - len(new), len(old))
            return [[place] if place >= 0 else [] for place in places]
        groups = {axis: sources for sources, targets in axis_groups(old, new) for axis in targets}
        return [groups.get(axis, []) for axis in range(len(new))]


def _regrouped(old: Shape, new: Shape) -> AxisSources:
    """An axis of size 1 goes with its like in the other shape, or else with its neighbours."""
    found: list[list[int]] = [[] for _ in new]
    groups = axis_groups(old, new)
    for sources, targets in groups:
        for axis in targets:
            found[axis] += sources
    for place in {math.prod(shape[:axis]) for shape in (old, new) for axis in range(len(shape))}:
        before, after = _single_axes(old, place), _single_axes(new, place)
        pairs = [(before, after)]
        if len(before) == len(after):
            pairs = [([source], [target]) for source, target in zip(before, after, strict=True)]
        elif not (before and after):
            pairs = [
                (before or sources, after or targets)
                for sources, targets in groups
                if math.prod(old[: sources[0]]) <= place <= math.prod(old[: sources[-1] + 1])
            ]
        for sources, targets in pairs:
            for axis in targets:
                found[axis] += sources
    return found


def _single_axes(shape: Shape, place: int) -> list[int]:
    """Those of size 1, before which the sizes multiply to `place`."""
    return [a for a, size in enumerate(shape) if size == 1 and math.prod(shape[:a]) == place]
