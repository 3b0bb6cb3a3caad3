"""Chooses a stage's tiles and warps on a GPU.

Tiles start as short as coalescing allows. They are then doubled, one axis at a time, until the
threads of a few warps each have a few lanes: along the grid while that leaves programs for every
multiprocessor, and otherwise along the loops. None of this has been timed on hardware.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from tilery.declared.graph import Apply, Axis, Read, Reduce, Scan, Variable
from tilery.language.constant_arithmetic import next_power_of_2
from tilery.scheduling.choosing.grid import GridChooser
from tilery.scheduling.choosing.tiles import Tiler
from tilery.scheduling.costs import WIDEST_STEP, own_cost
from tilery.scheduling.stage import Tiling
from tilery.tiling.problem import power_within

#: Memory moves in sectors, and an instruction takes a pass for each line of the cache.
_SECTOR_BYTES, _LINE_BYTES = 32, 128
#: An access that moves less than this share of the largest one's bytes does not shape the tiles.
_LEAST_SHARE = 1 / 8
_USUAL_WARPS, _MOST_WARPS = 4, 16
#: A thread has at most so many lanes of a tile, and so many values of all tiles on their way.
_MOST_LANES, _VALUES_IN_FLIGHT = 8, 48
#: A function that costs so much needs about one more register for each lane.
_COST_OF_A_REGISTER = 30
#: Beyond this, further rows serve a tile better than longer ones.
_LONG_ROW = 256
#: So many fill a GPU even with one warp each.
_MANY_PROGRAMS = 4096


class _Run(NamedTuple):
    """An access's elements lie closest along `axis`, and so many bytes apart."""

    axis: Axis
    spacing: int
    bytes: int


