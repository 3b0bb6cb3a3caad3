"""The set of index tuples that a kernel's axes define, and its projections onto some of them.

An axis is a *parent* of those whose bounds mention it. A loop's index is no part of the set.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import reduce

from tilery.declared.affine import Affine, affine
from tilery.declared.building.integers import length
from tilery.declared.graph import (
    TRUE,
    ZERO,
    Axes,
    Axis,
    Kind,
    Node,
    Range,
    Reduce,
    all_of,
    apply,
    axes_of,
    is_within,
)


def parents_of(ranges: Iterable[Range]) -> Axes:
    return axes_of((each.start, each.stop) for each in ranges)


def holds(ranges: Iterable[Range]) -> Node:
    return all_of(is_within(*each) for each in ranges)


class AxisBounds:
    def __init__(self) -> None:
        #: Parents come first.
        self.ranges: dict[Axis, Range] = {}

    def ordered(self, axes: Iterable[Axis]) -> list[Range]:
        """The ranges of those that are declared axes."""
        wanted = set(axes)
        return [each for axis, each in self.ranges.items() if axis in wanted]

    def declared(self, axes: Axes) -> Axes:
        return frozenset(axis for axis in axes if axis in self.ranges)

    def with_ancestors(self, axes: Iterable[Axis]) -> Axes:
        found = set(axes)
        for axis, each in reversed(self.ranges.items()):
            if axis in found:
                found |= parents_of([each])
        return self.declared(frozenset(found))

    def projected(self, axes: Axes, is_hidden: Callable[[Axis], bool]) -> tuple[list[Range], Node]:
        """Ranges free of hidden ancestors, and where in them a tuple of the set lies."""
        ranges = self.ordered(axes)
        guard: Node = TRUE
        for parent in reversed(self.ordered(self.with_ancestors(axes) - axes)):
            if parent.axis in parents_of(ranges) | guard.axes and is_hidden(parent.axis):
                if parent.axis in guard.axes or not is_exact(ranges, parent):
                    children = [each for each in ranges if parent.axis in parents_of([each])]
                    guard = Reduce("any", (all_of([guard, holds(children)]),), (parent,), TRUE)
                ranges = [hull(each, parent) for each in ranges]
        return ranges, guard

    def covering(self, axes: Axes) -> list[Range]:
        """Ranges that reach each tuple of `axes`, some perhaps repeatedly, and no other tuple."""
        ranges = self.ordered(axes)
        for parent in reversed(self.ordered(self.with_ancestors(axes) - axes)):
            if parent.axis in parents_of(ranges):
                is_gone = is_exact(ranges, parent)
                ranges = [hull(each, parent) for each in ranges] if is_gone else [parent, *ranges]
        order = list(self.ranges)
        return sorted(ranges, key=lambda each: order.index(each.axis))

    def membership(self, bound: Axes, free: Axes) -> Node:
        """That the free axes which descend from bound ones are within their ranges."""
        conditions, free = [], self.declared(free - bound)

        def descends(axis: Axis) -> bool:
            return not bound.isdisjoint(self.with_ancestors([axis]))

        for each in self.ordered(filter(descends, free)):
            # An axis between the two that the value lacks may be any that fits.
            condition = holds([each])
            for between in reversed(self.ordered(self.with_ancestors([each.axis]) - bound - free)):
                if between.axis in condition.axes and descends(between.axis):
                    condition = Reduce("any", (condition,), (between,), TRUE)
            conditions.append(condition)
        return all_of(conditions)


def is_exact(ranges: Sequence[Range], parent: Range) -> bool:
    """Whether hulls over `parent` hold no tuple that none of its indices gives."""
    children = [each for each in ranges if parent.axis in parents_of([each])]
    if len(children) != 1:
        return not children
    ((_, start, stop),) = children
    if parent.axis not in start.axes & stop.axes:
        return True
    slope, width = affine(start).slope(parent.axis), length(start, stop)
    if slope is None or width.slope(parent.axis) != 0:
        return False
    return abs(slope) <= max(1, width.number or 0)


def hull(child: Range, parent: Range) -> Range:
    """One range that holds the child's for every index of the parent."""
    if parent.axis not in parents_of([child]):
        return child
    start, stop = _extreme("min", child.start, parent), _extreme("max", child.stop, parent)
    trips, width = length(parent.start, parent.stop), length(child.start, child.stop)
    needs = []
    if (trips.number or 0) <= 0 and not _vanishes_with(length(start, stop), trips):
        needs.append(apply("<", parent.start, parent.stop))
    if width.slope(parent.axis) == 0 and (width.number or 0) <= 0:
        needs.append(apply("<", ZERO, width.node))
    if needs and isinstance(start, Reduce):
        # Over no index it is the greatest i64, from which a length would overflow.
        start = apply("where", all_of(needs), start, ZERO)
    stop = reduce(lambda x, need: apply("where", need, x, start), needs, stop)
    return Range(child.axis, start, stop)


def _extreme(kind: Kind, bound: Node, parent: Range) -> Node:
    form = affine(bound)
    if (slope := form.slope(parent.axis)) is None:
        return Reduce(kind, (bound,), (parent,), TRUE)
    end = affine(parent.stop) - 1 if (slope > 0) == (kind == "max") else affine(parent.start)
    return (form.without(parent.axis) + end * slope).node


def _vanishes_with(width: Affine, trips: Affine) -> bool:
    """Whether `width` is at most 0 wherever `trips` is."""
    term, factor = next(iter(trips.terms.items()), (ZERO, 1))
    ratio = width.terms.get(term, 0) // factor
    rest = (width - trips * ratio).number
    return ratio >= 0 and rest is not None and rest <= 0
