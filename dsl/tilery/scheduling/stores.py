"""Turns a graph's arrays into plain writes: sizes are fixed, locals placed, and scatters solved."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tilery.declared.affine import affine
from tilery.declared.graph import (
    TRUE,
    ZERO,
    Apply,
    Array,
    Axis,
    Graph,
    Node,
    Range,
    Read,
    Reduce,
    Scalar,
    Store,
    all_of,
    apply,
    cast,
    const,
    is_within,
    rewritten,
    substituted,
    walk,
)
from tilery.scheduling.constraints import owned_axes
from tilery.scheduling.costs import LEAST_WORK, Costs, own_cost
from tilery.scheduling.domain import Domain, minus
from tilery.scheduling.gathers import gathered, summed_first
from tilery.scheduling.hazards import covers
from tilery.scheduling.monoids import masked
from tilery.scheduling.parameters import Memory
from tilery.scheduling.simplify import Simplifier, frozen_axes
from tilery.scheduling.sites import sites_of
from tilery.scheduling.stage import Write
from tilery.tiling.problem import power_within
from tilery_compiler.diagnostics import CompileError, Span

#: Code is specialised on sizes and steps up to this, in calls with at least so many elements.
_SMALL_NUMBER, _WORTH_SPECIALISING = 7, 2048
#: A local array is computed at each read, unless that adds more than this for an element.
_CHEAP_REPEATS = 16


def arrays_of(graph: Graph) -> list[Array]:
    """With those that local arrays are made from, which come before them."""
    found: dict[Array, None] = {}

    def visit(parts: Sequence[object]) -> None:
        for array in (node.array for node in walk(parts) if isinstance(node, Read)):
            if array not in found:
                visit(array.stores)
                found[array] = None

    visit([*graph.outputs.values(), graph.assertions])
    return [*(found | dict.fromkeys(graph.outputs))]


def specialized(graph: Graph, domain: Domain, largest: int) -> Graph:
    """With constants for the small numbers that make reductions, rows or steps short."""
    arrays = arrays_of(graph)
    parts = [*graph.outputs.values(), graph.assertions, *(array.stores for array in arrays)]
    shaping: list[object] = [array.shape[-1] for array in arrays if len(array.shape) > 1]
    for node in walk(parts):
        if isinstance(node, Reduce):
            shaping += (minus(stop, start) for _, start, stop in node.ranges)
        elif isinstance(node, Read):
            steps = (x for x in walk(node.indices) if isinstance(x, Apply) and x.axes)
            scaling = (x for x in steps if x.function in ("*", "//", "%"))
            shaping += (y for x in scaling for y in x.arguments if not y.axes)
    numbers: dict[Node, Node] = {}
    for scalar in walk(shaping if largest >= _WORTH_SPECIALISING else ()):
        if isinstance(scalar, Scalar) and (value := domain.facts.exactly(scalar, _SMALL_NUMBER)):
            numbers[scalar] = const(value, scalar.dtype)
    new: dict[Array, Array] = {}
    folded = Simplifier(Domain(domain.facts)).folded

    def rule(node: Node) -> Node:
        return (
            Read(new[node.array], node.indices)
            if isinstance(node, Read)
            else numbers.get(node, node)
        )

    for array in arrays:
        shape = rewritten(rewritten(array.shape, rule), folded)
        new[array] = Array(
            array.name, array.dtype, shape, array.role, rewritten(array.stores, rule), array.axes
        )
        domain.sizes.update(shape if array.role != "local" else ())
    outputs = {new[array]: rewritten(stores, rule) for array, stores in graph.outputs.items()}
    return Graph(
        graph.name, graph.span, outputs, rewritten(graph.assertions, rule), graph.axis_names
    )


class Writer:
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
        self._room, self._earlier = room, earlier
        self._placed: dict[Array, Array] = {}

    def whole(self, array: Array, stores: Sequence[Store], is_zeros: bool) -> list[Store] | None:
        """The stores, if they leave nothing to a fill. The first may supply an array's zeros."""
        if covers(array, stores, self._domain):
            return list(stores)
        if not (is_zeros and stores):
            return None
        first = self._prepared(stores[0])
        ranges = self._element_of(array, first)
        element = tuple(each.axis for each in ranges)
        found = gathered(first, element, self._domain)
        if first.adds:
            return list(stores) if found or not self._is_in_place(array, first, stores) else None
        is_plain = all(affine(x).terms.keys() == x.axes and len(x.axes) == 1 for x in first.indices)
        is_most = 2 * self._domain.volume(x.axis for x in first.ranges) > self._costs.elements(
            array
        )
        is_box = all(self._domain.is_rectangular(each.axis) for each in first.ranges)
        if not (found and is_plain and is_most and is_box) or frozen_axes([first]):
            return None
        value = masked(found.value, found.is_reached, const(0, found.value.dtype))
        return [Store(element, value, ranges, TRUE, False, (), first.span), *stores[1:]]

    def writes(self, array: Array, stores: Sequence[Store], *, is_fresh: bool) -> Iterator[Write]:
        """If it `is_fresh`, the array holds nothing yet."""
        for place, store in enumerate(map(self._prepared, stores)):
            if store.adds:
                yield from self._additions(array, store, stores, is_first=is_fresh and place == 0)
            else:
                yield Write(array, store._replace(value=cast(store.value, array.dtype)))

    def _prepared(self, store: Store) -> Store:
        store = self.without_locals(store)
        is_scatter = store.adds and (store.loops or any(x.is_loaded for x in store.indices))
        return summed_first(store, frozen_axes([store])) if is_scatter else store

    # Local arrays

    def without_locals(self, store: Store) -> Store:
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
        return Read(placed, node.indices) if placed else self._element(array, node.indices) or node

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
            shape = [
                x if self._domain.proves(ZERO, x) else apply("maximum", x, ZERO)
                for x in array.shape
            ]
            stores = self.whole(array, array.stores, True)
            placed = self._memory.scratch(array.name, array.dtype, shape, is_zeroed=not stores)
            self._placed[array] = placed
            self._earlier([*self.writes(placed, stores or array.stores, is_fresh=bool(stores))])
        return self._placed[array]

    # Stores that add

    def _element_of(self, array: Array, store: Store) -> tuple[Range, ...]:
        """An axis over each of the array's, named after one in the store's index."""
        found = []
        for place, (index, size) in enumerate(zip(store.indices, array.shape, strict=True)):
            name = index.name if isinstance(index, Axis) else "at"
            found.append(self._domain.derived(Axis("", place), name, ZERO, size))
        return tuple(found)

    def _is_shared(self, store: Store) -> bool:
        """Only with loaded indices may the order of terms vary, as it does among atomics."""
        return self._domain.facts.is_gpu and any(index.is_loaded for index in store.indices)

    def _is_in_place(self, array: Array, store: Store, stores: Sequence[Store]) -> bool:
        """Whether a scatter adds to the array itself, and not to copies."""
        takes_turns = store.loops and any(other.loops and not other.adds for other in stores)
        return bool(takes_turns) or (
            store.value.dtype is array.dtype and self._copies(array, store) == 1
        )

    def _additions(
        self, array: Array, store: Store, stores: Sequence[Store], *, is_first: bool
    ) -> Iterator[Write]:
        domain, dtype, ranges = self._domain, store.value.dtype, self._element_of(array, store)
        element, is_shared = tuple(each.axis for each in ranges), self._is_shared(store)

        def adding(terms: Node) -> Write:
            total = terms if is_first else apply("+", cast(Read(array, element), dtype), terms)
            return Write(
                array, Store(element, cast(total, array.dtype), ranges, TRUE, False, (), store.span)
            )

        if found := gathered(store, element, domain):
            yield adding(found.value)
            return
        if self._is_in_place(array, store, stores):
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
