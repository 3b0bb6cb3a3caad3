"""Turns a store inside out: from where each value goes, to what each element gets.

`y[i + j] += a[i] * b[j]` gives `y[t]` the sum of `a[t - j] * b[j]` over j, which needs no atomics.
The same inlines a local array.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tilery.declared.affine import affine
from tilery.declared.graph import (
    TRUE,
    ZERO,
    Apply,
    Axis,
    Const,
    Loop,
    Node,
    Range,
    Reduce,
    Store,
    all_of,
    apply,
    axes_of,
    const,
    is_within,
    substituted,
    walk,
)
from tilery.declared.solving import in_phase, solution
from tilery.scheduling.domain import Domain
from tilery.scheduling.nodes import masked, plus, times

_MOST_PHASES = 9


class Gathered(NamedTuple):
    #: For a store that adds, the sum of its terms for the element, which may be none.
    value: Node
    #: Whether a store that does not add reaches the element.
    is_reached: Node


def gathered(store: Store, element: Sequence[Node], domain: Domain) -> Gathered | None:
    """What a store gives an element, if its indices can be solved for axes."""
    is_renaming = all(isinstance(x, Axis) for x in (*store.indices, *element))
    is_renaming &= len({*element}) == len({*store.indices}) == len(element)
    # A loop's axes can only be renamed, and a `while` might not end outside its ranges.
    loops = (node for node in walk([store]) if isinstance(node, Loop))
    if store.loops or any(not (is_renaming and loop.bounds) for loop in loops):
        return None
    for place in range(len(store.ranges)):
        axis, start, stop = store.ranges[place]
        # The element's indices may use the same axes.
        store = substituted(store, {axis: domain.new(axis.name, start, stop).axis})
    indices, value, guard = store.indices, store.value, store.guard
    ranges = list(store.ranges)
    for place, target in enumerate(element):
        free = [each for each in ranges if each.axis in indices[place].axes]
        if not free:
            guard = all_of([guard, apply("==", indices[place], target)])
            continue
        if each := _unknown(indices[place], free, domain):
            phased, steps = in_phase(indices[place], each.axis, target, (*ranges,))
            ranges, (indices, value, guard) = [*phased], substituted((indices, value, guard), steps)
            (index, condition), more = solution(indices[place], each.axis, target), []
        elif block := _block(indices[place], target, free, domain):
            (each, index, within), condition = block, TRUE
            more = [within]
        else:
            return None
        axis, start, stop = each
        ranges = [*(each for each in ranges if each.axis is not axis), *more]
        guard = all_of([guard, condition, is_within(axis, start, stop)])
        indices, value, guard, rest = substituted(
            (indices, value, guard, (*ranges,)), {axis: index}
        )
        ranges = list(rest)
    bound = [each.axis for each in ranges]
    if any(not axes_of(each[1:]).isdisjoint(bound[place:]) for place, each in enumerate(ranges)):
        return None
    if not store.adds:
        return None if ranges else Gathered(value, guard)
    if ranges:
        return Gathered(Reduce("sum", (value,), (*ranges,), guard), guard)
    return Gathered(masked(value, guard, const(0, value.dtype)), guard)


def summed_first(store: Store, frozen: Collection[Axis]) -> Store:
    """A scatter that adds once for all the terms along the axes that its indices lack."""
    kept: list[Range] = []
    for each in reversed(store.ranges):
        if each.axis in frozen or each.axis in axes_of([store.indices, *(x[1:] for x in kept)]):
            kept.insert(0, each)
    if not (summed := tuple(each for each in store.ranges if each not in kept)):
        return store
    value = Reduce("sum", (store.value,), summed, store.guard)
    return store._replace(value=value, ranges=(*kept,), guard=TRUE)


def phases(store: Store, domain: Domain) -> list[int]:
    """For each index such as `2 * i + d`, its step. Each phase of that takes other values of d."""
    found = []
    for index in store.indices:
        each = _unknown(index, [x for x in store.ranges if x.axis in index.axes], domain)
        found.append(abs(affine(index).terms[each.axis]) if each and len(index.axes) > 1 else 1)
    return found if math.prod(found) <= _MOST_PHASES else [1] * len(found)


def _is_usable(index: Node, each: Range) -> bool:
    return not (index.is_loaded or each.start.is_loaded or each.stop.is_loaded)


def _unknown(index: Node, free: Sequence[Range], domain: Domain) -> Range | None:
    """The axis to solve for. The others are summed over, so it is the longest."""
    usable = (x for x in free if _is_usable(index, x) and affine(index).slope(x.axis))
    return max(usable, key=lambda each: domain.extent(each.axis), default=None)


def _block(
    index: Node, target: Node, free: Sequence[Range], domain: Domain
) -> tuple[Range, Node, Range] | None:
    """For `i // 4`: the range of i, its values, and the new axis that those run along."""
    form = affine(index)
    match [*form.terms.items()], [each for each in free if _is_usable(index, each)]:
        case [(Apply(_, "//", (Axis() as axis, Const(_, divisor))), 1)], [each] if divisor > 0:
            within = domain.new(f"{axis.name}_within", ZERO, const(divisor))
            first = times(plus(target, -form.constant), int(divisor))
            return each, plus(first, within.axis), within
    return None
