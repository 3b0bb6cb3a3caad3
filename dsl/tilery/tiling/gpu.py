"""The rules for GPUs: fill every multiprocessor, and read memory in long runs.

They follow from the hardware's limits. None has been timed on a GPU.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilery.tiling.devices import DeviceProperties
from tilery.tiling.formulas import Number, clamp, ladder, least, most, rounded, where
from tilery.tiling.problem import LARGEST_TILE, Choice, Problem, power_within, powers

#: Elements of a tile: two 16-byte loads of f32, or one of f16.
_PER_THREAD = 8
_POINTWISE_TILE, _REDUCTION_TILE = 1024, 2048
_MOST_WARPS = 16
#: The least length of each side of a product on tensor cores.
_SHORTEST_SIDE = 16
#: Operands are taken to be f32, the widest that is usual.
_ELEMENT_BYTES = 4


@dataclass(frozen=True)
class GpuRules:
    device: DeviceProperties
    problem: Problem

    @property
    def _wanted(self) -> int:
        """Programs of 8 warps that half fill the device, which is enough to hide latency."""
        device = self.device
        resident = device.threads_per_multiprocessor // (8 * device.warp_size)
        return power_within(device.multiprocessors * resident)

    def _with_warps(self, choice: Choice, per_thread: int = _PER_THREAD) -> Choice:
        warps = rounded(self.problem.tile) // (per_thread * self.device.warp_size)
        return choice | {"num_warps": clamp(warps, 1, _MOST_WARPS)}

    def pointwise(self) -> Choice:
        problem, warp = self.problem, self.device.warp_size
        if problem.one_per_thread:
            tile: Number = 8 * warp
        else:
            tile = ladder(problem.elements // self._wanted, _POINTWISE_TILE // 4, _POINTWISE_TILE)
        positions, last = most(tile // problem.width, 1), problem.blocks[-1]
        if problem.hint == "square":
            side = warp // 2 if problem.one_per_thread else warp
            choice = problem.fill(side * side, side)
        elif len(problem.blocks) == 1:
            choice = {last.name: positions}
        else:
            choice = problem.fill(positions, least(ladder(last.size, 4, 16, 64, 256), positions))
        return self._with_warps(choice, 1 if problem.one_per_thread else _PER_THREAD)

    def reduction(self) -> Choice:
        problem, warp = self.problem, self.device.warp_size
        (axis,) = problem.reduce
        if problem.hint == "inner" or not problem.blocks:
            return self._rows(ladder(axis.size, *powers(warp, _REDUCTION_TILE, 4)))
        (kept,) = problem.blocks
        if problem.hint == "outer":
            across = ladder(kept.size, warp // 4, warp, 4 * warp)
            down = most(_REDUCTION_TILE // (kept.block * problem.width), 1)
        elif problem.hint == "tiny_outer":
            across, down = 2 * warp, ladder(axis.size, 4, 16)
        else:
            across, down = warp, ladder(axis.size, warp // 4, 2 * warp)
        return self._with_warps({kept.name: across, axis.name: down})

    def persistent_reduction(self) -> Choice:
        problem, (axis,) = self.problem, self.problem.reduce
        # An eighth of the registers leaves room for temporaries, and for a second program.
        longest = power_within(self.device.registers_per_multiprocessor // 8)
        limit = longest if problem.hint == "or_loop" else LARGEST_TILE
        return self._rows(clamp(axis.size, self.device.warp_size, limit))

    def split_scan(self) -> Choice:
        (axis,) = self.problem.reduce
        return self._rows(ladder(axis.size, *powers(self.device.warp_size, _REDUCTION_TILE, 4)))

    def _rows(self, length: Number) -> Choice:
        problem, (axis,) = self.problem, self.problem.reduce
        rows = most(_POINTWISE_TILE // (axis.block * problem.width), 1)
        return self._with_warps({kept.name: rows for kept in problem.blocks} | {axis.name: length})

    def template(self) -> Choice:
        problem, device, (inner,) = self.problem, self.device, self.problem.reduce
        if len(problem.blocks) == 1:
            (rows,) = problem.blocks
            fitting = power_within(device.shared_bytes // (2 * _ELEMENT_BYTES)) // problem.width
            return {
                rows.name: least(ladder(rows.size, _SHORTEST_SIDE, 64), most(fitting, 16)),
                inner.name: clamp(fitting, _SHORTEST_SIDE, 64),
                "num_warps": 4,
                "num_stages": 2,
            }
        rows, columns = problem.blocks
        # The accumulator of the largest tile takes a quarter of the registers.
        largest = power_within(math.isqrt(device.registers_per_multiprocessor // 4))
        tiles = problem.batch * (rows.size // largest) * (columns.size // largest)
        side = where(tiles >= power_within(device.multiprocessors), largest, largest // 2)
        stage_bytes = (rows.block + columns.block) * inner.block * _ELEMENT_BYTES
        return {
            rows.name: least(ladder(rows.size, _SHORTEST_SIDE, largest), side),
            columns.name: least(ladder(columns.size, _SHORTEST_SIDE, largest), side),
            inner.name: 32,
            "num_warps": where(rows.block * columns.block >= largest * largest, 8, 4),
            "num_stages": clamp(device.shared_bytes // stage_bytes, 1, 3),
        }

    def splits(self, kind: str) -> Number:
        return self.problem.splits(self._wanted, 4 * _REDUCTION_TILE)

    def candidates(self, kind: str) -> dict[str, tuple[int, ...]]:
        problem = self.problem
        if kind == "template":
            sides = {axis.name: powers(_SHORTEST_SIDE, 256) for axis in problem.blocks}
            inner = {axis.name: powers(_SHORTEST_SIDE, 128) for axis in problem.reduce}
            return sides | inner | {"num_warps": (2, 4, 8), "num_stages": (2, 3, 4)}
        axes = [*problem.blocks, *(() if kind == "persistent_reduction" else problem.reduce)]
        return {axis.name: powers(1, 8192) for axis in axes} | {"num_warps": powers(1, _MOST_WARPS)}

    def limits(self, kind: str) -> list[Number]:
        problem, device = self.problem, self.device
        if kind != "template":
            return [problem.tile <= LARGEST_TILE]
        sides = sum((axis.block for axis in problem.blocks), problem.width)
        return [sides * problem.reduce[0].block * _ELEMENT_BYTES <= device.shared_bytes]
