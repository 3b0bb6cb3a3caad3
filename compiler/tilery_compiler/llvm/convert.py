"""Casts between all element types, bit for bit as `ir.numerics.cast` but for NaN payloads.

Floats narrower than f32 are held as their bits, and every cast to or from them passes through f32.
"""

from __future__ import annotations

import math

from tilery_compiler.ir.types import BF16, BOOL, F8E5M2, F16, F32, F64, DType, float_info
from tilery_compiler.llvm.emitter import Reg
from tilery_compiler.llvm.floats import from_bits, magnitude, round_to_odd, to_bits
from tilery_compiler.llvm.types import encoding, register_type

_F32_INFINITY = 0x7F80_0000


def cast(x: Reg, source: DType, target: DType) -> Reg:
    if source is target:
        return x
    if source.is_narrow_float:
        return cast(_widen(x, source), F32, target)
    if target.is_narrow_float:
        return _narrow(_to_f32_for_narrowing(x, source, target), target)
    if target is BOOL:
        return x.ne(0)
    element, signed = register_type(target), source.kind == "signed"
    if not source.is_float:
        if target.is_float:
            return x.to("sitofp" if signed else "uitofp", element)
        return x.resized(element, signed=signed)
    if target.is_float:
        return x.to("fpext" if target is F64 else "fptrunc", element)
    return _saturate(x, target)


def round_to_bfloat(x: Reg, *, has_long_nans: bool) -> Reg:
    """An f32 after casts to bf16 and back. A NaN is long if any of its low 16 bits is set."""
    rounded = from_bits(_drop_bits(to_bits(x), 16) << 16)
    return x.emitter.select(x.eq(x), rounded, math.nan) if has_long_nans else rounded


def _saturate(x: Reg, target: DType) -> Reg:
    """`llvm.fptosi.sat` means the same, but x86 does it one lane at a time."""
    e, (low, high) = x.emitter, target.limits
    raised = e.select(x > float(low), x, float(low))
    if target.bits < 32:
        # A float holds this limit exactly. Machines convert to i32, and then narrow.
        result = e.select(raised < float(high), raised, float(high)).to("fptosi", "i32")
    else:
        result = raised.to("fptosi" if low else "fptoui", register_type(target))
        result = e.select(x >= float(high + 1), high, result)
    if low:
        result = e.select(x.eq(x), result, 0)
    return result.to("trunc", register_type(target))


def _to_f32_for_narrowing(x: Reg, source: DType, target: DType) -> Reg:
    """An f32 that rounds to `target` as `x` itself would."""
    # Only bf16 reaches the integers that f32 cannot hold.
    may_round_twice = source is F64 or (target is BF16 and source.is_integer and source.bits > 24)
    if not may_round_twice:
        return cast(x, source, F32)
    if source.is_integer and source.bits == 64:
        exact = (x + 2**53).below(2**54) if source.kind == "signed" else x.below(2**53)
        x = x.emitter.select(exact, x, (x | ((x & 0x7FF) + 0x7FF)) & ~0x7FF)
    wide = cast(x, source, F64)
    nearest = wide.to("fptrunc", "float")
    return round_to_odd(nearest, wide - nearest.to("fpext", "double"))


def _widen(bits: Reg, source: DType) -> Reg:
    e = bits.emitter
    if source is BF16:
        return from_bits(bits.to("zext", "i32") << 16)
    if source is F8E5M2:
        return _widen(bits.to("zext", "i16") << 8, F16)
    if source is F16 and e.features.half:
        return bits.to("bitcast", "half").to("fpext", "float")
    info, signed = float_info(source), bits.to("sext", "i32")
    size = signed & ((1 << (source.bits - 1)) - 1)
    moved = size << (23 - info.nmant)
    normal = moved + ((126 + info.minexp) << 23)
    subnormal = to_bits(size.to("sitofp", "float") * float(info.smallest_subnormal))
    finite = e.select(size < (1 << info.nmant), subnormal, normal)
    result = e.select(size > encoding(float(info.max), source), moved | _F32_INFINITY, finite)
    return from_bits(result | (signed & -(2**31)))


def _narrow(x: Reg, target: DType) -> Reg:
    e, element = x.emitter, register_type(target)
    if target is F16 and e.features.half:
        return x.to("fptrunc", "half").to("bitcast", element)
    if target is BF16 and e.features.bfloat:
        return x.to("fptrunc", "bfloat").to("bitcast", element)
    if target is BF16:
        result = _drop_bits(to_bits(x), 16)
    else:
        sign = to_bits(x).lshr(31) << (target.bits - 1)
        result = _narrow_magnitude(magnitude(x), target) | sign
    return e.select(x.eq(x), result, encoding(math.nan, target)).to("trunc", element)


def _narrow_magnitude(size: Reg, target: DType) -> Reg:
    e, info = size.emitter, float_info(target)
    normal = _drop_bits(to_bits(size) - ((126 + info.minexp) << 23), 23 - info.nmant)
    # The last place of this sum is the target's smallest step, so the addition does the rounding.
    shifter = e.const(float(info.smallest_subnormal) * 2**23, "float")
    subnormal = to_bits(size + shifter) - to_bits(shifter)
    result = e.select(size < float(info.smallest_normal), subnormal, normal)
    result = e.min(result, encoding(math.inf if target is F16 else float(info.max), target))
    if target is F8E5M2:
        result = e.select(size.eq(math.inf), encoding(math.inf, target), result)
    return result


def _drop_bits(bits: Reg, count: int) -> Reg:
    """A right shift that rounds to nearest, ties to even."""
    return (bits + ((1 << (count - 1)) - 1) + (bits.lshr(count) & 1)).lshr(count)
