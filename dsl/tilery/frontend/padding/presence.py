"""Which lanes of a value hold data, and which only padding."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tilery.frontend.padding.conditions import (
    Condition,
    Conditions,
    Literal,
    every,
    literals,
    mapped,
    negated,
    parts_of,
    some,
)
from tilery.frontend.padding.graph import (
    Carry,
    DataFlow,
    Trip,
    memoized,
    yielded,
)
from tilery.frontend.padding.inequalities import Forms, Lane, opposite
from tilery.frontend.padding.movement import Movement
from tilery.frontend.padding.picks import Picks
from tilery.language.context import Sort
from tilery_compiler.analysis.linear import Linear
from tilery_compiler.graphs import reachable
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.core import Operation, Value
from tilery_compiler.ir.rules import with_size
from tilery_compiler.ir.types import BOOL, I32, Type

#: How many carried values are followed at once. A further one is taken to hold data.
_OPEN_CARRIES = 3


@dataclass(frozen=True, eq=False)
class Presence:
    #: Where a read without `else` went into the lane.
    unnamed: Condition = False
    #: Where any read that went into the lane was inside its array.
    data: Condition = False
    #: The reads without `else`.
    reads: frozenset[Operation] = frozenset()

    @property
    def absent(self) -> Condition:
        return every(self.unnamed, negated(self.data))

    def changed(self, change: Callable[[Condition], Condition]) -> Presence:
        if self is NOTHING:
            return self
        return Presence(change(self.unnamed), change(self.data), self.reads)


NOTHING, DATA = Presence(), Presence(data=True)


def joined(*parts: Presence) -> Presence:
    """A lane is absent if it is in all of them."""
    if len(parts := tuple(part for part in parts if part is not NOTHING)) < 2:
        return parts[0] if parts else NOTHING
    reads = frozenset().union(*(part.reads for part in parts))
    return Presence(some(*(p.unnamed for p in parts)), some(*(p.data for p in parts)), reads)


def either(parts: Iterable[Presence]) -> Presence:
    """A lane is absent if it is in any of them."""
    whole = joined(*(parts := list(parts)))
    absent = [part.absent for part in parts if part.absent is not False]
    is_plain = sum(part is not NOTHING for part in parts) < 2 or not absent
    return whole if is_plain else Presence(True, negated(some(*absent)), whole.reads)


class Direction(NamedTuple):
    """The direction in which lanes are combined. Only reads and bounds that vary in it count."""

    axis: int | None = None
    trip: Trip | None = None
    is_index: bool = False
    #: Whether the value is added to other terms of that index.
    is_offset: bool = False
    #: The accumulator's old value, or its reads from memory: they are no data.
    accumulators: frozenset[Value] = frozenset()
    #: What is assumed of carried values, while their next ones are followed.
    assumed: tuple[tuple[Value, Presence], ...] = ()


class Presences:
    def __init__(
        self,
        graph: DataFlow,
        conditions: Conditions,
        forms: Forms,
        picks: Picks,
        unmasked: Mapping[Value, Value],
    ) -> None:
        self._graph, self._conditions, self._forms = graph, conditions, forms
        self._axes, self._picks, self._unmasked = conditions.axes, picks, unmasked
        self._notes = notes = conditions.axes.notes
        loaded = graph.after(op.result for op in graph.ops if op.kind in ops.READERS)
        self._plain = {value for value in graph.blocks if value not in loaded}
        self._sorts = {sort.result: sort for sort in notes.sorts}
        self.movement = Movement(graph, conditions, forms, picks)

    @memoized
    def of(self, value: Value, direction: Direction) -> Presence:
        if value in self._plain or value in direction.accumulators:
            return NOTHING
        if direction.axis is not None and not self._axes.runs_along(value, direction.axis):
            return NOTHING
        if value in self._unmasked:
            return self.of(self._unmasked[value], direction)
        op = self._graph.maker(value)
        if op is None or (direction.trip and op not in direction.trip.ops):
            return NOTHING
        if sort := self._sorts.get(value):
            return self._sorted(sort, direction)
        if carry := self._graph.carry(value):
            return self._carried(carry, direction)[value is carry.result]
        return (
            self._made(op, value, direction).changed(self._conditions.bounded)
            if value.op
            else NOTHING
        )

    def _made(self, op: Operation, value: Value, direction: Direction) -> Presence:
        conditions, axis = self._conditions, direction.axis

        def along(operand: Value, axis: int | None) -> Presence:
            return self.of(operand, direction._replace(axis=axis))

        def moved(presence: Presence) -> Presence:
            return presence.changed(lambda condition: conditions.moved(condition, op))

        match op.kind:
            case ops.ADDRESS if value.element is BOOL:
                return self.of(op["mask"], direction)
            case ops.ADDRESS:
                return joined(*(self.of(x, direction) for x in conditions.addresses(op)))
            case ops.LOAD | ops.READ:
                return joined(self._read(op, direction), self.of(op.args[2], direction))
            case ops.CALL:
                return self.of(yielded(value)[0], direction)
            case ops.SELECT:
                return self._chosen(op.args[0], op.args[1], op.args[2], direction)
            case ops.IF:
                then, otherwise = yielded(value)
                return self._chosen(op.args[0], then, otherwise, direction)
            case ops.AND | ops.OR if value.element is BOOL:
                return self._logical(op, direction)
            case ops.ADD | ops.SUB if direction.is_index and all(
                constant(x) is None for x in op.args
            ):
                direction = direction._replace(is_offset=True)
            case ops.MUL | ops.SHL:
                direction = direction._replace(is_offset=False)
            case ops.PERMUTE:
                return moved(along(op.args[0], None if axis is None else op.attrs["order"][axis]))
            case ops.RESHAPE if axis is not None:
                sources = self._axes.sources(op)[axis]
                return moved(either(along(op.args[0], source) for source in sources))
            case ops.BROADCAST if axis is not None and op.args[0].shape:
                if op.args[0].shape[axis] < value.shape[axis]:
                    return NOTHING
                return moved(self.of(op.args[0], direction))
            case ops.BROADCAST | ops.RESHAPE:
                return moved(self.of(op.args[0], direction))
            case ops.SLICE | ops.GATHER:
                return self._picked(op, op, direction)
            case ops.CONCAT:
                return self._concatenated(op, direction)
            case ops.REDUCE if not direction.is_offset and (gather := self._picks.gather(op)):
                gone = op.attrs["axis"]
                source = None if axis is None else axis + (axis >= gone)
                lanes = self._picked(op, gather, direction._replace(axis=source))
                return lanes.changed(lambda condition: conditions.without_axis(condition, gone))
            case ops.REDUCE:
                gone = op.attrs["axis"]
                source = None if axis is None else axis + (axis >= gone)
                lanes = joined(*(along(x, source) for x in op.args))
                across = None if self._is_partial_result(op) else source
                lanes = self._summary(lanes, gone, direction, across)
                return lanes.changed(lambda condition: conditions.without_axis(condition, gone))
            case ops.DOT:
                rank, parts = len(value.shape), [self.of(op.args[2], direction)]
                for operand, inner in zip(op.args, (rank - 1, rank - 2), strict=False):
                    if axis != inner:
                        parts.append(self._summary(self.of(operand, direction), inner, direction))
                return joined(*parts)
        lanes = joined(*(self.of(arg, direction) for arg in op.args))
        # Past the data, a scan holds its total.
        is_total = op.kind is ops.SCAN and (direction.trip or axis != op.attrs["axis"])
        return self._summary(lanes, op.attrs["axis"], direction) if is_total else lanes

    def _read(self, load: Operation, direction: Direction) -> Presence:
        axis, trip, varies = direction.axis, direction.trip, self._graph.varies
        if trip and not self.movement.varies(load, trip):
            return NOTHING

        def counts(bound: Condition) -> bool:
            if trip:
                return any(varies(value, trip) for value in literals(bound))
            return axis is None or any(self._axes.runs_along(x, axis) for x in literals(bound))

        meant = self._meant_zeros(load, direction.is_offset) if direction.is_index else ()
        bounds = [part for part in parts_of(self._conditions.live(load)) if part not in meant]
        inside, is_unnamed = every(*filter(counts, bounds)), load in self._notes.unnamed
        reads = frozenset([load] * is_unnamed)
        if self.movement.is_wrapped(load, axis, trip):
            return Presence(every(is_unnamed, negated(inside)), False, reads)
        return Presence(is_unnamed, inside, reads)

    def _meant_zeros(self, load: Operation, is_offset: bool) -> list[Condition]:
        """The parts of a read's bounds and mask outside which it gives an index the value 0.

        That of `ends[i - 1]` is where the first run starts, and a masked scalar adds no offset.
        """
        forms, lane = self._forms, self._forms.lane(load.result.shape)
        mask = parts_of(self._conditions.of(self._unmasked.get(load["mask"], load["mask"])))
        meant = list(mask) if is_offset and not self._axes.of(load.result) else []
        for bound in parts_of(self._conditions.live(load)):
            match forms.origin(bound.value, lane) if isinstance(bound, Literal) else None:
                case Value(op=Operation(ops.LE, [zero, index])), place if constant(zero) == 0:
                    form = forms.of(index, place)
                    if form.constant < 0 and all(factor > 0 for factor in form.terms.values()):
                        meant += [bound, *(x for x in mask if self._follows(x, lane, form))]
        return meant

    def _follows(self, condition: Condition, lane: Lane, given: Linear) -> bool:
        """Whether it holds wherever `given` is at least 0."""
        if not (isinstance(condition, Literal) and condition.is_true):
            return False
        forms = self._forms
        slack: Linear | None
        match forms.origin(condition.value, lane):
            case Value(op=Operation(ops.NE, [x, y])), place if x.element.kind == "signed":
                slack = opposite(forms.of(y, place).plus(forms.of(x, place), -1))
            case _:
                slack = forms.slack(condition.value, lane)
        return slack is not None and forms.proves(slack, [given])

    def _summary(
        self, lanes: Presence, axis: int, direction: Direction, across: int | None = None
    ) -> Presence:
        """Of one value that stands for all lanes along `axis`.

        A trip is taken to hold some data, which spares it a search. But a bound that also runs
        along the axis `across`, as that of pooling windows does, can leave a whole row without.
        """
        if lanes is NOTHING:
            return lanes

        def is_exact(bound: Value) -> bool:
            if direction.trip is None:
                return direction.axis is not None
            return across is not None and self._axes.runs_along(bound, across)

        unnamed = self._conditions.anywhere(lanes.unnamed, axis, lambda _: False)
        return Presence(unnamed, self._conditions.anywhere(lanes.data, axis, is_exact), lanes.reads)

    def _is_partial_result(self, reduction: Operation) -> bool:
        """As in `total += sum(v, 1)`, where a row without data changes nothing."""
        users = (user for result in reduction.results for user in self._graph.users[result])
        return all(user.kind is ops.combining_op(reduction) for user in users)

    def _chosen(self, condition: Value, yes: Value, no: Value, direction: Direction) -> Presence:
        """A lane that is given a constant, on a condition without padding, has been named."""
        test, then, otherwise = (self.of(value, direction) for value in (condition, yes, no))
        whole, holds = joined(test, then, otherwise), self._conditions.of(condition)
        is_picked = bool(self._picks.axes(condition) & {direction.axis})
        first, second = False if is_picked else then.unnamed, otherwise.unnamed

        def choice(x: Condition, y: Condition) -> Condition:
            return x if x == y else some(every(holds, x), every(negated(holds), y))

        is_between_reads = (
            test is NOTHING and then.data is not False and otherwise.data is not False
        )
        data = choice(then.data, otherwise.data) if is_between_reads else whole.data
        return Presence(some(test.unnamed, choice(first, second)), data, whole.reads)

    def _logical(self, op: Operation, direction: Direction) -> Presence:
        """Where `i < N` is false, `i < N and x[i] > 0` owes nothing to padding."""
        whole = joined(*(self.of(arg, direction) for arg in op.args))
        guards = [self._conditions.of(x) for x in op.args if self.of(x, direction).unnamed is False]
        undecided = guards if op.kind is ops.AND else map(negated, guards)
        return Presence(every(whole.unnamed, *undecided), whole.data, whole.reads)

    def _picked(self, written: Operation, op: Operation, direction: Direction) -> Presence:
        """Of a slice or a gather, which may be `written` as a reduction.

        A loop that moves along a tile meets its absent lanes.
        """
        (tile, *index), axis = op.args, op.attrs["axis"]
        views = [direction]
        if direction.trip and self.movement.picks_anew(written, direction.trip):
            views.append(direction._replace(axis=axis, trip=None))
        lanes = either(self.of(tile, view) for view in views)
        picked = lanes.changed(lambda condition: self._conditions.moved(condition, op))
        is_tile = self._axes.runs_along(op.result, axis)
        return either([picked, *(self.of(x, direction) for x in index if is_tile)])

    def _concatenated(self, op: Operation, direction: Direction) -> Presence:
        conditions, tiles = self._conditions, [self._part(op, x, direction) for x in op.args]

        def moved(lanes: list[Condition]) -> Condition:
            if all(each is lanes[0] and isinstance(each, bool) for each in lanes):
                return lanes[0]
            args = [conditions.value(c, x.shape) for c, x in zip(lanes, op.args, strict=True)]
            return Literal(conditions.draft.emit(op.kind, *args, **op.attrs))

        unnamed, data = moved([t.unnamed for t in tiles]), moved([t.data for t in tiles])
        return Presence(unnamed, data, joined(*tiles).reads)

    def _part(self, op: Operation, tile: Value, direction: Direction) -> Presence:
        """In `join(a, b)` the reads of `a` do not run along the new axis, yet make a lane of it."""
        axis = direction.axis
        if axis != (along := op.attrs["axis"]) or self._axes.runs_along(tile, along):
            return self.of(tile, direction)
        others = self._axes.of(tile) or (None,)
        return either(self.of(tile, direction._replace(axis=other)) for other in others)

    def _sorted(self, sort: Sort, direction: Direction) -> Presence:
        """Absent lanes come last."""
        (keys,), axis = sort.entry.args, sort.axis
        lanes, b = self.of(keys, direction), self._conditions.draft
        if direction.axis != axis or direction.trip or lanes.absent is False:
            return self._summary(lanes, axis, direction)
        present = b.cast(self._conditions.value(negated(lanes.absent), keys.shape), I32)
        (count,) = b.op(ops.REDUCE, [present], [b.combiner(ops.ADD, I32)], axis=axis)
        count = b.reshape(count, with_size(keys.shape, axis, 1))
        is_early = b.apply(ops.LT, b.lane_index(sort.result.shape, axis), count)
        return Presence(True, Literal(is_early), lanes.reads)

    @memoized
    def _carried(self, carry: Carry, direction: Direction) -> tuple[Presence, Presence]:
        """Within the loop, and after it."""
        assumed = dict(direction.assumed).get(carry.param)
        if assumed or len(direction.assumed) == _OPEN_CARRIES:
            return assumed or DATA, assumed or DATA
        graph, conditions, trip = self._graph, self._conditions, self._graph.trip(carry.loop)

        def following(presence: Presence) -> Presence:
            assumed = (*direction.assumed, (carry.param, presence))
            return self.of(carry.following, direction._replace(assumed=assumed))

        def in_some_trip(condition: Condition) -> Condition:
            return mapped(condition, lambda x: graph.varies(x.value, trip) or x)

        first, step = self.of(carry.first, direction), following(NOTHING)
        is_replaced = step.reads and carry.param not in reachable([carry.following], graph.sources)
        if first.absent is False or (in_some_trip(step.data) is step.data and not is_replaced):
            return (joined(first, step.changed(in_some_trip)),) * 2
        # It starts with padding and then reads more, so the loop must carry where it has data.
        loop, (body,), shape = carry.loop, carry.loop.regions, carry.param.shape
        param, result, within = self._flag(carry, direction, first.reads | step.reads)
        data = conditions.value(following(within).data, shape)

        def carry_flag() -> None:
            del conditions.promised[param], conditions.promised[result]
            start = conditions.value(negated(first.absent), shape)
            loop.args.append(conditions.place(start, graph.blocks[loop], loop))
            body.params.append(param)
            body.results.append(param)
            loop.results, place = [*loop.results, result], len(body.results) - 1
            body.results[place] = conditions.place(data, body, None)

        conditions.promised.update({param: carry_flag, result: carry_flag})
        return within, Presence(True, Literal(result), within.reads)

    @memoized
    def _flag(
        self, carry: Carry, direction: Direction, reads: frozenset[Operation]
    ) -> tuple[Value, Value, Presence]:
        param, result = (Value(Type(BOOL, carry.param.shape), op) for op in (None, carry.loop))
        blocks = self._graph.blocks
        blocks[param], blocks[result] = blocks[carry.param], blocks[carry.loop]
        return param, result, Presence(True, Literal(param), reads)
