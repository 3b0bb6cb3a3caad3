"""Cuts a row where its indices jump, so that `%` and `//` are computed once for each segment.

    i = first + iota(1024)                    while done < 1024 {
    load(x + i // n * pitch + i % n)    ->        i = first + done
                                                  length = min(n - i % n, 1024 - done)
                                                  load(x + i // n * pitch + i % n + iota(...))
                                                  done += length
                                              }

Within a segment a quotient stands still and a remainder counts up, so accesses are contiguous or
uniform. For divisors that turn out to be small, the kernel is also kept as it was.
"""

from __future__ import annotations

from contextlib import suppress
from functools import partial, reduce

from tilery_compiler.analysis.access import AccessAnalysis
from tilery_compiler.analysis.simplify import Simplifier, unbroadcast
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.core import Block, Function, Operation, Value
from tilery_compiler.ir.rewrite import clone, inputs
from tilery_compiler.ir.types import BOOL, I32, I64, long_axes
from tilery_compiler.targets.cpu.layout import round_up, vector_axis
from tilery_compiler.targets.cpu.ops import MERGED
from tilery_compiler.targets.cpu.passes.hints import may_jump
from tilery_compiler.targets.cpu.passes.retiling.merging import merge_programs
from tilery_compiler.targets.cpu.passes.retiling.resizing import LaneAxes, Unsuitable, require
from tilery_compiler.targets.cpu.passes.retiling.strips import StripMiner, split_off_indexing

#: Starting a segment takes about as long as gathering this many lanes.
SHORTEST = 12
#: Sizes that are multiples of this suit the widest loops.
_ROUND = 64


def cut_into_segments(function: Function, lanes: int) -> None:
    indexing, _ = split_off_indexing(function)
    divides = any(op.kind in (ops.QUOT, ops.REM) and op.result.shape for op in indexing)
    # A product's `% n` only keeps its padding in bounds, which trim.py deals with.
    if not divides or any(op.kind in (MERGED, ops.DOT) for op in function.body.walk()):
        return
    stores = (op for op in function.body.walk() if op.kind is ops.STORE)
    if any(len(long_axes(op["pointers"].shape)) > 1 for op in stores):
        # Short rows side by side, as on a torus. Merging them pays only if they can then be cut.
        with suppress(Unsuitable):
            merge_programs(merged := clone(function), lanes, despite_jumps=True)
            _cut_rows(merged)
            function.body, function.promises = merged.body, merged.promises
            return
    with suppress(Unsuitable):
        _cut_rows(function)


def _cut_rows(function: Function) -> None:
    indexing, rest = split_off_indexing(function)
    axes = LaneAxes(function, lambda pointers: vector_axis(pointers.shape))
    require(axes.lanes >= 2 * SHORTEST)
    require(any(op.kind in ops.ACCESSES and may_jump(op.args[0], a) for op, a in axes.wide()))
    b = Simplifier(function)
    with b.inside(Block()) as segmented:
        divisors = _Cutter(function, b, axes, indexing).loop(indexing, rest)
    require(divisors)
    function.body.ops = list(indexing)
    pays = reduce(partial(b.apply, ops.AND), (b.apply(ops.LE, SHORTEST, n) for n in divisors))
    if constant(pays) is True:
        function.body.ops += segmented.ops
    else:
        branch = Operation(ops.IF, [pays], {}, b.span, [segmented, Block()])
        function.body.ops, tiles = _split_off_unneeded(function.body.ops, inputs(branch))
        branch.regions[1].ops = [*tiles, *rest]
        b.append(branch)


def _split_off_unneeded(
    indexing: list[Operation], wanted: list[Value]
) -> tuple[list[Operation], list[Operation]]:
    """The whole rows of indices must not be computed on the way to the segments."""
    needed = set(wanted)
    for op in reversed(indexing):
        if op.result in needed:
            needed.update(op.args)
    unneeded = [op for op in indexing if op.result not in needed]
    return [op for op in indexing if op.result in needed], unneeded


class _Cutter(StripMiner):
    def __init__(
        self, function: Function, b: Simplifier, axes: LaneAxes, indexing: list[Operation]
    ) -> None:
        super().__init__(function, b, axes, round_up(axes.lanes, _ROUND), indexing)
        self._analysis = AccessAnalysis(b)
        #: For each division that cuts: the last lane before it jumps, and its divisor.
        self._cuts: list[tuple[Value, Value]] = []
        self._may_cut = True

    def loop(self, indexing: list[Operation], rest: list[Operation]) -> list[Value]:
        """Gives the divisors at whose multiples it cuts."""
        b, lanes = self.b, self._axes.lanes
        stop = self._reach()
        with b.inside(Block([self.done])) as body:
            self.copy(indexing)
            last = b.cast(b.apply(ops.SUB, lanes - 1, self.done), I64)
            last = reduce(partial(b.apply, ops.MIN), (lane for lane, _ in self._cuts), last)
            length, self._may_cut = b.apply(ops.ADD, last, 1), False
            self.limit(length)
            self.copy(rest)
            done = b.apply(ops.ADD, self.done, b.cast(length, I32))
            body.results = [b.apply(ops.LT, done, stop), done]
        b.op(ops.WHILE, [b.const(True, BOOL), b.const(0, I32)], [body])
        return [divisor for _, divisor in self._cuts]

    def _reach(self) -> Value:
        """The lane from which on nothing is written, as far as that is known before the loop."""
        b, axes = self.b, self._axes
        masks = [(op["mask"], axes.ways[op][0]) for op in axes.writes]
        known = [(mask, axis) for mask, axis in masks if mask.op in self._indexing]
        if len(known) < len(masks):
            return b.const(axes.lanes, I32)
        reaches = (self._analysis.reach(mask, axis or 0) for mask, axis in known)
        return b.cast(reduce(partial(b.apply, ops.MAX), reaches), I32)

    def copy_op(self, op: Operation, axis: int | None) -> None:
        super().copy_op(op, axis)
        if axis is not None and op.kind in (ops.QUOT, ops.REM) and self._may_cut:
            self._cut(op, axis)

    def _cut(self, op: Operation, axis: int) -> None:
        b, tile, divisor = self.b, self.new[op.args[0], axis], unbroadcast(op.args[1])
        is_short = (number := constant(divisor)) is not None and number < SHORTEST
        if is_short or divisor.shape or tile.dtype not in (I32, I64):
            return
        form = self._analysis.affine(tile, None)
        first, guard = unbroadcast(form.base), unbroadcast(form.guard)
        counts_up = [int(other == axis) for other in range(len(tile.shape))]
        if first.shape or guard.shape or list(map(constant, form.strides)) != counts_up:
            return
        n = self.new[divisor, None]
        left = b.apply(ops.REM, first, n)
        # The remainders of negative numbers count up to 0. A sum that wraps also jumps.
        end = b.apply(ops.SELECT, b.apply(ops.LT, first, 0), 0, b.apply(ops.SUB, n, 1))
        unwrapped = b.apply(ops.SUB, tile.dtype.limits[1], b.apply(ops.MAX, first, 0))
        last = b.apply(ops.MIN, b.apply(ops.SUB, end, left), unwrapped)
        self._cuts.append((b.cast(b.apply(ops.SELECT, guard, last, 0), I64), divisor))
        lanes = b.cast(b.lane_index(tile.shape, axis), tile.dtype)
        value = b.apply(ops.ADD, left, lanes) if op.kind is ops.REM else b.apply(ops.QUOT, first, n)
        self.new[op.result, axis] = b.broadcast(value, tile.shape)
