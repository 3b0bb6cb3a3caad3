"""Reshapes a store's axes for long and contiguous vectors: peels, fuses and unrolls them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from tilery.declared.affine import slack
from tilery.declared.graph import Axis, Node, Read, Reduce, substituted, walk
from tilery.scheduling.costs import LEAST_WORK, WIDEST_STEP, Costs
from tilery.scheduling.domain import Domain
from tilery.scheduling.memory import Memory
from tilery.scheduling.nodes import plus
from tilery.scheduling.patterns import product_axes
from tilery.scheduling.rewriting.fusing import fused, with_known_steps
from tilery.scheduling.rewriting.peeling import free_ranges, peeled
from tilery.scheduling.rewriting.segments import from_segment_starts
from tilery.scheduling.rewriting.simplify import LONGEST_UNROLLED, GraphSimplifier
from tilery.scheduling.stage import Write

#: Of the copies of a store's nodes that unrolling its axes makes.
_MOST_UNROLLED = 600
#: The longest axis that is unrolled, and the longest step between places that lie side by side.
SHORT = 4


def _is_read_anyway(axis: Axis, count: int, nodes: Sequence[Node]) -> bool:
    """Whether the arrays read along it are also read at as many other places, as by a sum."""
    reads = [node for node in nodes if isinstance(node, Read)]
    others = Counter(read.array for read in reads if axis not in read.axes)
    own = {read.array for read in reads if axis in read.axes}
    return bool(own) and all(others[array] >= count for array in own)


class LayoutChooser:
    def __init__(self, domain: Domain, memory: Memory, costs: Costs) -> None:
        self._domain, self._memory, self._costs = domain, memory, costs
        self._simplify = GraphSimplifier(domain)

    def __call__(self, write: Write) -> Iterator[Write]:
        """The write is simplified already."""
        if self._domain.facts.is_gpu:
            write = self._simplified(from_segment_starts(write, self._domain))
        interior, *edges = peeled(write, self._costs)
        interior = self._simplified(interior, unrolls=True)
        while longer := fused(interior, self._domain, self._memory):
            interior = self._simplified(longer)
        for part in self._unrolled(interior):
            yield part if self._domain.facts.is_gpu else with_known_steps(part, self._memory)
        yield from map(self._simplified, edges)

    def _simplified(self, write: Write, *, unrolls: bool = False) -> Write:
        return write._replace(store=self._simplify(write.store, unrolls=unrolls))

    def _is_gathered_from_cache(self, value: Node) -> bool:
        """Whether it only reads a small array, in steps that are too wide for shuffles."""
        if not isinstance(value, Read) or self._domain.facts.is_gpu:
            return False
        steps = self._costs.steps(value.array, value.indices).items()
        least = min((n or 0 for axis, n in steps if self._domain.extent(axis) > SHORT), default=0)
        size = self._costs.elements(value.array) * value.dtype.size
        return least > WIDEST_STEP and size <= self._domain.facts.device.l2_bytes

    def _repays_unrolling(self, axis: Axis, write: Write, nodes: Sequence[Node]) -> bool:
        """Whether its places lie side by side in some array, share much work, or settle a test."""
        volume, accesses = self._domain.volume, [Read(write.array, write.store.indices), *nodes]
        steps = (self._costs.steps(x.array, x.indices) for x in accesses if isinstance(x, Read))
        if self._is_gathered_from_cache(write.store.value):
            return False  # The copies would share nothing, and take long to compile.
        if any(0 < (each.get(axis) or 0) <= SHORT for each in steps):
            return True
        if any(slack(x) and axis in x.axes and not x.is_loaded for x in nodes):
            return True
        others = volume({*write.axes} - {axis})
        return any(x.is_loaded and axis not in x.axes and volume(x.axes) >= others for x in nodes)

    def _unrolled(self, write: Write) -> Iterator[Write]:
        """A store for each place along a short axis, so that they share what they can."""
        domain, store = self._domain, write.store
        nodes = list(walk([store]))
        in_products = {
            a
            for x in nodes
            if isinstance(x, Reduce) and product_axes(x) and domain.volume(x.binds) > 64
            for a in x.axes
        }
        steps = self._costs.steps(write.array, store.indices)
        is_reduced = any(
            domain.volume(x.binds) > LEAST_WORK for x in nodes if isinstance(x, Reduce)
        )
        for axis, start, _ in free_ranges(store, domain):
            count, size = domain.exact_length(axis), sum(axis in node.axes for node in nodes)
            if count is None or count < 1 or count * size > _MOST_UNROLLED:
                continue
            is_far = (steps.get(axis) or 0) > LONGEST_UNROLLED >= count
            if count > SHORT and not (is_far and _is_read_anyway(axis, count, nodes)):
                continue
            if count > 1 and (
                (store.adds and (domain.facts.is_gpu or bool(store.loops)))
                or (len(store.ranges) == 1 and not is_reduced)
                or (axis in in_products and (domain.facts.is_gpu or (steps.get(axis) or 0) > SHORT))
                or not self._repays_unrolling(axis, write, nodes)
            ):
                continue
            for step in range(count):
                rest = store._replace(ranges=tuple(x for x in store.ranges if x.axis is not axis))
                part = write._replace(store=substituted(rest, {axis: plus(start, step)}))
                yield from self._unrolled(self._simplified(part))
            return
        yield write
