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
        is_alone = self._segments(store) or self._copies(array, store, stores) == 1
        return bool(takes_turns or (store.value.dtype is array.dtype and is_alone))

    def writes(
        self, array: Array, run: Sequence[Store], stores: Sequence[Store], *, is_first: bool
    ) -> Iterator[Write]:
        """For a `run` of the array's `stores` that add. Neighbours that need copies share them."""

        def kind(found: tuple[Store, list[Write]]) -> object:
            """Equal for those that can share."""
            store, direct = found
            pieces = self._divisible(store)[:1], self._copies(array, store, stores)
            alike = store.ranges, store.value.dtype, self._is_shared(store), pieces
            return object() if direct or store.loops else alike

        tried = [(x, self._direct(array, x, stores, is_first and not n)) for n, x in enumerate(run)]
        for _, some in itertools.groupby(tried, key=kind):
            group, (direct, *_) = zip(*some, strict=True)
            count = self._copies(array, group[0], stores)
            yield from direct or self._through_copies(array, group, count, is_first)
            is_first = False

    def _direct(
        self, array: Array, store: Store, stores: Sequence[Store], is_first: bool
    ) -> list[Write]:
        """Nothing, if the store needs copies."""
        domain, ranges = self._domain, self.element_of(array, store.indices)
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
            return [
                _adding(array, Store.plain(at, x, groups, store.span), is_first) for x, at in found
            ]
        if store.value.dtype is array.dtype and (segments := self._segments(store)):
            assert not is_first
            return self._by_segments(array, store, *segments)
        if not self.is_in_place(array, store, stores):
            return []
        assert not is_first
        is_shared = self._is_shared(store) and all(x.adds or not x.loops for x in stores)
        narrowed = store._replace(value=cast(store.value, array.dtype))
        return [Write(array, narrowed, is_shared=is_shared)]

    def _through_copies(
        self, array: Array, group: Sequence[Store], count: int, is_first: bool
    ) -> Iterator[Write]:
        """Each piece of an axis adds to a copy of its own, which is as wide as the terms."""
        domain, first = self._domain, group[0]
        piece = domain.new("piece", ZERO, const(1))
        if count > 1:
            piece, part = domain.pieces(axis := self._divisible(first)[0], count)
            group = [with_range(store, axis, part, part.axis) for store in group]
        is_cleared = self.clears(count * self._costs.elements(array))
        shape = [piece.stop, *array.shape]
        copies = self._memory.scratch(
            f"{array.name}_sums", first.value.dtype, shape, is_zeroed=not is_cleared
        )
        if is_cleared:
            yield Write(copies, self.zeros(copies, first.span))
        for store in group:
            own = store._replace(
                indices=(piece.axis, *store.indices), ranges=(piece, *store.ranges)
            )
            yield Write(copies, own, is_shared=self._is_shared(store))
        ranges = self.element_of(array, first.indices)
        element = tuple(each.axis for each in ranges)
        total = Reduce("sum", (Read(copies, (piece.axis, *element)),), (piece,), TRUE)
        yield _adding(array, Store.plain(element, total, ranges, first.span), is_first)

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

    def _copies(self, array: Array, store: Store, stores: Sequence[Store]) -> int:
        """As many as are worth clearing and summing."""
        domain, device = self._domain, self._domain.facts.device
        domain.guess_loaded_extents(store)
        if self._is_shared(store) or not (axes := self._divisible(store)):
            return 1
        work = domain.volume(each.axis for each in store.ranges)
        size = max(self._costs.elements(array), 1)
        cores = device.multiprocessors or device.cores
        most = min(work // (16 * size), 16 * cores)
        # Clearing and summing go by vectors, and so do the terms only if they fill rows.
        steps = self._costs.steps(array, store.indices)
        is_rows = any(
            steps[x] == 1 and domain.extent(x) >= self._costs.lanes for x in owning(store)
        )
        effort = work * sum(x.adds for x in stores) * (1 if is_rows else self._costs.lanes)
        count = max(most, cores if effort >= 4 * cores * size else 1)
        return power_within(
            min(count, work // LEAST_WORK, domain.extent(axes[0]), self._room // size)
        )


def _adding(array: Array, terms: Store, is_first: bool) -> Write:
    """Stores what each element held, with its terms."""
    before = cast(Read(array, terms.indices), terms.value.dtype)
    total = terms.value if is_first else apply("+", before, terms.value)
    return Write(array, terms._replace(value=cast(total, array.dtype)))
