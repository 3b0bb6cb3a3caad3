"""Merges neighbouring programs into one with wider tiles, since memory prefers long rows.

    cols = program_id(1) * 128 + iota(128)         cols = program_id(1) * 128 + iota(4096)
    store(y + cols, load(x + cols))          ->    live = iota(4096) < cpu.merged * 128
                                                   store(y + cols, load(x + cols, live), live)

Lane `k * 128 + i` of the wide program stands for lane i of the program k places on. Where both are
integers or pointers, they may differ by k times a constant, the value's *drift*: 1 for the program
id, -128 for the iota, and so 0 for `cols`. Sums and multiples may drift. All else needs operands
that do not.

The thread chooses how many programs it merges while it runs. With one, nothing has changed.
A kernel of narrow blocks is also kept as it was, for grids in which they have few neighbours.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from tilery_compiler.analysis.linear import Index, Linear, LinearAnalysis, Part
from tilery_compiler.analysis.ranges import IntegerFacts, RangeAnalysis
from tilery_compiler.analysis.simplify import Simplifier, unbroadcast
from tilery_compiler.graphs import reachable
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder, constant
from tilery_compiler.ir.core import Block, Function, Operation, Value
from tilery_compiler.ir.rewrite import builder_position
from tilery_compiler.ir.types import I64
from tilery_compiler.targets.cpu.layout import is_small
from tilery_compiler.targets.cpu.ops import MERGED
from tilery_compiler.targets.cpu.passes.hints import Contiguity, may_jump
from tilery_compiler.targets.cpu.passes.retiling.resizing import (
    LaneAxes,
    Resizer,
    Unsuitable,
    Use,
    deciding,
    operands,
    require,
)

#: Longer rows gain nothing more.
_LONGEST_ROW = 4096
#: Programs of one row each already continue each other's, so only their overhead is at stake.
_LONGEST_ONLY_ROW = 1024
#: A product of more than a few rows is bound by arithmetic, and wants its tiles in the caches.
_FEW_ROWS, _LONGEST_DENSE_ROW = 4, 256
_MOST_LANES = 2**17
#: On rows shorter than this, the wide program's loops cost more than they save.
_SHORTEST_ROW = 64
#: Programs are merged only up to this lane of the grid, where offsets are far from wrapping.
_FARTHEST_LANE = 2**29
_LONGEST_SLIDE = 4


def merge_programs(function: Function, lanes: int, *, despite_jumps: bool = False) -> None:
    with suppress(Unsuitable):
        contiguous_axis = Contiguity(Simplifier(function))
        axes = LaneAxes(function, contiguous_axis)
        # How far ahead a `prefetch` reaches was chosen for the tiles as they are.
        require(not any(op.kind is ops.PREFETCH for op in axes.ops))
        most = _most_programs(axes)
        _require_streams(axes, lanes)
        for grid_axis in dict.fromkeys(
            op.attrs["axis"] for op in axes.ops if op.kind is ops.PROGRAM_ID
        ):
            with suppress(Unsuitable):
                period = _Drifts(function, axes, grid_axis, most).period
                _require_gain(axes, contiguous_axis, despite_jumps)
                _widen(function, axes, grid_axis, most, period)
                return


def _most_programs(axes: LaneAxes) -> int:
    largest = max(value.type.count for op, _ in axes.wide() for value in (*op.args, *op.results))
    if any(op.kind is ops.DOT and op.result.shape[-2] > _FEW_ROWS for op, _ in axes.wide()):
        longest = _LONGEST_DENSE_ROW
    elif largest == axes.lanes and not any(op.kind is ops.FOR for op in axes.ops):
        longest = _LONGEST_ONLY_ROW
    else:
        longest = _LONGEST_ROW
    most = min(longest // axes.lanes, _MOST_LANES // largest)
    require(most > 1)
    return most


def _require_streams(axes: LaneAxes, lanes: int) -> None:
    """Tiles that a loop carries in registers would move to memory, which only long reads repay.

    Those are reads that the loop moves through memory, and that no other program makes.
    """
    grid = {op.attrs["axis"] for op in axes.ops if op.kind is ops.PROGRAM_ID}
    for loop in (op for op in axes.ops if op.kind in ops.LOOPS):
        tiles = [result.shape for result in loop.results if result.shape]
        if tiles and all(is_small(shape, lanes) for shape in tiles):
            loads = (op for op in loop.walk() if op.kind is ops.LOAD and op.result.shape)
            require(any(_streams(load, loop, grid) for load in loads))


def _streams(load: Operation, loop: Operation, grid: set[int]) -> bool:
    sources = reachable([load["pointers"]], lambda value: value.op.args if value.op else ())
    made = [value.op for value in sources if value.op]
    is_own = grid <= {op.attrs["axis"] for op in made if op.kind is ops.PROGRAM_ID}
    is_looked_up = not {*loop.walk()}.isdisjoint(op for op in made if op.kind is ops.LOAD)
    is_carried = any(param in sources and param.shape for param in loop.regions[0].params)
    return is_carried or (is_own and not is_looked_up and not _slides(loop, made))


def _slides(loop: Operation, made: Sequence[Operation]) -> bool:
    """Whether a trip moves an address so little that it reads most of the last one's elements."""
    products = (op.args for op in {*loop.walk()} & {*made} if op.kind in (ops.MUL, ops.SHL))
    return loop.kind is ops.FOR and all(
        any(0 < (constant(x) or 0) <= _LONGEST_SLIDE for x in factors)
        for factors in ([loop["step"]], *products)
    )


