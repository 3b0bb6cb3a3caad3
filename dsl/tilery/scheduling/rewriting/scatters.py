"""Stores that add, without races: as gathers if they can be solved, or else as scatters.

A CPU's programs scatter into copies of their own, or into parts of the array that they own. A GPU
uses atomics, but only with loaded indices, since their order may vary.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from tilery.declared.graph import (
    ONE,
    TRUE,
    ZERO,
    Array,
    Axis,
    Node,
    Range,
    Read,
    Reduce,
    Store,
    all_of,
    apply,
    cast,
    const,
    substituted,
)
from tilery.scheduling.costs import LEAST_WORK, Costs
from tilery.scheduling.memory import Memory
from tilery.scheduling.nodes import ceiling, frozen_axes, plus, times, with_range
from tilery.scheduling.rewriting.gathers import gathered, phases
from tilery.scheduling.stage import Write, owning
from tilery.tiling.problem import power_within
from tilery_compiler.diagnostics import Span
from tilery_compiler.ir.types import BOOL

_LONG_FILL = 1 << 18


class Scatters:
    def __init__(self, costs: Costs, memory: Memory, room: int) -> None:
        self._domain, self._costs, self._memory, self._room = costs.domain, costs, memory, room

    def element_of(self, array: Array, indices: Sequence[Node]) -> tuple[Range, ...]:
        """An axis over each of the array's, named after the index there."""
        found = []
        for place, (index, size) in enumerate(zip(indices, array.shape, strict=True)):
            name = index.name if isinstance(index, Axis) else "at"
            found.append(self._domain.derived(Axis("", place), name, ZERO, size))
        return tuple(found)

    def clears(self, elements: int) -> bool:
        """Whether a launch should store so many zeros. On a CPU, a fill takes one thread."""
        return elements >= _LONG_FILL and not self._domain.facts.is_gpu

    def zeros(self, array: Array, span: Span) -> Store:
        ranges = self.element_of(array, array.shape)
        element = tuple(each.axis for each in ranges)
        return Store.plain(element, const(0, array.dtype), ranges, span)

    def _is_shared(self, store: Store) -> bool:
        """Only with loaded indices may the order of terms vary, as it does among atomics."""
        return self._domain.facts.is_gpu and any(index.is_loaded for index in store.indices)

    def is_in_place(self, array: Array, store: Store, stores: Sequence[Store]) -> bool:
        """Whether a scatter adds to the array itself, and not to copies."""
        takes_turns = store.loops and any(other.loops and not other.adds for other in stores)
        is_alone = self._segments(store) or self._copies(array, store) == 1
        return bool(takes_turns or (store.value.dtype is array.dtype and is_alone))

    def writes(
        self, array: Array, store: Store, stores: Sequence[Store], *, is_first: bool
    ) -> Iterator[Write]:
        domain = self._domain
        dtype = store.value.dtype
        ranges = self.element_of(array, store.indices)
        element, is_shared = tuple(each.axis for each in ranges), self._is_shared(store)

        def adding(terms: Node, at: tuple[Node, ...], over: tuple[Range, ...]) -> Write:
            total = terms if is_first else apply("+", cast(Read(array, at), dtype), terms)
            return Write(array, Store.plain(at, cast(total, array.dtype), over, store.span))

        steps = phases(store, domain)
        groups = tuple(
            x if step == 1 else domain.derived(x.axis, x.axis.name, ZERO, ceiling(x.stop, step))
            for x, step in zip(ranges, steps, strict=True)
        )
        places = [
            tuple(plus(times(x.axis, n), at) for x, n, at in zip(groups, steps, phase, strict=True))
            for phase in itertools.product(*map(range, steps))
        ]
        found = [(each.value, at) for at in places if (each := gathered(store, at, domain))]
        if len(found) == len(places):
            yield from (adding(terms, at, groups) for terms, at in found)
            return
        if store.value.dtype is array.dtype and (segments := self._segments(store)):
            assert not is_first
            yield from self._by_segments(array, store, *segments)
            return
        if self.is_in_place(array, store, stores):
            assert not is_first
            is_shared &= all(other.adds or not other.loops for other in stores)
            yield Write(
                array, store._replace(value=cast(store.value, array.dtype)), is_shared=is_shared
            )
            return
        count = self._copies(array, store)
        # Each piece of an axis adds to a copy of its own, which is as wide as the terms.
        piece = domain.new("piece", ZERO, const(1))
        if count > 1:
            piece, part = domain.pieces(axis := self._divisible(store)[0], count)
            store = with_range(store, axis, part, part.axis)
        is_cleared = self.clears(count * self._costs.elements(array))
        copies = self._memory.scratch(
            f"{array.name}_sums", dtype, [piece.stop, *array.shape], is_zeroed=not is_cleared
        )
        if is_cleared:
            yield Write(copies, self.zeros(copies, store.span))
        store = store._replace(indices=(piece.axis, *store.indices), ranges=(piece, *store.ranges))
        yield Write(copies, store, is_shared=is_shared)
        yield adding(
            Reduce("sum", (Read(copies, (piece.axis, *element)),), (piece,), TRUE), element, ranges
        )

    def _segments(self, store: Store) -> tuple[Axis, Range] | None:
        """An axis, and a range with loaded bounds for each of its places that picks the element."""
        domain, ranges = self._domain, {each.axis: each for each in store.ranges}
        domain.guess_loaded_extents(store)
        if store.loops or domain.volume(ranges) < 8 * LEAST_WORK:
            return None
        for axis in domain.ordered(owning(store)):
            parent, *others = *domain.ordered(domain.parents(axis)), None
            is_segment = len(others) == 1 and ranges[axis].start.is_loaded
            if parent and is_segment and domain.is_rectangular(parent):
                return (parent, ranges[axis]) if parent not in frozen_axes([store]) else None
        return None

    def _by_segments(self, array: Array, store: Store, parent: Axis, each: Range) -> list[Write]:
        """Programs share out the segments, if an earlier launch finds that they are in order."""
        domain, (_, start, stop) = self._domain, each
        following = substituted(start, {parent: plus(parent, 1)})
        in_order = all_of([apply("<=", start, stop), apply("<=", stop, following)])
        but_last = domain.ranges[parent]._replace(stop=plus(domain.ranges[parent].stop, -1))
        verdict = Reduce("all", (in_order,), (but_last,), TRUE)
        flag = self._memory.scratch("in_order", BOOL, [ONE])
        cores = domain.facts.device.multiprocessors or domain.facts.device.cores
        count = power_within(min(16 * cores, domain.extent(parent)))
        piece, part = domain.pieces(parent, count, may_cut=Read(flag, (ZERO,)))
        store = with_range(store, parent, part, part.axis)
        return [
            Write(flag, Store.plain((ZERO,), verdict, (), store.span)),
            Write(array, store._replace(ranges=(piece, *store.ranges)), apart=piece.axis),
        ]

    def _divisible(self, store: Store) -> list[Axis]:
        """The axes along which a scatter's terms could be shared out, the best first."""
        domain, taken = self._domain, owning(store) | frozen_axes([store])
        found = [x for x, *_ in store.ranges if x not in taken and not domain.parents(x)]
        return sorted(found, key=lambda axis: domain.extent(axis) < 64)

    def _copies(self, array: Array, store: Store) -> int:
        """As many as are worth clearing and summing."""
        domain, device = self._domain, self._domain.facts.device
        domain.guess_loaded_extents(store)
        if self._is_shared(store) or not (axes := self._divisible(store)):
            return 1
        work = domain.volume(each.axis for each in store.ranges)
        size = max(self._costs.elements(array), 1)
        cores = device.multiprocessors or device.cores
        most = min(work // (16 * size), 16 * cores)
        count = max(most, cores if work >= 4 * cores * size else 1)
        return power_within(
            min(count, work // LEAST_WORK, domain.extent(axes[0]), self._room // size)
        )
