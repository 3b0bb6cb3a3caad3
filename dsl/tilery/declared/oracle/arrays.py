"""Reads and stores."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import groupby

import numpy as np

from tilery.declared import graph as g
from tilery.declared.oracle.loops import Run
from tilery.declared.oracle.scopes import NodeScope, Pairs
from tilery_compiler.ir import numerics
from tilery_compiler.ir.types import F64, Array, DType


def read(elements: Array, indices: Sequence[Array]) -> Array:
    zero = np.zeros((), elements.dtype)
    if not elements.size:
        return zero
    places = (np.clip(at, 0, size - 1) for at, size in zip(indices, elements.shape, strict=True))
    found, is_inside = elements[tuple(places)], _is_inside(elements, indices)
    return np.asarray(found) if is_inside.all() else np.where(is_inside, found, zero)


def _is_inside(elements: Array, indices: Sequence[Array]) -> Array:
    each = ((at >= 0) & (at < size) for at, size in zip(indices, elements.shape, strict=True))
    return reduce(np.logical_and, (x for x in each if not x.all()), np.array(True))


class Draft:
    """A copy of an array, which takes stores."""

    def __init__(self, before: Array, dtype: DType) -> None:
        self.elements, self._dtype = np.array(before, order="C"), dtype
        self.is_written = np.zeros(before.shape, bool)
        #: The `+=` that is under way, its sums, and which of them have a term.
        self._adding: tuple[g.Store, Array, Array] | None = None

    def store(self, store: g.Store, places: Array, values: Array) -> None:
        """The places count through the whole array."""
        if self._adding and self._adding[0] is not store:
            self.finish()
        self.is_written.reshape(-1)[places] = True
        if not store.adds:
            self.elements.reshape(-1)[places] = values
            return
        if not self._adding:
            sums = numerics.cast(self.elements.reshape(-1), self._dtype, store.value.dtype)
            self._adding = store, _widened(sums, store), np.zeros(len(sums), bool)
        _, sums, has_term = self._adding
        np.add.at(sums, places, _widened(values, store))
        has_term[places] = True

    def finish(self) -> None:
        if self._adding:
            (store, sums, has_term), self._adding = self._adding, None
            dtype = store.value.dtype
            totals = numerics.cast(sums[has_term], F64 if dtype.is_float else dtype, dtype)
            self.elements.reshape(-1)[has_term] = numerics.cast(totals, dtype, self._dtype)


def _widened(x: Array, store: g.Store) -> Array:
    return x.astype(np.float64) if store.value.dtype.is_float else x


def local(scope: NodeScope, array: g.Array) -> Array:
    home = scope.home(array.axes)

    def make() -> Array:
        zeros = np.zeros([max(0, home.value(x).item()) for x in array.shape], array.dtype.numpy)
        return stored(home, array, array.stores, zeros).elements

    return home.kept(array, make)


def stored(scope: NodeScope, array: g.Array, stores: Sequence[g.Store], before: Array) -> Draft:
    draft = Draft(before, array.dtype)
    for trip, store in _in_order(scope, stores, array.axes):
        # Where a `while` has ended, its stores have too.
        running = (loop.variables[0] for loop in store.loops if not loop.bounds)
        guard = g.all_of([store.guard, *running])
        for block in _blocks(trip, store.ranges, frozenset()):
            indices = [block.value(index) for index in store.indices]
            places = np.zeros(block.shape_along(each.axis for each in store.ranges), np.int64)
            for index, size in zip(indices, before.shape, strict=True):
                places = places * size + index
            happens = block.value(guard) & _is_inside(before, indices)
            happens, places, values = np.broadcast_arrays(happens, places, block.value(store.value))
            draft.store(store, places[happens], values[happens])
    draft.finish()
    return draft


def _in_order(
    scope: NodeScope, stores: Sequence[g.Store], entered: g.Axes
) -> Iterator[tuple[NodeScope, g.Store]]:
    """Each store in each trip of its loops, but for those whose indices are already `entered`."""

    def outermost(store: g.Store) -> g.Loop | None:
        return next((loop for loop in store.loops if loop.index not in entered), None)

    for loop, group in groupby(stores, outermost):
        inside = list(group)
        if loop is None:
            yield from ((scope, store) for store in inside)
        else:
            for trip in Run(scope, loop, frozenset(each.axis for each in loop.ranges)).trips():
                yield from _in_order(trip, inside, entered | {loop.index})


def _blocks(scope: NodeScope, ranges: Sequence[g.Range], bound: g.Axes) -> Iterator[NodeScope]:
    if not ranges:
        yield scope
        return
    for block in Pairs(scope, ranges[0]).blocks(bound):
        yield from _blocks(block, ranges[1:], bound | {ranges[0].axis})
