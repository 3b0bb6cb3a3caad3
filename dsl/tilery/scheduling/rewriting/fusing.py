"""Reads and writes arrays through flat views, where their last axes lie end to end."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import permutations

from tilery.declared.affine import affine
from tilery.declared.graph import (
    ZERO,
    Array,
    Axis,
    Const,
    Node,
    Range,
    Read,
    Reduce,
    replace_part,
    replaced,
    rewritten,
    walk,
)
from tilery.scheduling.costs import WIDEST_STEP
from tilery.scheduling.domain import Domain
from tilery.scheduling.memory import Memory
from tilery.scheduling.nodes import frozen_axes, is_looked_up, plus, times
from tilery.scheduling.stage import Write

#: A longer row gains nothing by being joined with the next.
_LONGEST_FUSED = 512


def fused(write: Write, domain: Domain, memory: Memory) -> Write | None:
    """With some two axes as one, if there are such."""
    nodes = list(walk([write.store]))
    binders = [write.store.ranges, *(x.ranges for x in nodes if isinstance(x, Reduce))]
    frozen = frozen_axes([write.store])
    for outer, inner in dict.fromkeys(pair for x in binders for pair in permutations(x, 2)):
        axes = {outer.axis, inner.axis}
        if (
            inner.start is ZERO
            and domain.extent(inner.axis) <= _LONGEST_FUSED
            and all(map(domain.is_rectangular, axes))
            and frozen.isdisjoint(axes)
            and all(axis.name not in domain.facts.tiles for axis in axes)
            and all((outer in ranges) == (inner in ranges) for ranges in binders)
            and (result := _fused_pair(write, outer, inner, domain, memory))
        ):
            return result
    return None


def _fused_pair(
    write: Write, outer: Range, inner: Range, domain: Domain, memory: Memory
) -> Write | None:
    """If both axes only ever index the last two axes of arrays in which rows touch."""
    axes, width = {outer.axis, inner.axis}, inner.stop
    flat = Range(Axis("", -1), times(outer.start, width), times(outer.stop, width))

    def access(array: Array, indices: tuple[Node, ...]) -> tuple[Array, tuple[Node, ...]] | None:
        if len(indices) < 2 or indices[-1] is not inner.axis or array.shape[-1] is not width:
            return None
        row = affine(indices[-2])
        shift = row.without(outer.axis).node
        if row.slope(outer.axis) != 1 or inner.axis in shift.axes:
            return None
        if not (view := memory.flattened(array)):
            return None
        return view, (*indices[:-2], plus(flat.axis, times(shift, width)))

    def ranges(old: Sequence[Range]) -> tuple[Range, ...]:
        return tuple(flat if each == inner else each for each in old if each != outer)

    def rule(node: Node) -> Node:
        if isinstance(node, Read) and (found := access(node.array, node.indices)):
            return Read(*found)
        return replace_part(node, ranges=ranges(node.ranges)) if isinstance(node, Reduce) else node

    store = rewritten(write.store, rule)
    array, indices = access(write.array, store.indices) or (write.array, store.indices)
    store = store._replace(indices=indices, ranges=ranges(store.ranges))
    if any(node in axes for node in walk([store])):
        return None
    name = f"{outer.axis.name}_{inner.axis.name}"
    own = domain.derived(inner.axis, name, flat.start, flat.stop).axis
    return write._replace(array=array, store=replaced(store, {flat.axis: own}))


def with_known_steps(write: Write, memory: Memory) -> Write:
    """`x[i, 2]` in rows of 3 becomes `x[3 * i + 2]`, whose step the back end then knows."""

    def access(array: Array, indices: tuple[Node, ...]) -> tuple[Array, tuple[Node, ...]]:
        match indices, array.shape:
            case (*outer, row, Const(_, column)), (*_, Const(_, width) as step):
                is_short = 0 <= column < width <= WIDEST_STEP and not (
                    row.is_loaded or is_looked_up(row)
                )
                if is_short and row.axes and (view := memory.flattened(array)):
                    return view, (*outer, plus(times(row, step), int(column)))
        return array, indices

    store = rewritten(
        write.store, lambda x: Read(*access(x.array, x.indices)) if isinstance(x, Read) else x
    )
    array, indices = access(write.array, store.indices)
    return write._replace(array=array, store=store._replace(indices=indices))