def _require_gain(axes: LaneAxes, contiguous_axis: Contiguity, despite_jumps: bool) -> None:
    """A load that is not contiguous along the wide axis would only have more rows at once."""
    looped = {inner for op in axes.ops if op.kind in ops.LOOPS for inner in op.walk()}
    written = max(op.args[0].type.count for op in axes.writes)
    multiplies = any(op.kind is ops.DOT for op in axes.ops)
    for op, axis in axes.wide():
        require(op.kind is not ops.DOT or axis == len(op.result.shape) - 1)
        if op.kind is ops.LOAD and contiguous_axis(op.args[0]) != axis:
            if despite_jumps and contiguous_axis.apart_from_jumps(op.args[0], axis):
                continue
            if not multiplies and contiguous_axis.apart_from_clamps(op.args[0], axis):
                continue
            is_small = op not in looped and op.result.type.count <= written
            require(is_small and not may_jump(op.args[0], axis))


def _widen(
    function: Function, axes: LaneAxes, grid_axis: int, most: int, period: Operation | None
) -> None:
    b = Builder(*builder_position(function))
    resizer = Resizer(function, b, axes, most * axes.lanes)
    old, function.body.ops = function.body.ops, []
    start = old.index(period) + 1 if period else 0
    resizer.copy(old[:start])
    place, limit = b.cast(b.emit(ops.PROGRAM_ID, axis=grid_axis), I64), b.const(most, I64)
    neighbours = b.cast(b.emit(ops.NUM_PROGRAMS, axis=grid_axis), I64)
    if period:
        length = b.cast(resizer.new[period.args[1], None], I64)
        left = b.apply(ops.SUB, length, b.apply(ops.REM, place, length))
        limit = b.apply(ops.MIN, limit, b.apply(ops.MAX, left, 1))
        neighbours = b.apply(ops.MIN, neighbours, length)
    limit = b.apply(ops.SELECT, b.apply(ops.LT, place, _FARTHEST_LANE // axes.lanes), limit, 1)

    def merge(limit: Value) -> Value:
        return b.apply(ops.MUL, b.emit(MERGED, limit, axis=grid_axis, most=most), axes.lanes)

    if axes.lanes >= _SHORTEST_ROW:
        resizer.limit(merge(limit))
        resizer.copy(old[start:])
        return
    # The launch decides, and not the thread's share of it, so that every run gives the same sums.
    pays = b.apply(ops.LE, _SHORTEST_ROW, b.apply(ops.MUL, neighbours, axes.lanes))
    live = merge(b.apply(ops.SELECT, pays, limit, 1))
    with b.inside(Block()) as wide:
        resizer.limit(live)
        resizer.copy(old[start:])
    b.op(ops.IF, [pays], [wide, Block(ops=old)])


class _Drifts:
    """Checks that the wide program does what its neighbours along a grid axis would."""

    def __init__(self, function: Function, axes: LaneAxes, grid_axis: int, most: int) -> None:
        self._most = most
        self._axes, self._grid_axis, self._top = axes, grid_axis, set(function.body.ops)
        ids = [op.result for op in axes.ops if self._is_id(op)]
        nearby = IntegerFacts(0, _FARTHEST_LANE // axes.lanes + most)
        self._facts = RangeAnalysis(function, dict.fromkeys(ids, nearby))
        self._linear = LinearAnalysis(splits_scalars=True)
        self._of_parts: dict[Use, int] = {(value, None): 1 for value in ids}
        #: In a flat grid, the first `id // n` or `id % n`. A merged run stays within one quotient.
        self.period: Operation | None = None
        #: The wide accesses are masked by the count of programs, so that must be known first.
        self._has_accessed = False
        self._check(function.body)

    def _is_id(self, op: Operation | None) -> bool:
        if op is not None and op.kind is ops.CAST and op.result.dtype is I64:
            op = op.args[0].op
        return op is not None and op.kind is ops.PROGRAM_ID and op.attrs["axis"] == self._grid_axis

    def _check(self, block: Block) -> None:
        for op in block.ops:
            if op.kind in ops.CONTROL_FLOW:
                self._check_control(op)
                continue
            for axis in self._axes.ways[op]:
                self._check_op(op, axis)
                self._has_accessed |= axis is not None and op.kind in ops.ACCESSES
                for region in op.regions:
                    self._check(region)
                    require(not any(self._drift(value, None) for value in region.results))

    def _check_control(self, op: Operation) -> None:
        require(not any(self._drift(arg, None) for arg in deciding(op)))
        joins = [(*join, axis) for join in ops.joins(op) for axis in self._axes.ways[join[1][0]]]
        for (first, _), (param, _), axis in joins if op.kind is ops.FOR else ():
            self._of_parts[param, axis] = self._drift(first, axis)
        for region in op.regions:
            self._check(region)
        for (one, other), (*_, result), axis in joins:
            self._of_parts[result, axis] = self._drift(one, axis)
            require(self._of_parts[result, axis] == self._drift(other, axis))

    def _check_op(self, op: Operation, axis: int | None) -> None:
        if op.results and self._is_linear(op.results[0]):
            return  # `_drift` sees through it
        drifts = [self._drift(*use) for use in operands(op, axis)]
        if op.kind in (ops.LT, ops.LE) and drifts[0] == drifts[1] != 0:
            require(all(self._stays_in_range(arg, drifts[0]) for arg in op.args))
        elif any(drifts):
            require(op.kind in (ops.QUOT, ops.REM) and self._is_id(op["x"].op) and not drifts[1])
            require(self.period or (op in self._top and not self._has_accessed))
            self.period = self.period or op
            require(op["y"] is self.period["y"])
            self._of_parts[op.result, axis] = int(op.kind is ops.REM)

    def _is_linear(self, value: Value) -> bool:
        return self._linear(value) != Linear.of(Part.of(value))

    def _drift(self, value: Value, axis: int | None) -> int:
        form, drift = self._linear(value), Linear()
        for narrow in form.conditions:
            inner = self._drift(narrow.value, narrow.along(axis))
            require(not inner or self._stays_in_range(narrow.value, inner))
        for term, number in form.terms.items():
            for place, factor in enumerate(term):
                if isinstance(factor, Index):
                    step = -self._axes.lanes if factor.name == axis else 0
                elif self._is_linear(factor.value):  # a sum that is one factor of a product
                    step = self._drift(factor.value, None)
                else:
                    step = self._of_parts.get((factor.value, factor.along(axis)), 0)
                others = term[:place] + term[place + 1 :]
                drift = drift.plus(Linear(constant=step).times(number, others))
        require(not drift.terms)
        return drift.constant

    def _stays_in_range(self, value: Value, drift: int) -> bool:
        if value.element.kind != "signed":
            return False
        (low, high, _), (least, greatest) = self._facts(value), value.dtype.limits
        reach = abs(drift) * self._most
        # A scalar of the wide program is that of its first program, so both lie in the range.
        if not unbroadcast(value).shape:
            return high - low + reach <= greatest - least
        return least <= low - reach and high + reach <= greatest
