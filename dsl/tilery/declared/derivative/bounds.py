"""Moves ragged bounds into a guard, where they serve either of their axes."""

from __future__ import annotations

from functools import reduce

from tilery.declared.derivative.space import Space
from tilery.declared.graph import Axis, Node, apply
from tilery.declared.ranges import choices

#: An axis of up to so many indices is quicker with a mask than with ragged bounds.
SHORT = 16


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
