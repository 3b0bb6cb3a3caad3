"""Moves ragged bounds into a guard, where they serve either of their axes, and back again."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from tilery.declared.affine import affine, slack
from tilery.declared.building.integers import length
from tilery.declared.derivative.space import Space
from tilery.declared.graph import Apply, Axis, Node, Range, all_of, apply, conjuncts, const

#: An axis of up to so many indices is quicker with a mask than with ragged bounds.
SHORT = 16


def choices(bound: Node, function: str) -> list[Node]:
    """The values of which a bound is the `minimum` or the `maximum`."""
    form = affine(bound)
    for term, factor in form.terms.items():
        if isinstance(term, Apply) and term.function == function and factor == 1:
            parts = ((form.without(term) + affine(x)).node for x in term.arguments)
            return [each for part in parts for each in choices(part, function)]
    return [bound]


def hull(space: Space, start: Node, stop: Node) -> tuple[Node, Node] | None:
    """Bounds without axes that hold these, if these are affine."""

    def outer(bound: Node, function: str, sign: int) -> Node | None:
        parts = choices(bound, function)
        ends = [end for x in parts if (end := space.extreme(x, sign)) is not None]
        if len(ends) < len(parts):
            return None
        ends = [x for x in parts if not x.axes] or ends
        return reduce(lambda x, y: space.folded(apply(function, x, y)), ends)

    low, high = outer(start, "maximum", -1), outer(stop, "minimum", 1)
    return None if low is None or high is None else (low, high)


def as_tests(axis: Axis, start: Node, stop: Node) -> list[Node]:
    lows = (apply("<=", x, axis) for x in choices(start, "maximum"))
    return [*lows, *(apply("<", axis, x) for x in choices(stop, "minimum"))]


def tightened(ranges: Sequence[Range], guard: Node, shortest: int = 0) -> tuple[list[Range], Node]:
    """Each affine inequality becomes a bound of the last of its axes."""
    new, rest = list(ranges), []
    for test in conjuncts(guard):
        places = [place for place, each in enumerate(ranges) if each.axis in test.axes]
        if not places or (form := slack(test)) is None:
            rest.append(test)
            continue
        axis, start, stop = new[places[-1]]
        slope, width = form.slope(axis), length(*ranges[places[-1]][1:]).number
        if not slope or (width is not None and width < shortest):
            rest.append(test)
            continue
        # With the rest r, `slope * axis + r >= 0` bounds the axis by r // |slope|.
        room = form.without(axis)
        if abs(slope) > 1:
            room = affine(apply("//", room.node, const(abs(slope))))
        if slope > 0:
            start = apply("maximum", start, (room * -1).node)
        else:
            stop = apply("minimum", stop, (room + 1).node)
        new[places[-1]] = Range(axis, start, stop)
    return new, all_of(rest)
