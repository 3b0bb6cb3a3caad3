"""Stores that add, without races: as gathers if they can be solved, or else as scatters.

A CPU's programs scatter into copies of their own, or into parts of the array that they own. A GPU
uses atomics, but only with loaded indices, since their order may vary.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tilery.declared.graph import (
    TRUE,
    ZERO,
    Array,
    Axis,
    Node,
    Range,
    Read,
    Reduce,
    Store,
    apply,
    cast,
    const,
    substituted,
)
from tilery.scheduling.costs import LEAST_WORK, Costs
from tilery.scheduling.memory import Memory
from tilery.scheduling.nodes import frozen_axes
from tilery.scheduling.rewriting.gathers import gathered
from tilery.scheduling.stage import Write, owned_axes
from tilery.tiling.problem import power_within


class Scatters:
    def __init__(self, costs: Costs, memory: Memory, room: int) -> None:
        self._domain, self._costs, self._memory, self._room = costs.domain, costs, memory, room

    def element_of(self, array: Array, store: Store) -> tuple[Range, ...]:
        """An axis over each of the array's, named after one in the store's index."""
        found = []
        for place, (index, size) in enumerate(zip(store.indices, array.shape, strict=True)):
            name = index.name if isinstance(index, Axis) else "at"
            found.append(self._domain.derived(Axis("", place), name, ZERO, size))
        return tuple(found)

    def _is_shared(self, store: Store) -> bool:
        """Only with loaded indices may the order of terms vary, as it does among atomics."""
        return self._domain.facts.is_gpu and any(index.is_loaded for index in store.indices)

    def is_in_place(self, array: Array, store: Store, stores: Sequence[Store]) -> bool:
        """Whether a scatter adds to the array itself, and not to copies."""
        takes_turns = store.loops and any(other.loops and not other.adds for other in stores)
        return bool(takes_turns) or (
            store.value.dtype is array.dtype and self._copies(array, store) == 1
        )

    def writes(
        self, array: Array, store: Store, stores: Sequence[Store], *, is_first: bool
    ) -> Iterator[Write]:
        domain, dtype, ranges = self._domain, store.value.dtype, self.element_of(array, store)
        element, is_shared = tuple(each.axis for each in ranges), self._is_shared(store)

        def adding(terms: Node) -> Write:
            total = terms if is_first else apply("+", cast(Read(array, element), dtype), terms)
            return Write(
                array, Store(element, cast(total, array.dtype), ranges, TRUE, False, (), store.span)
            )

        if found := gathered(store, element, domain):
            yield adding(found.value)
            return
        if self.is_in_place(array, store, stores):
            is_shared &= all(other.adds or not other.loops for other in stores)
            yield Write(
                array, store._replace(value=cast(store.value, array.dtype)), is_shared=is_shared
            )
            return
        count = self._copies(array, store)
        # Each piece of an axis adds to a copy of its own, which is as wide as the terms.
        piece = domain.new("piece", ZERO, const(1))
        if count > 1:
            place, axis = self._divisible(array, store)[0]
            piece, part = domain.pieces(axis, count)
            store = substituted(store, {axis: part.axis})
            store = store._replace(ranges=(*store.ranges[:place], part, *store.ranges[place + 1 :]))
        copies = self._memory.scratch(
            f"{array.name}_sums", dtype, [piece.stop, *array.shape], is_zeroed=True
        )
        store = store._replace(indices=(piece.axis, *store.indices), ranges=(piece, *store.ranges))
        yield Write(copies, store, is_shared=is_shared)
        yield adding(Reduce("sum", (Read(copies, (piece.axis, *element)),), (piece,), TRUE))

    def _divisible(self, array: Array, store: Store) -> list[tuple[int, Axis]]:
        """The axes along which a scatter's terms could be shared out, the best first."""
        taken = owned_axes(Write(array, store)) | frozen_axes([store])
        found = [
            (n, x.axis)
            for n, x in enumerate(store.ranges)
            if x.axis not in taken and not self._domain.parents(x.axis)
        ]
        return sorted(found, key=lambda pair: self._domain.extent(pair[1]) < 64)

    def _copies(self, array: Array, store: Store) -> int:
        """As many as are worth clearing and summing."""
        domain, device = self._domain, self._domain.facts.device
        domain.guess_loaded_extents(store)
        if self._is_shared(store) or not (axes := self._divisible(array, store)):
            return 1
        work, size = (
            domain.volume(each.axis for each in store.ranges),
            max(self._costs.elements(array), 1),
        )
        cores = device.multiprocessors or device.cores
        most = min(work // (16 * size), 16 * cores)
        count = max(most, cores if work >= 4 * cores * size else 1)
        return power_within(
            min(count, work // LEAST_WORK, domain.extent(axes[0][1]), self._room // size)
        )
