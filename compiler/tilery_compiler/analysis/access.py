"""The strides and bounds of an access, as IR values, from the linear forms of its operands.

For `load(p + rows[:, None] * pitch + cols[None, :], cols[None, :] < n)`, where `rows` and `cols`
count up from `r` and `c`:

    affine(pointers)  base p + r * pitch + c, strides (pitch, 1)
    bounds(mask, 1)   lanes from 0 up to clamp(n - c)

The answers are IR values, which the analysis builds as it goes; dead-code removal drops those that
nobody uses. What is not understood stays in `base` or `rest`, so gathered rows still have
contiguous columns. What is only usually true (an `i32` offset does not wrap, `cols % n` is `cols`)
comes with a `guard`, and a back end gathers where that is false. Ranges decide most guards while
compiling, and an `i64` index that is tested against its array's size needs none.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce

from tilery_compiler.analysis.linear import (
    DEPTH,
    Index,
    Linear,
    LinearAnalysis,
    Part,
    build,
    build_part,
    conjuncts,
    is_lane,
)
from tilery_compiler.analysis.simplify import Simplifier, made_by, reshape_within, unbroadcast
from tilery_compiler.ir import ops
from tilery_compiler.ir.axes import axis_origins
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.core import Block, OpDef, Operation, Value
from tilery_compiler.ir.rules import INTEGERS
from tilery_compiler.ir.types import BOOL, I64, Pointer, Shape, integer_type

#: Bases and strides below these cannot overflow the analysis's own 64-bit sums and differences.
_LARGEST_BASE = 2**61
_LARGEST_REACH = 2**60


@dataclass(frozen=True)
class AffineTile:
    """Where `guard` holds, lane i of a tile is `base + sum(strides[a] * i[a])`, wrapping.

    `base` and `guard` broadcast to the tile. Strides are scalars, and 0 on axes of size 1; for
    pointers they are `i64` counts of elements.
    """

    base: Value
    strides: tuple[Value, ...]
    guard: Value

    def stride_along(self, axis: int) -> Value | None:
        """The step between neighbours, if all else is constant along `axis`."""
        return None if varies(self.base, axis) or varies(self.guard, axis) else self.strides[axis]

    @property
    def is_uniform(self) -> bool:
        return not self.base.shape and all(constant(stride) == 0 for stride in self.strides)


@dataclass(frozen=True)
class Bounds:
    """Where `guard` holds, a mask is `rest` from `low` up to `high` along an axis, else false.

    All four broadcast to the mask, and only `rest` varies along the axis. `low` and `high` are
    `i64`, between 0 and the size of the axis.
    """

    low: Value
    high: Value
    rest: Value
    guard: Value


def varies(value: Value, axis: int) -> bool:
    """Whether the lanes of `value`, broadcast or not, may differ along `axis`."""
    shape = unbroadcast(value).shape
    return bool(shape) and shape[axis] > 1


def range_test(op: Operation) -> tuple[Value, Value] | None:
    """The `i64` index and the size of `0 <= index and index < size`, as arrays are checked."""
    if op.kind is not ops.AND:
        return None
    low, high = made_by(op["x"], ops.LE), made_by(op["y"], ops.LT)
    if not (low and high and constant(low["x"]) == 0 and low["y"] is high["x"]):
        return None
    return (high["x"], unbroadcast(high["y"])) if high["x"].element is I64 else None


class _Guessing(LinearAnalysis):
    """Leaves widening, and ops that are usually linear along the axis, to `AccessAnalysis`."""

    def __init__(self, access: AccessAnalysis) -> None:
        super().__init__()
        self._access = access

    def _nonlinear(self, op: Operation, axis: int | None) -> Linear | None:
        guess = _GUESSES.get(op.kind) if axis is not None else None
        return _linear(guess(self._access, op, axis), op.result.shape) if guess else None

    def _widened(self, value: Value, axis: int | None) -> Linear:
        wide = self._access.widened(self._access.affine(value, axis), value.shape)
        return _linear(wide, value.shape) or Linear.of(Part.of(value))


def _linear(form: AffineTile | None, shape: Shape) -> Linear | None:
    if form is None or constant(form.guard) is False:
        return None

    def whole(value: Value) -> Linear:
        number = constant(value)
        part = Part.of(unbroadcast(value))
        return Linear.of(part) if number is None else Linear(constant=int(number))

    total = whole(form.base)
    # Strides count elements, and the linear form of a pointer counts bytes.
    unit = form.base.pointee.size if isinstance(form.base.element, Pointer) else 1
    for axis, stride in enumerate(form.strides):
        lane, number = Linear.of(Index(axis, shape[axis])).times(unit), constant(stride)
        total = total.plus(
            lane.times(1, (Part(stride),)) if number is None else lane.times(int(number))
        )
    return total if constant(form.guard) else total.provided(Part.of(unbroadcast(form.guard)))


class AccessAnalysis:
    """Builds its answers where `b` stands."""

    def __init__(self, b: Simplifier) -> None:
        self._b = b
        self._linear: defaultdict[Block, _Guessing] = defaultdict(partial(_Guessing, self))
        self._known: dict[tuple[Block, Value, int | None], AffineTile] = {}
        self._runs: dict[tuple[Block, Value, int], Bounds] = {}
        self._depth = 0

    def affine(self, value: Value, axis: int | None) -> AffineTile:
        """The form of a tile of integers or pointers.

        Guesses about `%`, `min` and their kin are made only where they help along `axis`. On
        another axis a wrong guess would cost the contiguity that a tile of bases keeps.
        """
        key = (self._b.block, value, axis)
        if key not in self._known:
            self._known[key] = self._built(self._linear[self._b.block](value, axis), value)
        return self._known[key]

    def _built(self, form: Linear, value: Value) -> AffineTile:
        b, shape, is_pointer = self._b, value.shape, isinstance(value.element, Pointer)
        dtype, unit = (I64, value.pointee.size) if is_pointer else (value.dtype, 1)
        steps = [Linear() for _ in shape]
        for (first, *scalars), number in form.terms.items():
            if isinstance(first, Index) and isinstance(first.name, int):
                step = Linear(constant=1).times(number // unit, tuple(scalars))
                steps[first.name] = steps[first.name].plus(step)
        base = build(b, form.only(lambda term: not any(map(is_lane, term))), dtype, shape)
        guards = (build_part(b, condition, shape) for condition in form.conditions)
        strides = tuple(build(b, step, dtype, ()) for step in steps)
        return AffineTile(base, strides, self._both(b.const(True, BOOL), *guards))

    def widened(self, form: AffineTile, shape: Shape) -> AffineTile:
        """`form` in 64 bits, which keep it only if it did not wrap."""
        b, signed = self._b, integer_type(form.base.dtype.bits, signed=True)
        strides = tuple(b.cast(b.cast(stride, signed), I64) for stride in form.strides)
        return AffineTile(b.cast(form.base, I64), strides, self._extremes(form, shape)[2])

    def line_starts(self, form: AffineTile, shape: Shape, axis: int) -> Value:
        """The value of the first lane along `axis`, for each place on the other axes."""
        b, start = self._b, form.base
        for other, stride in enumerate(form.strides):
            if other != axis and constant(stride) != 0:
                places = b.cast(b.lane_index(shape, other), stride.dtype)
                start = self._advance(start, b.apply(ops.MUL, places, stride))
        return start

    def bounds(self, mask: Value, axis: int) -> Bounds:
        key = (self._b.block, mask, axis)
        if key not in self._runs:
            self._runs[key] = self._find_bounds(mask, axis)
        return self._runs[key]

    def _find_bounds(self, mask: Value, axis: int) -> Bounds:
        b, op = self._b, mask.op
        true = b.const(True, BOOL)
        whole = Bounds(b.const(0, I64), b.const(mask.shape[axis], I64), true, true)
        if not varies(mask, axis):
            return replace(whole, high=b.apply(ops.SELECT, unbroadcast(mask), whole.high, 0))
        found = None
        if op is not None and self._depth < DEPTH:
            self._depth += 1
            found = self._derive_bounds(op, axis, whole)
            self._depth -= 1
        if found is None or constant(found.guard) is False:
            return replace(whole, rest=mask)
        return found

    def reach(self, mask: Value, axis: int) -> Value:
        """A scalar place along `axis` from which on the whole mask is false."""
        b, size = self._b, self._b.const(mask.shape[axis], I64)
        terms = conjuncts(mask)
        runs = [self.bounds(t.value, a) for t in terms if (a := t.along(axis)) is not None]
        reaches = [unbroadcast(b.apply(ops.SELECT, run.guard, run.high, size)) for run in runs]
        # A scalar seldom fails, which is not worth giving up a constant loop bound for.
        if runs or mask.shape[axis] == 1:
            reaches += (b.apply(ops.SELECT, t.value, size, 0) for t in terms if not t.value.shape)
        return reduce(partial(b.apply, ops.MIN), [r for r in reaches if not r.shape] or [size])

    # Guesses

    def _extremes(self, form: AffineTile, shape: Shape) -> tuple[Value, Value, Value]:
        """The least and greatest lane as `i64`, and the guard under which nothing wraps."""
        b, dtype = self._b, form.base.dtype
        least = greatest = base = b.cast(form.base, I64)
        if all(constant(stride) == 0 for stride in form.strides) and dtype.bits < 64:
            return least, greatest, form.guard
        guards = [form.guard, self._between(base, -_LARGEST_BASE, _LARGEST_BASE)]
        for stride, size in zip(form.strides, shape, strict=True):
            if constant(stride) == 0:
                continue
            step = b.cast(b.cast(stride, integer_type(dtype.bits, signed=True)), I64)
            largest = _LARGEST_REACH // math.prod(shape)
            guards.append(self._between(step, -largest, largest))
            reach = b.apply(ops.MUL, step, size - 1)
            least = b.apply(ops.ADD, least, b.apply(ops.MIN, reach, 0))
            greatest = b.apply(ops.ADD, greatest, b.apply(ops.MAX, reach, 0))
        low, high = dtype.limits
        guards.append(self._between(least, low, I64.limits[1]))
        guards.append(self._between(greatest, I64.limits[0], min(high, I64.limits[1])))
        return least, greatest, self._both(*guards)

    def _against_scalar(
        self, tile: Value, scalar: Value, axis: int
    ) -> tuple[AffineTile, Value, Value, Value] | None:
        """The tile's form; then its extremes and the scalar, exact as `i64` under that guard."""
        form, other = self.affine(tile, axis), self.affine(scalar, None)
        if not other.is_uniform or form.stride_along(axis) is None:
            return None
        least, greatest, guard = self._extremes(form, tile.shape)
        number, _, exact = self._extremes(other, tile.shape)
        return replace(form, guard=self._both(guard, exact)), least, greatest, number

    def _within_one_period(self, op: Operation, axis: int) -> AffineTile | None:
        """Between two multiples of n, `x % n` counts as `x` does and `x // n` stands still."""
        if (found := self._against_scalar(op.args[0], op.args[1], axis)) is None:
            return None
        b, (form, least, greatest, period) = self._b, found
        turns = b.apply(ops.QUOT, least, period)
        start = b.apply(ops.MUL, turns, period)
        guard = self._both(
            form.guard,
            b.apply(ops.LE, 0, least),
            b.apply(ops.LT, b.apply(ops.SUB, greatest, start), period),
        )
        dtype = op.result.dtype
        if op.kind is ops.QUOT:
            return AffineTile(b.cast(turns, dtype), (b.const(0, dtype),) * len(form.strides), guard)
        return AffineTile(b.apply(ops.SUB, form.base, b.cast(start, dtype)), form.strides, guard)

    def _never_clamped(self, op: Operation, axis: int) -> AffineTile | None:
        tile, limit = op.args if varies(op.args[0], axis) else op.args[::-1]
        if (found := self._against_scalar(tile, limit, axis)) is None:
            return None
        form, least, greatest, number = found
        ordered = (greatest, number) if op.kind is ops.MIN else (number, least)
        return replace(form, guard=self._both(form.guard, self._b.apply(ops.LE, *ordered)))

    def _always_selected(self, op: Operation, axis: int) -> AffineTile | None:
        b, (condition, yes, _) = self._b, op.args
        form, run = self.affine(yes, axis), self.bounds(condition, axis)
        if constant(run.rest) is not True or constant(form.strides[axis]) == 0:
            return None
        covers = b.apply(ops.EQ, b.apply(ops.SUB, run.high, run.low), condition.shape[axis])
        return replace(form, guard=self._both(form.guard, run.guard, covers))

    # Bounds, by op

    def _derive_bounds(self, op: Operation, axis: int, whole: Bounds) -> Bounds | None:
        b = self._b
        if op.kind is ops.AND:
            x, y = self._in_range(op, axis, whole) or (self.bounds(arg, axis) for arg in op.args)
            low, high = b.apply(ops.MAX, x.low, y.low), b.apply(ops.MIN, x.high, y.high)
            return Bounds(low, high, self._both(x.rest, y.rest), self._both(x.guard, y.guard))
        if op.kind in (ops.LT, ops.LE) and op.args[0].element.kind in INTEGERS:
            return self._compared(op, axis, whole)
        if op.kind in (ops.BROADCAST, ops.RESHAPE, ops.PERMUTE):
            origins = axis_origins(op)
            if origins is not None and (origin := origins[axis]) is not None:
                inner = self.bounds(op.args[0], origin)
                parts = (inner.low, inner.high, inner.rest, inner.guard)
                return Bounds(*(self._follow(op, part) for part in parts))
        return None

    def _in_range(self, op: Operation, axis: int, whole: Bounds) -> list[Bounds] | None:
        """Of the two halves of an array's bounds test. Lanes that wrap fail one or the other."""
        _, size = range_test(op) or (None, None)
        if size is None or size.shape or not self._is_small(size):
            return None
        halves = [self._compared(arg.op, axis, whole, may_wrap=True) for arg in op.args if arg.op]
        return None if None in halves else [*filter(None, halves)]

    def _compared(
        self, op: Operation, axis: int, whole: Bounds, *, may_wrap: bool = False
    ) -> Bounds | None:
        """`x < y` along a line is `step * i < room`."""
        b, shape = self._b, op.result.shape
        starts, strides, guards = [], [], []
        for arg, other in (op.args, op.args[::-1]):
            form = self.affine(arg, axis)
            if form.stride_along(axis) is None:
                return None
            clamped = self._clamped(form, shape, may_wrap) if self._is_small(other) else None
            form = clamped or self.widened(form, shape)
            if (stride := form.stride_along(axis)) is None:
                return None
            starts.append(self.line_starts(form, shape, axis))
            strides.append(stride)
            guards.append(form.guard)
        step = constant(b.apply(ops.SUB, *strides))
        if not step:
            return None
        room = b.apply(ops.ADD, b.apply(ops.SUB, starts[1], starts[0]), int(op.kind is ops.LE))
        beyond = b.apply(ops.ADD, room, step - 1) if step > 0 else b.apply(ops.SUB, -step, room)
        edge = b.apply(ops.QUOT, beyond, abs(step))
        edge = b.apply(ops.MIN, b.apply(ops.MAX, edge, 0), shape[axis])
        whole = replace(whole, guard=self._both(*guards))
        return replace(whole, high=edge) if step > 0 else replace(whole, low=edge)

    def _clamped(self, form: AffineTile, shape: Shape, may_wrap: bool) -> AffineTile | None:
        """For an `i64` that may be huge, a form that compares alike with any small number."""
        b, steps = self._b, [*map(constant, form.strides)]
        if form.base.dtype is not I64 or self._is_small(form.base) or None in steps:
            return None
        reaches = [int(step or 0) * (size - 1) for step, size in zip(steps, shape, strict=True)]
        down, up = sum(min(n, 0) for n in reaches), sum(max(n, 0) for n in reaches)
        if up - down > _LARGEST_REACH:
            return None
        (least, most), far = I64.limits, 2 * _LARGEST_BASE
        exact = [] if may_wrap else [self._between(form.base, least - down, most - up)]
        base = b.apply(ops.MIN, b.apply(ops.MAX, form.base, -far), far)
        return AffineTile(base, form.strides, self._both(form.guard, *exact))

    # Building blocks

    def _is_small(self, value: Value) -> bool:
        low, high, _ = self._b.facts(value)
        return max(-low, high) <= _LARGEST_BASE

    def _advance(self, value: Value, count: Value) -> Value:
        kind = ops.OFFSET if isinstance(value.element, Pointer) else ops.ADD
        return self._b.apply(kind, value, count)

    def _both(self, *conditions: Value) -> Value:
        needed = [each for each in dict.fromkeys(conditions) if constant(each) is not True]
        return unbroadcast(reduce(partial(self._b.apply, ops.AND), needed or conditions[:1]))

    def _between(self, value: Value, low: int, high: int) -> Value:
        """Most of these tests are decided by ranges, and asking is quicker than folding."""
        b, facts = self._b, self._b.facts(value)
        tests = [b.apply(ops.LE, low, value)] if facts.low < low else []
        tests += [b.apply(ops.LE, value, high)] if facts.high > high else []
        return self._both(*tests) if tests else b.const(True, BOOL)

    def _follow(self, op: Operation, part: Value) -> Value:
        """Rearranges `part`, which broadcasts to the operand of `op`, as `op` does its operand."""
        if not part.shape or op.kind is ops.BROADCAST:
            return part
        if op.kind is ops.PERMUTE:
            return self._b.permute(part, op.attrs["order"])
        return reshape_within(self._b, part, op.args[0].shape, op.result.shape)


_GUESSES: dict[OpDef, Callable[..., AffineTile | None]] = {
    **dict.fromkeys((ops.REM, ops.QUOT), AccessAnalysis._within_one_period),
    **dict.fromkeys((ops.MIN, ops.MAX), AccessAnalysis._never_clamped),
    ops.SELECT: AccessAnalysis._always_selected,
}
