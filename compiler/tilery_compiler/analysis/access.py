"""Recovers the structure of an access from plain pointer arithmetic and masks.

For `load(p + rows[:, None] * pitch + cols[None, :], cols[None, :] < n)`, where `rows` and `cols`
count up from `r` and `c`:

    affine(pointers)  base p + r * pitch + c, strides (pitch, 1)
    bounds(mask, 1)   lanes from 0 up to clamp(n - c)

The answers are IR values, which the analysis builds as it goes; dead-code removal drops those that
nobody uses. What is not understood stays in `base` or `rest`, so gathered rows still have
contiguous columns. What is only usually true (an `i32` offset does not wrap, `cols % n` is `cols`)
comes with a `guard`, and a back end gathers where that is false. Ranges decide most guards while
compiling.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial, reduce

from tilery_compiler.analysis.simplify import Simplifier, made_by, reshape_within, unbroadcast
from tilery_compiler.ir import ops
from tilery_compiler.ir.axes import axis_origins
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.core import Block, Op, Value
from tilery_compiler.ir.types import BOOL, I64, DType, Pointer, Shape, integer_type

#: How far a question follows definitions before it takes a value as it stands.
_DEPTH = 48
#: Bases and strides below these cannot overflow the analysis's own 64-bit sums and differences.
_LARGEST_BASE = 2**61
_LARGEST_REACH = 2**60


@dataclass(frozen=True)
class Affine:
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


def conjuncts(mask: Value, axis: int) -> list[tuple[Value, int]]:
    """Masks that must all hold wherever `mask` does, each with its axis for `axis`."""
    found, work = [], [(mask, axis)]
    seen = set(work)
    while work:
        term, along = work.pop()
        origins = axis_origins(term.op) if term.op else None
        if both := made_by(term, ops.AND):
            parts = [(arg, along) for arg in both.args]
        elif term.op and origins is not None and (origin := origins[along]) is not None:
            parts = [(term.op.args[0], origin)]
        else:
            found.append((term, along))
            continue
        work += (part for part in dict.fromkeys(parts) if part not in seen)
        seen.update(parts)
    return found


class AccessAnalysis:
    """Builds its answers where `b` stands."""

    def __init__(self, b: Simplifier) -> None:
        self._b = b
        self._known: dict[tuple[Block, Value, int | None], Affine] = {}
        self._runs: dict[tuple[Block, Value, int], Bounds] = {}
        self._depth = 0

    def affine(self, value: Value, axis: int | None) -> Affine:
        """The form of a tile of integers or pointers.

        Guesses about `%`, `min` and their kin are made only where they help along `axis`. On
        another axis a wrong guess would cost the contiguity that a tile of bases keeps.
        """
        key = (self._b.block, value, axis)
        if key not in self._known:
            form = None
            if value.shape and value.op is not None and self._depth < _DEPTH:
                self._depth += 1
                form = self._derive(value.op, axis)
                self._depth -= 1
            if form is None or constant(form.guard) is False:
                form = Affine(
                    unbroadcast(value), self._no_strides(value), self._b.const(True, BOOL)
                )
            self._known[key] = form
        return self._known[key]

    def line_starts(self, form: Affine, shape: Shape, axis: int) -> Value:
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
        if op is not None and self._depth < _DEPTH:
            self._depth += 1
            found = self._derive_bounds(op, axis, whole)
            self._depth -= 1
        if found is None or constant(found.guard) is False:
            return replace(whole, rest=mask)
        return found

    def reach(self, mask: Value, axis: int) -> Value:
        """A scalar place along `axis` from which on the whole mask is false."""
        b, size = self._b, self._b.const(mask.shape[axis], I64)
        runs = (self.bounds(*term) for term in conjuncts(mask, axis))
        reaches = (unbroadcast(b.apply(ops.SELECT, run.guard, run.high, size)) for run in runs)
        return reduce(partial(b.apply, ops.MIN), [r for r in reaches if not r.shape] or [size])

    # Affine forms, by op

    def _derive(self, op: Op, axis: int | None) -> Affine | None:
        b, kind, value = self._b, op.kind, op.results[0]
        if kind is ops.IOTA:
            stride = b.const(value.shape != (1,), value.dtype)
            return Affine(b.const(0, value.dtype), (stride,), b.const(True, BOOL))
        if kind in (ops.BROADCAST, ops.RESHAPE, ops.PERMUTE):
            return self._rearranged(op, axis)
        if kind in (ops.ADD, ops.SUB):
            return self._combine(op, *(self.affine(arg, axis) for arg in op.args))
        if kind is ops.OFFSET:
            counts = self._resized(self.affine(op.args[1], axis), value.shape, I64)
            return self._combine(op, self.affine(op.args[0], axis), counts)
        if kind is ops.CAST and op.args[0].dtype.is_integer:
            return self._resized(self.affine(op.args[0], axis), value.shape, value.dtype)
        if kind in (ops.MUL, ops.SHL, ops.NEG):
            return self._scaled(op, axis)
        if axis is None:
            return None
        if kind in (ops.REM, ops.QUOT):
            return self._within_one_period(op, axis)
        if kind in (ops.MIN, ops.MAX):
            return self._never_clamped(op, axis)
        return self._always_selected(op, axis) if kind is ops.SELECT else None

    def _rearranged(self, op: Op, axis: int | None) -> Affine | None:
        (source,), result = op.args, op.result
        origins = axis_origins(op)
        if origins is None:
            return self._split_line(source, result.shape, axis)
        form = self.affine(source, None if axis is None else origins[axis])
        zeros = self._no_strides(result)
        strides = (
            zero if o is None else form.strides[o] for o, zero in zip(origins, zeros, strict=True)
        )
        return Affine(self._follow(op, form.base), tuple(strides), self._follow(op, form.guard))

    def _split_line(self, line: Value, shape: Shape, axis: int | None) -> Affine | None:
        if len(line.shape) != 1:
            return None
        form = self.affine(line, None if axis is None else 0)
        if (stride := form.stride_along(0)) is None:
            return None
        steps = (math.prod(shape[a + 1 :]) if size > 1 else 0 for a, size in enumerate(shape))
        strides = tuple(self._b.apply(ops.MUL, stride, step) for step in steps)
        base, guard = (self._b.reshape(unbroadcast(part), ()) for part in (form.base, form.guard))
        return Affine(base, strides, guard)

    def _combine(self, op: Op, x: Affine, y: Affine) -> Affine:
        b, kind = self._b, ops.SUB if op.kind is ops.SUB else ops.ADD
        strides = tuple(b.apply(kind, *pair) for pair in zip(x.strides, y.strides, strict=True))
        return Affine(b.apply(op.kind, x.base, y.base), strides, self._both(x.guard, y.guard))

    def _scaled(self, op: Op, axis: int | None) -> Affine | None:
        form, *factors = (self.affine(arg, axis) for arg in op.args)
        if op.kind is ops.MUL and form.is_uniform:
            form, factors = factors[0], [form]
        if not all(factor.is_uniform for factor in factors):
            return None
        base, *strides = (
            self._b.apply(op.kind, part, *(factor.base for factor in factors))
            for part in (form.base, *form.strides)
        )
        return Affine(base, tuple(strides), self._both(form.guard, *(f.guard for f in factors)))

    def _resized(self, form: Affine, shape: Shape, dtype: DType) -> Affine:
        """`form` in another integer type. Widening keeps it only if it did not wrap."""
        if dtype.bits > form.base.dtype.bits:
            form = replace(form, guard=self._extremes(form, shape)[2])
        return self._cast(form, dtype)

    def _cast(self, form: Affine, dtype: DType) -> Affine:
        b, signed = self._b, integer_type(form.base.dtype.bits, signed=True)
        strides = tuple(b.cast(b.cast(stride, signed), dtype) for stride in form.strides)
        return Affine(b.cast(form.base, dtype), strides, form.guard)

    def _extremes(self, form: Affine, shape: Shape) -> tuple[Value, Value, Value]:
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
    ) -> tuple[Affine, Value, Value, Value] | None:
        """The tile's form; then its extremes and the scalar, exact as `i64` under that guard."""
        form, other = self.affine(tile, axis), self.affine(scalar, None)
        if not other.is_uniform or form.stride_along(axis) is None:
            return None
        least, greatest, guard = self._extremes(form, tile.shape)
        number, _, exact = self._extremes(other, tile.shape)
        return replace(form, guard=self._both(guard, exact)), least, greatest, number

    def _within_one_period(self, op: Op, axis: int) -> Affine | None:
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
            return Affine(b.cast(turns, dtype), self._no_strides(op.result), guard)
        return Affine(b.apply(ops.SUB, form.base, b.cast(start, dtype)), form.strides, guard)

    def _never_clamped(self, op: Op, axis: int) -> Affine | None:
        tile, limit = op.args if varies(op.args[0], axis) else op.args[::-1]
        if (found := self._against_scalar(tile, limit, axis)) is None:
            return None
        form, least, greatest, number = found
        ordered = (greatest, number) if op.kind is ops.MIN else (number, least)
        return replace(form, guard=self._both(form.guard, self._b.apply(ops.LE, *ordered)))

    def _always_selected(self, op: Op, axis: int) -> Affine | None:
        b, (condition, yes, _) = self._b, op.args
        form, run = self.affine(yes, axis), self.bounds(condition, axis)
        if constant(run.rest) is not True or constant(form.strides[axis]) == 0:
            return None
        covers = b.apply(ops.EQ, b.apply(ops.SUB, run.high, run.low), condition.shape[axis])
        return replace(form, guard=self._both(form.guard, run.guard, covers))

    # Bounds, by op

    def _derive_bounds(self, op: Op, axis: int, whole: Bounds) -> Bounds | None:
        b = self._b
        if op.kind is ops.AND:
            x, y = (self.bounds(arg, axis) for arg in op.args)
            low, high = b.apply(ops.MAX, x.low, y.low), b.apply(ops.MIN, x.high, y.high)
            return Bounds(low, high, self._both(x.rest, y.rest), self._both(x.guard, y.guard))
        if op.kind in (ops.LT, ops.LE) and op.args[0].element.kind in ("signed", "unsigned"):
            return self._compared(op, axis, whole)
        if op.kind in (ops.BROADCAST, ops.RESHAPE, ops.PERMUTE):
            origins = axis_origins(op)
            if origins is not None and (origin := origins[axis]) is not None:
                inner = self.bounds(op.args[0], origin)
                parts = (inner.low, inner.high, inner.rest, inner.guard)
                return Bounds(*(self._follow(op, part) for part in parts))
        return None

    def _compared(self, op: Op, axis: int, whole: Bounds) -> Bounds | None:
        """`x < y` along a line is `step * i < room`."""
        b, shape = self._b, op.result.shape
        starts, strides, guards = [], [], []
        for arg in op.args:
            form = self.affine(arg, axis)
            if form.stride_along(axis) is None:
                return None
            form = self._cast(replace(form, guard=self._extremes(form, shape)[2]), I64)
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

    # Building blocks

    def _no_strides(self, value: Value) -> tuple[Value, ...]:
        dtype = value.element if isinstance(value.element, DType) else I64
        return (self._b.const(0, dtype),) * len(value.shape)

    def _advance(self, value: Value, count: Value) -> Value:
        kind = ops.OFFSET if isinstance(value.element, Pointer) else ops.ADD
        return self._b.apply(kind, value, count)

    def _both(self, *conditions: Value) -> Value:
        doubts = [each for each in dict.fromkeys(conditions) if constant(each) is not True]
        return unbroadcast(reduce(partial(self._b.apply, ops.AND), doubts or conditions[:1]))

    def _between(self, value: Value, low: int, high: int) -> Value:
        """Most of these tests are decided by ranges, and asking is quicker than folding."""
        b, facts = self._b, self._b.facts(value)
        tests = [b.apply(ops.LE, low, value)] if facts.low < low else []
        tests += [b.apply(ops.LE, value, high)] if facts.high > high else []
        return self._both(*tests) if tests else b.const(True, BOOL)

    def _follow(self, op: Op, part: Value) -> Value:
        """Rearranges `part`, which broadcasts to the operand of `op`, as `op` does its operand."""
        if not part.shape or op.kind is ops.BROADCAST:
            return part
        if op.kind is ops.PERMUTE:
            return self._b.permute(part, op.attrs["order"])
        return reshape_within(self._b, part, op.args[0].shape, op.result.shape)
