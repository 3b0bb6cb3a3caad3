"""Elementwise ops: the shared lowering, except where the GPU has a quicker way."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from operator import truediv

from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.core import Operation
from tilery_compiler.ir.types import BF16, F8E4M3, F8E5M2, F16, F32, DType
from tilery_compiler.llvm.convert import cast
from tilery_compiler.llvm.elementwise import elementwise
from tilery_compiler.llvm.emitter import Emitter, Reg
from tilery_compiler.llvm.floats import magnitude
from tilery_compiler.llvm.math.division import divide_all
from tilery_compiler.targets.nvidia.chip import Chip
from tilery_compiler.targets.nvidia.codegen.approximations import approximation
from tilery_compiler.targets.nvidia.codegen.assembly import assembly
from tilery_compiler.targets.nvidia.codegen.pointers import hidden_offset
from tilery_compiler.targets.nvidia.codegen.thread import computed, pack, unpack, zero
from tilery_compiler.targets.nvidia.ops import MOST_VISIBLE_POINTERS

_HALVES = {F16: "half", BF16: "bfloat"}
_FP8_NAMES = {F8E4M3: "e4m3x2", F8E5M2: "e5m2x2"}
#: Done on 16-bit floats directly, they round just as they do by way of f32.
_ON_HALVES = (ops.ADD, ops.SUB, ops.MUL, ops.FMA, ops.MIN, ops.MAX)
#: Dividends keep their registers until all quotients of their group are known to be right.
_DIVIDED_AT_ONCE = 8


def lanewise(
    e: Emitter, chip: Chip, op: Operation, lanes: Sequence[Sequence[Reg]], *, has_wgmma: bool
) -> list[Reg]:
    """The result for the operands of each lane."""
    if op.kind is ops.ASM:
        return assembly(e, op, lanes)[int(op.attrs["result"])]
    if instruction := _own_instruction(op):
        return [instruction(*args) for args in lanes]
    if op.kind is ops.DIV and op.result.element is F32:
        # `div.rn` becomes a call, and one call in a kernel makes every `wgmma` wait.
        return _quotients(lanes, _divide_in_f64 if has_wgmma else truediv)
    if op.kind is ops.OFFSET and len(lanes) > MOST_VISIBLE_POINTERS:
        return [hidden_offset(op, *args) for args in lanes]
    if chip.has_fp8 and len(lanes) > 1 and (convert := _fp8_cast(op)):
        pairs = zip(lanes[::2], lanes[1::2], strict=True)
        return [result for x, y in pairs for result in convert(*x, *y)]
    lower = _on_halves if op.kind in _ON_HALVES and op.result.element in _HALVES else elementwise
    width = min(len(lanes), _vector_width(op))
    if width == 1:
        return [lower(e, op, args) for args in lanes]
    results = []
    for first in range(0, len(lanes), width):
        vectors = [e.gather(part) for part in zip(*lanes[first : first + width], strict=True)]
        vector = lower(e, op, vectors)
        results += [e.lane(vector, lane) for lane in range(width)]
    return results


def _quotients(lanes: Sequence[Sequence[Reg]], divide: Callable[[Reg, Reg], Reg]) -> list[Reg]:
    """Correctly rounded. Lanes that have one divisor share its reciprocal."""
    places: defaultdict[Reg, list[int]] = defaultdict(list)
    for place, (_, y) in enumerate(lanes):
        places[y].append(place)
    results: dict[int, Reg] = {}
    for y, sharing in places.items():
        for first in range(0, len(sharing), _DIVIDED_AT_ONCE):
            group = sharing[first : first + _DIVIDED_AT_ONCE]
            xs = [lanes[place][0] for place in group]
            if len(sharing) > 2:
                quotients = divide_all(xs, y, divide=divide, quick_zeros=True)
            else:
                quotients = [divide(x, y) for x in xs]
            results.update(zip(group, quotients, strict=True))
    return [results[place] for place in range(len(lanes))]


def _divide_in_f64(x: Reg, y: Reg) -> Reg:
    """The f64 is within one place, and exact if it can be, so it rounds as the quotient does."""
    e, x, y = x.emitter, x.to("fpext", "double"), y.to("fpext", "double")
    rough = computed("rcp.approx.ftz.f64 $0, $1", "double", y)
    r = e.multiply_add(e.multiply_add(-y, rough, 1.0), rough, rough)
    q = x * r
    q = e.multiply_add(e.multiply_add(-y, q, x), r, q)
    # The steps lose the sign of a zero, and make a NaN of what is infinite.
    return e.select(magnitude(q) > 0.0, q, x * rough).to("fptrunc", "float")


def _vector_width(op: Operation) -> int:
    if op.kind in (ops.SIN, ops.COS):
        return 8  # they share one copy of the long code for huge angles
    # One instruction converts, or computes, both halves of a register.
    return 2 if op.result.element in _HALVES and op.kind is not ops.SELECT else 1


def _on_halves(e: Emitter, op: Operation, args: Sequence[Reg]) -> Reg:
    name, halves = op.kind.llvm["float"], [x.to("bitcast", _HALVES[op.result.dtype]) for x in args]
    emit = e.intrinsic if name.startswith("llvm.") else e.binary
    return emit(name, *halves).to("bitcast", "i16")


def _own_instruction(op: Operation) -> Callable[..., Reg] | None:
    if approximate := approximation(op):
        return approximate
    if op.kind in (ops.SHL, ops.SHR) and op.result.dtype.bits == 64:
        return partial(_wide_shift, op) if constant(op.args[1]) is None else None
    if op.kind is ops.CAST:
        source, target = op.args[0].dtype, op.result.dtype
        if source.is_float and target.is_integer and max(source.bits, target.bits) <= 32:
            return partial(_to_integer, source, target)
    return None


def _wide_shift(op: Operation, x: Reg, count: Reg) -> Reg:
    """LLVM turns the shared lowering's test of the count into a shift by its low half alone."""
    name = "shl.b" if op.kind is ops.SHL else f"shr.{op.result.dtype.kind[0]}"
    count = x.emitter.binary("llvm.umin", count, 64).to("trunc", "i32")
    return computed(f"{name}64 $0, $1, $2", "i64", x, count)


