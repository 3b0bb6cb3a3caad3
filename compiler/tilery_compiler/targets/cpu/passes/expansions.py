"""Ops that the CPU would rather run as others."""

from __future__ import annotations

from functools import partial

from tilery_compiler.analysis.simplify import Simplifier, made_by
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Function, OpDef, Operation, Value
from tilery_compiler.ir.types import F32, long_axes
from tilery_compiler.passes.expand import Expansion, concat_by_gather, expand, nothing_to_combine
from tilery_compiler.targets.cpu.layout import vector_axis
from tilery_compiler.targets.cpu.machine import MOST_LANES, Machine
from tilery_compiler.targets.cpu.ops import INTERLEAVED, LONGEST_UNROLLED
from tilery_compiler.targets.cpu.passes.hints import Contiguity
from tilery_compiler.targets.cpu.passes.narrow_operands import narrow_types


def expand_ops(function: Function, machine: Machine) -> None:
    expand(function, {ops.DOT: partial(_widen_dot, machine=machine), **_EXPANSIONS})


def _widen_dot(op: Operation, b: Simplifier, machine: Machine) -> list[Value]:
    (x, y, total), dtype = op.args, op.result.dtype
    if narrow_types(op, b, machine):
        # `narrow_operands` undoes these casts, once the operands' loads are settled.
        return [b.emit(ops.DOT, b.cast(x, dtype), b.cast(y, dtype), total, **op.attrs)]
    # Machines multiply floats faster than integers, and these sums are too small to be rounded.
    if x.dtype.is_integer and x.shape[-1] * max(map(abs, x.dtype.limits)) ** 2 <= 2**24:
        floats = b.cast(x, F32), b.cast(y, F32), b.const(0, F32, total.shape)
        return [b.apply(ops.ADD, total, b.cast(b.emit(ops.DOT, *floats, **op.attrs), dtype))]
    if x.shape[:-1] == (1,) and _lies_by_columns(y, b):
        # For one row, sums along the rows of the operand cost less than turning it.
        terms = b.apply(ops.MUL, b.cast(b.permute(y, (1, 0)), dtype), b.cast(x, dtype))
        (sums,) = b.op(ops.REDUCE, [terms], [b.combiner(ops.ADD, dtype)], axis=1)
        return [b.apply(ops.ADD, total, sums)]
    return [b.emit(ops.DOT, b.cast(x, dtype), b.cast(y, dtype), total, **op.attrs)]


def _lies_by_columns(tile: Value, b: Simplifier) -> bool:
    load = made_by(tile, ops.LOAD)
    if load is None:
        return made_by(tile, ops.PERMUTE) is not None
    return Contiguity(b)(load.args[0]) == 0


def _slice(op: Operation, b: Builder) -> list[Value] | None:
    return _slice_before_turning(op, b) or _slice_with_step(op, b)


def _slice_before_turning(op: Operation, b: Builder) -> list[Value] | None:
    """A column of a transposed matrix is a row of the matrix, which then need not be turned."""
    turn = made_by(op.args[0], ops.PERMUTE)
    if turn is None or len(long_axes(op.result.shape)) > 1 or op.attrs["size"] > 1:
        return None
    row = b.emit(ops.SLICE, turn["x"], **op.attrs | {"axis": turn.attrs["order"][op.attrs["axis"]]})
    return [b.reshape(row, op.result.shape)]


def _slice_with_step(op: Operation, b: Builder) -> list[Value] | None:
    """For `split`: one place of a short last axis is every few lanes of a long one."""
    shape, reshape = op.args[0].shape, made_by(op.args[0], ops.RESHAPE)
    if reshape is None or len(shape) < 2 or op.attrs["axis"] != len(shape) - 1:
        return None
    *outer, rows, length = shape
    if op.attrs["size"] > 1 or rows == 1 or length > LONGEST_UNROLLED:
        return None
    flat = b.reshape(reshape.args[0], (*outer, rows * length))
    lanes = {"start": op.attrs["start"], "step": length, "size": rows}
    return [b.reshape(b.emit(ops.SLICE, flat, axis=len(outer), **lanes), op.result.shape)]


def _concat(op: Operation, b: Builder) -> list[Value] | None:
    """It stays if whole vectors can be copied into place."""
    shape, axis = op.result.shape, op.attrs["axis"]
    if axis == len(shape) - 1 > 0 and shape[-1] == 2 and shape[-2] > 1:
        pairs = b.emit(INTERLEAVED, *(b.reshape(arg, shape[:-1]) for arg in op.args))
        return [b.reshape(pairs, shape)]
    if axis != vector_axis(shape) or all(_ends_with_a_vector(arg.shape[axis]) for arg in op.args):
        return None
    return concat_by_gather(op, b)


def _ends_with_a_vector(length: int) -> bool:
    return length > 1 and (length % MOST_LANES == 0 or MOST_LANES % length == 0)


_EXPANSIONS: dict[OpDef, Expansion] = {
    ops.CONCAT: _concat,
    ops.SLICE: _slice,
    ops.REDUCE: nothing_to_combine,
    ops.SCAN: nothing_to_combine,
}
