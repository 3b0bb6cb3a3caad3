"""Copies values into a `Space`, with other values in place of their free axes.

No reduction of the copy binds an ancestor of one of its free axes. So its text means the same.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeAlias

from tilery.declared.affine import affine
from tilery.declared.building.integers import length
from tilery.declared.derivative.algebra import both
from tilery.declared.derivative.refusals import no_rule
from tilery.declared.derivative.space import Space
from tilery.declared.graph import (
    TRUE,
    Axes,
    Axis,
    Node,
    Range,
    Reduce,
    Scan,
    Store,
    apply,
    axes_of,
    fresh_axis,
    is_within,
    substituted,
)
from tilery.declared.ranges import tightened

#: An axis that it lacks stands for itself.
Values: TypeAlias = Mapping[Axis, Node]


class Rebinder:
    def __init__(self, space: Space) -> None:
        self.space = space
        self._made: dict[Hashable, Node] = {}

    def __call__(self, node: Node, values: Mapping[Axis, Node] = {}) -> Node:
        key = node, frozenset((axis, values.get(axis, axis)) for axis in node.axes)
        if key not in self._made:
            self._made[key] = self._copy(node, values).at(node.span)
        return self._made[key]

    def each(self, nodes: Iterable[Node], values: Values) -> tuple[Node, ...]:
        return tuple(self(node, values) for node in nodes)

    def store(self, store: Store, values: Mapping[Axis, Node] = {}) -> Store:
        taken = self.space.closure(axes_of(values.values()))
        ranges, guard, inner = self._bound(store.ranges, store.guard, values, taken)
        indices, value = self.each(store.indices, inner), self(store.value, inner)
        return Store(indices, value, ranges, guard, store.adds, (), store.span)

    def _copy(self, node: Node, values: Values) -> Node:
        match node:
            case Axis():
                return values.get(node, node)
            case Reduce():
                return self._reduction(node, values)
            case Scan():
                return self._scan(node, values)
        return self.space.folded(node.mapped(lambda x: self(x, values))) if node.children else node

    def _taken(self, axes: Iterable[Axis], values: Values) -> Axes:
        return self.space.closure(axes_of(values.get(axis, axis) for axis in axes))

    def _reduction(self, node: Reduce, values: Values) -> Node:
        taken = self._taken(node.axes, values)
        ranges, guard, inner = self._bound(node.ranges, node.guard, values, taken)
        return Reduce(node.kind, self.each(node.operands, inner), ranges, guard, node.item)

    def _bound(
        self, ranges: Sequence[Range], guard: Node, values: Values, taken: Axes
    ) -> tuple[tuple[Range, ...], Node, Values]:
        """New ranges, the guard within them, and the values of the axes there."""
        inner, made, tests = dict(values), list[Axis](), list[Node]()
        for axis, start, stop in ranges:
            low, high = self.each((start, stop), inner)
            new, test = self._axis(axis.name, low, high, taken.union(made))
            inner[axis] = new
            made.append(new)
            tests.append(test)
        return tuple(self.space.ranges[x] for x in made), both(*tests, self(guard, inner)), inner

    def _axis(self, name: str, start: Node, stop: Node, taken: Axes) -> tuple[Axis, Node]:
        """An axis that covers a range, and where it is within that."""
        return self.space.axis(name, start, stop, taken), TRUE

    def _scan(self, node: Scan, values: Values) -> Node:
        """It stays a scan if its index is an axis that starts early enough."""
        space, axis, index = self.space, node.range.axis, self(node.index, values)
        free = axes_of([node.operands, node.range[1:], node.guard]) - {axis}
        if isinstance(index, Axis) and index not in self._taken(free, values):
            (tight,), _ = tightened([node.range], node.guard)
            start, stop = self.each(tight[1:], values)
            own, inner = space.ranges[index], {**values, axis: index}
            lead = length(stop, own.stop) if node.is_reversed else length(own.start, start)
            if space.proves(lead):
                guard = self(both(is_within(*node.range), node.guard), inner)
                operands = self.each(node.operands, inner)
                return Scan(node.kind, operands, own, guard, index, node.is_reversed, node.item)
        return self(_as_reduction(node), values)


def _as_reduction(node: Scan) -> Node:
    axis, start, stop = node.range
    own = fresh_axis(axis.name, [axis, *node.axes])
    operands, guard = substituted((node.operands, node.guard), {axis: own})
    if node.is_reversed:
        start = apply("maximum", start, node.index)
    else:
        stop = apply("minimum", stop, (affine(node.index) + 1).node)
    if not isinstance(node.kind, str):
        raise no_rule("`associative_scan`, where it is used at other indices,", node.span)
    return Reduce(node.kind, operands, (Range(own, start, stop),), guard).at(node.span)
