"""Blocks of index tuples, and the values of nodes in them.

A value is an array that broadcasts to its scope's shape, and is long only where it varies. Binding
an axis makes a scope with one more dimension, in front. If the axis has bounds that vary, that
dimension lists just the pairs of a parent and an index that exist, and takes the place of the
parents' dimensions. So nothing is ever computed for a tuple outside the ranges.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from tilery.declared import graph as g
from tilery_compiler.ir.types import Array, Shape

#: About the most elements that a value has. Longer ranges are taken in several blocks.
BLOCK = 2**17

Kept = TypeVar("Kept")


class NodeScope:
    """Computes and keeps the nodes that use what it `binds`. Its parent has the others."""

    def __init__(
        self,
        compute: Callable[[NodeScope, g.Node], Array],
        shape: Shape = (),
        binds: dict[g.Node, Array] | None = None,
        parent: NodeScope | None = None,
    ) -> None:
        self.compute, self.shape, self.parent = compute, shape, parent
        self._known = dict(binds or {})
        self._binds = frozenset(self._known)
        self._kept: dict[Hashable, Any] = {}
        #: The variables of the loops around it, by name and version.
        self.variables: dict[Hashable, LookupTable] = parent.variables if parent else {}

    def value(self, node: g.Node) -> Array:
        # An unrolled loop can make a chain of operators that is too long for recursion.
        known, pending = self._known, [node]
        while pending:
            top = pending.pop()
            if top in known:
                continue
            operands = top.children if isinstance(top, g.Apply | g.Read) else ()
            if self.parent and self._binds.isdisjoint(top.axes):
                known[top] = self._lifted(self.parent.value(top))
            elif missing := [each for each in operands if each not in known]:
                pending += [top, *missing]
            else:
                known[top] = np.asarray(self.compute(self, top))
        return known[node]

    def home(self, axes: g.Axes) -> NodeScope:
        """The outermost scope in which `axes` mean what they do here."""
        return self.parent.home(axes) if self.parent and self._binds.isdisjoint(axes) else self

    def kept(self, key: Hashable, make: Callable[[], Kept]) -> Kept:
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]  # type: ignore[no-any-return]

    def shape_along(self, axes: Iterable[g.Axis]) -> Shape:
        shapes = {self.value(axis).shape for axis in axes}
        return np.broadcast_shapes((1,) * len(self.shape), *shapes)

    def brought(self, x: Array, source: NodeScope) -> Array:
        """A value of a scope around this one, as a value of this one."""
        if self is source:
            return x
        assert self.parent
        return self._lifted(self.parent.brought(x, source))

    def _lifted(self, x: Array) -> Array:
        return x


class Pairs:
    """Each index of a range for each parent, parent by parent.

    The parents are the places along the dimensions where the bounds vary. If none do, there is one.
    """

    def __init__(self, scope: NodeScope, range_: g.Range) -> None:
        self.scope, self.axis = scope, range_.axis
        bounds = (_padded(scope.value(x), len(scope.shape)) for x in (range_.start, range_.stop))
        starts, stops = np.broadcast_arrays(*bounds)
        counts = np.where(stops > starts, stops - starts, 0)
        self.ends = np.cumsum(counts)
        #: For each parent, the position of a pair less its index.
        self.offsets = np.asarray(self.ends.reshape(counts.shape) - counts - starts)
        self.count = int(counts.sum())
        self.ragged = [d for d, size in enumerate(counts.shape) if size != 1]

    def without_parents(self, shape: Shape) -> Shape:
        return tuple(1 if d in self.ragged else size for d, size in enumerate(shape))

    def blocks(self, others: Iterable[g.Axis]) -> Iterator[PairScope]:
        """Sized for values that also vary along the `others`."""
        step = max(1, BLOCK // math.prod(self.without_parents(self.scope.shape_along(others))))
        for first in range(0, self.count, step):
            yield PairScope(self, first, min(first + step, self.count))

    def by_parent(self, x: Array) -> Array:
        """From one row for each parent to a value of the scope."""
        rows = x.squeeze(tuple(d + 1 for d in self.ragged))
        rows = rows.reshape((*(self.offsets.shape[d] for d in self.ragged), *rows.shape[1:]))
        return np.moveaxis(rows, range(len(self.ragged)), self.ragged)


class PairScope(NodeScope):
    """The scope of some consecutive pairs."""

    def __init__(self, pairs: Pairs, first: int, stop: int) -> None:
        outer, positions = pairs.scope, np.arange(first, stop)
        self.pairs = pairs
        #: The number of each pair's parent.
        self.parents = np.searchsorted(pairs.ends, positions, "right")
        indices = positions - pairs.offsets.ravel()[self.parents]
        shape = (len(positions), *pairs.without_parents(outer.shape))
        super().__init__(outer.compute, shape, {pairs.axis: in_front(indices, len(shape))}, outer)

    def _lifted(self, x: Array) -> Array:
        pairs = self.pairs
        x = _padded(x, len(pairs.scope.shape))
        varying = [d for d in pairs.ragged if x.shape[d] != 1]
        if not varying:
            return x
        places = np.unravel_index(self.parents, pairs.offsets.shape)
        rows = np.moveaxis(x, varying, range(len(varying)))[tuple(places[d] for d in varying)]
        return np.expand_dims(rows, [d + 1 for d in varying])


@dataclass
class LookupTable:
    """A value for all tuples of some ranges at once, which scopes within `home` can look up."""

    home: NodeScope
    #: For each range, which of a look-up's indices is in it, and the `offsets` of its pairs.
    levels: Sequence[tuple[int, Array]]
    values: Array

    def at(self, scope: NodeScope, indices: Sequence[g.Node]) -> Array:
        """Outside the ranges, it gives any value."""
        places = [scope.brought(x, self.home) for x in np.indices(self.home.shape, sparse=True)]
        for which, offsets in self.levels:
            places.insert(0, _picked(offsets, places) + scope.value(indices[which]))
        return _picked(self.values, places)


def whole(scope: NodeScope, ranges: Iterable[g.Range]) -> list[PairScope]:
    """A block of all the pairs of each range, within the one before. None if there is no tuple."""
    blocks = []
    for range_ in ranges:
        if not (pairs := Pairs(scope, range_)).count:
            return []
        blocks.append(scope := PairScope(pairs, 0, pairs.count))
    return blocks


def _picked(x: Array, places: Sequence[Array]) -> Array:
    x = _padded(x, len(places))
    pairs = zip(places, x.shape, strict=True)
    return np.asarray(x[tuple(0 if n == 1 else np.clip(at, 0, n - 1) for at, n in pairs)])


def _padded(x: Array, rank: int) -> Array:
    return x.reshape((1,) * (rank - x.ndim) + x.shape)


def in_front(x: Array, rank: int) -> Array:
    """A vector along the first of `rank` dimensions."""
    return x.reshape((len(x),) + (1,) * (rank - 1))
