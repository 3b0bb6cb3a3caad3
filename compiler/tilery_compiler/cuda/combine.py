"""Reductions and scans: within a thread, then by shuffles, then through shared memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TypeAlias

from tilery_compiler.cuda.exchange import Exchange
from tilery_compiler.cuda.layout import Layout, axis_bits, combinations, union
from tilery_compiler.cuda.shared import exchange
from tilery_compiler.cuda.thread import Thread, Tile
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Op
from tilery_compiler.ir.types import I32, U32
from tilery_compiler.llvm.emitter import Reg

#: One lane of each operand.
Group: TypeAlias = list[Reg]
Groups: TypeAlias = dict[int, Group]

_WARP_REDUCTIONS = (ops.ADD, ops.MIN, ops.MAX, ops.AND, ops.OR, ops.XOR)


class Combiner:
    def __init__(
        self, thread: Thread, op: Op, plan: Exchange | None, region: Callable[[Group], Group]
    ) -> None:
        self._thread, self._op, self._plan, self._region = thread, op, plan, region
        self._along = axis_bits(op.args[0].shape, op.attrs["axis"])

    def _choose(self, condition: Reg, yes: Group, no: Group) -> Group:
        return [self._thread.e.select(condition, *pair) for pair in zip(yes, no, strict=True)]

    def _shuffle(self, mode: str, group: Group, lane: Reg | int) -> Group:
        return [self._thread.shuffle(mode, value, lane) for value in group]

    def _exchange(self, plan: Exchange, groups: Groups) -> Groups:
        return _zipped(exchange(self._thread, plan, self._op.attrs["shared"], _unzipped(groups)))

    def reduce(self, layout: Layout, tiles: Sequence[Tile]) -> list[Tile]:
        """The results, still at the places that have 0 on the axis."""
        totals = self._reduce_within_warp(layout, _zipped(tiles))
        if self._plan:
            totals = self._reduce_within_warp(self._plan.target, self._exchange(self._plan, totals))
        return _unzipped(totals)

    def _reduce_within_warp(self, layout: Layout, groups: Groups) -> Groups:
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

    def scan(self, layout: Layout, tiles: Sequence[Tile]) -> list[Tile]:
        """Along the axis the layout has registers first, then neighbouring lanes, then warps."""
        thread, groups = self._thread, _zipped(tiles)
        run = combinations(bit for bit in self._along if bit in layout.register)
        lines = [place for place in groups if not place & union(self._along)]
        for line in lines:
            for before, place in pairwise(run):
                groups[line | place] = self._region(groups[line | before] + groups[line | place])

        lanes = [1 << bit for bit, basis in enumerate(layout.lane) if basis in self._along]
        position = thread.number & union(lanes)
        totals = {line: groups[line | run[-1]] for line in lines}
        for lane in lanes:
            for line, total in totals.items():
                more = self._region(self._shuffle("up", total, lane) + total)
                totals[line] = self._choose(position >= lane, more, total)
        # What comes before this thread's run, if anything does.
        carries = {line: self._shuffle("up", totals[line], lanes[0]) for line in lines if lanes}
        has_carry = position.ne(0)
        if self._plan:
            last = (thread.number | union(lanes)) & 31
            totals = {line: self._shuffle("idx", total, last) for line, total in totals.items()}
            earlier, has_earlier = self._earlier_warps(self._plan, totals)
            for line, others in earlier.items():
                own = carries.get(line, others)
                both = self._choose(has_carry, self._region(others + own), others)
                carries[line] = self._choose(has_earlier, both, own)
            has_carry |= has_earlier
        for line, carry in carries.items():
            for place in (line | each for each in run):
                more = self._region(carry + groups[place])
                groups[place] = self._choose(has_carry, more, groups[place])
        return _unzipped(groups)

    def _earlier_warps(self, plan: Exchange, totals: Groups) -> tuple[Groups, Reg]:
        """For each line, the totals of the warps before this one; and whether there are any."""
        starts = combinations(bit for bit in self._along if bit in plan.source.warp)
        mine = self._thread.apply([bit if bit in starts else 0 for bit in plan.source.threads])
        everyone, earlier = self._exchange(plan, totals), {}
        for line in totals:
            total = everyone[line]
            for start in starts[1:-1]:
                more = self._region(total + everyone[line | start])
                total = self._choose(mine > start, more, total)
            earlier[line] = total
        return earlier, mine.ne(0)


def _zipped(tiles: Sequence[Tile]) -> Groups:
    return {place: [tile[place] for tile in tiles] for place in sorted(tiles[0])}


def _unzipped(groups: Groups) -> list[Tile]:
    return [dict(zip(groups, values, strict=True)) for values in zip(*groups.values(), strict=True)]
