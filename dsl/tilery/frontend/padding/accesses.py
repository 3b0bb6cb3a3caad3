"""Switches off the absent lanes of reads and writes.

An absent index is outside every array. An element that several lanes, trips or programs write is an
accumulator, which an absent lane leaves as it was.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from itertools import product

from tilery.frontend.padding.accumulators import lane_sources, with_centres
from tilery.frontend.padding.conditions import Condition, every, negated, some
from tilery.frontend.padding.graph import Trip, addresses_of, array_of, indexed, memoized
from tilery.frontend.padding.harmless import ACCUMULATOR, Case
from tilery.frontend.padding.masker import Masker
from tilery.frontend.padding.presence import Direction, Presence, joined
from tilery_compiler.graphs import reachable
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Operation, Value

_UPDATES = {op.name: op for op in (ops.ADD, ops.MIN, ops.MAX, ops.AND, ops.OR, ops.XOR)}


def mask_indices(masker: Masker, op: Operation) -> None:
    if masker.padded.isdisjoint(addresses_of(op)):
        return
    indices, off = masker.conditions.addresses(op), list[Condition]()
    picked = masker.picks.axes(op["mask"])
    for presence in masker.in_any_direction(indices, Direction(is_index=True), *picked):
        absent = masker.absent(presence, indices[0])
        if not (
            masker.is_impossible(_still_on(masker, op, absent, off), indices[0].shape)
            or (op.kind in ops.READERS and masker.is_unobserved(op.result, absent))
        ):
            off.append(absent)
    _switch_off(masker, op, off)


def _still_on(masker: Masker, op: Operation, absent: Condition, off: list[Condition]) -> Condition:
    on = every(absent, masker.conditions.live(op), *map(negated, off))
    return masker.prover.simplified(on, masker.forms.lane(op["mask"].shape))


def _switch_off(masker: Masker, op: Operation, off: list[Condition]) -> None:
    if off:
        on = masker.conditions.value(negated(some(*off)))
        masker.set_operand(op, 1, masker.conditions.draft.apply(ops.AND, op["mask"], on))


class Writes:
    """Make it before any value is masked."""

    def __init__(self, masker: Masker) -> None:
        self._masker, self._graph = masker, masker.graph
        self._movement = masker.presences.movement
        self._unrolled: defaultdict[Operation, list[Trip]] = defaultdict(list)
        for made in (made for trips in masker.notes.trips for made in trips):
            trip = Trip(frozenset(made))
            for op in (op for op in made if op.kind in ops.WRITERS):
                self._unrolled[op].append(trip)
        self._programs = self._graph.programs()
        stores = (op for op in self._graph.ops if op.kind in (ops.WRITE, ops.STORE))
        #: For each write that updates its elements, the reads of what they held.
        self._old: dict[Operation, frozenset[Value]] = {}
        alike = defaultdict[Hashable, list[Operation]](list)
        for write in stores:
            sources = lane_sources(masker, [write["values"]], self._graph.ops)
            reads = {x.op for x in sources if x.op and x.op.kind in ops.READERS}
            if own := {op for op in reads if self._elements(op) == self._elements(write)}:
                self._old[write] = frozenset(op.result for op in own)
                update, arrays = write["values"].op, frozenset(map(array_of, reads - own))
                alike[self._elements(write), update and update.kind, arrays].append(write)
        #: Those that repeat one update, as the trips of a loop would.
        self._repeated = {write for group in alike.values() if group[1:] for write in group}

    @memoized
    def _elements(self, access: Operation) -> Hashable:
        """Equal for accesses whose lanes surely reach the same elements."""
        masker, op = self._masker, indexed(access)
        lane = masker.forms.lane(shape := op["mask"].shape)
        array = ops.declaration_of(op) if op.kind in ops.INDEXED else None
        return array, shape, *(masker.forms.of(x, lane) for x in masker.conditions.addresses(op))

    def _guards(self, write: Operation) -> dict[Value, bool]:
        """The conditions of the `if`s around it, each with what it is there."""
        branches = ((op, block) for op, block in self._graph.around(write) if op.kind is ops.IF)
        return {op.args[0]: block is op.regions[0] for op, block in branches}

    def _trips(self, write: Operation) -> list[Trip]:
        loops = (op for op, _ in self._graph.around(write) if op.kind in ops.LOOPS)
        return [*map(self._graph.trip, loops), *self._unrolled[write], *self._programs]

    def _ends_loop(self, write: Operation, guards: Collection[Value]) -> bool:
        """As in `if x[s] == 0 { y[0] = s; break }`, which says where the loop stopped."""
        loops = (op for op, _ in self._graph.around(write) if op.kind is ops.WHILE)
        steering = reachable((op.regions[0].results[0] for op in loops), self._graph.sources)
        return not steering.isdisjoint(guards)

    def mask(self, write: Operation) -> None:
        masker, values, old = self._masker, write["values"], self._old.get(write, frozenset())
        guards, update = self._guards(write), _UPDATES.get(write.attrs.get("update", ""))
        tests = [x for x in (write["mask"], *guards) if masker.unmasked.get(x, x) in masker.padded]
        tests = [] if self._ends_loop(write, tests) else tests
        is_update = bool(old or update) and values in masker.padded
        if not (tests or is_update):
            return
        lane, of = masker.forms.lane(values.shape), masker.conditions.of
        taken = [of(x) if holds else negated(of(x)) for x, holds in guards.items()]

        def is_harmless(case: Case) -> bool:
            new = case.known(values, lane)
            if update is ops.ADD or new is ACCUMULATOR:
                return new is ACCUMULATOR or new.number == 0
            is_steered = any(case.known(x, lane).is_padded for x in tests)
            return bool(old) and not (new.is_padded or is_steered)

        off: list[Condition] = []
        for presence in self._presences(write, tests, is_update):
            absent = masker.absent(presence, values)
            on = _still_on(masker, write, every(absent, *taken), off)
            assumed = dict.fromkeys(old, ACCUMULATOR)
            if not masker.prover.shows(is_harmless, on, lane, presence.reads, assumed):
                off.append(absent)
        _switch_off(masker, write, off)

    def _presences(
        self, write: Operation, tests: list[Value], is_update: bool
    ) -> Iterator[Presence]:
        """In each direction in which its lanes may meet in one element."""
        masker, movement, values = self._masker, self._movement, write["values"]
        old, place, trips = self._old.get(write, frozenset()), indexed(write), self._trips(write)
        picked = masker.picks.axes(write["mask"])
        axes = [axis for axis in range(len(values.shape)) if axis not in picked]

        def presence_along(direction: Direction) -> Presence:
            """A test sees the zero of `x[i - 1]`, as an index does."""
            value = masker.presences.of(values, direction)
            tested = [masker.presences.of(x, direction._replace(is_index=True)) for x in tests]
            return joined(value if is_update else Presence(data=value.data), *tested)

        if write.kind is ops.ATOMIC and is_update:
            yield from masker.in_any_direction([values], Direction(), *picked)
        for along in axes if tests or old else ():
            presence = presence_along(Direction(along, accumulators=old))
            if presence.reads and (
                write in self._repeated
                or place["mask"].shape != values.shape
                or movement.is_apart(place, presence.reads, along, trips)
            ):
                yield presence
        for trip, axis in product(trips, axes if picked else [*axes, None]):
            presence = presence_along(Direction(axis, trip, accumulators=old))
            if presence.reads and movement.returns(place, presence.reads, trip):
                sources = lane_sources(masker, [values, *tests], trip.ops) - old
                yield with_centres(masker, presence, sources, trip)
