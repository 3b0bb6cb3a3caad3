"""Writes what the access analysis finds into the IR, as hints for the loops that will run it."""

from __future__ import annotations

from tilery_compiler.analysis.access import AccessAnalysis, varies
from tilery_compiler.analysis.simplify import Simplifier, made_by
from tilery_compiler.ir import ops
from tilery_compiler.ir.axes import computed_along
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.core import Block, Function, Op, Value
from tilery_compiler.ir.rewrite import rewrite
from tilery_compiler.ir.types import long_axes
from tilery_compiler.targets.cpu.layout import row_shape, vector_axis
from tilery_compiler.targets.cpu.ops import CONTIGUOUS, INTERVAL, LIKELY_STEP, STRIDED, WIDEST_STEPS

_DESCRIBED = (ops.LOAD, ops.STORE, ops.ATOMIC, ops.SELECT)
JUMPING = (ops.REM, ops.QUOT, ops.MIN, ops.MAX, ops.SELECT)


def describe_accesses(function: Function) -> None:
    b = Simplifier(function)
    rewrite(function, b, _Describer(b).visit)


def may_jump(index: Value, axis: int) -> bool:
    """Whether a row is contiguous only until an index wraps or is clamped."""
    return varies(index, axis) and any(op.kind in JUMPING for op in computed_along(index, axis))


class Contiguity:
    """Finds the axis along which pointers always count up. It adds nothing to the function."""

    def __init__(self, b: Simplifier) -> None:
        self._b, self._analysis, self._aside = b, AccessAnalysis(b), Block()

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


class _Describer:
    def __init__(self, b: Simplifier) -> None:
        self._b = b
        self._analysis = AccessAnalysis(b)

    def visit(self, op: Op) -> list[Value] | None:
        if op.kind is ops.PREFETCH and long_axes(op["pointers"].shape):
            op["pointers"] = self._with_starts(op["pointers"])
        if op.kind not in _DESCRIBED or not long_axes(op.args[0].shape):
            return None
        if op.kind is ops.SELECT:
            op.args[0] = self._with_interval(op.args[0], even_if_uniform=False)
            return None
        order = self._order_in_memory(op.args[0])
        turned: dict[Value, Value] = {}
        pointers, mask = (self._turn(arg, order, turned) for arg in op.args[:2])
        starts = self._with_starts(pointers, op.attrs.get(LIKELY_STEP, 1))
        args = [starts, self._with_interval(mask, even_if_uniform=True)]
        results = self._b.op(op.kind, [*args, self._b.permute(op.args[2], order)], **op.attrs)
        return [self._b.permute(result, order) for result in results]

    def _order_in_memory(self, pointers: Value) -> list[int]:
        """Swaps the vector axis with one that is contiguous, if that helps."""
        order, axes = list(range(len(pointers.shape))), long_axes(pointers.shape)
        if (axis := _last_contiguous(self._analysis, pointers, axes)) is not None:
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
        known = int(constant(stride) or likely_step)
        step = known if abs(known) <= WIDEST_STEPS[pointers.pointee.size] else 1
        kind, attrs = (CONTIGUOUS, {}) if step == 1 else (STRIDED, {"step": step})
        if may_jump(pointers, axis):
            attrs["may_jump"] = True
        elif constant(stride) is None:
            attrs["is_guess"] = True
        guard = b.apply(ops.AND, form.guard, b.apply(ops.EQ, stride, step))
        if constant(guard) is False:
            return pointers
        rows = (guard, self._analysis.line_starts(form, shape, axis))
        return b.emit(kind, pointers, *(b.broadcast(x, row_shape(shape)) for x in rows), **attrs)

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
