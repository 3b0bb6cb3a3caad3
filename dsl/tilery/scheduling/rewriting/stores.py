"""Turns an array's stores into writes, and tells whether they leave anything to a fill."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from tilery.declared.affine import affine
from tilery.declared.graph import ZERO, Array, Read, Store, apply, cast, const
from tilery.scheduling.costs import Costs
from tilery.scheduling.domain import Domain
from tilery.scheduling.hazards import covers
from tilery.scheduling.memory import Memory
from tilery.scheduling.nodes import frozen_axes, masked
from tilery.scheduling.rewriting.gathers import gathered, summed_first
from tilery.scheduling.rewriting.locals import Locals
from tilery.scheduling.rewriting.narrowing import storage_type
from tilery.scheduling.rewriting.scatters import Scatters
from tilery.scheduling.stage import Write


class StoreLowering:
    """Gives the writes of an array. Those of the local arrays that they read go to `earlier`."""

    def __init__(
        self,
        domain: Domain,
        memory: Memory,
        costs: Costs,
        room: int,
        earlier: Callable[[list[Write]], None],
    ) -> None:
        self._domain, self._memory, self._costs = domain, memory, costs
        self._earlier, self._scatters = earlier, Scatters(costs, memory, room)
        self.without_locals = Locals(costs, room, self._kept)

    def whole(self, array: Array, stores: Sequence[Store], is_zeros: bool) -> list[Store] | None:
        """The stores, if they leave nothing to a fill. They may supply an array's zeros."""
        if covers(array, stores, self._domain):
            return list(stores)
        if not (is_zeros and stores):
            return None
        if found := self._with_zeros(array, stores):
            return found
        is_cleared = self._scatters.clears(self._costs.elements(array))
        return [self._scatters.zeros(array, stores[0].span), *stores] if is_cleared else None

    def _with_zeros(self, array: Array, stores: Sequence[Store]) -> list[Store] | None:
        first = self._prepared(stores[0])
        ranges = self._scatters.element_of(array, first.indices)
        element = tuple(each.axis for each in ranges)
        found = gathered(first, element, self._domain)
        if first.adds:
            needs_zeros = not found and self._scatters.is_in_place(array, first, stores)
            return None if needs_zeros else list(stores)
        is_plain = all(affine(x).terms.keys() == x.axes and len(x.axes) == 1 for x in first.indices)
        reached = self._domain.volume(x.axis for x in first.ranges)
        is_most = 2 * reached > self._costs.elements(array)
        is_box = all(self._domain.is_rectangular(each.axis) for each in first.ranges)
        if not (found and is_plain and is_most and is_box) or frozen_axes([first]):
            return None
        value = masked(found.value, found.is_reached, const(0, found.value.dtype))
        return [Store.plain(element, value, ranges, first.span), *stores[1:]]

    def writes(self, array: Array, stores: Sequence[Store], *, is_fresh: bool) -> Iterator[Write]:
        """If it `is_fresh`, the array holds nothing yet."""
        for adds, run in groupby(map(self._prepared, stores), key=lambda store: store.adds):
            if adds:
                yield from self._scatters.writes(array, [*run], stores, is_first=is_fresh)
            else:
                yield from (Write(array, x._replace(value=cast(x.value, array.dtype))) for x in run)
            is_fresh = False

    def _prepared(self, store: Store) -> Store:
        store = self.without_locals(store)
        is_scatter = store.adds and (store.loops or any(x.is_loaded for x in store.indices))
        return summed_first(store, frozen_axes([store])) if is_scatter else store

    def _kept(self, array: Array) -> Array:
        shape = [
            x if self._domain.proves(ZERO, x) else apply("maximum", x, ZERO) for x in array.shape
        ]
        stores = self.whole(array, array.stores, True)
        dtype = storage_type(Read(array, (ZERO,) * len(shape)))
        placed = self._memory.scratch(array.name, dtype, shape, is_zeroed=not stores)
        self._earlier([*self.writes(placed, stores or array.stores, is_fresh=bool(stores))])
        return placed
