"""Finds the scans that no loop of a stage can carry along, and gives each another way."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tilery.declared.graph import (
    Axis,
    Node,
    Reduce,
    Scan,
    all_of,
    is_within,
    replace_part,
    substituted,
    walk,
)
from tilery.scheduling.choosing.scratch import Keeper
from tilery.scheduling.domain import Domain
from tilery.scheduling.nodes import plus
from tilery.scheduling.stage import Stage, Tiling, exposed, stores_of
from tilery_compiler.diagnostics import CompileError


def without_stray_scans(stage: Stage, keeper: Keeper) -> dict[Node, Node]:
    """An earlier launch keeps each, or else it is reduced anew for every index."""
    (writes, tiling), domain, found = stage, keeper.domain, dict[Node, Node]()
    span = writes[0].store.span
    strays = (_strays([w.store], w.axes, tiling, domain, is_outermost=True) for w in writes)
    scans = dict.fromkeys(scan for some in strays for scan in some)
    if around := _reductions_around([*scans], stage, keeper):
        return {node: keeper.keep(node, (), span) for node in around}
    for scan in scans:
        axis, start, stop = scan.range
        own = replace_part(scan, index=axis)
        is_stored = any(write.store.value is own for write in writes)
        if keeper.can_keep(own) and domain.is_rectangular(axis) and not is_stored:
            found[scan] = substituted(keeper.keep(own, (), span), {axis: scan.index})
        elif isinstance(scan.kind, str):
            bounds = (scan.index, stop) if scan.is_reversed else (start, plus(scan.index, 1))
            part = domain.new(axis.name, *bounds)
            operands, guard = substituted((scan.operands, scan.guard), {axis: part.axis})
            guard = all_of([guard, is_within(part.axis, start, stop)])
            found[scan] = Reduce(scan.kind, operands, (part,), guard)
        else:
            message = f"no loop can carry this scan along `{axis.name}` to where it is used"
            hint = "store it to an array, and use that in another kernel"
            raise CompileError("unschedulable", message, scan.span or span, help=hint)
    return found


def _reductions_around(strays: Sequence[Scan], stage: Stage, keeper: Keeper) -> list[Reduce]:
    """Where a scan is too large to keep, the innermost that a launch of their own could carry."""
    if all(keeper.can_keep(replace_part(scan, index=scan.range.axis)) for scan in strays):
        return []
    stores = stores_of(stage.writes)
    kept = {write.store.value for write in stage.writes if keeper.is_kept(write.array)}

    def has_scan(node: Reduce) -> bool:
        inside = (x for x in walk(node.children) if isinstance(x, Scan))
        return any(x.index in x.binds and x.index in node.axes for x in inside)

    nodes = (x for x in walk(stores) if isinstance(x, Reduce) and has_scan(x))
    found = [x for x in nodes if keeper.can_keep(x) and x not in kept]
    return [node for node in found if {*found}.isdisjoint(walk(node.children))]


def _strays(
    parts: Sequence[object],
    axes: Sequence[Axis],
    tiling: Tiling,
    domain: Domain,
    *,
    is_outermost: bool = False,
) -> Iterator[Scan]:
    """A nest carries scans along one of its axes, in one direction, in its innermost loop."""
    carried, free = None, {*axes} - {parent for axis in axes for parent in domain.parents(axis)}
    for node in reversed([*exposed(parts, tiling.of_states)]):
        if not is_outermost and node.axes.isdisjoint(axes):
            continue
        if isinstance(node, Scan):
            is_own, way = node.index in node.binds, (node.index, node.is_reversed)
            if is_own and node.index in tiling.whole:
                continue
            can_carry = is_own and node.index in free and node.axes <= domain.ranges.keys()
            if not (can_carry and (carried := carried or way) == way):
                yield node
        elif looped := [axis for axis in node.binds if axis not in tiling.of_states]:
            yield from _strays(node.children, looped, tiling, domain)
