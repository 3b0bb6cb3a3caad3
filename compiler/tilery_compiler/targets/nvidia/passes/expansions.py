"""Replaces the ops that a GPU would rather run as others."""

from __future__ import annotations

from functools import partial

from tilery_compiler.analysis.simplify import made_by
from tilery_compiler.ir import ops
from tilery_compiler.ir.axes import trace_back
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Function, OpDef, Operation, Value
from tilery_compiler.ir.types import F8E4M3, F8E5M2, F16, F32, I32
from tilery_compiler.passes import expand
from tilery_compiler.targets.nvidia.chip import Chip
from tilery_compiler.targets.nvidia.products import fits_tensor_cores

_TF32_BITS = -1 << 13


def expand_ops(function: Function) -> None:
    expand.expand(function, _EXPANSIONS)


def widen_8_bit_floats(function: Function, chip: Chip) -> None:
    """Every chip's tensor cores take f16, which holds them exactly."""

    def widen(op: Operation, b: Builder) -> None:
        if op["a"].dtype in (F8E4M3, F8E5M2) and not (chip.has_fp8 and fits_tensor_cores(op)):
            op.args[:2] = [b.cast(arg, F16) for arg in op.args[:2]]

    expand.expand(function, {ops.DOT: widen})


def _is_widened(tile: Value) -> bool:
    cast = made_by(trace_back(tile, ops.PERMUTE, ops.RESHAPE)[0], ops.CAST)
    return cast is not None and cast.args[0].dtype.is_narrow_float


def _two_products(op: Operation, b: Builder) -> Value:
    """tf32x3, where one operand was a narrower float, and so has no rest."""
    side, total = int(_is_widened(op["a"])), op["accumulator"]
    whole = op.args[side]
    # Both parts have the sign of the whole, and are not 0, so an infinity times them is no NaN.
    below = b.apply(ops.SUB, b.bitcast(whole, I32), b.cast(b.apply(ops.NE, whole, 0), I32))
    leading = b.bitcast(b.apply(ops.AND, below, _TF32_BITS), F32)
    for part in (b.emit(ops.SUB, whole, leading), leading):
        operands = (op["a"], part) if side else (part, op["b"])
        total = b.emit(ops.DOT, *operands, total, precision="tf32")
    return total


def _three_products(op: Operation, b: Builder) -> list[Value] | None:
    """tf32x3: each operand is what tensor cores see of it, plus a rest."""
    if op.attrs["precision"] != "tf32x3" or (op.args[0].dtype, op.result.dtype) != (F32, F32):
        return None
    if any(map(_is_widened, op.args[:2])):
        return [_two_products(op, b)]
    x, y = (
        b.bitcast(b.apply(ops.AND, b.bitcast(arg, I32), _TF32_BITS), F32) for arg in op.args[:2]
    )
    dot = partial(b.emit, ops.DOT, precision="tf32")
    rest = dot(b.emit(ops.SUB, op["a"], x), y, b.const(0, F32, op.result.shape))
    rest = dot(x, b.emit(ops.SUB, op["b"], y), rest)
    # The rest of an infinity is NaN. True NaNs show in the main product too.
    rest = b.apply(ops.SELECT, b.emit(ops.EQ, rest, rest), rest, 0)
    return [b.emit(ops.ADD, rest, dot(x, y, op["accumulator"]))]


_EXPANSIONS: dict[OpDef, expand.Expansion] = {
    ops.DOT: _three_products,
    ops.PREFETCH: lambda *_: [],  # Other warps hide the wait.
    ops.CONCAT: expand.concat_by_gather,
    ops.SLICE: lambda op, b: expand.slice_by_selection(op, b) or expand.slice_by_gather(op, b),
    ops.REDUCE: expand.nothing_to_combine,
    ops.SCAN: expand.nothing_to_combine,
}
