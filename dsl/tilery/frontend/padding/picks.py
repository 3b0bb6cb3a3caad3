"""Lanes that are asked for by their place, as in `sum(where(i == k, v, 0))`."""

from __future__ import annotations

from tilery.frontend.padding.conditions import Conditions, Literal, parts_of
from tilery.frontend.padding.graph import DataFlow, identity, memoized
from tilery.frontend.padding.inequalities import Forms
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.core import OpDef, Operation, Value
from tilery_compiler.ir.rules import with_size
from tilery_compiler.ir.types import BOOL


class Picks:
    def __init__(self, graph: DataFlow, conditions: Conditions, forms: Forms) -> None:
        self._conditions, self._axes, self._forms = conditions, conditions.axes, forms
        self._loaded = graph.after(op.result for op in graph.ops if op.kind in ops.READERS)

    def axes(self, condition: Value) -> set[int]:
        """Those along which it asks for one lane, as `i == BLOCK - 1` does."""
        parts = [p for p in parts_of(self._conditions.of(condition)) if isinstance(p, Literal)]
        picks = [part.value for part in parts if part.is_true and self._slope(part.value)]
        return {axis for value in picks for axis in self._axes.of(value)}

    def _slope(self, test: Value) -> int:
        """For `x == y` along one axis, by how much `x - y` grows from lane to lane. Else 0."""
        match self._forms.origin(test, self._forms.lane(test.shape)):
            case Value(op=Operation(ops.EQ, [x, y])), lane if x.element.kind == "signed":
                if x.type.count == 1:  # The forms take its lane's place for 0.
                    return len(self._axes.of(test)) == 1 and self._loaded.isdisjoint((x, y))
                gap = self._forms.of(x, lane).plus(self._forms.of(y, lane), -1)
                places = {self._forms.atoms(place)[0] for place in lane if place.terms}
                slopes = [factor for atom, factor in gap.terms.items() if atom in places]
                return slopes[0] if len(slopes) == len(places) == 1 else 0
        return 0

    @memoized
    def gather(self, reduction: Operation) -> Operation | None:
        """A draft of the gather that it spells out, if it does."""
        kind, axis, b = ops.combining_op(reduction), reduction.attrs["axis"], self._conditions.draft
        for test, tile in self._choices(reduction.args[0], kind) if kind else ():
            picked = self._conditions.of(test)
            if not (isinstance(picked, Literal) and picked.is_true):
                continue
            if self._axes.of(picked.value) != [axis] or abs(self._slope(picked.value)) != 1:
                continue
            equality = self._forms.origin(picked.value, self._forms.lane(picked.value.shape))[0]
            assert equality.op is not None
            if equality.type.count == tile.shape[axis]:
                x, y = equality.op.args[:: self._slope(picked.value)]
                gaps = b.reshape(b.emit(ops.SUB, y, x), (tile.shape[axis],))
                first = b.emit(ops.SLICE, gaps, axis=0, start=0, step=1, size=1)
                index = b.broadcast(b.reshape(first, ()), with_size(tile.shape, axis, 1))
                return b.emit(ops.GATHER, tile, index, axis=axis).op
        return None

    def _choices(self, lanes: Value, kind: OpDef) -> list[tuple[Value, Value]]:
        """Its condition and its tile, if it is `where(test, tile, 0)` or `tile * test`."""
        if identity(kind, lanes.dtype) is None:
            return []
        match lanes.op:
            case Operation(ops.SELECT, [test, tile, other]) if constant(other) == identity(
                kind, lanes.dtype
            ):
                return [(test, tile)]
            case Operation(ops.MUL, factors) if kind is ops.ADD:
                casts = ((x.op, y) for x, y in (factors, factors[::-1]))
                pairs = ((op.args[0], y) for op, y in casts if op and op.kind is ops.CAST)
                return [(test, tile) for test, tile in pairs if test.element is BOOL]
        return []
