"""Decides what an earlier launch should leave in scratch: repeated work, and packed operands."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from tilery.declared.graph import (
    ONE,
    TRUE,
    ZERO,
    Array,
    Axis,
    Final,
    Loop,
    Node,
    Range,
    Read,
    Reduce,
    Store,
    Variable,
    apply,
    substituted,
    walk,
)
from tilery.scheduling.costs import LEAST_WORK, AccessPattern, Costs
from tilery.scheduling.domain import Domain
from tilery.scheduling.memory import Memory
from tilery.scheduling.nodes import ceiling, minus, times
from tilery.scheduling.sites import ValueSite, nest_of, sites_of
from tilery.scheduling.stage import Stage, Write, stores_of
from tilery_compiler.diagnostics import Span

#: A value is kept if that saves this share of a stage's work, and more than a launch costs.
_LEAST_SHARE, LAUNCH = 0.03, 4 * LEAST_WORK
#: Any array of this many elements is small.
_SMALL = 1 << 16
_LONG_ROW = 256
_PLACE = Axis("")


class Keeper:
    """`writes` gathers the stores that must come before the present stage."""

    def __init__(self, domain: Domain, memory: Memory, costs: Costs, largest: int) -> None:
        """`largest` is the number of elements in the kernel's largest array."""
        self.domain, self._memory, self._costs = domain, memory, costs
        self.room = max(2 * largest, _SMALL)
        self.writes: list[Write] = []
        #: The arrays whose stages are being planned. They may come after the present one.
        self.unwritten = set[Array]()
        self._arrays: dict[Node, Array] = {}

    def is_kept(self, array: Array) -> bool:
        return self._memory.is_kept(array)

    def can_keep(self, node: Node) -> bool:
        domain, axes = self.domain, self.domain.with_parents(node.axes)
        if not all(map(domain.hull, node.axes)) or not axes <= domain.ranges.keys():
            return False
        # Outside its guards and ragged bounds, a `while` might not end.
        if any(isinstance(x, Loop) and not x.bounds for x in walk([node])):
            return False
        return self._elements(node) <= self.room

    def _elements(self, node: Node) -> int:
        hulls = filter(None, map(self.domain.hull, node.axes))
        return math.prod(self.domain.facts.about(minus(stop, start)) or 1 for start, stop in hulls)

    def keep(self, node: Node, order: Sequence[Axis], span: Span) -> Read:
        """Its axes lie in the scratch array as they do in `order`, after any others."""
        domain = self.domain
        steps = self._costs.least_steps(node)
        others = (a for a in domain.ordered(node.axes) if a not in order)
        axes = [
            *sorted(others, key=lambda axis: -steps.get(axis, math.inf)),
            *(a for a in order if a in node.axes),
        ]
        ranges = [self._rectangular(axis) for axis in axes]
        shape = [self._size(each) for each in ranges]
        is_long = order and shape[1:] and domain.extent(ranges[-1].axis) >= _LONG_ROW
        if is_long and not domain.facts.is_gpu:
            # With rows a power of two apart, a column would fall in a few sets of a CPU's cache.
            line = 64 // node.dtype.size
            shape[-1] = times(apply("|", ceiling(shape[-1], line), ONE), line)
        # Values that differ only in the names of their axes are kept once.
        places = [domain.derived(_PLACE, f"at{n}", *x[1:]).axis for n, x in enumerate(ranges)]
        key = substituted(node, dict(zip(axes, places, strict=True)))
        if key not in self._arrays or self._arrays[key] in self.unwritten:
            hint = f"{node.array.name}_packed" if isinstance(node, Read) else "kept"
            self._arrays[key] = self._memory.scratch(hint, node.dtype, shape)
            own = {a: x.axis for a, x in zip(axes, ranges, strict=True) if a is not x.axis}
            value = substituted(node, own)
            indices = tuple(minus(each.axis, each.start) for each in ranges)
            store = Store(indices, value, (*ranges,), TRUE, False, (), node.span or span)
            self.writes.append(Write(self._arrays[key], store))
            self._memory.kept.add(self._arrays[key])
        array = self._arrays[key]
        return Read(array, tuple(minus(a, x.start) for a, x in zip(axes, ranges, strict=True)))

    def _rectangular(self, axis: Axis) -> Range:
        hull = self.domain.hull(axis)
        assert hull
        is_own = hull == self.domain.ranges[axis][1:]
        return self.domain.ranges[axis] if is_own else self.domain.derived(axis, axis.name, *hull)

    def _size(self, each: Range) -> Node:
        size = minus(each.stop, each.start)
        return size if self.domain.proves(ZERO, size) else apply("maximum", size, ZERO)

    # Repeated work

    def repeated(self, stage: Stage, work: float, later: Sequence[Write]) -> dict[Node, Node]:
        """The innermost reductions first, since they are part of what the others cost."""
        (writes, tiling), costs = stage, self._costs
        # All of a GPU's multiprocessors wait for a launch.
        launch = LAUNCH * max(self.domain.facts.device.multiprocessors // 4, 1)
        elsewhere = Counter(x for write in later for x in walk([write.store]))
        found: dict[Node, None] = {}
        # The sides of a product are made for the `dot`, and stand nowhere in the stores.
        candidates = {*walk(stores_of(writes))}
        candidates -= {w.store.value for w in writes if self._memory.is_kept(w.array)}
        for write in writes:
            nest, fixed = nest_of(write, tiling.grid), len(tiling.grid)
            for site in sites_of([write.store], nest, tiling.products, fixed):
                node = site.node
                uses = 1 + (0 if isinstance(node, Read) else min(elsewhere[node], 3))
                repeats: float = costs.repeats(node.axes, site.nest, tiling) * uses
                # An earlier launch would compute by vectors what this one computes as scalars.
                repeats *= costs.lanes if uses > 1 and not tiling.dims(node.axes) else 1
                least = 2 if isinstance(node, Reduce | Final) else 4
                if repeats < least or node not in candidates or not self._is_candidate(node):
                    continue
                # Scratch also holds what lies between the ragged ranges of one piece or row.
                repeats *= self.domain.volume(node.axes) / self._elements(node)
                if self._saving(site, stage, repeats, uses) > max(_LEAST_SHARE * work, launch):
                    found[node] = None
                    candidates -= {x for x in walk(node.children) if x.axes == node.axes}
        # What is inside a reduction may no longer be repeated, once that is kept.
        found = dict.fromkeys(filter(_is_reduced, found)) or found
        span = writes[0].store.span
        chosen = [x for x in found if found.keys().isdisjoint(walk(x.children))]
        return {node: self.keep(node, tiling.dims(node.axes), span) for node in chosen}

    def _is_candidate(self, node: Node) -> bool:
        is_kept = isinstance(node, Read) and self._memory.is_kept(node.array)
        is_value = not isinstance(node, Loop | Variable)
        is_costly = node.is_loaded or isinstance(node, Reduce | Final)
        return is_costly and is_value and not is_kept and self.can_keep(node)

    def _saving(self, site: ValueSite, stage: Stage, repeats: float, uses: int) -> float:
        costs, tiling, total = self._costs, stage.tiling, 0.0
        fixed = len(tiling.grid)
        for part in sites_of([site.node], site.nest, tiling.products, fixed):
            total += costs.of_site(part, tiling) if not isinstance(part.node, Loop) else 0
            if access := costs.access_at(part):
                total += costs.of_access(access, tiling, may_pack=False)

        size = self.domain.volume(site.node.axes) * site.node.dtype.size
        axes = tiling.dims(site.node.axes) or self.domain.ordered(site.node.axes)
        steps = {axis: 1 if axis in axes[-1:] else size for axis in site.node.axes}
        after = costs.of_access(AccessPattern(steps, site.nest, False, size), tiling)
        after += costs.vectors(site.node.axes, site.nest, tiling)[0]
        return total * uses * (1 - 1 / repeats) - uses * after


def _is_reduced(node: Node) -> bool:
    return any(isinstance(x, Reduce | Final) and x.axes == node.axes for x in walk([node]))
