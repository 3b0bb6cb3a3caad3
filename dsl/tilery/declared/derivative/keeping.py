"""Puts costly values in local arrays, where a gather would compute them at many places."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from tilery.declared.building.integers import length
from tilery.declared.derivative.gathers import told_axes
from tilery.declared.derivative.space import Space
from tilery.declared.graph import (
    Apply,
    Array,
    Axes,
    Axis,
    Const,
    Node,
    Read,
    Scan,
    Store,
    axes_of,
    map_nodes,
    walk,
)
from tilery_compiler.diagnostics import Span

#: A value of up to so many reads and operations is computed again.
_CHEAP = 6


class ValueKeeper:
    def __init__(self, space: Space, accesses: Iterable[Sequence[Node]], span: Span) -> None:
        """`accesses` are the indices of reads and stores. Nothing kept is larger than those."""
        self._space, self._span = space, span
        self._layouts = [
            [each.axis for index in indices for each in space.ordered(index.axes)]
            for indices in accesses
            if axes_of(indices) <= told_axes(space, indices)
        ]
        self._kept: dict[Node, Node] = {}

    def is_smaller(self, axes: Axes) -> bool:
        """Whether some array has these axes and more."""
        return any(axes < {*layout} for layout in self._layouts)

    def kept(self, node: Node, name: str) -> Node:
        """A read of a local array that holds it, unless that would be too large."""
        space = self._space
        layout = next((axes for axes in self._layouts if node.axes <= {*axes}), None)
        if node not in self._kept and layout is not None and space.is_box(node.axes):
            axes = [axis for axis in dict.fromkeys(layout) if axis in node.axes]
            indices = tuple(length(space.ranges[axis].start, axis).node for axis in axes)
            store = Store.plain(indices, node, space.ordered(axes), self._span)
            array = Array(name, node.dtype, tuple(map(space.extent, axes)), "local", (store,))
            self._kept[node] = Read(array, indices)
        return self._kept.get(node, node)

    def before_shifting(self, adds: Sequence[Store]) -> list[Store]:
        """With the largest parts kept that several stores share, or several terms of one."""
        uses = Counter(node for store in adds for node in walk([store.value, store.guard]))
        indices = (x for store in adds for x in store.indices)
        moved = axes_of(x for x in indices if not (isinstance(x, Axis) or x.is_loaded))
        new: dict[Node, Node] = {}

        def rewritten(store: Store) -> Store:
            def visit(node: Node) -> Node:
                if node in new or node.axes.isdisjoint(moved) or not _is_costly(node):
                    return new.get(node, node)
                is_repeated = uses[node] > 1 or len(node.axes) < len(store.ranges)
                if (is_repeated and not _is_multiple(node)) or isinstance(node, Scan):
                    new[node] = self.kept(node, "kept")
                if new.get(node, node) is node:
                    new[node] = node if node.binds else node.mapped(visit)
                return new[node]

            value, guard = map_nodes(visit, (store.value, store.guard))
            return store._replace(value=value, guard=guard)

        return list(map(rewritten, adds))


def _is_costly(node: Node) -> bool:
    if not node.is_loaded:
        return False
    parts = [x for x in walk([node]) if x.is_loaded]
    return len(parts) > _CHEAP or any(x.binds for x in parts)


def _is_multiple(node: Node) -> bool:
    """Of another value, which is better kept in its place."""
    is_scaling = isinstance(node, Apply) and node.function in ("neg", "*", "&")
    return is_scaling and (
        node.dtype.kind == "bool" or sum(not isinstance(x, Const) for x in node.children) == 1
    )
