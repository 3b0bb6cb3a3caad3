"""Rids a store of local arrays: each is computed where it is read, or else kept in scratch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from tilery.declared.graph import (
    ZERO,
    Array,
    Node,
    Read,
    Store,
    all_of,
    apply,
    cast,
    const,
    is_within,
    rewritten,
    walk,
)
from tilery.scheduling.costs import Costs, own_cost
from tilery.scheduling.nodes import masked
from tilery.scheduling.rewriting.gathers import gathered
from tilery.scheduling.sites import sites_of
from tilery_compiler.diagnostics import CompileError, Span

#: A local array is computed at each read, unless that adds more than this for an element.
_CHEAP_REPEATS = 16


class Locals:
    def __init__(self, costs: Costs, room: int, keep: Callable[[Array], Array]) -> None:
        """`keep` plans the stores of an array, and gives the scratch that holds it."""
        self._domain, self._costs, self._room, self._keep = costs.domain, costs, room, keep
        self._placed: dict[Array, Array] = {}

    def __call__(self, store: Store) -> Store:
        while True:
            store = self._domain.settled(store)
            reads = [x for x in walk([store]) if isinstance(x, Read) and x.array.stores]
            if not reads:
                return store
            array = reads[-1].array
            own = [read for read in reads if read.array is array]
            is_inlined = array not in self._placed and self._is_inlined(array, own)
            placed = None if is_inlined else self._place(array, store.span)
            store = rewritten(store, partial(self._reading, array, placed))

    def _reading(self, array: Array, placed: Array | None, node: Node) -> Node:
        if not (isinstance(node, Read) and node.array is array):
            return node
        if placed:
            return cast(Read(placed, node.indices), node.dtype)
        return self._element(array, node.indices) or node

    def _is_inlined(self, array: Array, reads: Sequence[Read]) -> bool:
        if not all(self._element(array, read.indices) for read in reads):
            return False
        elements, domain = self._costs.elements(array), self._domain
        if array.axes or elements > 2 * self._room:
            return True
        repeats = sum(domain.volume(read.axes) for read in reads) / elements
        cost = sum(self._cost(store) for store in array.stores) / elements
        is_plain = all(index in read.axes for read in reads for index in read.indices)
        return cost * (repeats - 1) <= _CHEAP_REPEATS or (len(reads) == 1 and is_plain)

    def _cost(self, store: Store) -> float:
        """Of all its elements, where no reduction is repeated."""
        store, domain = self._domain.settled(store), self._domain
        sites = sites_of([store], tuple(each.axis for each in store.ranges), {})
        return sum(own_cost(x) * domain.volume(x.axes.union(x.binds)) for x, _ in sites)

    def _element(self, array: Array, indices: Sequence[Node]) -> Node | None:
        value: Node = const(0, array.dtype)
        for store in array.stores:
            if not (found := gathered(store, indices, self._domain)):
                return None
            if store.adds:
                value = cast(apply("+", cast(value, found.value.dtype), found.value), array.dtype)
            else:
                value = masked(cast(found.value, array.dtype), found.is_reached, value)
        is_whole = (
            len(array.stores) == 1
            and not array.stores[0].adds
            and all(x in x.axes for x in array.stores[0].indices)
        )
        inside = all_of(
            is_within(x, ZERO, size) for x, size in zip(indices, array.shape, strict=True)
        )
        return value if is_whole else masked(value, inside, const(0, array.dtype))

    def _place(self, array: Array, span: Span) -> Array:
        if array.axes:
            message = f"each trip would have to keep all of the local array `{array.name}`"
            hint = "store to it with plain axes for indices, or call the op once for each trip"
            raise CompileError("unschedulable", message, span, help=hint)
        if array not in self._placed:
            self._placed[array] = self._keep(array)
        return self._placed[array]
