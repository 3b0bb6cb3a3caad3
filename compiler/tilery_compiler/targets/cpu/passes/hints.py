"""Writes what the access analysis finds into the IR, as hints for the loops that will run it."""

from __future__ import annotations

from tilery_compiler.analysis.access import AccessAnalysis, varies
from tilery_compiler.analysis.simplify import Simplifier, made_by
from tilery_compiler.ir import ops
from tilery_compiler.ir.axes import computed_along
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.core import Block, Function, Operation, Value
from tilery_compiler.ir.rewrite import rewrite
from tilery_compiler.ir.types import Shape, long_axes
from tilery_compiler.targets.cpu.layout import row_shape, vector_axis
from tilery_compiler.targets.cpu.machine import MOST_LANES
from tilery_compiler.targets.cpu.ops import (
    CONTIGUOUS,
    INTERIOR,
    INTERVAL,
    LIKELY_STEP,
    PITCHED,
    PRODUCT,
    STRIDED,
    WIDEST_STEPS,
    usual,
)
from tilery_compiler.targets.cpu.passes.interiors import Interior, Interiors

_DESCRIBED = (ops.LOAD, ops.STORE, ops.ATOMIC, ops.SELECT)
JUMPING = (ops.REM, ops.QUOT, ops.MIN, ops.MAX, ops.SELECT)


def describe_accesses(function: Function) -> None:
    b = Simplifier(function)
    # Products read whole rows in place and prefetch them, which takes a hint for the whole row.
    multiplies = any(op.kind is PRODUCT for op in function.body.walk())
    rewrite(function, b, AccessDescriber(b, finds_interiors=not multiplies).visit)


def may_jump(index: Value, axis: int) -> bool:
    """Whether a row is contiguous only until an index wraps or is clamped."""
    return varies(index, axis) and any(op.kind in JUMPING for op in computed_along(index, axis))


class Contiguity:
    """Finds the axis along which pointers always count up. It adds nothing to the function."""

    def __init__(self, b: Simplifier) -> None:
        self._b, self._analysis, self._aside = b, AccessAnalysis(b), Block()

    def apart_from_jumps(self, pointers: Value, axis: int) -> bool:
        with self._b.inside(self._aside):
            return counts_up(self._analysis, pointers, axis)

    def apart_from_clamps(self, pointers: Value, axis: int) -> bool:
        """Whether they count up along `axis` wherever no clamp acts."""
        with self._b.inside(self._aside):
            interior = Interiors(self._b)(pointers, axis)
        return self(interior.plain if interior else pointers) == axis

    def __call__(self, pointers: Value) -> int | None:
        axes = (axis for axis in long_axes(pointers.shape) if not may_jump(pointers, axis))
        with self._b.inside(self._aside):
            return _last_contiguous(self._analysis, pointers, list(axes))


def counts_up(analysis: AccessAnalysis, pointers: Value, axis: int) -> bool:
    """Whether they are contiguous along `axis`, at least until an index wraps or is clamped."""
    stride = analysis.affine(pointers, axis).stride_along(axis)
    return stride is not None and constant(stride) == 1


def _last_contiguous(analysis: AccessAnalysis, pointers: Value, axes: list[int]) -> int | None:
    return next((axis for axis in reversed(axes) if counts_up(analysis, pointers, axis)), None)


def constant_factor(stride: Value) -> int:
    """As the 2 of `x[2 * i]`, where the array's own stride is not known."""
    product = made_by(stride, ops.MUL)
    return int(constant(product["y"]) or 1) if product else 1


