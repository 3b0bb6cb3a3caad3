"""Which elements stores reach: whether they cover an array, meet, or spoil what is read later."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

from tilery.declared.affine import affine
from tilery.declared.graph import (
    ONE,
    TRUE,
    ZERO,
    Apply,
    Array,
    Axis,
    Node,
    Range,
    Read,
    Store,
    axes_of,
    const,
    substituted,
    walk,
)
from tilery.scheduling.domain import Domain
from tilery.scheduling.memory import Memory
from tilery.scheduling.nodes import minus, plus, times
from tilery.scheduling.stage import Stage, Write, stores_of


def covers(array: Array, stores: Sequence[Store], domain: Domain) -> bool:
    """Whether every element is surely stored, before anything is added to it."""
    plain = list(itertools.takewhile(lambda store: not store.adds, stores))
    for place in reversed(range(len(array.shape))):
        plain += _joined(plain, place)
        plain += _chained(plain, place, array.shape[place], domain)
    return any(_is_whole(array, store, domain) for store in plain)


def _with_index(store: Store, place: int, index: Node) -> tuple[Node, ...]:
    return (*store.indices[:place], index, *store.indices[place + 1 :])


def _joined(stores: Sequence[Store], place: int) -> list[Store]:
    """One store with a further axis for each run such as `y[2 * i]` and `y[2 * i + 1]`."""
    runs: defaultdict[Store, set[int]] = defaultdict(set)
    for store in stores:
        form = affine(store.indices[place])
        indices = _with_index(store, place, (form - form.constant).node)
        runs[store._replace(indices=indices, value=ZERO, span=stores[0].span)].add(form.constant)
    joined, step = [], Axis("", place)
    for store, shifts in runs.items():
        if len(shifts) == max(shifts) + 1 - min(shifts):
            run = Range(step, const(min(shifts)), const(max(shifts) + 1))
            indices = _with_index(store, place, plus(store.indices[place], step))
            joined.append(store._replace(indices=indices, ranges=(*store.ranges, run)))
    return joined


def _chained(stores: Sequence[Store], place: int, size: Node, domain: Domain) -> list[Store]:
    """One store for those that each take a stretch of an axis, if they leave no gap in it."""
    runs: defaultdict[Store, list[tuple[Node, Node]]] = defaultdict(list)
    whole = Range(Axis("", -1 - place), ZERO, size)
    for store in stores if stores[1:] else ():
        index, ranges = store.indices[place], _ranges_of(store)
        own = [each for each in ranges or () if each.axis in index.axes]
        if ranges is None or own[1:] or len(own) != len(index.axes):
            continue
        ends = [index, index]
        for axis, start, stop in own:
            ends = [substituted(index, {axis: x}) for x in (start, plus(stop, -1))]
            ends = ends[:: affine(index).slope(axis) or 1]
        indices = _with_index(store, place, whole.axis)
        others = (*(each for each in ranges if each not in own), whole)
        is_dense = all(affine(index).slope(each.axis) in (1, -1) for each in own)
        if is_dense and not axes_of(ends) and index.axes.isdisjoint(axes_of([indices, others])):
            key = Store(indices, ZERO, others, store.guard, False, (), stores[0].span)
            runs[key].append((ends[0], plus(ends[1], 1)))

    def reaches(stretches: Sequence[tuple[Node, Node]]) -> bool:
        """Whether they lead from 0 to the size, each starting no later than another stops."""
        stops = set[Node]()
        for _ in stretches:
            known = [ZERO, *stops]
            stops |= {y for x, y in stretches if any(domain.proves(x, stop) for stop in known)}
        return any(_holds(size, y, domain) for _, y in stretches if y in stops)

    return [store for store, stretches in runs.items() if stretches[1:] and reaches(stretches)]


def _ranges_of(store: Store) -> list[Range] | None:
    """With those of its loops' indices, if they count in ones."""
    ranges = list(store.ranges)
    for loop in store.loops:
        if not loop.bounds or (step := affine(loop.bounds[2]).number) not in (1, -1):
            return None
        start, stop = (
            loop.bounds[:2] if step == 1 else (plus(loop.bounds[1], 1), plus(loop.bounds[0], 1))
        )
        ranges.append(Range(loop.index, start, stop))
    return ranges


def _holds(low: Node, high: Node, domain: Domain) -> bool:
    return domain.proves(low, high) or domain.facts.is_at_most(minus(low, high), 0)


