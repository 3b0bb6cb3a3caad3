"""Shares a stage out among programs: the axes of the grid, and tiles small enough for all cores."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilery.declared.graph import Axis, Final, Reduce
from tilery.language.constant_arithmetic import next_power_of_2
from tilery.scheduling.choosing.constraints import Constraints
from tilery.scheduling.costs import HELD_ROWS, LEAST_WORK, Costs, StageCost
from tilery.scheduling.stage import Tiling, exposed, stores_of

#: So many programs for each core keep all busy to the end.
_PROGRAMS_PER_CORE = 4
#: Rows are cut no shorter than the first. Those that stream from memory are kept at the second, if
#: a reduction can be split instead.
_SHORTEST_ROW, _STREAMED_ROW = 64, 1024


class GridChooser:
    """Sets the tiling's grid, and may shrink the tiles of the `loose` axes."""

    def __init__(
        self,
        rules: Constraints,
        costs: Costs,
        cost: StageCost,
        tiling: Tiling,
        loose: Sequence[Axis],
    ) -> None:
        self._rules, self._costs, self._cost, self._tiling = rules, costs, cost, tiling
        device = costs.domain.facts.device
        self.work = cost(tiling)
        most = _PROGRAMS_PER_CORE * (device.multiprocessors or device.cores)
        self.wanted = min(most, max(int(self.work / LEAST_WORK), 1))
        #: With fewer, it pays to split a reduction or to compute it in an earlier launch.
        self._fewest = min(device.multiprocessors // 2 or most, self.wanted)
        tiling.grid = self._ordered(self._axes())
        for axis in (axis for axis in loose if axis in tiling.grid):
            # A row that is cut must be read again for each reduction along it.
            least, enough = (
                self._least(axis),
                self._fewest if axis in rules.revisited else self.wanted,
            )
            while self.programs < enough and tiling.sizes[axis] > least:
                tiling.sizes[axis] = max(next_power_of_2(tiling.sizes[axis]) // 2, least)

    @property
    def pieces(self) -> int:
        """How many each program would best be cut into."""
        pieces = self.wanted // self.programs
        return pieces if pieces >= 3 and self.programs < self._fewest else 1

    @property
    def programs(self) -> int:
        return math.prod(self._costs.tiles(axis, self._tiling) for axis in self._tiling.grid)

    def _axes(self) -> list[Axis]:
        """An axis that a reduction lacks stays within programs, if the others make enough."""
        grid, tiling = list(self._rules.parallel), self._tiling
        nodes = () if tiling.products else exposed(stores_of(self._rules.writes))
        for node in (node for node in reversed([*nodes]) if isinstance(node, Reduce | Final)):
            own = [axis for axis in grid if axis in node.axes]
            most = math.prod(
                -(-self._costs.domain.extent(a) // min(tiling.sizes.get(a, 1), self._least(a)))
                for a in own
            )
            if most >= self._fewest:
                grid = [a for a in grid if a in own or self._costs.tiles(a, tiling) == 1]
        return grid

    def _ordered(self, axes: Sequence[Axis]) -> list[Axis]:
        """Programs that follow each other move along the axis that is quickest in memory."""
        (array, store, *_), products = self._rules.writes[0], self._tiling.products.values()
        steps = self._costs.steps(array, store.indices)

        def speed(axis: Axis) -> tuple[bool, bool, int]:
            is_row = any(axis in product.rows for product in products)
            return is_row, any(axis in x.columns for x in products), -(steps.get(axis) or 0)

        return sorted(axes, key=speed)

    def _least(self, axis: Axis) -> int:
        tiling, domain = self._tiling, self._costs.domain
        shapes = [tiling.dims(axes) for axes in self._cost.shapes if axis in axes]
        if any(dims[-1] is not axis for dims in shapes if dims):
            return 1 if domain.facts.is_gpu else HELD_ROWS
        largest = max(map(domain.volume, self._cost.shapes))
        streams = any(
            axis in x.steps and 16 * x.bytes >= largest for x in self._cost.accesses if x.can_pack
        )
        nodes = (node for node in self._rules.nodes if isinstance(node, Reduce))
        can_split = any(domain.volume(node.binds) >= 64 * self.wanted for node in nodes)
        return _STREAMED_ROW if streams and can_split and not domain.facts.is_gpu else _SHORTEST_ROW
