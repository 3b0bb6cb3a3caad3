"""How an access's indices change along an axis, or from trip to trip."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable
from itertools import compress

from tilery.frontend.padding.conditions import Conditions, literals
from tilery.frontend.padding.graph import DataFlow, Trip, addresses_of, array_of, memoized
from tilery.frontend.padding.inequalities import Forms, Lane, opposite, replaced
from tilery.frontend.padding.picks import Picks
from tilery_compiler.analysis.linear import Linear
from tilery_compiler.graphs import reachable
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import OpDef, Operation, Value
from tilery_compiler.ir.types import Shape

_PAIRED = (*ops.INDEXED, ops.SLICE, ops.GATHER, ops.REDUCE)
_MANY_TO_ONE = (ops.QUOT, ops.REM, ops.SHR, ops.AND, ops.MIN, ops.MAX, *ops.READERS)


class Movement:
    def __init__(self, graph: DataFlow, conditions: Conditions, forms: Forms, picks: Picks) -> None:
        self._graph, self._conditions, self._forms, self._picks = graph, conditions, forms, picks
        #: For an op in a trip of an unrolled loop, what its text makes in each trip.
        self._twins: dict[tuple[frozenset[Operation], Operation], tuple[Operation, ...]] = {}
        for trips in conditions.axes.notes.trips:
            self._pair(trips)

    def _pair(self, trips: list[list[Operation]]) -> None:
        groups = defaultdict[Hashable, list[tuple[frozenset[Operation], Operation]]](list)
        for made in trips:
            seen, trip = Counter[Hashable](), frozenset(made)
            for op in (op for op in made if op.kind in _PAIRED and op in self._graph.ops):
                array = ops.declaration_of(op) if op.kind in ops.INDEXED else None
                seen[key := (op.kind, op.span, array, _shape_of(op))] += 1
                groups[key, seen[key]].append((trip, op))
        for group in groups.values():
            if len(group) == len(trips) > 1:
                self._twins |= dict.fromkeys(group, tuple(op for _, op in group))

    @memoized
    def _differing(self, twins: tuple[Operation, ...]) -> list[bool]:
        """Of the mask, and then of each index."""
        lane = self._forms.lane(_shape_of(twins[0]))
        operands = ([op["mask"], *self._conditions.addresses(op)] for op in twins)
        columns = zip(*operands, strict=True)
        return [len({self._forms.of(x, lane) for x in column}) > 1 for column in columns]

    def _changes(self, load: Operation, trip: Trip) -> list[bool]:
        """Whether the mask, and then each index, may be another in another trip."""
        if twins := self._twins.get((trip.ops, load)):
            return self._differing(twins)
        is_unrolled = trip.is_unrolled and load.kind in ops.INDEXED and load in trip.ops
        indices = (is_unrolled or self._graph.varies(x, trip) for x in addresses_of(load))
        return [self._graph.varies(load["mask"], trip), *indices]

    def picks_anew(self, op: Operation, trip: Trip) -> bool:
        """Whether it may take other lanes of its tile in another trip."""
        if trip.is_unrolled:
            return self._pick_differently(self._twins.get((trip.ops, op), ()))
        gather = self._picks.gather(op) if op.kind is ops.REDUCE else op
        if gather is None or gather.kind is ops.SLICE:
            return False
        return self._graph.varies(gather.args[1], trip) and bool(self._place(gather).terms)

    @memoized
    def _pick_differently(self, twins: tuple[Operation, ...]) -> bool:
        picks = (self._picks.gather(op) if op.kind is ops.REDUCE else op for op in twins)
        return len({self._place(op) for op in picks if op}) > 1

    def _place(self, pick: Operation) -> Linear:
        if pick.kind is ops.SLICE:
            return Linear(constant=pick.attrs["start"])
        return self._forms.of(pick.args[1], self._forms.lane(pick.result.shape))

    def returns(self, write: Operation, reads: Collection[Operation], trip: Trip) -> bool:
        """Whether it may come back to an element in another trip, while the reads move on."""
        if not self.moves(write, trip):
            return True
        jumps = [self._jumps(op, lambda x: self._graph.varies(x, trip)) for op in (write, *reads)]
        return bool(jumps[0].difference(*jumps[1:]))

    def is_apart(
        self, write: Operation, reads: Collection[Operation], axis: int, trips: list[Trip]
    ) -> bool:
        """Whether its lanes along `axis` do not go hand in hand with those of the reads."""
        jumps = [self._jumps(op, lambda x: bool(x.shape)) for op in (write, *reads)]
        if not any(self._along(write, axis)) or jumps[0].difference(*jumps[1:]):
            return True

        def slides(op: Operation, trip: Trip) -> bool:
            return any(compress(self._along(op, axis), self._changes(op, trip)[1:]))

        # As `y[i + d]` slides over `x[i]`, or `x[p * B + j]` under `partial[p, j]`.
        is_plain = not any(self._jumps(op, lambda _: True) for op in reads)
        alike = [op for op in reads if _shape_of(op) == _shape_of(write) and is_plain]
        return any(
            not any(self.moves(op, trip) for op in reads)
            if slides(write, trip)
            else len(alike) == len(reads) and all(slides(op, trip) for op in alike)
            for trip in trips
        )

    def _along(self, access: Operation, axis: int) -> list[bool]:
        """Whether each of its indices runs along `axis`."""
        forms, indices = self._forms, self._conditions.addresses(access)
        lane = forms.lane(shape := _shape_of(access))
        if shape[axis] == 1:
            return [self._conditions.axes.runs_along(x, axis) for x in indices]
        return [forms.of(x, lane) != forms.of(x, replaced(lane, axis, Linear())) for x in indices]

    def _jumps(self, access: Operation, counts: Callable[[Value], bool]) -> set[Linear]:
        """The parts of its indices that may be the same in different places, as `s // 4` is."""
        parts = reachable(addresses_of(access), self._graph.sources)
        forms, found = self._forms, defaultdict[Hashable, dict[OpDef, Linear]](dict)
        for part in parts:
            if (op := part.op) and op.kind in _MANY_TO_ONE and counts(part):
                form = forms.of(part, lane := forms.lane(part.shape))
                is_division = op.kind in (ops.QUOT, ops.REM)
                found[tuple(forms.of(x, lane) for x in op.args) if is_division else form][
                    op.kind
                ] = form
        # A quotient and its remainder together lose nothing.
        return {form for each in found.values() if len(each) == 1 for form in each.values()}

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

    def _is_kept_below(self, index: Value, size: Linear, lane: Lane) -> bool:
        forms, last = self._forms, size.shifted(-1)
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
                    sides = (yes, slack), (no, opposite(slack))
                    return any(last.plus(forms.of(x, place), -1) == given for x, given in sides)
        return False

    def is_centre(self, fixed: Operation, moving: Operation, trip: Trip) -> bool:
        """As `x[i]` is of `x[i + d]`, but `x[p]` is not of `x[s]`."""
        if array_of(fixed) is not array_of(moving) or fixed.result.shape != moving.result.shape:
            return False
        if not self.varies(moving, trip):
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


def _shape_of(op: Operation) -> Shape:
    return (
        op["mask"].shape
        if op.kind in (*ops.INDEXED, *ops.READERS, *ops.WRITERS)
        else op.results[0].shape
    )
