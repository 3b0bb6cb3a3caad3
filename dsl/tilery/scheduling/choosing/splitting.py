"""Cuts a long reduction or scan into pieces, where a stage would have too few programs.

An earlier launch reduces each piece. The stage then only combines what that left.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilery.declared.graph import (
    TRUE,
    ZERO,
    Array,
    Axis,
    Loop,
    Node,
    Read,
    Reduce,
    Scan,
    apply,
    const,
    replace_part,
    replaced,
    substituted,
    walk,
)
from tilery.scheduling.choosing.scratch import Keeper
from tilery.scheduling.costs import LEAST_WORK, Costs
from tilery.scheduling.nodes import COMBINING, plus
from tilery.scheduling.patterns import softmax_peak
from tilery.scheduling.stage import Stage, Write, common_ranges, exposed, stores_of
from tilery.tiling.problem import MOST_SPLITS, power_within

#: Rounding errors grow with the number of terms that are added one after another.
_LONGEST_SUM = 1 << 14
#: A GPU's loop of products needs so many to repay filling its pipeline.
_PIPELINED_TRIPS = 8
#: A reduction whose terms each have so many of their own is cut finer than its tiles.
_HEAVY_TERM = 64
_INDEXING = ("argmax", "argmin")


class Splitter:
    def __init__(self, keeper: Keeper, costs: Costs) -> None:
        self._keeper, self._costs, self._domain = keeper, costs, costs.domain
        self._partials: set[Array] = set()

    def _trips(self, axes: Sequence[Axis], stage: Stage) -> int:
        return math.prod(self._costs.tiles(axis, stage.tiling) for axis in axes)

    def _count(self, node: Reduce | Scan, stage: Stage, wanted: int) -> int:
        """As many of the `wanted` pieces as each have enough to do, and fit in scratch."""
        volume, kept = self._domain.volume, node.axes.difference(node.binds)
        nested = (x for x in walk([node]) if x is node or not x.axes.isdisjoint(node.binds))
        work = max(volume(x.axes.union(x.binds)) for x in nested)
        affordable = work // (4 * LEAST_WORK)
        fitting = self._keeper.room // volume(kept)
        is_pipelined = self._domain.facts.is_gpu and node in stage.tiling.products
        trips = self._trips(node.binds, stage) // (_PIPELINED_TRIPS if is_pipelined else 2)
        if work >= _HEAVY_TERM * volume(kept.union(node.binds)) and isinstance(node, Reduce):
            trips = max(trips, volume(node.binds) // self._costs.lanes)
        return power_within(min(wanted, trips, affordable, fitting, MOST_SPLITS))

    def _keep(self, partial: Reduce, piece: Axis, stage: Stage) -> Read:
        tiled = stage.tiling.dims(partial.axes - {piece})
        order = [piece, *self._domain.ordered(partial.axes - {piece, *tiled}), *tiled]
        kept = self._keeper.keep(partial, order, stage.writes[0].store.span)
        self._partials.add(kept.array)
        return kept

    # Reductions

    def reductions(self, stage: Stage, wanted: int) -> dict[Node, Node]:
        """The innermost first, each with what is to replace it."""
        if any(write.array in self._partials for write in stage.writes):
            return {}
        # A GPU needs so many programs that one within a reduction of a single tile is cut too.
        whole = stage.tiling.whole if self._domain.facts.is_gpu and wanted > 1 else ()
        nodes = [x for x in exposed(stores_of(stage.writes), whole) if isinstance(x, Reduce)]
        # Apart from its peak, a product of a softmax's powers would compute the scores again.
        peaks = {softmax_peak(x) for x in nodes if x in stage.tiling.products} - {None}
        nodes = [x for x in nodes if x not in peaks and softmax_peak(x) not in peaks]
        counts = {x: self._pieces(x, stage, wanted) for x in nodes if self._can_split(x)}
        long = {node: count for node, count in counts.items() if count > 1}
        first = (node for node in long if long.keys().isdisjoint(walk(node.children)))
        return {node: self._in_pieces(node, long[node], stage) for node in first}

    def _can_split(self, node: Reduce) -> bool:
        is_partial = any(isinstance(x, Read) and x.array in self._partials for x in node.operands)
        is_in_order = any(isinstance(x, Scan | Loop) for x in walk(node.children))
        # A piece's index of -1 must mean that it has none.
        if node.kind in _INDEXING and not self._domain.proves(ZERO, node.ranges[0].start):
            return False
        return (
            isinstance(node.kind, str)
            and not (is_partial or is_in_order)
            and self._keeper.can_keep(node)
        )

    def _pieces(self, node: Reduce, stage: Stage, wanted: int) -> int:
        if node.kind == "sum" and node.dtype.is_float and node not in stage.tiling.products:
            wanted = max(wanted, self._trips(node.binds, stage) // _LONGEST_SUM)
        return self._count(node, stage, max(wanted, self._cached_pieces(node, stage)))

    def _cached_pieces(self, node: Reduce, stage: Stage) -> int:
        """So many that what the results of a piece all read stays in the cache between them."""
        costs, device = self._costs, self._domain.facts.device
        if node in stage.tiling.products or self._domain.facts.is_gpu:
            return 1
        reads = (x for x in walk(node.operands) if isinstance(x, Read) and x.axes >= {*node.binds})
        shared = {
            x.array: min(self._domain.volume(node.binds), costs.elements(x.array)) * x.dtype.size
            for x in reads
            if self._trips([*(node.axes - x.axes)], stage) > 1
        }
        size = sum(shared.values())
        return 4 * size // device.l2_bytes if size > 2 * device.l2_bytes else 1

    def _in_pieces(self, node: Reduce, count: int, stage: Stage) -> Node:
        domain = self._domain
        usable = [axis for axis in node.binds if domain.parents(axis).isdisjoint(node.binds)]
        axis = max(usable, key=lambda axis: min(self._trips([axis], stage), count))
        size = stage.tiling.sizes.get(axis, 1)
        if self._trips([axis], stage) < count:
            size = min(size, self._costs.lanes)
        piece, part = domain.pieces(axis, count, size)
        ranges = tuple(part if each.axis is axis else each for each in node.ranges)
        operands, ranges, guard = substituted(
            (node.operands, ranges, node.guard), {axis: part.axis}
        )
        kept = self._keep(Reduce(node.kind, operands, ranges, guard), piece.axis, stage)
        if node.kind not in _INDEXING:
            return Reduce(node.kind, (kept,), (piece,), TRUE)
        # The piece whose best is best, among those that have an index.
        best = substituted(node.operands, {axis: kept})
        winner = Reduce(node.kind, best, (piece,), apply("<=", ZERO, kept))
        index = substituted(kept, {piece.axis: winner})
        return apply("where", apply("<", winner, ZERO), const(-1), index)

    # Scans

    def scans(self, stage: Stage, wanted: int) -> list[Write]:
        """The stage's writes, with each piece scanned from the total of those before it."""
        domain, (writes, tiling) = self._domain, stage
        nodes = list(exposed(stores_of(writes)))
        scans = [x for x in nodes if isinstance(x, Scan) and x.index not in tiling.whole]
        if (
            not scans
            or tiling.of_states
            or any(isinstance(node, Loop) for node in walk(stores_of(writes)))
        ):
            return []
        whole, count = scans[0].range, self._count(scans[0], stage, wanted)
        if not (count > 1 and whole in common_ranges(writes) and domain.is_rectangular(whole.axis)):
            return []
        for scan in scans:
            total = Reduce(scan.kind, scan.operands, (whole,), scan.guard)
            is_nested = any(inner in scans for inner in walk(scan.children))
            assert (scan.range, scan.is_reversed) == (whole, scans[0].is_reversed)
            if scan.kind not in COMBINING or is_nested or not self._keeper.can_keep(total):
                return []
        piece, part = domain.pieces(whole.axis, count, tiling.sizes.get(whole.axis, 1))
        moved: dict[Axis, Node] = {whole.axis: part.axis}
        values: dict[Node, Node] = {}
        for scan in scans:
            operands, guard = substituted((scan.operands, scan.guard), moved)
            totals = self._keep(Reduce(scan.kind, operands, (part,), guard), piece.axis, stage)
            bounds = (plus(piece.axis, 1), piece.stop) if scan.is_reversed else (ZERO, piece.axis)
            earlier = domain.derived(piece.axis, "earlier", *bounds)
            before = Reduce(
                scan.kind, (substituted(totals, {piece.axis: earlier.axis}),), (earlier,), TRUE
            )
            own = replace_part(scan, operands=operands, range=part, guard=guard, index=part.axis)
            values[substituted(scan, moved)] = apply(COMBINING[str(scan.kind)], before, own)

        def in_pieces(write: Write) -> Write:
            ranges = (piece, *(part if each == whole else each for each in write.store.ranges))
            store = substituted(write.store._replace(ranges=ranges), moved)
            return write._replace(store=replaced(store, values))

        return [*map(in_pieces, writes)]