class AccessDescriber:
    def __init__(self, b: Simplifier, *, finds_interiors: bool) -> None:
        self._b = b
        self._analysis = AccessAnalysis(b)
        self._interiors = Interiors(b) if finds_interiors else None

    def visit(self, op: Operation) -> list[Value] | None:
        if op.kind is ops.PREFETCH and long_axes(op["pointers"].shape):
            op["pointers"] = self._with_starts(op["pointers"])
        if op.kind not in _DESCRIBED or not long_axes(op.args[0].shape):
            return None
        if op.kind is ops.SELECT:
            op.args[0] = self._with_bounds(op.args[0], even_if_uniform=False)
            return None
        if made_by(usual(op.args[0]), CONTIGUOUS):
            return None  # flattening.py has described it
        order = self._order_in_memory(op.args[0])
        turned: dict[Value, Value] = {}
        pointers, mask = (self._turn(arg, order, turned) for arg in op.args[:2])
        args = self._with_hints(pointers, mask, op.attrs.get(LIKELY_STEP, 1))
        results = self._b.op(op.kind, [*args, self._b.permute(op.args[2], order)], **op.attrs)
        return [self._b.permute(result, order) for result in results]

    def _axis(self, shape: Shape) -> int:
        """Along which rows are described."""
        return long_axes(shape)[-1]

    def _final(self, tile: Value) -> Value:
        """The tile that gets the hints which were found for this one."""
        return tile

    def _with_hints(self, pointers: Value, mask: Value, likely_step: int) -> list[Value]:
        if found := self._interior(pointers):
            starts = self._with_starts(found.plain, likely_step)
            if (hint := made_by(starts, CONTIGUOUS, STRIDED)) and "may_jump" not in hint.attrs:
                described = self._b.emit(INTERIOR, self._final(pointers), starts, found.inside)
                return [described, self._with_bounds(mask, even_if_uniform=True)]
        starts = self._with_starts(pointers, likely_step)
        return [starts, self._with_interval(mask, even_if_uniform=True)]

    def _with_bounds(self, mask: Value, *, even_if_uniform: bool) -> Value:
        if (found := self._interior(mask)) is None:
            return self._with_interval(mask, even_if_uniform=even_if_uniform)
        plain = self._with_interval(found.plain, even_if_uniform=even_if_uniform)
        return self._b.emit(INTERIOR, self._final(mask), plain, found.inside)

    def _interior(self, tile: Value) -> Interior | None:
        """One whose lanes are just an interval of each row."""
        if not self._interiors or not (found := self._interiors(tile, self._axis(tile.shape))):
            return None
        inside = made_by(self._with_interval(found.inside, even_if_uniform=True), INTERVAL)
        if inside is None or not constant(inside["within"]):
            return None
        return Interior(found.plain, inside.result)

    def _order_in_memory(self, pointers: Value) -> list[int]:
        """Swaps the vector axis with one that is contiguous, if that helps."""
        order, axes = list(range(len(pointers.shape))), long_axes(pointers.shape)
        if (axis := _last_contiguous(self._analysis, pointers, axes)) is None:
            return order
        # Shuffling long rows is quicker than turning short ones, such as a strided filter's taps.
        stride = self._analysis.affine(pointers, axes[-1]).stride_along(axes[-1])
        is_near = (
            stride is not None
            and 1 < (constant(stride) or 0) <= WIDEST_STEPS[pointers.pointee.size]
        )
        if not (is_near and pointers.shape[axis] < MOST_LANES <= pointers.shape[axes[-1]]):
            order[axis], order[axes[-1]] = axes[-1], axis
        return order

    def _turn(self, value: Value, order: list[int], done: dict[Value, Value]) -> Value:
        """Permutes index arithmetic by doing it again on permuted operands, which is free."""
        op = value.op
        if order == sorted(order) or op is None or not op.kind.elementwise or len(done) > 64:
            return self._b.permute(value, order)
        if value not in done:
            done[value] = value  # counts toward the limit while its operands are turned
            args = [self._turn(arg, order, done) for arg in op.args]
            done[value] = self._b.emit(op.kind, *args, **op.attrs)
        return done[value]

    def _with_starts(self, pointers: Value, likely_step: int = 1) -> Value:
        b, shape, axis = self._b, pointers.shape, vector_axis(pointers.shape)
        assert axis is not None
        form = self._analysis.affine(pointers, axis)
        if (stride := form.stride_along(axis)) is None:
            return pointers
        known = int(constant(stride) or likely_step * constant_factor(stride))
        step = known if abs(known) <= WIDEST_STEPS[pointers.pointee.size] else 1
        kind, attrs = (CONTIGUOUS, {}) if step == 1 else (STRIDED, {"step": step})
        if may_jump(pointers, axis):
            attrs["may_jump"] = True
        elif constant(stride) is None:
            attrs["is_guess"] = True
        guard = b.apply(ops.AND, form.guard, b.apply(ops.EQ, stride, step))
        starts = self._analysis.line_starts(form, shape, axis)
        holds, guard, starts = (
            b.broadcast(x, row_shape(shape)) for x in (form.guard, guard, starts)
        )
        if constant(stride) not in (0, step) and "may_jump" not in attrs:
            pointers = b.emit(PITCHED, pointers, holds, starts, stride)
        if constant(guard) is False:
            return pointers
        return b.emit(kind, pointers, guard, starts, **attrs)

    def _with_interval(self, mask: Value, *, even_if_uniform: bool) -> Value:
        b, shape, axis = self._b, mask.shape, vector_axis(mask.shape)
        assert axis is not None
        if constant(mask) is not None or made_by(mask, INTERVAL):
            return mask
        if not even_if_uniform and not varies(mask, axis):
            return mask
        bounds = self._analysis.bounds(mask, axis)
        is_whole = (constant(bounds.low), constant(bounds.high)) == (0, shape[axis])
        if is_whole and constant(bounds.rest) is None:
            return mask
        rows = (
            b.broadcast(part, row_shape(shape)) for part in (bounds.guard, bounds.low, bounds.high)
        )
        return b.emit(INTERVAL, mask, *rows, b.broadcast(bounds.rest, shape))
