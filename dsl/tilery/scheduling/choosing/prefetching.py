"""Finds the rows that a CPU cannot foresee by itself: those looked up, and those far apart."""

from __future__ import annotations

from tilery.declared.graph import Axis, Node, Read, Variable, rewritten, substituted, walk
from tilery.scheduling.costs import Costs
from tilery.scheduling.memory import Memory
from tilery.scheduling.nodes import plus, times
from tilery.scheduling.sites import nest_of, sites_of
from tilery.scheduling.stage import Stage, stores_of

#: So many bytes are asked for ahead, in no more rows than the second.
_BYTES_AHEAD, _ROWS_AHEAD = 4096, 12
#: In bytes. The hardware follows shorter steps.
_FAR_STEP = 1024


def upcoming_rows(stage: Stage, costs: Costs, memory: Memory) -> dict[Read, Read]:
    (writes, tiling), domain, found = stage, costs.domain, {}
    reads = [node for node in walk(stores_of(writes)) if isinstance(node, Read)]
    for access in [*reads, *(Read(write.array, write.store.indices) for write in writes)]:
        is_large = costs.elements(access.array) * access.dtype.size > domain.facts.device.l2_bytes
        looked_up = [index for index in access.indices if index.is_loaded]
        if domain.facts.is_gpu or not (
            is_large and looked_up and len(tiling.dims(access.axes)) == 1
        ):
            continue
        (along,), steps = tiling.dims(access.axes), costs.steps(access.array, access.indices)
        moving = domain.ordered(axis for index in looked_up for axis in index.axes)
        is_cheap = not any(x.binds or isinstance(x, Variable) for x in walk(looked_up))
        if moving and is_cheap and steps[along] == 1:
            row = min(domain.extent(along), tiling.sizes[along]) * access.dtype.size
            ahead = max(min(_BYTES_AHEAD // row, _ROWS_AHEAD), 1)
            indices = rewritten(access.indices, lambda x, a=moving[-1]: _run_on(x, a, memory))  # type: ignore[misc]
            found[access] = Read(
                access.array, substituted(indices, {moving[-1]: plus(moving[-1], ahead)})
            )
    return found if domain.facts.is_gpu or tiling.products else _strips(stage, costs) | found


def _strips(stage: Stage, costs: Costs) -> dict[Read, Read]:
    """Short rows that a loop takes from one page after another."""
    (writes, tiling), found = stage, {}
    for write in writes:
        for site in sites_of([write.store], nest_of(write, tiling.grid), tiling.products):
            read, access = site.node, costs.access_at(site)
            if not (access and isinstance(read, Read) and len(tiling.dims(read.axes)) == 1):
                continue
            looped = [a for a in site.nest if a not in tiling.grid and a not in tiling.whole]
            (along,), size = tiling.dims(read.axes), read.dtype.size
            if not looped or looped[-1] in tiling.sizes or access.steps.get(along) != 1:
                continue
            step, row = access.steps.get(looped[-1]) or 0, tiling.sizes[along] * size
            is_cold = access.bytes > costs.domain.facts.device.l2_bytes
            is_long = costs.domain.extent(looped[-1]) > 4 * _ROWS_AHEAD
            if is_cold and is_long and step * size >= _FAR_STEP >= 2 * row:
                later = {
                    looped[-1]: plus(looped[-1], max(min(_BYTES_AHEAD // row, _ROWS_AHEAD), 1))
                }
                found[read] = Read(read.array, substituted(read.indices, later))
    return found


def _run_on(node: Node, axis: Axis, memory: Memory) -> Node:
    """A read of indices that goes on into the next row when `axis` passes the end of its own."""
    if not (isinstance(node, Read) and node.indices[1:] and node.indices[-1] is axis):
        return node
    *outer, row, _ = node.indices
    view = memory.flattened(node.array)
    return Read(view, (*outer, plus(times(row, node.array.shape[-1]), axis))) if view else node
