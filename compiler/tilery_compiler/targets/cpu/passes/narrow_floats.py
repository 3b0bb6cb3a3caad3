"""Spells out how chains of 16-bit floats are computed in `f32`, so that casts on the way can go.

    f16(bits & 15) * scale    ->    f16(f32(bits & 15) * f32(scale))

Every result is still rounded to its own type.
"""

from __future__ import annotations

import math
from functools import partial

from tilery_compiler.analysis.simplify import Simplifier, made_by
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Function, Operation, Value
from tilery_compiler.ir.rewrite import rewrite
from tilery_compiler.ir.types import BF16, F16, F32, I32, float_info
from tilery_compiler.targets.cpu.machine import Machine
from tilery_compiler.targets.cpu.ops import RARE

#: Up to this size, integers are exact in `f32`.
_EXACT = 2**24
_LARGEST_QUANTISED = 255
_ARITHMETIC = (ops.ADD, ops.SUB, ops.MUL)


def widen_narrow_floats(function: Function, machine: Machine) -> None:
    b = Simplifier(function)

    def in_singles(op: Operation) -> list[Value] | None:
        singles = (b.cast(arg, F32) for arg in op.args)
        if op.kind is ops.FMA and _is_narrow(op) and machine.features.fma:
            return [b.cast(_fused(b, op), op.result.dtype)]
        is_chain = op.kind in _ARITHMETIC and any(made_by(arg, ops.CAST) for arg in op.args)
        if is_chain and _is_narrow(op):
            return [b.cast(b.apply(op.kind, *singles, exact=True), op.result.dtype)]
        return None

    def through_singles(op: Operation) -> None:
        """Other integers pass through `f64`, lest they be rounded twice."""
        if op.kind is ops.CAST and _is_narrow(op) and _largest(op["x"], b) <= _EXACT:
            op["x"] = b.cast(op["x"], F32)

    if any(op.kind.elementwise and _is_narrow(op) for op in function.body.walk()):
        rewrite(function, b, in_singles)
        rewrite(function, b, through_singles)


def _is_narrow(op: Operation) -> bool:
    return bool(op.result.shape) and op.result.element in (F16, BF16)


def _largest(value: Value, b: Simplifier) -> float:
    """A bound on its size if it is an integer, and else infinity."""
    return max(map(abs, b.facts(value)[:2])) if value.dtype.is_integer else math.inf


def _fused(b: Simplifier, op: Operation) -> Value:
    """A quantised weight times its scale, plus an offset, is mostly exact in f32 as it is."""
    dtype, (x, y, z) = op.result.dtype, (b.cast(arg, F32) for arg in op.args)
    safe = _fused_to_odd(b, x, y, z)
    for factor, scale in zip(op.args, (y, x), strict=False):
        cast = made_by(factor, ops.CAST)
        if cast and (most := _largest(cast["x"], b)) <= _LARGEST_QUANTISED:
            may_round = _may_round(b, most + 1, scale, z, float_info(dtype).nmant + 1)
            return b.emit(ops.SELECT, may_round, safe, b.apply(ops.FMA, x, y, z), **{RARE: True})
    return safe


def _may_round(b: Builder, most: float, scale: Value, offset: Value, digits: int) -> Value:
    """Whether, for some integer up to `most`, `integer * scale + offset` needs over 24 digits."""
    scale, offset = b.apply(ops.ABS, scale), b.apply(ops.ABS, offset)
    largest = b.apply(ops.ADD, b.apply(ops.MUL, scale, most), offset)
    least = b.apply(ops.MIN, scale, offset)
    is_far = b.apply(ops.LE, least, b.apply(ops.MUL, largest, 2.0 ** (digits - 24)))
    return b.apply(ops.AND, is_far, b.apply(ops.LT, 0, least))


def _fused_to_odd(b: Builder, x: Value, y: Value, z: Value) -> Value:
    """An f32 that rounds to the operands' own type as the exact `x * y + z` would.

    Their product is exact, so Knuth's two-sum gives what the sum loses. A product that leaves the
    range of f32 is not, but then the sum is exact, or far from any tie.
    """
    add, subtract = (partial(b.apply, kind, exact=True) for kind in (ops.ADD, ops.SUB))
    product, total = b.apply(ops.MUL, x, y, exact=True), b.apply(ops.FMA, x, y, z)
    share = subtract(total, product)
    lost = add(subtract(product, subtract(total, share)), subtract(z, share))
    bits = b.bitcast(total, I32)
    inward = b.apply(ops.SHR, b.apply(ops.XOR, bits, b.bitcast(lost, I32)), 31)
    odd = b.bitcast(b.apply(ops.OR, b.apply(ops.ADD, bits, inward), 1), F32)
    return b.apply(ops.SELECT, b.apply(ops.LT, 0, b.apply(ops.ABS, lost)), odd, total)
