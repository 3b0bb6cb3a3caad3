"""Brings a kernel's graph into the form that the rules need.

Each axis has one range, and affine ragged bounds become guards. A loop's trips become an axis, and
what it carries becomes a trace: an array with a row for each trip.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilery.declared.affine import affine
from tilery.declared.building.integers import length
from tilery.declared.derivative.algebra import both, plus
from tilery.declared.derivative.bounds import as_tests, hull
from tilery.declared.derivative.gathers import gathered, told_axes
from tilery.declared.derivative.rebinding import Rebinder, Values
from tilery.declared.derivative.refusals import no_rule
from tilery.declared.derivative.space import Space
from tilery.declared.graph import (
    TRUE,
    ZERO,
    Apply,
    Array,
    Axes,
    Axis,
    Final,
    Loop,
    Node,
    Read,
    Reduce,
    Store,
    Variable,
    apply,
    axes_of,
    cast,
    const,
    replaced,
    walk,
)
from tilery_compiler.diagnostics import Span


@dataclass(eq=False)
class Recurrence:
    """Arrays whose first row is `firsts`. In each trip, `nexts` give the row `after`."""

    trip: Axis
    count: Node
    arrays: Sequence[Array]
    #: For each array, the axes that run over a row.
    axes: Sequence[tuple[Axis, ...]]
    span: Span
    firsts: Sequence[Node] = ()
    nexts: Sequence[Node] = ()
    #: Whether it starts at the last row.
    is_reversed: bool = False

    @property
    def first_row(self) -> Node:
        return self.count if self.is_reversed else ZERO

    @property
    def after(self) -> Node:
        return (affine(self.trip) + int(not self.is_reversed)).node


class Settler(Rebinder):
    def __init__(self, space: Space, span: Span) -> None:
        super().__init__(space)
        #: Each after those that it reads.
        self.recurrences: list[Recurrence] = []
        self._span, self._plain = span, Rebinder(space)
        self._arrays: dict[Array, Array] = {}
        self._traces: dict[Loop, Recurrence] = {}
        self._trips: dict[tuple[Loop, Node], Axis] = {}
        self._carriers: dict[tuple[str, int], tuple[Loop, int]] = {}

    def stores(self, stores: Sequence[Store]) -> tuple[Store, ...]:
        made = [self._in_trips(store) for store in stores]
        for old, new in zip(stores, made, strict=True):
            mates = [x for x, y in zip(made, stores, strict=True) if y.loops[:1] == old.loops[:1]]
            if old.loops and len(mates) > 1 and not all(x.adds for x in mates):
                # Their order matters only within a trip, if one index tells the trip in all.
                trips = {each.axis for each in new.ranges[: len(old.loops)]}
                columns = zip(*(x.indices for x in mates), strict=True)
                if not trips <= told_axes(self.space, [x[0] for x in columns if len({*x}) == 1]):
                    raise no_rule("a loop whose stores may overwrite each other", old.span)
        return tuple(made)

    def _axis(self, name: str, start: Node, stop: Node, taken: Axes) -> tuple[Axis, Node]:
        if not axes_of([start, stop]) or not (box := hull(self.space, start, stop)):
            return super()._axis(name, start, stop, taken)
        axis = self.space.axis(name, *box, taken)
        return axis, both(*map(self.space.folded, as_tests(axis, start, stop)))

    def _copy(self, node: Node, values: Values) -> Node:
        match node:
            case Final():
                return self._final(node, values)
            case Variable() if node.key in self._carriers:
                loop, item = self._carriers[node.key]
                trace = self._trace(loop)
                return self._row(trace, item, trace.trip, self.each(node.along[:-1], values))
            case Read(array, indices) if array.axes:
                return self._inlined(array, self.each(indices, values), values)
            case Read(array, indices) if array.role == "local":
                if array not in self._arrays:
                    shape, stores = self.each(array.shape, {}), self.stores(array.stores)
                    self._arrays[array] = Array(array.name, array.dtype, shape, "local", stores)
                return Read(self._arrays[array], self.each(indices, values))
        return super()._copy(node, values)

    def _inlined(self, array: Array, indices: Sequence[Node], values: Values) -> Node:
        """An element of a local array that each trip makes anew."""
        found: Node = const(0, array.dtype)
        for store in array.stores:
            store = self.store(store, {axis: values[axis] for axis in array.axes})
            told = told_axes(self.space, store.indices)
            is_plain = store.adds or {x.axis for x in store.ranges} <= told
            if not (is_plain and (term := gathered(self._plain, store, indices, searches=True))):
                raise no_rule("this store to a local array in a loop", store.span)
            if store.adds or found is const(0, array.dtype):
                found = plus(found, cast(term.masked, array.dtype))
            else:
                found = self.space.folded(apply("where", term.guard, term.value, found))
        return found

    # Loops

    def _enter(self, loop: Loop, values: Values, span: Span) -> tuple[Axis, Values]:
        """The axis that counts its trips, and the values within it."""
        if not loop.bounds:
            what = "a `while` loop, or a `for` loop whose bounds have axes,"
            raise no_rule(what, span, "loop up to a size or a scalar, with the `if` inside")
        start, stop, step = self.each(loop.bounds, values)
        if not (stride := affine(step).number):
            raise no_rule("a loop with a run-time step", span)
        count = (length(start, stop) * (1 if stride > 0 else -1) + (abs(stride) - 1)).node
        count = count if abs(stride) == 1 else apply("//", count, const(abs(stride)))
        count = self.space.natural(self.space.folded(count))
        if (loop, count) not in self._trips:
            taken = {*self.space.ranges}
            self._trips[loop, count] = self.space.axis(loop.index.name, ZERO, count, taken)
        trip = self._trips[loop, count]
        self._carriers |= {x.key: (loop, n) for n, x in enumerate(loop.variables)}
        return trip, {**values, loop.index: (affine(start) + affine(trip) * stride).node}

    def _span_of(self, loop: Loop) -> Span:
        return next((x.span for x in reversed([*walk(loop.nexts)]) if x.span), self._span)

    def _final(self, node: Final, values: Values) -> Node:
        loop, variable = node.loop, node.loop.variables[node.item]
        trip, inner = self._enter(loop, values, node.span or self._span_of(loop))
        match loop.nexts[node.item]:
            case Apply(_, "+", (own, term)) if own is variable and not _carries(loop, term):
                terms = Reduce("sum", (self(term, inner),), (self.space.ranges[trip],), TRUE)
                if terms.dtype.is_float:
                    return plus(self(loop.firsts[node.item], values), terms)
        trace = self._trace(loop)
        return self._row(trace, node.item, trace.count, self.each(variable.along[:-1], values))

    def _row(self, trace: Recurrence, item: int, row: Node, indices: Sequence[Node]) -> Node:
        return Read(trace.arrays[item], (row, *indices))

    def _trace(self, loop: Loop) -> Recurrence:
        if loop in self._traces:
            return self._traces[loop]
        space, span = self.space, self._span_of(loop)
        ranged = {each.axis for each in loop.ranges}
        is_nested = any(x.along[:-1] and x.along[-2] not in ranged for x in loop.variables)
        if is_nested or not loop.axes <= ranged:
            raise no_rule("a loop that carries a value within another loop", span)
        trip, inner = self._enter(loop, {}, span)
        ranges, guard, inner = self._bound(loop.ranges, TRUE, inner, frozenset([trip]))
        is_box = guard is TRUE and space.is_box([trip, *(each.axis for each in ranges)])
        if not is_box or any(each.start is not ZERO for each in ranges):
            what = "a loop that carries a value, where bounds are ragged, loaded or not from 0,"
            raise no_rule(what, span)
        count = space.ranges[trip].stop
        new = {x.axis: y.axis for x, y in zip(loop.ranges, ranges, strict=True)}
        axes = [tuple(new[axis] for axis in x.along[:-1]) for x in loop.variables]
        arrays = [
            Array(
                f"{x.name.strip('$')}_trace",
                x.dtype,
                ((affine(count) + 1).node, *map(space.extent, own)),
                "local",
            )
            for x, own in zip(loop.variables, axes, strict=True)
        ]
        self._traces[loop] = trace = Recurrence(trip, count, arrays, axes, span)
        trace.firsts, trace.nexts = self.each(loop.firsts, inner), self.each(loop.nexts, inner)
        self.recurrences.append(trace)
        return trace

    def _in_trips(self, store: Store) -> Store:
        """With an axis for each of its loops."""
        values: Values = {}
        trips = []
        for loop in store.loops:
            trip, values = self._enter(loop, values, store.span)
            trips.append(trip)
        made = self.store(store, values)
        if not trips:
            return made
        made = made._replace(ranges=(*self.space.ordered(trips), *made.ranges))
        if trace := self._traces.get(store.loops[0]):
            rows = (self._row(trace, n, trace.after, x) for n, x in enumerate(trace.axes))
            known = {x: row for x, row in zip(trace.nexts, rows, strict=True) if x.axes == row.axes}
            made = made._replace(value=replaced(made.value, known))
        return made if store.adds else self._last_wins(made, trips)

    def _last_wins(self, store: Store, trips: Sequence[Axis]) -> Store:
        told = told_axes(self.space, store.indices)
        if not (lost := [trip for trip in trips if trip not in told]):
            return store
        if len(lost) > 1 or lost[0] in axes_of(store.indices) or lost[0] is not trips[-1]:
            raise no_rule("a store that later trips may overwrite", store.span)
        last = Reduce("max", (lost[0],), self.space.ordered(lost), store.guard)
        return store._replace(guard=both(store.guard, apply("==", lost[0], last)))


def _carries(loop: Loop, value: Node) -> bool:
    """Whether one of the loop's variables may go into the value."""
    own = {x.key for x in loop.variables}
    return any(
        (isinstance(x, Variable) and x.key in own)
        or (isinstance(x, Read) and loop.index in x.array.axes)
        for x in walk([value])
    )
