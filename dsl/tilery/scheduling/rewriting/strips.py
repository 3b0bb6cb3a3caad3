"""Strip-mines an axis that indices divide, so that they count up or stand still along vectors.

With `x = 2 * strip + within`, `x // 2` is `strip` and `x % 2` is `within`.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from functools import partial, reduce

from tilery.declared.affine import affine
from tilery.declared.graph import (
    ONE,
    ZERO,
    Apply,
    Axis,
    Node,
    Range,
    Read,
    Reduce,
    Store,
    apply,
    const,
    rewritten,
    substituted,
    walk,
)
from tilery.scheduling.costs import WIDEST_STEP, Costs
from tilery.scheduling.facts import formula
from tilery.scheduling.nodes import COMBINING, frozen_axes, minus, plus, times, with_range
from tilery.scheduling.patterns import product_axes
from tilery.scheduling.rewriting.folding import folded
from tilery.scheduling.rewriting.layout import SHORT
from tilery.scheduling.rewriting.peeling import free_ranges
from tilery.scheduling.rewriting.simplify import LONGEST_UNROLLED
from tilery.scheduling.stage import Write

_FEWEST_STRIPS = 2


class Strips:
    def __init__(self, costs: Costs) -> None:
        self._costs, self._domain = costs, costs.domain

    def __call__(self, write: Write) -> list[Write]:
        """The whole strips, and then what they leave. Stores in a loop must stay in step."""
        if self._domain.facts.is_gpu or write.store.adds or write.store.loops:
            return [write]
        store = rewritten(write.store, partial(self._reduction, write.store))
        steps = self._costs.steps(write.array, store.indices)
        close = {axis for axis, step in steps.items() if step and step <= WIDEST_STEP}
        return [write._replace(store=x) for x in self._mined(store, close)]

    def _reduction(self, store: Store, node: Node) -> Node:
        if not (isinstance(node, Reduce) and node.kind in COMBINING) or product_axes(node):
            return node
        if not frozen_axes([store]).isdisjoint(node.binds):
            return node
        terms = Store((), node.operands[0], node.ranges, node.guard, False, (), store.span)
        # Unrolled, such strips would be read with long steps.
        parts = self._mined(terms, set(), range(SHORT + 1, LONGEST_UNROLLED + 1))
        totals = list[Node](Reduce(node.kind, (x.value,), x.ranges, x.guard) for x in parts)
        return reduce(partial(apply, COMBINING[node.kind]), [x.at(node.span) for x in totals])

    def _mined(
        self, store: Store, close: set[Axis], barred: Container[int | None] = ()
    ) -> list[Store]:
        """Along the axes that are `close` in memory, or that a read is contiguous along."""
        domain, nodes = self._domain, list(walk([store]))
        indices = walk(x.indices for x in nodes if isinstance(x, Read))
        divisions = [x for x in indices if isinstance(x, Apply) and x.function in ("//", "%")]
        if not divisions:
            return [store]
        steps = self._costs.least_steps(store.value)
        fixed = {a for x in nodes if isinstance(x, Reduce) and product_axes(x) for a in x.axes}
        for each in free_ranges(store, domain):
            is_free = each.axis not in fixed and each.axis.name not in domain.facts.tiles
            is_close = each.axis in close or steps.get(each.axis) == 1
            if is_free and is_close and (size := self._size(each, divisions, barred)):
                whole, *rest = self._cut(store, each, size)
                return [*self._mined(whole, set(), barred), *rest]
        return [store]

    def _size(
        self, each: Range, divisions: Sequence[Apply], barred: Container[int | None]
    ) -> Node | None:
        """The largest divisor that strips would do away with."""
        facts, sizes = self._domain.facts, dict[Node, int]()
        for x, y in (division.arguments for division in divisions):
            if x.is_loaded or affine(x).slope(each.axis) != 1 or formula(y) is None:
                continue
            number, about = affine(y).number, facts.about(y) or 0
            # A short strip is unrolled, which settles a division whatever is added to the axis.
            is_settled = (
                minus(x, each.axis) is minus(ZERO, each.start) or 0 < (number or 0) <= SHORT
            )
            is_several = 1 < about <= self._domain.extent(each.axis) // _FEWEST_STRIPS
            if is_settled and is_several and number not in barred:
                sizes[y] = about
        size = max(sizes, key=sizes.__getitem__, default=None)
        return size if size and facts.is_at_most(minus(ONE, size), 0) else None

    def _if_few(self, count: Node) -> Node:
        """As a constant, so that the strips can be unrolled."""
        number = self._domain.facts.exactly(count, SHORT)
        return count if number is None else const(number)

    def _cut(self, store: Store, each: Range, size: Node) -> list[Store]:
        domain, (axis, start, stop) = self._domain, each
        fold = partial(folded, domain)
        length = fold(apply("maximum", minus(stop, start), ZERO))
        count = self._if_few(fold(apply("//", length, size)))
        strip = domain.derived(axis, f"{axis.name}_strip", ZERO, count)
        within = domain.derived(axis, f"{axis.name}_within", ZERO, size)
        ranges = tuple(y for x in store.ranges for y in ((strip, within) if x == each else (x,)))
        place = plus(plus(start, times(strip.axis, size)), within.axis)
        whole = rewritten(substituted(store._replace(ranges=ranges), {axis: place}), fold)
        if domain.facts.is_at_most(fold(apply("%", length, size)), 0):
            return [whole]
        left = plus(start, times(strip.stop, size))
        rest = domain.derived(axis, f"{axis.name}_rest", left, stop)
        return [whole, with_range(store, axis, rest, rest.axis)]
