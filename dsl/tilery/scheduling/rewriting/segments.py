"""Counts a short segment from its own start, so that a GPU's program can take several at once."""

from __future__ import annotations

from tilery.declared.graph import (
    Node,
    Range,
    Reduce,
    replace_part,
    rewritten,
    substituted,
)
from tilery.scheduling.domain import Domain
from tilery.scheduling.nodes import COMBINING, frozen_axes, plus, with_range
from tilery.scheduling.patterns import product_axes
from tilery.scheduling.stage import Write

#: A longer segment gives one program enough to do.
_LONGEST_SHARED = 256


def from_segment_starts(write: Write, domain: Domain) -> Write:
    """Segments then go in step, so their parent can have a tile."""
    store = write.store
    if store.loops or (store.adds and not write.is_shared):
        return write
    frozen = frozen_axes([store])

    def is_short(each: Range) -> bool:
        is_segment = each.start.is_loaded and bool(each.start.axes)
        is_free = frozen.isdisjoint([each.axis, *each.start.axes])
        return is_segment and is_free and domain.extent(each.axis) <= _LONGEST_SHARED

    def rebased(node: Node) -> Node:
        if not isinstance(node, Reduce) or node.kind not in COMBINING or product_axes(node):
            return node
        for place, each in enumerate(node.ranges):
            if is_short(each):
                own = domain.from_zero(each)
                later = node.operands, node.ranges[place + 1 :], node.guard
                operands, rest, guard = substituted(later, {each.axis: plus(each.start, own.axis)})
                ranges = (*node.ranges[:place], own, *rest)
                return replace_part(node, operands=operands, ranges=ranges, guard=guard)  # type: ignore[no-any-return]
        return node

    store = rewritten(store, rebased)
    if each := next(filter(is_short, store.ranges), None):
        own = domain.from_zero(each)
        store = with_range(store, each.axis, own, plus(each.start, own.axis))
    return write._replace(store=store)
