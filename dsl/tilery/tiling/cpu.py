"""The rules for CPUs: tiles that stay in a core's caches, and a few programs for each core.

Elementwise loops stop at an array's edge, so their blocks can be coarse. Reductions, scans and
products also work through their padding, so their blocks follow the sizes more closely.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import combinations

from tilery.tiling.formulas import Number, clamp, ladder
from tilery.tiling.problem import LARGEST_TILE, MOST_SPLITS, Choice, Problem, power_within, powers
from tilery_compiler.backend.target import DeviceProperties
from tilery_compiler.terms import least, most, where

#: Narrower types are widened to f32 as they are read.
_ELEMENT_BYTES = 4
#: Rows that can be read side by side, even if their stride puts them in one set of the cache.
_STREAMS = 8
#: Fewer elements than this take less time than handing them to another core.
_LEAST_WORK = 1 << 14
#: Rounding errors grow with the number of terms that are added one after another.
_LONGEST_SUM = 1 << 12


@dataclass(frozen=True)
class CpuRules:
    device: DeviceProperties
    problem: Problem

    @property
    def _cores(self) -> int:
        return power_within(2 * self.device.cores - 1)

    @property
    def _lanes(self) -> int:
        return power_within(self.device.vector_bytes // _ELEMENT_BYTES)

    @property
    def _l1(self) -> int:
        """In elements. Beyond these bounds, other costs decide what is best."""
        return min(max(power_within(self.device.l1_bytes // _ELEMENT_BYTES), 1 << 12), 1 << 14)

    @property
    def _l2(self) -> int:
        return min(max(power_within(self.device.l2_bytes // _ELEMENT_BYTES), 1 << 16), 1 << 18)

    def pointwise(self) -> Choice:
        problem, last = self.problem, self.problem.blocks[-1]
        if problem.hint == "square":
            side = power_within(math.isqrt(self._l2 // 8))
            *outer, rows, columns = problem.blocks
            sides = {axis.name: ladder(axis.size, 16, 64, side) for axis in (rows, columns)}
            sides[rows.name] = where(rows.size >= 8 * side, 2 * side, sides[rows.name])
            return {axis.name: 1 for axis in outer} | sides
        tile = ladder(problem.elements // (8 * self._cores), *powers(self._l1 // 2, 2 * self._l1))
        if len(problem.blocks) > 1:
            length = ladder(last.size, *powers(4, self._l1 // 2, 4))
            return problem.fill(tile // problem.width, length)
        if problem.width == 1:
            return {last.name: tile}
        return {last.name: clamp(self._l1 // problem.width, 1, ladder(last.size, 1, 16, self._l1))}

    def reduction(self) -> Choice:
        problem, (axis,) = self.problem, self.problem.reduce
        if problem.hint == "inner" or not problem.blocks:
            return self._rows(clamp(axis.size, 2 * self._lanes, self._l1 // 8))
        (kept,) = problem.blocks
        # The compiler reads several rows of such a tile side by side.
        if problem.hint == "outer":
            widest = self._l1 // 2
            across = clamp(kept.size, self._lanes, widest)
            return {kept.name: across, axis.name: min(2 * _STREAMS, LARGEST_TILE // widest)}
        if problem.hint == "tiny_outer":
            return {kept.name: ladder(kept.size, 64, self._l1 // 8), axis.name: 1}
        return {kept.name: ladder(kept.size, 4, 16, 64), axis.name: ladder(axis.size, 16, 64)}

    def persistent_reduction(self) -> Choice:
        (axis,) = self.problem.reduce
        whole = clamp(axis.size, self._lanes, LARGEST_TILE)
        if self.problem.hint == "or_loop":
            fits = axis.size <= min(self._l2 // 2, LARGEST_TILE)
            return self._rows(where(fits, whole, self._l1 // 2))
        return self._rows(whole)

    def split_scan(self) -> Choice:
        (axis,) = self.problem.reduce
        return self._rows(clamp(axis.size, 2 * self._lanes, self._l1 // 8))

    def _rows(self, length: Number) -> Choice:
        """Blocks of `length` along the reduced axis, and as many rows as leave enough programs."""
        problem, (axis,) = self.problem, self.problem.reduce
        choice: Choice = {axis.name: length}
        for kept in problem.blocks:
            rows = clamp(self._l1 // 2 // (axis.block * problem.width), 1, 64)
            choice[kept.name] = where(problem.batch * kept.size >= 4 * self._cores * rows, rows, 1)
        return choice

    def template(self) -> Choice:
        problem, (inner,) = self.problem, self.problem.reduce
        # The accumulator takes half of the second-level cache, and the operands the rest.
        largest = power_within(math.isqrt(self._l2 // 2))
        depth = ladder(inner.size, 32, 128)
        if len(problem.blocks) == 1:
            (rows,) = problem.blocks
            is_plenty = problem.batch * rows.size >= 128 * self._cores
            height = least(ladder(rows.size, 1, 8, 32, 128), where(is_plenty, 128, 32))
            return {rows.name: height, inner.name: depth}

        if self._l2 >= 4 * largest**2:
            # Narrow operands are multiplied faster, so the accumulator should be visited less.
            deepest = 128 * _ELEMENT_BYTES // least(problem.element_bytes, _ELEMENT_BYTES)
            depth = least(ladder(inner.size, 32, 128, 512), least(deepest, LARGEST_TILE // largest))
        rows, columns = problem.blocks
        area = problem.batch * rows.size * columns.size // self._cores
        smaller = where(area >= largest**2 // 4, largest // 2, largest // 4)
        side = where(area >= 2 * largest**2, largest, smaller)
        # With few rows, the time goes to reading the right operand: follow its contiguous axis.
        length: Number
        if problem.hint == "transposed":
            # One row needs no packing, and then whole rows of the operand stream best.
            is_skinny, is_one = rows.size <= 32, rows.size <= 1
            length = where(is_one, where(inner.size <= 1024, 64, 16), 16)
            short = ladder(inner.size, 32, 128, 256)
            run = where(is_one, ladder(inner.size, 32, 256, 1024, 4096), short)
            heights = powers(4, largest)
        else:
            share = columns.size // most(self._cores // problem.batch, 1)
            # The longest blocks need several to a core, or an odd one leaves the others idle.
            longest = self._l1 // 8
            length = where(share >= 4 * longest, longest, ladder(share, 64, 256, longest // 2))
            is_skinny, run = rows.size <= 8, _STREAMS
            heights = (4, 8, *powers(32, largest))
        return {
            rows.name: least(ladder(rows.size, 1, *heights), side),
            columns.name: where(is_skinny, length, where(columns.size <= 16, 16, side)),
            inner.name: where(is_skinny, run, depth),
        }

    def splits(self, kind: str) -> Number:
        problem, (axis,) = self.problem, self.problem.reduce
        # A scan that is split reads its input twice, so only idle cores make that worthwhile.
        wanted = self._cores if kind == "split_scan" else 4 * self._cores
        splits = problem.splits(wanted, _LEAST_WORK)
        if problem.hint == "outer":
            return clamp(axis.size // (axis.block * _LONGEST_SUM), splits, MOST_SPLITS)
        return splits

    def candidates(self, kind: str) -> dict[str, tuple[int, ...]]:
        problem = self.problem
        if kind == "template":
            inner = {axis.name: powers(8, 512) for axis in problem.reduce}
            lengths = [powers(1, 512), powers(16, 2048)]
            return dict(zip((axis.name for axis in problem.blocks), lengths, strict=False)) | inner
        is_whole = kind == "persistent_reduction" and problem.hint != "or_loop"
        axes = [*problem.blocks, *(() if is_whole else problem.reduce)]
        return {axis.name: powers(1, LARGEST_TILE) for axis in axes}

    def limits(self, kind: str) -> list[Number]:
        problem = self.problem
        if kind != "template":
            return [problem.tile <= LARGEST_TILE]
        sides = [axis.block for axis in (*problem.blocks, *problem.reduce)]
        return [one * other <= self._l2 for one, other in combinations(sides, 2)]