class GpuTiler(Tiler):
    def choose(self) -> tuple[Tiling, GridChooser]:
        runs = self._runs()
        #: The axes along which memory is read or written in runs, with that of most bytes last.
        self._spacings = {run.axis: run.spacing for run in runs}
        tiling = self._coalesced()
        self._per_thread = self._lanes_per_thread(tiling)
        self._hold_row(tiling)
        self._stated = self._take_stated_sizes(tiling)
        shared = GridChooser(self._rules, self._costs, self._cost, tiling, ())
        usual = _USUAL_WARPS * self._costs.lanes * self._per_thread
        self._grow(tiling, shared, usual)
        if shared.pieces == 1 and not tiling.products:
            # Too few programs to hide the latency of memory, and too many to cut them up.
            more = min(power_within(shared.wanted // shared.programs), _MOST_WARPS // _USUAL_WARPS)
            self._grow(tiling, shared, usual * more, only_loops=True)
        shared = GridChooser(self._rules, self._costs, self._cost, tiling, ())
        self._fit(tiling)
        self._mark_whole(tiling)
        tiling.unrolls = self._unrolls(tiling)
        tiling.options = tiling.options or {"num_warps": self._warps(tiling, shared)}
        return tiling, shared

    def _largest(self, tiling: Tiling) -> int:
        return max(map(tiling.lanes, self._cost.shapes))

    def _accesses(self) -> Iterator[Read]:
        yield from (node for node in self._rules.nodes if isinstance(node, Read))
        yield from (Read(x.array, x.store.indices) for x in self._rules.writes if not x.message)

    def _runs(self) -> list[_Run]:
        domain, moved, spacings = self._domain, Counter[Axis](), dict[Axis, int]()
        for access in self._accesses():
            steps = self._costs.steps(access.array, access.indices)
            usable = [a for a in steps if a not in self._rules.untiled and domain.extent(a) > 1]
            near = [a for a in usable if a in domain.ranges and 0 < (steps[a] or 0) <= WIDEST_STEP]
            if near:
                axis = min(near, key=lambda a: (steps[a], -domain.extent(a)))
                size = access.dtype.size
                elements = min(domain.volume(steps), self._costs.elements(access.array))
                moved[axis] += elements * size
                spacings[axis] = min(spacings.get(axis, _LINE_BYTES), size * (steps[axis] or 1))
        runs = (_Run(axis, spacings[axis], count) for axis, count in moved.most_common()[::-1])
        return [run for run in runs if run.bytes >= _LEAST_SHARE * max(moved.values())]

    def _coalesced(self) -> Tiling:
        """With a sector of each run."""
        sizes = {**self._rules.pinned, **self._base.sizes}
        for axis, spacing in self._spacings.items():
            if self._is_free(axis):
                sizes[axis] = min(power_within(_SECTOR_BYTES // spacing), self._covering(axis))
            elif axis in self._rules.pinned:
                sizes[axis] = sizes.pop(axis)
        return replace(self._base, sizes=sizes)

    def _covering(self, axis: Axis) -> int:
        return next_power_of_2(self._domain.extent(axis))

    def _lanes_per_thread(self, tiling: Tiling) -> int:
        """The assembler starts all loads before it needs the first, so each takes registers."""
        along = {*tiling.sizes} or {*self._rules.axes}
        nodes = [node for node in self._rules.nodes if not along.isdisjoint(node.axes)]
        values = sum(isinstance(node, Reduce | Scan | Variable) for node in nodes)
        costs = (own_cost(node) for node in nodes if isinstance(node, Apply))
        values += sum(costs) // _COST_OF_A_REGISTER
        for access in self._accesses():
            steps = self._costs.steps(access.array, access.indices)
            if own := [steps[axis] for axis in along & access.axes]:
                # Unless it is a vector, each lane also has an address, and perhaps an index.
                is_looked_up = any(x.is_loaded and x.axes & along for x in access.indices)
                values += 4 if is_looked_up else 1 if 1 in own else 2
        return min(power_within(_VALUES_IN_FLIGHT // max(values, 1)), _MOST_LANES)

    def _hold_row(self, tiling: Tiling) -> None:
        """What one pass computes from a row that is held whole, the next can use."""
        longest = _MOST_WARPS * self._costs.lanes * 2 * self._per_thread
        for axis in [*self._spacings][-1:]:
            if axis in self._rules.revisited and self._is_free(axis):
                tiling.sizes[axis], before = self._covering(axis), tiling.sizes[axis]
                if self._largest(tiling) > longest:
                    tiling.sizes[axis] = before

    def _grow(
        self, tiling: Tiling, shared: GridChooser, lanes: int, *, only_loops: bool = False
    ) -> None:
        """Until each tile has so many lanes, the one that is computed most often first."""
        domain, limit = self._domain, max(lanes, self._largest(tiling))
        place = domain.ordered(self._rules.axes).index

        def rank(axes: Collection[Axis]) -> tuple[int, list[int]]:
            return -domain.volume(axes), sorted(map(place, {*axes} & {*self._rules.axes}))

        def can_double(axis: Axis) -> bool:
            return (
                self._is_free(axis)
                and axis not in self._stated
                and not (only_loops and axis in tiling.grid)
                and tiling.sizes.get(axis, 1) < self._covering(axis)
                and all(2 * tiling.lanes(x) <= limit for x in self._cost.shapes if axis in x)
            )

        for axes in sorted(self._cost.shapes, key=rank):
            while tiling.lanes(axes) < lanes:
                open_axes = [a for a in reversed(self._rules.axes) if a in axes and can_double(a)]
                if not (axis := self._next(open_axes, tiling, shared)):
                    break
                if axis in tiling.sizes:
                    tiling.sizes[axis] *= 2
                else:
                    tiling.sizes = {axis: 2, **tiling.sizes}

    def _next(self, axes: list[Axis], tiling: Tiling, shared: GridChooser) -> Axis | None:
        """The one to double."""
        size, spacings = tiling.sizes.get, self._spacings
        runs = [axis for axis in reversed(spacings) if axis in axes]
        axes = [*runs, *(axis for axis in axes if axis not in runs)]
        loops = [axis for axis in axes if axis not in tiling.grid]
        has_spare = shared.programs >= 2 * shared.wanted
        if not (has_spare or loops or self._largest(tiling) < _USUAL_WARPS * self._costs.lanes):
            return None
        if short := [axis for axis in runs if size(axis, 1) * spacings[axis] < _LINE_BYTES]:
            return short[0]
        if runs and runs[0] in loops:
            return runs[0]
        if loops and not has_spare:
            return loops[0]
        grid = sorted((a for a in axes if a not in loops), key=lambda a: size(a, 1) >= _LONG_ROW)
        return next(iter([*grid, *loops]), None)

    def _warps(self, tiling: Tiling, shared: GridChooser) -> int:
        rows = next_power_of_2(self._largest(tiling)) // self._costs.lanes
        # In a small tile, more threads do more than further lanes for each would.
        least = min(rows, _USUAL_WARPS) if shared.programs < _MANY_PROGRAMS else 1
        return min(max(rows // self._per_thread, least, 1), _MOST_WARPS)
