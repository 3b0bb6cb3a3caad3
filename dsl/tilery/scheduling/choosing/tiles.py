"""Chooses the axes of a stage that have tiles, their order and their sizes, for a CPU."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilery.declared.graph import Axis, Read, Reduce, walk
from tilery.language.constant_arithmetic import next_power_of_2
from tilery.scheduling.choosing.constraints import Constraints
from tilery.scheduling.choosing.grid import GridChooser
from tilery.scheduling.choosing.products import ProductFinder
from tilery.scheduling.costs import HELD_ROWS, HELD_VECTORS, Costs, StageCost, own_cost
from tilery.scheduling.stage import Tiling, Write
from tilery.tiling.problem import LARGEST_TILE, power_within

#: One more axis gets tiles if that saves this share of the cost.
_LEAST_GAIN = 0.05
#: The usual sizes of tiles on a CPU. Each further one would be a further compilation.
_LADDER = (16, 64, 256, 1024, 4096, 16384)
#: The lanes of a row, and of a whole tile.
_LONG_ROW, _CPU_TILE = 1024, 4096
#: Steps of a loop share a trip until it has about so many instructions.
_UNROLLED_WORK, _MOST_STEPS = 24, 4
#: An array of more second-level caches than this, for each core, comes from memory.
_CACHED = 8
_LINE, _PAGE = 64, 4096


class Tiler:
    def __init__(self, writes: Sequence[Write], costs: Costs) -> None:
        self._costs, self._domain = costs, costs.domain
        self._rules = rules = Constraints(writes, self._domain)
        self._base = ProductFinder(rules, costs).find()
        self._cost = StageCost(writes, rules.parallel, self._base.products, costs)

    def choose(self) -> tuple[Tiling, GridChooser]:
        tiling = self._cheapest()
        stated = self._take_stated_sizes(tiling)
        loose = [axis for axis in tiling.sizes if self._is_free(axis) and axis not in stated]
        sharing = GridChooser(self._rules, self._costs, self._cost, tiling, loose)
        self._fit(tiling)
        self._mark_whole(tiling)
        tiling.unrolls = self._unrolls(tiling)
        return tiling, sharing

    def _is_free(self, axis: Axis) -> bool:
        in_products = any(axis in x.axes.union(x.binds) for x in self._base.products)
        return not (in_products or axis in self._rules.untiled or axis in self._rules.pinned)

    # The search

    def _cheapest(self) -> Tiling:
        """Gives tiles to one more axis for as long as that pays, from each good first choice."""
        order = [*self._rules.pinned, *self._base.sizes]
        orders = [order, *([*(a for a in order if a is not x), x] for x in self._rules.pinned)]
        plain = min(self._candidates(orders), key=lambda found: found[0])
        firsts = [
            min(self._candidates([x]), key=lambda c: c[0])
            for x in self._extended([*plain[1].sizes])
        ]
        firsts.sort(key=lambda found: found[0])
        results = [plain]
        for cost, best in firsts[:2]:
            while options := [*self._candidates([*self._extended([*best.sizes])])]:
                better = min(options, key=lambda found: found[0])
                if better[0] > (1 - _LEAST_GAIN) * cost:
                    break
                cost, best = better
            results.append((cost, best))
        return min(results, key=lambda found: found[0])[1]

    def _extended(self, order: list[Axis]) -> Iterator[list[Axis]]:
        for axis in reversed(self._rules.axes):
            if axis not in order and self._is_free(axis) and self._domain.extent(axis) > 1:
                yield [*order, axis]
                yield from [[axis, *order]] * bool(order)

    def _candidates(self, orders: Sequence[Sequence[Axis]]) -> Iterator[tuple[float, Tiling]]:
        """Long rows; squares, for arrays that lie across each other; and tiles for registers."""
        lanes = self._costs.lanes
        forms = [(_LONG_ROW, _CPU_TILE), (64, _CPU_TILE)]
        lengths = (HELD_VECTORS * lanes, 2 * lanes, lanes)
        forms += ((length, HELD_ROWS * length) for length in lengths)
        forms += ((2 * length, 2 * length) for length in lengths[:1])
        if any(not loop.bounds for loop in self._rules.loops):
            forms = forms[2:4]  # Lanes wait for the slowest of their tile.
        for order in orders:
            found = {(*self._sized(order, *form).values(),): None for form in forms}
            for sizes in found:
                tiling = replace(self._base, sizes=dict(zip(order, sizes, strict=True)))
                yield self._cost(tiling), tiling

    def _sized(self, order: Sequence[Axis], length: int, lanes: int) -> dict[Axis, int]:
        sizes = {**self._base.sizes, **self._rules.pinned}
        for axis in (axis for axis in reversed(order) if axis not in sizes):
            shapes = (axes for axes in self._cost.shapes if axis in axes)
            beside = max((math.prod(sizes.get(a, 1) for a in axes) for axes in shapes), default=1)
            later = order[order.index(axis) + 1 :]
            is_row = beside == 1 or self._rules.pinned.keys() >= {*later}
            least = min(length, 64) if is_row else HELD_ROWS
            sizes[axis] = self._size(axis, min(max(lanes // beside, least), length), beside == 1)
        return {axis: sizes[axis] for axis in order}

    def _size(self, axis: Axis, most: int, is_alone: bool) -> int:
        extent, exact = self._domain.extent(axis), self._domain.exact_length(axis)
        # What one pass computes from a row that is held whole, the next can use.
        longest = _LADDER[-1]
        if is_alone and axis in self._rules.revisited and 4 * self._costs.lanes < extent <= longest:
            most = longest
        # A loop also works through the padding of what it carries.
        is_carried = any(axis in x.axes for x in self._rules.nodes if x.binds) and most <= _LONG_ROW
        if exact is not None or most < _LONG_ROW or is_carried:
            return min(next_power_of_2(extent if exact is None else exact), most)
        return min(next((size for size in _LADDER if size >= extent), most), most)

    # Adjustments

    def _take_stated_sizes(self, tiling: Tiling) -> set[Axis]:
        """Those of a spec or a tuning, wherever the axis has a choice."""
        stated = set[Axis]()
        for axis in self._rules.axes:
            size = self._domain.facts.tiles.get(axis.name)
            if size is not None and (self._is_free(axis) or axis in self._base.sizes):
                stated.add(axis)
                if size == 1 and axis not in self._base.sizes:
                    tiling.sizes.pop(axis, None)
                elif axis in tiling.sizes:
                    tiling.sizes[axis] = size
                else:
                    tiling.sizes = {axis: size, **tiling.sizes}
        return stated

    def _fit(self, tiling: Tiling) -> None:
        sizes, place = tiling.sizes, list(tiling.sizes).index
        for axes in sorted(self._cost.shapes, key=lambda axes: [*map(place, tiling.dims(axes))]):
            while tiling.lanes(axes) > 4 * LARGEST_TILE:
                loose = [
                    a for a in tiling.dims(axes) if a not in self._rules.pinned and sizes[a] > 1
                ]
                if not loose:
                    break
                axis = max(loose, key=sizes.__getitem__)
                sizes[axis] = next_power_of_2(sizes[axis]) // 2

    def _mark_whole(self, tiling: Tiling) -> None:
        """In the grid an axis needs no loop anyway, and then nothing need be relied on."""
        domain, tiling.whole = self._domain, set(self._rules.pinned)
        tiling.of_states = self._rules.of_states
        for axis, size in tiling.sizes.items():
            is_fixed = domain.exact_length(axis) is not None
            gains = is_fixed or axis in self._rules.revisited or axis not in tiling.grid
            is_near = domain.extent(axis) <= 2 * size
            is_aligned = domain.ranges[axis].start.axes.isdisjoint(tiling.sizes)
            if gains and is_near and is_aligned and domain.is_at_most(axis, size):
                tiling.whole.add(axis)
        tiling.grid = [axis for axis in tiling.grid if axis not in tiling.whole]

    def _unrolls(self, tiling: Tiling) -> dict[Axis, int]:
        """Several cheap steps a trip share the reading and writing of their running results."""
        work, barred = Counter[Axis](), set[Axis]()
        for node in (node for node in self._rules.nodes if isinstance(node, Reduce)):
            *_, last = None, *(axis for axis in node.binds if axis not in tiling.whole)
            if last:
                inside = [x for x in walk(node.children) if last in x.axes]
                work[last] += 1 + sum(own_cost(x) for x in inside if tiling.dims(x.axes))
                is_plain = node not in tiling.products and not any(x.binds for x in inside)
                is_scalar = not tiling.dims([last, *self._domain.parents(last)])
                # A tile that moves with each step has no place between the steps.
                is_plain &= not any(last in self._domain.parents(axis) for axis in node.binds)
                rows = tiling.dims(node.axes)
                if not (is_plain and is_scalar and rows) or (
                    rows[1:] and self._costs.is_held(rows, tiling)
                ):
                    barred.add(last)
        barred |= self._streamed_axes()
        counts = {
            axis: power_within(
                min(_UNROLLED_WORK // cost, self._domain.extent(axis) // 2, _MOST_STEPS)
            )
            for axis, cost in work.items()
        }
        return {axis: count for axis, count in counts.items() if count > 1 and axis not in barred}

    def _streamed_axes(self) -> set[Axis]:
        """Memory is quick only if a page is read in order, and not several of its rows at once."""
        device, found = self._domain.facts.device, set[Axis]()
        for read in (x for x in self._rules.nodes if isinstance(x, Read) and device.kind != "cuda"):
            size = read.dtype.size
            if self._costs.elements(read.array) * size > _CACHED * device.l2_bytes * device.cores:
                steps = self._costs.steps(read.array, read.indices)
                found |= {a for a, step in steps.items() if _LINE < (step or 0) * size <= _PAGE}
        return found