def _to_integer(source: DType, target: DType, x: Reg) -> Reg:
    """The instruction saturates. Only up to 32 bits does it also give 0 for NaN."""
    text = f"cvt.rzi.{target.kind[0]}{target.bits}.f32 $0, $1"
    whole = computed(text, f"i{max(16, target.bits)}", cast(x, source, F32))
    return whole.to("trunc", f"i{target.bits}")


def _fp8_cast(op: Operation) -> Callable[[Reg, Reg], list[Reg]] | None:
    """Of two lanes at once."""
    if op.kind is not ops.CAST:
        return None
    source, target = op.args[0].dtype, op.result.dtype
    if source is F8E4M3:
        return partial(_from_e4m3, target)
    is_narrowing = target in _FP8_NAMES and source in (F16, BF16, F32)
    return partial(_to_fp8, source, target) if is_narrowing else None


def _from_e4m3(target: DType, x: Reg, y: Reg) -> list[Reg]:
    word = computed("cvt.rn.f16x2.e4m3x2 $0, $1", "i32", *pack([x, y]))
    return [cast(half, F16, target) for half in unpack([word], zero(x.emitter, F16), 2)]


def _to_fp8(source: DType, target: DType, *pair: Reg) -> list[Reg]:
    singles = [cast(each, source, F32) for each in pair]
    word = computed(f"cvt.rn.satfinite.{_FP8_NAMES[target]}.f32 $0, $2, $1", "i16", *singles)
    if target is F8E5M2:  # its infinities follow its largest numbers
        for shift, single in zip((0, 8), singles, strict=True):
            word += magnitude(single).eq(math.inf).to("zext", "i16") << shift
    return unpack([word], zero(word.emitter, target), 2)
