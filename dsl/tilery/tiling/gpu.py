"""The rules for GPUs: fill every multiprocessor, and read memory in long runs.

Their numbers were chosen by timing the library on sm_90.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from tilery.tiling.formulas import Number, clamp, ladder, rounded
from tilery.tiling.problem import LARGEST_TILE, Choice, Problem, power_within, powers
from tilery_compiler.backend.target import DeviceProperties
from tilery_compiler.terms import Term, least, most, where

#: Of a tile that is only streamed through: two loads of the widest kind.
_THREAD_BYTES = 32
#: Elements of a row that is reduced, if rows are few and if they are many. Each further warp makes
#: a reduction cost more.
_FEW_PER_THREAD, _MANY_PER_THREAD = 8, 32
_POINTWISE_WARPS, _MOST_WARPS = 4, 16
_SQUARE_SIDE, _REDUCTION_TILE = 64, 2048
_ROW_LENGTHS = (256, 1024, 2048, 4096)
#: The least length of each side of a product on tensor cores.
_SHORTEST_SIDE = 16
#: Of a row of an operand's tile: the widest swizzle, and with few rows more to keep in flight.
_DEPTH_BYTES, _SKINNY_DEPTH_BYTES = 128, 512
_USUAL_STAGES, _MOST_STAGES = 3, 6
#: Its warpgroups take a tile twice as wide, whose fixed costs pay off only over a long inner axis.
_HOPPER, _LONG_DEPTH = 90, 2048
#: What only a tuner turns on for products: each option's default, and its other value.
HOPPER_OPTIONS: Mapping[str, tuple[int, ...]] = {
    "enable_warp_specialization": (0, 1),
    "enable_persistent": (0, 1),
    "num_ctas": (1, 2),
}


def hopper_options(device: DeviceProperties) -> Mapping[str, tuple[int, ...]]:
    return HOPPER_OPTIONS if device.capability == _HOPPER else {}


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

    def _with_warps(self, choice: Choice, per_thread: Number) -> Choice:
        warps = rounded(self.problem.tile) // (per_thread * self.device.warp_size)
        return choice | {"num_warps": clamp(warps, 1, _MOST_WARPS)}

    def pointwise(self) -> Choice:
        problem, warp = self.problem, self.device.warp_size
        per_thread = clamp(_THREAD_BYTES // problem.element_bytes, 8, 16)
        if problem.one_per_thread:
            tile: Number = 8 * warp
        else:
            full = per_thread * (_POINTWISE_WARPS * warp)
            tile = where(problem.elements // self._wanted <= 8 * warp, 8 * warp, full)
        positions, last = most(tile // problem.width, 1), problem.blocks[-1]
        if problem.hint == "square":
            side = warp // 2 if problem.one_per_thread else _SQUARE_SIDE
            choice, per_thread = problem.fill(side * side, side), _MANY_PER_THREAD
        elif len(problem.blocks) == 1:
            choice = {last.name: positions}
        else:
            choice = problem.fill(positions, least(ladder(last.size, 4, 16, 64, 256), positions))
        return self._with_warps(choice, 1 if problem.one_per_thread else per_thread)

    def reduction(self) -> Choice:
        problem, warp = self.problem, self.device.warp_size
        (axis,) = problem.reduce
        if problem.hint == "inner" or not problem.blocks:
            return self._rows(ladder(axis.size, *_ROW_LENGTHS, *[warp] * len(problem.blocks)))
        (kept,) = problem.blocks
        if problem.hint == "outer":
            across = ladder(kept.size, warp // 4, warp, 4 * warp)
            down = most(_REDUCTION_TILE // (kept.block * problem.width), 1)
        elif problem.hint == "tiny_outer":
            across, down = 2 * warp, ladder(axis.size, 4, 16)
        else:
            across, down = warp, ladder(axis.size, warp // 4, 2 * warp)
        return self._with_warps({kept.name: across, axis.name: down}, _FEW_PER_THREAD)

    def persistent_reduction(self) -> Choice:
        problem, (axis,) = self.problem, self.problem.reduce
        # An eighth of the registers leaves room for temporaries, and for a second program.
        longest = power_within(self.device.registers_per_multiprocessor // 8)
        limit = longest if problem.hint == "or_loop" else LARGEST_TILE
        return self._rows(clamp(axis.size, self.device.warp_size, limit))

    def split_scan(self) -> Choice:
        (axis,) = self.problem.reduce
        return self._rows(ladder(axis.size, *_ROW_LENGTHS))

    def _rows(self, length: Number) -> Choice:
        problem, (axis,) = self.problem, self.problem.reduce
        rows = most(_MANY_PER_THREAD * self.device.warp_size // (axis.block * problem.width), 1)
        choice = {kept.name: rows for kept in problem.blocks} | {axis.name: length}
        # A longer tile would leave too few programs on each multiprocessor.
        is_dense = least(problem.programs // self._wanted, _ROW_LENGTHS[-1] // axis.block) >= 1
        return self._with_warps(choice, where(is_dense, _MANY_PER_THREAD, _FEW_PER_THREAD))

    def template(self) -> Choice:
        return self._against_stream() if len(self.problem.blocks) == 1 else self._product()

    def _against_stream(self) -> Choice:
        problem, (rows,), (inner,) = self.problem, self.problem.blocks, self.problem.reduce
        line_bytes = problem.width * problem.element_bytes
        fitting = power_within(self.device.shared_bytes // 2) // line_bytes
        return {
            rows.name: least(ladder(rows.size, _SHORTEST_SIDE, 64), most(fitting, _SHORTEST_SIDE)),
            inner.name: clamp(fitting // 2, _SHORTEST_SIDE, 64),
            "num_warps": 4,
            "num_stages": where(problem.element_bytes <= 2, _USUAL_STAGES, 2),
        }

    def _product(self) -> Choice:
        problem, device, (inner,) = self.problem, self.device, self.problem.reduce
        (rows, columns), size = problem.blocks, problem.element_bytes
        # The accumulator of a large tile takes a quarter of the registers.
        large = power_within(math.isqrt(device.registers_per_multiprocessor // 4))
        tiles = problem.batch * (rows.size // large) * (columns.size // large)
        waves = tiles // power_within(device.multiprocessors)
        side = where(waves >= 1, large, large // 2)
        # Narrow elements that cannot be copied in vectors take a register each on their way.
        contiguous = [inner] if problem.hint == "transposed" else [inner, columns]
        are_vectors = most(0, *(axis.exact * size % 16 for axis in contiguous)) <= 0
        is_skinny = least(_SHORTEST_SIDE // rows.size, inner.size // _SKINNY_DEPTH_BYTES) >= 1
        depth = where(are_vectors, where(is_skinny, _SKINNY_DEPTH_BYTES, _DEPTH_BYTES) // size, 32)
        widest = where(is_skinny, 2 * _SHORTEST_SIDE, side)
        if device.capability == _HOPPER:
            is_huge = least(waves // 4, inner.size // _LONG_DEPTH, depth // 64, size // 2)
            widest = where(is_huge >= 1, 2 * large, widest)
        area = rows.block * columns.block
        fitting = device.shared_bytes // ((rows.block + columns.block) * inner.block * size)
        # Unless one program takes most of the registers, two should fit.
        stages = where(area <= large * large, most(fitting // 2, _USUAL_STAGES), fitting)
        return {
            rows.name: least(ladder(rows.size, _SHORTEST_SIDE, large), side),
            columns.name: least(ladder(columns.size, _SHORTEST_SIDE, large, 2 * large), widest),
            inner.name: depth,
            "num_warps": where(area >= large * large, 8, 4),
            "num_stages": clamp(least(stages, fitting), 1, _MOST_STAGES),
        }

    def splits(self, kind: str) -> Number:
        return self.problem.splits(self._wanted, 4 * _REDUCTION_TILE)

    def candidates(self, kind: str) -> dict[str, tuple[int, ...]]:
        problem = self.problem
        if kind == "template":
            sides = {
                a.name: powers(_SHORTEST_SIDE, 256) for a in (*problem.blocks, *problem.reduce)
            }
            options = {"num_warps": (2, 4, 8), "num_stages": (2, 3, 4, _MOST_STAGES)}
            return {**sides, **options, **hopper_options(self.device)}
        axes = [*problem.blocks, *(() if kind == "persistent_reduction" else problem.reduce)]
        return {axis.name: powers(1, 8192) for axis in axes} | {"num_warps": powers(1, _MOST_WARPS)}

    def limits(self, kind: str) -> list[Number]:
        problem, device = self.problem, self.device
        if kind != "template":
            return [problem.tile <= LARGEST_TILE]
        sides = sum((axis.block for axis in problem.blocks), problem.width)
        limits: list[Number] = [
            sides * problem.reduce[0].block * problem.element_bytes <= device.shared_bytes
        ]
        if options := hopper_options(device):
            # The others pay only with a producer, which takes warpgroups.
            specializes, persists, blocks = map(Term.named, options)
            limits += (
                most(persists, blocks - 1) <= specializes,
                4 * specializes <= Term.named("num_warps"),
            )
        return limits
