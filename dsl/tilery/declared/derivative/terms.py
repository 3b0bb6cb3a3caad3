"""Adjoints: values that count only where a guard holds, and their sums.

Ragged bounds and `where` go into the guard, which is why an untaken branch's NaN does not spread.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from tilery.declared.derivative.algebra import (
    both,
    either,
    factors,
    masked,
    negative,
    number,
    plus,
    product,
    times,
)
from tilery.declared.derivative.space import Space
from tilery.declared.graph import TRUE, Axes, Node, Range, Reduce, all_of, cast, conjuncts


class AdjointTerm(NamedTuple):
    """A part of an adjoint, with one value for each tuple of `axes`, ancestors included.

    Where the guard fails the value may be anything. So an untaken branch's NaN never counts.
    """

    value: Node
    guard: Node
    axes: Axes

    def of(self, value: Node, *tests: Node) -> AdjointTerm:
        return AdjointTerm(value, both(self.guard, *tests), self.axes)

    @property
    def masked(self) -> Node:
        return masked(self.value, self.guard)


def summed(space: Space, term: AdjointTerm, axes: Axes) -> AdjointTerm:
    """Over all of its axes but these."""
    if not (gone := term.axes - axes):
        return term
    ranges, tests = space.ordered(gone), conjuncts(term.guard)
    inner = all_of(test for test in tests if test.axes & gone)
    outer = [test for test in tests if not test.axes & gone]
    if inner is not TRUE:
        outer.append(Reduce("any", (TRUE,), ranges, inner))
    return AdjointTerm(total(space, term.value, ranges, inner), all_of(outer), term.axes - gone)


def total(space: Space, value: Node, ranges: Sequence[Range], guard: Node = TRUE) -> Node:
    """A sum, with the factors that do not vary along it taken out."""
    bound = {each.axis for each in ranges}
    parts, minus = factors(value), number(-1, value)
    if parts.count(minus) % 2 and len(parts) > 1:
        return negative(total(space, product(x for x in parts if x is not minus), ranges, guard))
    inside = [x for x in parts if x.axes & bound]
    if guard is not TRUE or len(inside) == len(parts):
        return Reduce("sum", (value,), (*ranges,), guard)
    outside = product(x for x in parts if not x.axes & bound)
    if inside or not space.is_box(bound):
        terms = product(inside or [number(1, value)])
        return times(outside, Reduce("sum", (terms,), (*ranges,), guard))
    return product([outside, *(cast(space.extent(each.axis), value.dtype) for each in ranges)])


def merged(space: Space, terms: Sequence[AdjointTerm], axes: Axes) -> AdjointTerm:
    """Their sum, as one term over `axes`. It keeps the conditions that all of them have."""
    terms = [summed(space, term, axes) for term in terms]
    guards = [conjuncts(term.guard) for term in terms]
    shared = [test for test in guards[0] if all(test in other for other in guards)]
    own = [all_of(test for test in guard if test not in shared) for guard in guards]
    values = (masked(term.value, guard) for term, guard in zip(terms, own, strict=True))
    return AdjointTerm(reduce(plus, values), both(*shared, either(own)), axes)
