"""Takes the bounds of ranges apart, and adds conditions to them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilery.declared.affine import affine, slack
from tilery.declared.building.integers import length
from tilery.declared.graph import Apply, Node, Range, all_of, apply, conjuncts, const


def choices(bound: Node, function: str) -> list[Node]:
    """The values of which a bound is the `minimum` or the `maximum`."""
    form = affine(bound)
    for term, factor in form.terms.items():
        if isinstance(term, Apply) and term.function == function and factor == 1:
            parts = ((form.without(term) + affine(x)).node for x in term.arguments)
            return [each for part in parts for each in choices(part, function)]
    return [bound]


def tightened(
    ranges: Sequence[Range], guard: Node, shortest: int = 0, steepest: float = math.inf
) -> tuple[list[Range], Node]:
    """Each affine inequality becomes a bound of the last of its axes."""
    new, rest = list(ranges), []
    for test in conjuncts(guard):
        places = [place for place, each in enumerate(ranges) if each.axis in test.axes]
        if not places or (form := slack(test)) is None:
            rest.append(test)
            continue
        axis, start, stop = new[places[-1]]
        slope, width = form.slope(axis), length(*ranges[places[-1]][1:]).number
        if not slope or abs(slope) > steepest or (width is not None and width < shortest):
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
