"""Each elementwise op on LLVM scalars or vectors of any width."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilery_compiler.ir import ops
from tilery_compiler.ir.core import OpDef, Operation
from tilery_compiler.ir.types import BOOL, F32, F64, DType, Element
from tilery_compiler.llvm import extern, math
from tilery_compiler.llvm.convert import cast
from tilery_compiler.llvm.emitter import Emitter, Reg
from tilery_compiler.llvm.math.fused import unrounded_fma
from tilery_compiler.llvm.types import register_type

_QUIET = {"llvm.minnum": "llvm.minimumnum", "llvm.maxnum": "llvm.maximumnum"}


def elementwise(e: Emitter, op: Operation, args: Sequence[Reg]) -> Reg:
    source, target = op.args[0].element, op.result.element
    if op.kind is ops.SELECT:
        return e.select(*args)
    if op.kind is ops.EXTERN:
        return extern.call(e, op, args)
    if op.kind is ops.OFFSET:
        count = args[1].resized("i64", signed=op.args[1].element.kind == "signed")
        return e.address(args[0], count, op.result.pointee.size)
    if op.kind is ops.BITCAST:
        return bitcast(args[0], register_type(target))
    if op.kind is ops.CAST:
        return cast(args[0], op.args[0].dtype, op.result.dtype)
    return arithmetic(e, op.kind, source, args, gives_bool=target is BOOL)


def arithmetic(
    e: Emitter, kind: OpDef, element: Element, args: Sequence[Reg], *, gives_bool: bool = False
) -> Reg:
    """An op whose operands all have the type `element`."""
    args = e.match(*args)
    if isinstance(element, DType) and element.is_narrow_float:
        singles = [cast(arg, element, F32) for arg in args]
        if kind is ops.FMA:  # the only op for which rounding to f32 first could change the result
            return cast(unrounded_fma(*singles), F64, element)
        result = arithmetic(e, kind, F32, singles)
        return result if gives_bool else cast(result, F32, element)
    if element.kind == "float" and kind in _FLOAT_FUNCTIONS:
        return _FLOAT_FUNCTIONS[kind](*args)
    spelling = kind.llvm.get(element.kind)
    if spelling is None:
        return _INTEGER_FUNCTIONS[kind](element.kind == "signed", *args)
    if e.features.minimum_signals:
        spelling = _QUIET.get(spelling, spelling)
    if len(args) == 2:
        return e.binary(spelling, *args)
    return -args[0] if kind is ops.NEG else e.intrinsic(spelling, *args)


def bitcast(x: Reg, element: str) -> Reg:
    if x.element == "ptr" and element != "ptr":
        x = x.to("ptrtoint", "i64")
    if element == "ptr" and x.element != "ptr":
        return x.to("bitcast", "i64").to("inttoptr", "ptr")
    return x.to("bitcast", element)


def _divide(instruction: str, signed: bool, x: Reg, y: Reg) -> tuple[Reg, Reg]:
    """The result for a divisor of 1 in place of those that trap (0 and -1), and where that is."""
    e = x.emitter
    # Lanes outside a tile hold anything, and dividing by poison is undefined.
    if y.number is None:
        y = y.frozen()
    traps = y.eq(0) | y.eq(-1) if signed else y.eq(0)
    if x.lanes and x.bits <= 32 and y.number is None:
        quotient = _divide_as_floats(signed, x, e.select(traps, 1, y))
        return quotient if instruction == "div" else x - quotient * y, traps
    return e.binary(("s" if signed else "u") + instruction, x, e.select(traps, 1, y)), traps


def _divide_as_floats(signed: bool, x: Reg, y: Reg) -> Reg:
    """Machines divide vectors of floats but not of integers. These are wide enough to be exact."""
    real = "double" if x.bits == 32 else "float"
    x_real, y_real = (v.to("sitofp" if signed else "uitofp", real) for v in (x, y))
    return (x_real / y_real).to("fptosi" if signed else "fptoui", x.element)


def _quotient(signed: bool, x: Reg, y: Reg) -> Reg:
    result, traps = _divide("div", signed, x, y)
    return x.emitter.select(traps, x * y, result)


def _remainder(signed: bool, x: Reg, y: Reg) -> Reg:
    result, traps = _divide("rem", signed, x, y)
    return x.emitter.select(traps, x.emitter.select(y.eq(0), x, 0), result)


def _upper_half(signed: bool, x: Reg, y: Reg) -> Reg:
    wide = f"i{2 * x.bits}"
    product = x.resized(wide, signed=signed) * y.resized(wide, signed=signed)
    return product.lshr(x.bits).to("trunc", x.element)


def _shift(instruction: str, x: Reg, count: Reg) -> Reg:
    e = x.emitter
    if count.number is not None:
        fits = e.const(0 <= count.number < x.bits, "i1")
    else:
        fits = count.below(x.bits)
    if instruction == "ashr":
        return x >> e.select(fits, count, x.bits - 1)
    return e.select(fits, e.binary(instruction, x, count), 0)


def _magnitude(signed: bool, x: Reg) -> Reg:
    return x.emitter.intrinsic("llvm.abs", x, flag="i1 false") if signed else x


_INTEGER_FUNCTIONS: dict[OpDef, Callable[..., Reg]] = {
    ops.QUOT: _quotient,
    ops.REM: _remainder,
    ops.MULHI: _upper_half,
    ops.NEG: lambda _, x: -x,
    ops.ABS: _magnitude,
    ops.NOT: lambda _, x: ~x,
    ops.SHL: lambda _, x, count: _shift("shl", x, count),
    ops.SHR: lambda signed, x, count: _shift("ashr" if signed else "lshr", x, count),
    ops.CLZ: lambda _, x: x.emitter.intrinsic("llvm.ctlz", x, flag="i1 false"),
}

_FLOAT_FUNCTIONS: dict[OpDef, Callable[..., Reg]] = {
    ops.FMA: math.fma,
    ops.FLOOR: math.floor,
    ops.CEIL: math.ceil,
    ops.TRUNC: math.trunc,
    ops.RINT: math.rint,
    ops.RSQRT: math.rsqrt,
    ops.EXP: math.exp,
    ops.EXP2: math.exp2,
    ops.LOG: math.log,
    ops.LOG2: math.log2,
    ops.SIN: math.sin,
    ops.COS: math.cos,
    ops.ERF: math.erf,
}