def _is_whole(array: Array, store: Store, domain: Domain) -> bool:
    if (found := _ranges_of(store)) is None:
        return False
    ranges = {each.axis: each for each in found}
    for index, size in zip(store.indices, array.shape, strict=True):
        if not (index.axes <= ranges.keys() and _spans(index, size, ranges, domain)):
            return False
        ranges = {axis: each for axis, each in ranges.items() if axis not in index.axes}
    return not ranges and store.guard is TRUE


def _spans(index: Node, size: Node, ranges: Mapping[Axis, Range], domain: Domain) -> bool:
    """Whether an index takes every place, as `N - 1 - i` and `g * K + k` may."""

    holds = partial(_holds, domain=domain)
    digits, low = [], index
    for axis, start, stop in (each for each in ranges.values() if each.axis in index.axes):
        if start.axes or stop.axes or not (step := _step(index, axis)):
            return False
        is_falling = (affine(step).number or 0) < 0
        low = substituted(low, {axis: plus(stop, -1) if is_falling else start})
        digits.append((times(step, -1) if is_falling else step, minus(stop, start)))
    reach: Node = ONE
    for step, count in sorted(digits, key=lambda digit: domain.facts.about(digit[0]) or 0):
        if not (holds(ZERO, step) and holds(step, reach)):
            return False
        reach = plus(reach, times(step, plus(count, -1)))
    is_there = [step for step, _ in digits] == [ONE] or all(
        holds(ONE, count) for _, count in digits
    )
    return is_there and holds(low, ZERO) and holds(size, plus(low, reach))


def _step(index: Node, axis: Axis) -> Node | None:
    """What an index gains with each step of an axis, if that is the same everywhere."""
    total: Node = ZERO
    for term, factor in affine(index).terms.items():
        match term:
            case Apply(_, "*", (x, y)) if axis in (x, y) and not (x if y is axis else y).axes:
                total = plus(total, times(x if y is axis else y, factor))
            case _ if axis in term.axes:
                if term is not axis:
                    return None
                total = plus(total, factor)
    return total


def are_apart(one: Write, other: Write, memory: Memory, domain: Domain) -> bool:
    """Whether they surely reach different elements."""
    if memory.base(one.array) is not memory.base(other.array) or one.message or other.message:
        return True
    # Views of an array hide what its own indices show.
    first, second = one.origin, other.origin
    if first and second and (first is second or are_apart(first, second, memory, domain)):
        return True
    pairs = zip(one.store.indices, other.store.indices, strict=False)
    return one.array is other.array and any(
        _differ(x, y) or _is_below(x, y, domain) or _is_below(y, x, domain) for x, y in pairs
    )


def _is_below(x: Node, y: Node, domain: Domain) -> bool:
    most, least = domain.extreme(x, 1), domain.extreme(y, -1)
    return bool(most and least and domain.proves(most, least, 1))


def _differ(x: Node, y: Node) -> bool:
    """By the greatest common divisor of what varies in either."""
    forms = affine(x), affine(y)
    moving = [n for form in forms for term, n in form.terms.items() if term.axes]
    rest = forms[0] - forms[1]
    divisor = math.gcd(*moving, *(n for term, n in rest.terms.items() if not term.axes))
    return bool(rest.constant % divisor if divisor else rest.constant)


def is_read_too_late(array: Array, stages: Sequence[Stage], memory: Memory) -> bool:
    """Whether a read of an `inout` array might see what the kernel has stored."""
    is_written = False
    for writes, _ in stages:
        nodes = list(walk(stores_of(writes)))
        reads = [x for x in nodes if isinstance(x, Read) and memory.base(x.array) is array]
        own = [w for w in writes if w.array.name == array.name and w.message is None]
        if reads and (is_written or (own and not _reads_in_step(reads, own, writes, nodes))):
            return True
        is_written |= bool(own)
    return False


def _reads_in_step(
    reads: Sequence[Read], own: Sequence[Write], writes: Sequence[Write], nodes: Sequence[Node]
) -> bool:
    """Whether each element is read only by the lane that then stores it."""
    ranges = writes[0].store.ranges
    if any(write.store.ranges != ranges or write.store.loops for write in writes):
        return False
    axes = {each.axis for each in ranges}
    for store in stores_of(own):
        plain = [x for x in store.indices if len(x.axes) == 1 and affine(x).slope(*x.axes)]
        if (
            store.adds
            or {a for x in plain for a in x.axes} != axes
            or any(x.is_loaded for x in store.indices)
        ):
            return False
    places = {(len(write.array.shape), write.store.indices) for write in own}
    rebound = {x for node in nodes if not axes.isdisjoint(node.binds) for x in walk(node.children)}
    return all((len(x.indices), x.indices) in places and x not in rebound for x in reads)
