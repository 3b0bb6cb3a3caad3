"""How a read's indices change along an axis, or from trip to trip."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from tilery.frontend.padding.conditions import Conditions, literals
from tilery.frontend.padding.graph import DataFlow, Trip, addresses_of, memoized
from tilery.frontend.padding.inequalities import Forms, Lane, LaneForm
from tilery_compiler.graphs import reachable
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Operation, Value


class Movement:
    def __init__(
        self,
        graph: DataFlow,
        conditions: Conditions,
        forms: Forms,
        unrolled: Sequence[list[list[Operation]]],
    ) -> None:
        """`unrolled` has the ops of each trip of each unrolled loop."""
        self._graph, self._conditions, self._forms = graph, conditions, forms
        #: For a read in a trip of such a loop, what the same text reads in each of its trips.
        self._twins: dict[tuple[frozenset[Operation], Operation], tuple[Operation, ...]] = {}
        for trips in unrolled:
            self._pair_reads(trips)

    def _pair_reads(self, trips: list[list[Operation]]) -> None:
        groups = defaultdict[Hashable, list[tuple[frozenset[Operation], Operation]]](list)
        for made in trips:
            seen, trip = Counter[Hashable](), frozenset(made)
            for read in (op for op in made if op.kind is ops.READ and op in self._graph.ops):
                seen[key := (read.span, ops.declaration_of(read), read.result.shape)] += 1
                groups[key, seen[key]].append((trip, read))
        for group in groups.values():
            if len(group) == len(trips) > 1:
                self._twins |= dict.fromkeys(group, tuple(read for _, read in group))

    @memoized
    def _differing(self, twins: tuple[Operation, ...]) -> list[bool]:
        """Of the mask, and then of each index."""
        lane = self._forms.lane(twins[0].result.shape)
        operands = ([read["mask"], *self._conditions.addresses(read)] for read in twins)
        columns = zip(*operands, strict=True)
        return [len({self._forms.of(x, lane) for x in column}) > 1 for column in columns]

    def _changes(self, load: Operation, trip: Trip) -> list[bool]:
        """Whether the mask, and then each index, may be another in another trip."""
        if twins := self._twins.get((trip.ops, load)):
            return self._differing(twins)
        is_unrolled = trip.loop is None and load.kind in ops.INDEXED and load in trip.ops
        indices = (is_unrolled or self._graph.varies(x, trip) for x in addresses_of(load))
        return [self._graph.varies(load["mask"], trip), *indices]

    def moves(self, load: Operation, trip: Trip) -> bool:
        """Whether it may reach other elements in another trip."""
        return any(self._changes(load, trip)[1:])

    def varies(self, load: Operation, trip: Trip) -> bool:
        return any(self._changes(load, trip))

    def is_wrapped(self, load: Operation, axis: int | None, trip: Trip | None) -> bool:
        """As `x[(i + 1) % N]` is: it is inside in every lane, so does not show where data ends."""
        if load.kind is not ops.READ or (axis is None and trip is None):
            return False
        if trip:
            is_masked, *counted = self._changes(load, trip)
        else:
            assert axis is not None
            masks = literals(self._conditions.of(load["mask"]))
            is_masked = any(self._conditions.axes.runs_along(x, axis) for x in masks)
            counted = [self._is_index_along(load, index, axis) for index in load.rest]
        lane = self._forms.lane(load.result.shape)
        sizes, _ = ops.sizes_and_strides(ops.declaration_of(load))
        indices = self._conditions.addresses(load)
        kept = [
            self._is_kept_below(index, self._forms.of(size, ()), lane)
            for index, size, counts in zip(indices, sizes, counted, strict=True)
            if counts
        ]
        return bool(kept) and all(kept) and not is_masked

    def _is_index_along(self, load: Operation, index: Value, axis: int) -> bool:
        own = axis + len(index.shape) - len(load.result.shape)
        is_stretched = own < 0 or index.shape[own] < load.result.shape[axis]
        return not is_stretched and self._conditions.axes.runs_along(index, own)

    def _is_kept_below(self, index: Value, size: LaneForm, lane: Lane) -> bool:
        forms, last = self._forms, size.plus(LaneForm(-1))
        match forms.origin(index, lane):
            case Value(op=Operation(ops.REM, [_, divisor])), place:
                return forms.of(divisor, place) == size
            case Value(op=Operation(ops.MIN | ops.AND, args)), place:
                return any(forms.of(x, place) == last for x in args)
            case Value(op=Operation(ops.MAX | ops.CAST, args)), place:
                return any(self._is_kept_below(x, size, place) for x in args)
            case Value(op=Operation(ops.SELECT, [condition, yes, no])), place:
                # `where(i + 1 < N, i + 1, 0)` takes its index just where that is below the size.
                if (slack := forms.slack(condition, place)) is not None:
                    sides = (yes, slack), (no, slack.opposite())
                    return any(last.plus(forms.of(x, place), -1) == given for x, given in sides)
        return False

    def is_centre(self, fixed: Operation, moving: Operation, trip: Trip) -> bool:
        """As `x[i]` is of `x[i + d]`, but `x[p]` is not of `x[s]`."""
        if _array_of(fixed) is not _array_of(moving) or fixed.result.shape != moving.result.shape:
            return False
        indices = zip(addresses_of(fixed), addresses_of(moving), strict=False)
        pairs = zip(indices, self._changes(moving, trip)[1:], strict=False)
        return all(
            bool(origins := self._origins(centre)) and origins <= self._origins(index)
            for (centre, index), changes in pairs
            if changes
        )

    @memoized
    def _origins(self, index: Value) -> frozenset[Hashable]:
        """What it is computed from. A loop's index also follows what both of its bounds do."""
        graph, found = self._graph, set[Hashable]()

        def sources(value: Value) -> list[Value]:
            op = value.op
            if op is None or op.kind in ops.LOOPS:
                found.add(value)
                loop = graph.maker(value)
                if loop and loop.kind is ops.FOR and value is loop.regions[0].params[0]:
                    found.update(self._origins(loop.args[0]) & self._origins(loop.args[1]))
                return [carry.first] if (carry := graph.carry(value)) else []
            if not (op.args or op.regions or op.kind is ops.CONST):
                found.add((op.kind, repr(op.attrs), value.shape))
            return graph.sources(value)

        reachable([index], sources)
        return frozenset(found)


def _array_of(load: Operation) -> Value:
    pointer = load.args[0]
    while pointer.op is not None and pointer.op.args:
        pointer = pointer.op.args[0]
    return pointer
