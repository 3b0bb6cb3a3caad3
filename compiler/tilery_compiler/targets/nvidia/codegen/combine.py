"""Reductions and scans: within a thread, then by shuffles, then through shared memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TypeAlias

from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Operation
from tilery_compiler.ir.types import I32, U32
from tilery_compiler.llvm.emitter import Reg
from tilery_compiler.targets.nvidia.codegen.shared import exchange
from tilery_compiler.targets.nvidia.codegen.thread import Thread, Tile
from tilery_compiler.targets.nvidia.exchange import Exchange
from tilery_compiler.targets.nvidia.layout import (
    TileLayout,
    axis_bits,
    combinations,
    leading,
    union,
)

#: One lane of each operand.
Group: TypeAlias = list[Reg]
Groups: TypeAlias = dict[int, Group]

_WARP_REDUCTIONS = (ops.ADD, ops.MIN, ops.MAX, ops.AND, ops.OR, ops.XOR)
#: Chains of 2^this terms. Longer ones would save little, wait for each step, and round worse.
_CHAIN_BITS = 3


class CombineWriter:
    def __init__(
        self, thread: Thread, op: Operation, plan: Exchange | None, region: Callable[[Group], Group]
    ) -> None:
        self._thread, self._op, self._plan, self._region = thread, op, plan, region
        self._along = axis_bits(op.args[0].shape, op.attrs["axis"])

    def _choose(self, condition: Reg, yes: Group, no: Group) -> Group:
        return [self._thread.e.select(condition, *pair) for pair in zip(yes, no, strict=True)]

    def _shuffle(self, mode: str, group: Group, lane: Reg | int) -> Group:
        return [self._thread.shuffle(mode, value, lane) for value in group]

    def _exchange(self, plan: Exchange, groups: Groups) -> Groups:
        return _zipped(exchange(self._thread, plan, self._op.attrs["shared"], _unzipped(groups)))

    def reduce(self, layout: TileLayout, tiles: Sequence[Tile]) -> list[Tile]:
        """The results, still at the places that have 0 on the axis."""
        totals = self._reduce_within_warp(layout, _zipped(tiles))
        if self._plan:
            totals = self._reduce_within_warp(self._plan.target, self._exchange(self._plan, totals))
        return _unzipped(totals)

    def _reduce_within_warp(self, layout: TileLayout, groups: Groups) -> Groups:
        for bit in layout.register:
            if bit in self._along:
                lower = (place for place in groups if not place & bit)
                groups = {p: self._region(groups[p] + groups[p | bit]) for p in lower}
        lanes = [1 << bit for bit, basis in enumerate(layout.lane) if basis in self._along]
        kind, dtype = ops.combining_op(self._op), self._op.args[0].element
        if kind in _WARP_REDUCTIONS and dtype in (I32, U32) and len(lanes) == len(layout.lane):
            name = f"u{kind}" if dtype is U32 and kind in (ops.MIN, ops.MAX) else str(kind)
            call = f"call i32 @llvm.nvvm.redux.sync.{name}"
            return {
                p: [self._thread.e.effect(f"{call}({g[0]}, i32 -1)", "i32")]
                for p, g in groups.items()
            }
        for lane in reversed(lanes):
            is_upper = (self._thread.number & lane).ne(0)
            for place, mine in groups.items():
                theirs = self._shuffle("bfly", mine, lane)
                pair = mine + theirs
                # Both lanes must get the same bits, however the region rounds.
                if kind is None or not kind.commutative:
                    pair = self._choose(is_upper, theirs + mine, pair)
                groups[place] = self._region(pair)
        return groups

    def scan(self, layout: TileLayout, tiles: Sequence[Tile]) -> list[Tile]:
        """Along the axis come registers, neighbouring lanes, warps, and then registers again.

        The first three make a *line*, and the lines of a row follow one another.
        """
        groups, first = _zipped(tiles), leading(self._along, layout.register)
        run = combinations(self._along[:first])
        later = combinations(bit for bit in self._along[first:] if bit in layout.register)
        lines = [place for place in groups if not place & run[-1]]
        for line in lines:
            for before, place in pairwise(run):
                groups[line | place] = self._region(groups[line | before] + groups[line | place])
        ends = {line: groups[line | run[-1]] for line in lines}
        carries, has_carry, totals = self._scan_threads(layout, ends)
        conditions = dict.fromkeys(carries, has_carry)
        for row in (line for line in lines if not line & later[-1]):
            for before, line in pairwise(row | each for each in later):
                both = self._region(totals[before] + carries[line])
                carries[line] = self._choose(has_carry, both, totals[before])
                conditions[line] = self._thread.e.const(1, "i1")
                totals[line] = self._region(totals[before] + totals[line])
        for line, carry in carries.items():
            for place in (line | each for each in run):
                more = self._region(carry + groups[place])
                groups[place] = self._choose(conditions[line], more, groups[place])
        return _unzipped(groups)

    def _scan_threads(self, layout: TileLayout, totals: Groups) -> tuple[Groups, Reg, Groups]:
        """For each line, what comes before this thread's run; whether anything does; its total."""
        thread = self._thread
        lanes = [1 << bit for bit, basis in enumerate(layout.lane) if basis in self._along]
        position = thread.number & union(lanes)
        for lane in lanes:
            for line, total in totals.items():
                more = self._region(self._shuffle("up", total, lane) + total)
                totals[line] = self._choose(position >= lane, more, total)
        carries = {line: self._shuffle("up", totals[line], lanes[0]) for line in totals if lanes}
        has_carry, last = position.ne(0), (thread.number | union(lanes)) & 31
        if self._plan or not set(self._along[-1:]) <= set(layout.threads):
            totals |= {line: self._shuffle("idx", totals[line], last) for line in carries}
        if self._plan:
            earlier, has_earlier, totals = self._earlier_warps(self._plan, totals)
            for line, others in earlier.items():
                own = carries.get(line, others)
                both = self._choose(has_carry, self._region(others + own), others)
                carries[line] = self._choose(has_earlier, both, own)
            has_carry |= has_earlier
        return carries, has_carry, totals

    def _earlier_warps(self, plan: Exchange, totals: Groups) -> tuple[Groups, Reg, Groups]:
        """For each line, the total of the warps before this one; whether there are any; of all."""
        starts = combinations(bit for bit in self._along if bit in plan.source.warp)
        mine = self._thread.apply([bit if bit in starts else 0 for bit in plan.source.threads])
        everyone, earlier, whole = self._exchange(plan, totals), {}, {}
        for line in totals:
            earlier[line] = whole[line] = everyone[line]
            for start in starts[1:]:
                earlier[line] = self._choose(mine >= start, whole[line], earlier[line])
                whole[line] = self._region(whole[line] + everyone[line | start])
        return earlier, mine.ne(0), whole


def chained(op: Operation, layout: TileLayout, x: Tile, y: Tile) -> tuple[TileLayout, Tile]:
    """Partial sums of `x * y`, and their layout, which lacks the registers that went into them."""
    along = axis_bits(layout.shape, op.attrs["axis"])
    bits = [bit for bit in layout.register if bit in along][:_CHAIN_BITS]
    rest = replace(layout, register=tuple(bit for bit in layout.register if bit not in bits))
    sums = {first: x[first] * y[first] for first in rest.places}
    for step in combinations(bits)[1:]:
        for first, total in sums.items():
            sums[first] = total.emitter.multiply_add(x[first | step], y[first | step], total)
    return rest, sums


def _zipped(tiles: Sequence[Tile]) -> Groups:
    return {place: [tile[place] for tile in tiles] for place in sorted(tiles[0])}


def _unzipped(groups: Groups) -> list[Tile]:
    return [dict(zip(groups, values, strict=True)) for values in zip(*groups.values(), strict=True)]
