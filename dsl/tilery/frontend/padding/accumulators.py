"""An absent lane leaves a variable that a loop updates as it was, unless it only adds 0 to it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from tilery.frontend.padding.conditions import (
    Condition,
    Literal,
    every,
    negated,
    parts_of,
    some,
)
from tilery.frontend.padding.graph import Trip
from tilery.frontend.padding.harmless import ACCUMULATOR, Case
from tilery.frontend.padding.masker import Masker
from tilery.frontend.padding.presence import Direction, Presence, joined
from tilery_compiler.graphs import reachable
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Operation, Value

_LANEWISE = (ops.IF, *ops.READERS, *ops.LOOPS)


def accumulations(masker: Masker) -> defaultdict[Operation | None, list[tuple[Value, Value, Trip]]]:
    """By the op that gives a variable its new value in a trip: the old one, that, the trip."""
    graph, found = masker.graph, defaultdict(list)
    for loop in (op for op in graph.ops if op.kind in ops.LOOPS):
        trip = graph.trip(loop)
        ending = _ending(masker, loop, trip) if loop.kind is ops.WHILE else ()
        for _, param, following, _ in ops.carried(loop):
            if following in masker.padded and param not in ending:
                found[following.op].append((param, following, trip))
    for made, old, new in masker.notes.unrolled:
        if new in masker.padded:
            found[new.op].append((old, new, Trip(frozenset(made))))
    return found


def _ending(masker: Masker, loop: Operation, trip: Trip) -> set[Value]:
    """The variables that must move as they are written, for a `while` to end and say where."""
    again = loop.regions[0].results[0]
    steering = reachable([again], masker.graph.sources)
    # A counter ends the loop whatever its tiles hold.
    is_counted = any(
        isinstance(part, Literal)
        and part.value not in masker.padded
        and masker.graph.varies(part.value, trip)
        for part in parts_of(masker.conditions.of(again))
    )

    def is_set_on_leaving(value: Value) -> bool:
        match value.op:
            case Operation(ops.IF | ops.SELECT, [condition, *_]) if not value.shape:
                return condition in steering and condition in masker.padded
        return False

    return {
        param
        for _, param, following, _ in ops.carried(loop)
        if (param in steering and not (is_counted and param.shape)) or is_set_on_leaving(following)
    }


def mask_accumulation(masker: Masker, old: Value, new: Value, trip: Trip) -> None:
    if old not in (sources := lane_sources(masker, [new], trip.ops, old)):
        return
    lane = masker.forms.lane(new.shape)

    def goal(case: Case) -> bool:
        return not case.known(new, lane).is_padded

    harmful: list[Condition] = []
    direction = Direction(trip=trip, accumulators=frozenset([old]))
    for presence in masker.in_any_direction([new], direction):
        absent = masker.absent(with_centres(masker, presence, sources, trip), new)
        live = masker.prover.simplified(every(absent, *map(negated, harmful)), lane)
        if not masker.prover.shows(goal, live, lane, presence.reads, {old: ACCUMULATOR}):
            harmful.append(absent)
    if harmful:
        masker.keep(old, new, some(*harmful))


def lane_sources(
    masker: Masker,
    values: Sequence[Value],
    within: Collection[Operation],
    stop: Value | None = None,
) -> set[Value]:
    """What they are computed from in the same lane. Other ops are followed only `within`."""
    graph = masker.graph

    def sources(value: Value) -> list[Value]:
        if value is stop:
            return []
        value = masker.unmasked.get(value, value)
        if (op := graph.maker(value)) is None:
            return []
        if op.kind.elementwise or op.kind is ops.CALL:
            return graph.sources(value)
        if op not in within:
            return []
        return graph.sources(value) if op.kind in _LANEWISE else op.args[2:] * (op.kind is ops.DOT)

    return reachable(values, sources)


def with_centres(masker: Masker, presence: Presence, sources: set[Value], trip: Trip) -> Presence:
    """In `total += x[i + d] - centre`, the stencil's centre is data in every trip."""
    movement, made = masker.presences.movement, [value.op for value in sources if value.op]
    shifted = {op.result.shape for op in made if op.kind is ops.GATHER}

    def is_centre(load: Operation) -> bool:
        if load in presence.reads and load.result.shape in shifted:  # As in `v[i + d] - v`.
            return True
        return any(movement.is_centre(load, x, trip) for x in presence.reads)

    fixed = [op for op in made if op.kind in ops.READERS and not movement.moves(op, trip)]
    centres = sorted(filter(is_centre, fixed), key=masker.graph.ops.__getitem__)
    return joined(presence, *(Presence(data=masker.conditions.live(op)) for op in centres))
