"""Keeps padding that nobody named out of results.

A lane is *absent* if a read without `else` went into it, and all reads that did were outside their
arrays or masked off. Only the reads that vary in the direction in question count: along the axis
that is reduced, or from trip to trip. Arithmetic and stores see 0 there, as ever. But

- reductions, scans and products skip absent lanes, and sorts put them last;
- an absent lane leaves an accumulator as it was, unless it only adds 0 to it;
- an absent index is outside every array, and an absent operand switches its atomic off.

Nothing is refused. `presence` finds the absent lanes, and this module masks them, unless `harmless`
proves that they change nothing.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce

from tilery.frontend.padding.axes import Axes
from tilery.frontend.padding.conditions import (
    Condition,
    Conditions,
    Literal,
    every,
    negated,
    parts_of,
    some,
)
from tilery.frontend.padding.graph import DataFlow, Trip, addresses_of, yielded
from tilery.frontend.padding.harmless import ACCUMULATOR, Case, Prover, identity, is_zero_product
from tilery.frontend.padding.inequalities import LaneForm, replaced
from tilery.frontend.padding.presence import Direction, Presence, Presences, joined
from tilery.language.context import PaddingNotes, Sort
from tilery_compiler.graphs import reachable
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Function, Number, OpDef, Operation, Value
from tilery_compiler.ir.types import BOOL, Type

_ACCESSES = (*ops.READERS, *ops.WRITERS)
_LANEWISE = (ops.IF, *ops.READERS, *ops.LOOPS)
#: The most terms of a sum that are masked one by one.
_TERMS = 32
_UPDATES = {op.name: op for op in (ops.ADD, ops.MIN, ops.MAX, ops.AND, ops.OR, ops.XOR)}


def mask_padding(function: Function, notes: PaddingNotes) -> None:
    if notes.unnamed:
        _Masker(function, notes).run()


class _Masker:
    def __init__(self, function: Function, notes: PaddingNotes) -> None:
        self._notes, self._graph = notes, DataFlow(function)
        self._conditions = Conditions(self._graph, Axes(self._graph, notes))
        #: For each value that a mask has made, the one that it stands for.
        self._unmasked: dict[Value, Value] = {}
        self._prover = Prover(self._graph, self._conditions, notes.sorts, self._unmasked)
        self._forms = self._prover.forms
        self._presences = Presences(self._graph, self._conditions, self._forms, self._unmasked)
        self._padded = self._graph.after(op.result for op in notes.unnamed)

    def run(self) -> None:
        graph, sorts = self._graph, {sort.entry: sort for sort in self._notes.sorts}
        # Indices come first, since their masks tell which lanes later reads have.
        for op in graph.ops:
            if op.kind in _ACCESSES and not self._padded.isdisjoint(addresses_of(op)):
                self._mask_access(op, self._conditions.addresses(op), Direction(is_index=True))
        accumulations = self._accumulations()
        for op in _inner_first(graph.function.body.ops):
            if op in sorts:
                self._mask_sort(sorts[op])
            elif op.kind is ops.DOT:
                self._mask_product(op)
            elif op.kind is ops.ATOMIC and op.attrs["update"] in _UPDATES:
                if op["values"] in self._padded:
                    self._mask_access(op, [op["values"]], Direction(), _UPDATES[op.attrs["update"]])
            elif op.kind in (ops.REDUCE, ops.SCAN) and op not in self._notes.internal:
                self._mask_combination(op)
            for old, new, trip in accumulations[op]:
                self._mask_accumulation(old, new, trip)

    # What is shared

    def _absent(self, presence: Presence, value: Value) -> Condition:
        return self._prover.simplified(presence.absent, self._forms.lane(value.shape))

    def _in_any_direction(
        self, values: Sequence[Value], direction: Direction, *skipped: int
    ) -> list[Presence]:
        """Of the lanes of some tiles of one shape, taken together."""
        axes = [axis for axis in range(len(values[0].shape)) if axis not in skipped]
        directions = [direction._replace(axis=axis) for axis in axes] + [direction] * (not skipped)
        return [joined(*(self._presences.of(x, each) for x in values)) for each in directions]

    def _is_harmless(
        self, value: Value, presence: Presence, absent: Condition, kind: OpDef
    ) -> bool:
        """Whether combining the absent lanes of `value` by `kind` changes nothing."""
        lane, harmless = self._forms.lane(value.shape), [identity(kind, value.dtype)]
        if kind is ops.MAX and self._prover.is_natural(value):
            harmless.append(0)

        def goal(case: Case) -> bool:
            return (number := case.known(value, lane).number) is not None and number in harmless

        return self._prover.shows(goal, absent, lane, presence.reads)

    def _filled(self, value: Value, absent: Condition, fill: Number | Value) -> Value:
        """A draft of `value` with `fill` in its absent lanes."""
        b, present = self._conditions.draft, self._conditions.value(negated(absent), value.shape)
        other = fill if isinstance(fill, Value) else b.const(fill, value.dtype, value.shape)
        return b.emit(ops.SELECT, present, value, other)

    def _set_operand(self, op: Operation, place: int, draft: Value) -> None:
        if draft is not (old := op.args[place]):
            op.args[place] = self._conditions.place(draft, self._graph.blocks[op], op)
            self._unmasked[op.args[place]] = old

    def _is_unobserved(self, value: Value, absent: Condition) -> bool:
        """Whether those lanes go, through arithmetic alone, only to stores that drop them."""
        lane, users = self._forms.lane(value.shape), self._graph.users

        def results(each: Value) -> list[Value]:
            return [op.result for op in users[each] if op.kind.elementwise]

        def drops(op: Operation) -> bool:
            if op.kind not in (ops.STORE, ops.WRITE) or op["mask"].shape != value.shape:
                return op.kind.elementwise
            stored = every(absent, self._conditions.live(op))
            return self._prover.shows(lambda _: False, stored, lane)

        return all(drops(op) for each in reachable([value], results) for op in users[each])

    # Each kind of op

    def _mask_access(
        self,
        op: Operation,
        operands: Sequence[Value],
        direction: Direction,
        update: OpDef | None = None,
    ) -> None:
        conditions, operand = self._conditions, operands[0]
        mask, lane = conditions.live(op), self._forms.lane(operand.shape)
        present: list[Condition] = []
        picked = self._presences.picked_axes(op.args[1])
        for presence in self._in_any_direction(operands, direction, *picked):
            absent = self._absent(presence, operand)
            live = self._prover.simplified(every(absent, mask, *present), lane)
            if not (
                self._prover.shows(lambda _: False, live, lane)
                or (update is ops.ADD and self._is_harmless(operand, presence, live, update))
                or (op.kind in ops.READERS and self._is_unobserved(op.result, absent))
            ):
                present.append(negated(absent))
        if present:
            narrowed = conditions.draft.apply(
                ops.AND, op.args[1], conditions.value(every(*present))
            )
            self._set_operand(op, 1, narrowed)

    def _mask_combination(self, op: Operation) -> None:
        direction, kind = Direction(op.attrs["axis"]), _combining_op(op)
        if self._padded.isdisjoint(op.args):
            return
        if kind and identity(kind, op.args[0].dtype) is not None:
            self._set_operand(op, 0, self._without_absent(op.args[0], direction, kind))
            return
        presence = joined(*(self._presences.of(arg, direction) for arg in op.args))
        absent, lane = self._absent(presence, op.args[0]), self._forms.lane(op.args[0].shape)
        if self._prover.shows(lambda _: False, absent, lane):
            return
        if not (op.kind is ops.SCAN and self._is_idle_tail(op, absent)):
            self._combine_only_present(op, absent)

    def _without_absent(self, value: Value, direction: Direction, kind: OpDef) -> Value:
        """A draft. In `max(maximum(a, b))`, the lanes of `a` and `b` are each the reduction's."""
        if terms := self._terms(value, direction, kind):
            masked = [self._without_absent(term, direction, kind) for term in terms]
            b = self._conditions.draft
            return value if masked == terms else reduce(lambda x, y: b.emit(kind, x, y), masked)
        presence = self._presences.of(value, direction)
        absent, fill = self._absent(presence, value), identity(kind, value.dtype)
        if fill is None or self._is_harmless(value, presence, absent, kind):
            return value
        return self._filled(value, absent, fill or 0)

    def _terms(self, value: Value, direction: Direction, kind: OpDef) -> list[Value]:
        """Those that `kind` combines into `value`, if there are several and each is read."""
        terms: list[Value] = []
        pending = [value]
        while pending and len(terms) < _TERMS:
            op = (term := pending.pop()).op
            if op is not None and op.kind is kind:
                pending += op.args[::-1]
            else:
                terms.append(term)
        presences = (self._presences.of(term, direction) for term in terms)
        is_read = all(False not in (each.unnamed, each.data) for each in presences)
        return terms if len(terms) > 1 and is_read and not pending else []

    def _is_idle_tail(self, scan: Operation, absent: Condition) -> bool:
        """Whether the absent lanes come after all others, and nothing sees their results."""
        lane, axis = self._forms.lane(scan.args[0].shape), scan.attrs["axis"]
        if not isinstance(absent, Literal) or absent.is_true:
            return False
        here = self._forms.slack(absent.value, lane)
        further = self._forms.slack(
            absent.value, replaced(lane, axis, lane[axis].plus(LaneForm(1)))
        )
        is_tail = bool(here and further and self._forms.proves(here.plus(further, -1)))
        return is_tail and all(self._is_unobserved(result, absent) for result in scan.results)

    def _combine_only_present(self, op: Operation, absent: Condition) -> None:
        """A user's helper has no known identity, so each lane brings a flag."""
        (region,), count, shape = op.regions, len(op.args), op.args[0].shape
        flags = self._conditions.value(negated(absent), shape)
        op.args.append(self._conditions.place(flags, self._graph.blocks[op], op))
        self._unmasked[op.args[-1]] = op.args[0]
        left, right = region.params[:count], region.params[count:]
        has_left, has_right, b = Value(Type(BOOL)), Value(Type(BOOL)), Builder(region, op.span)
        region.params = [*left, has_left, *right, has_right]
        region.results = [
            b.emit(ops.SELECT, has_right, b.emit(ops.SELECT, has_left, both, y), x)
            for x, y, both in zip(left, right, region.results, strict=True)
        ]
        region.results.append(b.emit(ops.OR, has_left, has_right))
        op.results = [*op.results, Value(Type(BOOL, op.results[0].shape), op)]

    def _mask_sort(self, sort: Sort) -> None:
        (keys,) = sort.entry.args
        presence = self._presences.of(keys, Direction(sort.axis))
        absent, kind = self._absent(presence, keys), ops.MAX if sort.is_descending else ops.MIN
        if not self._is_harmless(keys, presence, absent, kind):
            is_nan_last = keys.dtype.is_float and not sort.is_descending
            fill = math.nan if is_nan_last else identity(kind, keys.dtype)
            self._set_operand(sort.entry, 0, self._filled(keys, absent, fill or 0))

    def _mask_product(self, dot: Operation) -> None:
        (a, b, _), rank, forms = dot.args, len(dot.result.shape), self._forms
        if self._padded.isdisjoint((a, b)):
            return
        lane, k = forms.lane(dot.result.shape), forms.place(dot, a.shape[-1])
        lanes = (*lane[:-1], k), (*lane[:-2], k, lane[-1])
        presences = [
            self._presences.of(x, Direction(rank - 1 - place)) for place, x in enumerate((a, b))
        ]
        absents = [self._absent(*pair) for pair in zip(presences, (a, b), strict=True)]

        def goal(case: Case) -> bool:
            return is_zero_product(*map(case.known, (a, b), lanes))

        reads = joined(*presences).reads
        if all(self._prover.shows(goal, *pair, reads) for pair in zip(absents, lanes, strict=True)):
            return
        for place, (x, presence, absent) in enumerate(zip((a, b), presences, absents, strict=True)):
            if not self._is_harmless(x, presence, absent, ops.ADD):
                self._set_operand(dot, place, self._filled(x, absent, 0))

    def _accumulations(self) -> defaultdict[Operation | None, list[tuple[Value, Value, Trip]]]:
        """By the op that gives a variable its new value in a trip: the old one, that, the trip."""
        graph, found = self._graph, defaultdict(list)
        for loop in (op for op in graph.ops if op.kind in ops.LOOPS):
            trip = graph.trip(loop)
            ending = self._ending(loop, trip) if loop.kind is ops.WHILE else ()
            for _, param, following, _ in ops.carried(loop):
                if following in self._padded and param not in ending:
                    found[following.op].append((param, following, trip))
        for made, old, new in self._notes.unrolled:
            if new in self._padded:
                found[new.op].append((old, new, Trip(frozenset(made), None)))
        return found

    def _ending(self, loop: Operation, trip: Trip) -> set[Value]:
        """The variables that must move as they are written, for a `while` to end and say where."""
        again = loop.regions[0].results[0]
        steering = reachable([again], self._graph.sources)
        # A counter ends the loop whatever its tiles hold.
        is_counted = any(
            isinstance(part, Literal)
            and part.value not in self._padded
            and self._graph.varies(part.value, trip)
            for part in parts_of(self._conditions.of(again))
        )

        def is_set_on_leaving(value: Value) -> bool:
            match value.op:
                case Operation(ops.IF | ops.SELECT, [condition, *_]) if not value.shape:
                    return condition in steering and condition in self._padded
            return False

        return {
            param
            for _, param, following, _ in ops.carried(loop)
            if (param in steering and not (is_counted and param.shape))
            or is_set_on_leaving(following)
        }

    def _mask_accumulation(self, old: Value, new: Value, trip: Trip) -> None:
        graph, lane = self._graph, self._forms.lane(new.shape)

        def in_same_lane(value: Value) -> list[Value]:
            if value is old:
                return []
            value = self._unmasked.get(value, value)
            if (op := graph.maker(value)) is None:
                return []
            if op.kind.elementwise or op.kind is ops.CALL:
                return graph.sources(value)
            if op not in trip.ops:
                return []
            return (
                graph.sources(value) if op.kind in _LANEWISE else op.args[2:] * (op.kind is ops.DOT)
            )

        if old not in (sources := reachable([new], in_same_lane)):
            return
        loads = (value.op for value in sources if value.op and value.op.kind in ops.READERS)
        movement = self._presences.movement
        fixed = [op for op in loads if not movement.moves(op, trip)]
        fixed.sort(key=graph.ops.__getitem__)

        def goal(case: Case) -> bool:
            return not case.known(new, lane).is_padded

        harmful: list[Condition] = []
        for presence in self._in_any_direction([new], Direction(trip=trip)):
            # In `total += x[i + d] - centre`, the stencil's centre is data in every trip.
            reads = presence.reads
            centres = (op for op in fixed if any(movement.is_centre(op, x, trip) for x in reads))
            outside = (negated(self._conditions.live(op)) for op in centres)
            absent = self._prover.simplified(every(presence.absent, *outside), lane)
            live = self._prover.simplified(every(absent, *map(negated, harmful)), lane)
            if not self._prover.shows(goal, live, lane, presence.reads, {old: ACCUMULATOR}):
                harmful.append(absent)
        if harmful:
            self._keep(old, new, some(*harmful))

    def _keep(self, old: Value, new: Value, absent: Condition) -> None:
        """Makes `new` the result of a choice between `old` and what it was."""
        graph, op = self._graph, new.op
        assert op is not None
        block, raw = graph.blocks[op], Value(new.type, op)
        op.results = [raw if result is new else result for result in op.results]
        graph.blocks[raw], following = block, block.ops[block.ops.index(op) + 1 :]
        draft = self._filled(raw, absent, old)
        chosen = self._conditions.place(draft, block, following[0] if following else None)
        assert chosen.op is not None
        new.op, chosen.op.results = chosen.op, [new]
        self._unmasked[new] = self._unmasked.get(new, raw)


def _inner_first(block: list[Operation]) -> list[Operation]:
    inner = ([*_inner_first([x for each in op.regions for x in each.ops]), op] for op in block)
    return [op for group in inner for op in group]


def _combining_op(op: Operation) -> OpDef | None:
    """Also where a helper does nothing but that."""
    (region,) = op.regions
    if len(op.args) != 1:
        return None
    (result,) = region.results
    while result.op is not None and result.op.kind is ops.CALL:
        (result,) = yielded(result)
    inner = result.op
    return inner.kind if inner and inner.args in (region.params, region.params[::-1]) else None
