"""Elementwise ops: the shared lowering, except where the GPU has a quicker way."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tilery_compiler.cuda.chip import Chip
from tilery_compiler.cuda.thread import computed, pack, unpack, zero
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.core import Op, OpDef
from tilery_compiler.ir.types import BF16, F8E4M3, F16, F32
from tilery_compiler.llvm.convert import cast
from tilery_compiler.llvm.elementwise import elementwise
from tilery_compiler.llvm.emitter import Emitter, Reg


def lanewise(e: Emitter, chip: Chip, op: Op, lanes: Sequence[Sequence[Reg]]) -> list[Reg]:
    """The result for the operands of each lane."""
    if op.kind in _APPROXIMATIONS and op.result.dtype is F32 and not op.attrs.get("exact"):
        return [_APPROXIMATIONS[op.kind](*args) for args in lanes]
    if (
        op.kind in (ops.SHL, ops.SHR)
        and op.result.dtype.bits == 64
        and constant(op.args[1]) is None
    ):
        return [_wide_shift(op, *args) for args in lanes]
    is_fp8_cast = op.kind is ops.CAST and (op.args[0].dtype, op.result.dtype) in _FP8_CASTS
    if is_fp8_cast and chip.has_fp8 and len(lanes) > 1:
        pairs = zip(lanes[::2], lanes[1::2], strict=True)
        return [result for (x,), (y,) in pairs for result in _fp8_cast(op, x, y)]
    width = min(len(lanes), _vector_width(op))
    if width == 1:
        return [elementwise(e, op, args) for args in lanes]
    results = []
    for first in range(0, len(lanes), width):
        vectors = [e.gather(part) for part in zip(*lanes[first : first + width], strict=True)]
        vector = elementwise(e, op, vectors)
        results += [e.lane(vector, lane) for lane in range(width)]
    return results


def _vector_width(op: Op) -> int:
    if op.kind in (ops.SIN, ops.COS):
        return 8  # they share one copy of the long code for huge angles
    # One instruction converts, or computes, both halves of a register.
    return 2 if op.result.element in (F16, BF16) and op.kind is not ops.SELECT else 1


def _instruction(name: str) -> Callable[..., Reg]:
    def emit(*args: Reg) -> Reg:
        names = ", ".join(f"${place}" for place in range(len(args) + 1))
        return computed(f"{name}.f32 {names}", "float", *args)

    return emit


def _wide_shift(op: Op, x: Reg, count: Reg) -> Reg:
    """LLVM turns the shared lowering's test of the count into a shift by its low half alone."""
    name = "shl.b" if op.kind is ops.SHL else f"shr.{op.result.dtype.kind[0]}"
    count = x.emitter.binary("llvm.umin", count, 64).to("trunc", "i32")
    return computed(f"{name}64 $0, $1, $2", "i64", x, count)


def _fp8_cast(op: Op, x: Reg, y: Reg) -> list[Reg]:
    """Of two lanes, to or from f8e4m3."""
    source, target = op.args[0].dtype, op.result.dtype
    if source is F8E4M3:
        halves = unpack(
            [computed("cvt.rn.f16x2.e4m3x2 $0, $1", "i32", *pack([x, y]))], zero(x.emitter, F16), 2
        )
        return [cast(half, F16, target) for half in halves]
    singles = (cast(each, source, F32) for each in (y, x))
    pair = computed("cvt.rn.satfinite.e4m3x2.f32 $0, $1, $2", "i16", *singles)
    return unpack([pair], zero(x.emitter, target), 2)


#: docs/nvidia.md gives their errors.
_APPROXIMATIONS: dict[OpDef, Callable[..., Reg]] = {
    ops.DIV: _instruction("div.full"),
    ops.SQRT: _instruction("sqrt.approx"),
    ops.RSQRT: _instruction("rsqrt.approx"),
    ops.EXP: lambda x: _instruction("ex2.approx.ftz")(x * math.log2(math.e)),
    ops.EXP2: _instruction("ex2.approx.ftz"),
}
_FP8_CASTS = {pair for wide in (F16, BF16, F32) for pair in ((wide, F8E4M3), (F8E4M3, wide))}
