"""Ops that work lane by lane. Integers wrap; floats narrower than f32 round after each op.

A float op may carry `exact=true`, which forbids approximating it or fusing it with another.
Or its `accuracy` tells a target that approximates how far it may go: "rounded" asks for the
correctly rounded result, "close" for 2 ulp on every argument, and "rough" allows the bare
instruction. A GPU may assume that the dividend of a `trusted` `quot` or `rem` has not overflowed.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilery_compiler.ir import numerics
from tilery_compiler.ir.core import Attributes, OpDef, Operation
from tilery_compiler.ir.rules import (
    ANY,
    BITS,
    DATA,
    FLOATS,
    INTEGERS,
    NUMBERS,
    alike,
    in_step,
    require,
    types,
)
from tilery_compiler.ir.types import BOOL, F64, Array, DType, Element, Pointer, Type

_ROUNDING: Attributes = {"exact": bool, "accuracy": ("rounded", "close", "rough")}
_TRUST: Attributes = {"trusted": bool}
_elementwise = partial(OpDef, elementwise=True, axes=in_step)


def _lanewise(
    name: str,
    doc: str,
    kinds: Collection[str],
    function: Callable[..., Any],
    arity: int = 2,
    *,
    gives: DType | None = None,
    **traits: Any,
) -> OpDef:
    """An op on operands of one type, with a result of that type unless it `gives` another."""

    def infer(op: Operation) -> list[Type]:
        shared = alike(types(op.args), kinds)
        return [Type(gives, shared.shape) if gives else shared]

    def evaluate(op: Operation, args: Sequence[Array]) -> Array:
        element = op.args[0].element
        if not (isinstance(element, DType) and element.is_narrow_float):
            return np.asarray(function(*args)).astype(op.result.element.numpy, copy=False)
        result = np.asarray(function(*(arg.astype(np.float32) for arg in args)))
        return result if gives else numerics.cast(result, F64, element)

    traits.setdefault("optional", _ROUNDING if "float" in kinds else {})
    return _elementwise(name, doc, " ".join("xyz"[:arity]), infer, evaluate, **traits)


def _llvm(signed: str = "", unsigned: str = "", floating: str = "") -> dict[str, str]:
    unsigned = unsigned or signed
    spellings = dict.fromkeys(("bool", "unsigned", "pointer"), unsigned)
    spellings |= {"signed": signed, "float": floating}
    return {kind: spelling for kind, spelling in spellings.items() if spelling}


# Arithmetic

ADD = _lanewise(
    "add", "Sum.", NUMBERS, np.add,
    commutative=True, identity=lambda dtype: -0.0 if dtype.is_float else 0,
    llvm=_llvm("add", floating="fadd"),
)  # fmt: skip
SUB = _lanewise("sub", "Difference.", NUMBERS, np.subtract, llvm=_llvm("sub", floating="fsub"))
MUL = _lanewise(
    "mul", "Product.", NUMBERS, np.multiply,
    commutative=True, identity=lambda _: 1, llvm=_llvm("mul", floating="fmul"),
)  # fmt: skip
DIV = _lanewise(
    "div", "Quotient.", FLOATS, np.divide, cost=16, llvm=_llvm(floating="fdiv"), singular=True
)
QUOT = _lanewise(
    "quot", "Quotient toward zero; x / 0 is 0.", INTEGERS, numerics.quotient,
    cost=64, optional=_TRUST,
)  # fmt: skip
REM = _lanewise(
    "rem", "Remainder with the dividend's sign; x % 0 is x.", INTEGERS, numerics.remainder,
    cost=64, optional=_TRUST,
)  # fmt: skip
MULHI = _lanewise(
    "mulhi", "The upper half of the double-width product.", INTEGERS,
    numerics.exactly(lambda bits, x, y: x * y >> bits), commutative=True, cost=4,
)  # fmt: skip
FMA = _lanewise(
    "fma", "x * y + z, rounded once.", FLOATS, numerics.fused_multiply_add, 3,
    llvm=_llvm(floating="llvm.fma"),
)  # fmt: skip
NEG = _lanewise("neg", "Negation.", NUMBERS, np.negative, 1, llvm=_llvm(floating="fneg"))
ABS = _lanewise("abs", "Magnitude.", NUMBERS, np.abs, 1, llvm=_llvm(floating="llvm.fabs"))
MIN = _lanewise(
    "min", "The lesser; NaN only if both are. Either zero may stand for the other.", DATA,
    numerics.minimum, commutative=True,
    identity=lambda dtype: math.nan if dtype.is_float else dtype.limits[1],
    llvm=_llvm("llvm.smin", "llvm.umin", "llvm.minnum"),
)  # fmt: skip
MAX = _lanewise(
    "max", "The greater; NaN only if both are. Either zero may stand for the other.", DATA,
    numerics.maximum, commutative=True,
    identity=lambda dtype: math.nan if dtype.is_float else dtype.limits[0],
    llvm=_llvm("llvm.smax", "llvm.umax", "llvm.maxnum"),
)  # fmt: skip

# Bits

AND = _lanewise(
    "and", "Bitwise and.", BITS, np.bitwise_and,
    commutative=True, identity=lambda dtype: dtype.wrap(-1), llvm=_llvm("and"),
)  # fmt: skip
OR = _lanewise(
    "or", "Bitwise or.", BITS, np.bitwise_or,
    commutative=True, identity=lambda _: 0, llvm=_llvm("or"),
)  # fmt: skip
XOR = _lanewise(
    "xor", "Bitwise exclusive or.", BITS, np.bitwise_xor,
    commutative=True, identity=lambda _: 0, llvm=_llvm("xor"),
)  # fmt: skip
NOT = _lanewise("not", "Bitwise complement.", BITS, np.invert, 1)
SHL = _lanewise(
    "shl",
    "Left shift. A negative or oversized count shifts every bit out.",
    INTEGERS,
    np.left_shift,
)
SHR = _lanewise(
    "shr", "Right shift, arithmetic if signed, with counts as for `shl`.", INTEGERS, np.right_shift
)
CLZ = _lanewise(
    "clz", "The number of leading zero bits.", INTEGERS,
    numerics.exactly(lambda bits, x: bits - (x % 2**bits).bit_length()), 1,
)  # fmt: skip
POPCOUNT = _lanewise(
    "popcount", "The number of set bits.", INTEGERS,
    numerics.exactly(lambda bits, x: (x % 2**bits).bit_count()), 1, llvm=_llvm("llvm.ctpop"),
)  # fmt: skip

# Comparisons. All but `ne` are false if an operand is NaN; swap operands for > and >=.


def _comparison(name: str, function: np.ufunc, *predicates: str) -> OpDef:
    return _lanewise(
        name, f"Comparison: {function.__name__}.", ANY, function,
        gives=BOOL, commutative=name in ("eq", "ne"), llvm=_llvm(*predicates),
    )  # fmt: skip


EQ = _comparison("eq", np.equal, "icmp eq", "icmp eq", "fcmp oeq")
NE = _comparison("ne", np.not_equal, "icmp ne", "icmp ne", "fcmp une")
LT = _comparison("lt", np.less, "icmp slt", "icmp ult", "fcmp olt")
LE = _comparison("le", np.less_equal, "icmp sle", "icmp ule", "fcmp ole")

# Functions of a float. Evaluating in f64 makes the oracle more accurate than any back end.


def _function(
    name: str,
    doc: str,
    function: Callable[..., Any],
    cost: int,
    llvm: str = "",
    *,
    singular: bool = True,
) -> OpDef:
    """Without an `llvm` intrinsic that rounds correctly, it is approximated in llvm/math/."""

    def in_f64(x: Array) -> Array:
        return np.asarray(function(x.astype(np.float64)), dtype=np.float64)

    return _lanewise(
        name, doc, FLOATS, in_f64, 1,
        cost=cost, llvm=_llvm(floating=llvm), approximated=not llvm, singular=singular,
    )  # fmt: skip


FLOOR = _function("floor", "Rounds down.", np.floor, 1, "llvm.floor", singular=False)
CEIL = _function("ceil", "Rounds up.", np.ceil, 1, "llvm.ceil", singular=False)
TRUNC = _function("trunc", "Rounds toward zero.", np.trunc, 1, "llvm.trunc", singular=False)
RINT = _function(
    "rint", "Rounds to nearest, ties to even.", np.rint, 1, "llvm.rint", singular=False
)
SQRT = _function("sqrt", "Square root.", np.sqrt, 16, "llvm.sqrt")
RSQRT = _function("rsqrt", "1 / sqrt(x).", lambda x: 1 / np.sqrt(x), 32)
EXP = _function("exp", "e to the power x.", np.exp, 16)
EXP2 = _function("exp2", "2 to the power x.", np.exp2, 16)
LOG = _function("log", "Natural logarithm.", np.log, 24)
LOG2 = _function("log2", "Logarithm to base 2.", np.log2, 24)
SIN = _function("sin", "Sine.", np.sin, 32, singular=False)
COS = _function("cos", "Cosine.", np.cos, 32, singular=False)
ERF = _function("erf", "The error function.", np.frompyfunc(math.erf, 1, 1), 32, singular=False)

# Selection, conversion and addresses


def _select(op: Operation) -> list[Type]:
    condition, *choices = types(op.args)
    result = alike(choices, ANY)
    require(condition == Type(BOOL, result.shape), "needs one bool for each lane")
    return [result]


def _cast(op: Operation) -> list[Type]:
    return [Type(op.attrs["to"], alike(types(op.args), DATA).shape)]


def _bitcast(op: Operation) -> list[Type]:
    source, target = op["x"], op.attrs["to"]
    require(source.element.bits == target.bits, "needs types of one width")
    return [Type(target, source.shape)]


def _offset(op: Operation) -> list[Type]:
    pointer, count = types(op.args)
    require(isinstance(pointer.element, Pointer), "needs a pointer")
    require(count.element.kind in INTEGERS, "needs an integer count")
    require(count.shape == pointer.shape, "operands differ in shape")
    return [pointer]


def _extern(op: Operation) -> list[Type]:
    given, symbol = types(op.args), op.attrs["symbol"]
    require(re.fullmatch(r"[\w.$]+", symbol, re.ASCII), "needs the name of a function")
    require(all(isinstance(each.element, DType) for each in given), "needs numbers")
    require(len({each.shape for each in given}) == 1, "needs operands of one shape")
    return [Type(op.attrs["to"], given[0].shape)]


SELECT = _elementwise(
    "select", "The second operand where the first is true, otherwise the third.",
    "condition yes no", _select, lambda _, args: np.where(args[0], args[1], args[2]),
)  # fmt: skip
CAST = _elementwise(
    "cast",
    "The number as the type `to`. Floats round to nearest even; 8-bit floats saturate, but f8e5m2 "
    "keeps infinities. Float to integer truncates and saturates, and NaN gives 0. Integers keep "
    "their low bits. To bool is `!= 0`.",
    "x", _cast, lambda op, args: numerics.cast(args[0], op["x"].dtype, op.result.dtype),
    attributes={"to": DType},
)  # fmt: skip
BITCAST = _elementwise(
    "bitcast", "The same bits as the type `to`. Either type may be a pointer.",
    "x", _bitcast, lambda op, args: args[0].view(op.result.element.numpy),
    attributes={"to": Element}, cost=0,
)  # fmt: skip
OFFSET = _elementwise(
    "offset", "A pointer moved by a count of elements, which is first extended to 64 bits.",
    "pointer count", _offset,
    lambda op, args: np.asarray(args[0] + args[1].astype(np.uint64) * op.result.pointee.size),
)  # fmt: skip
EXTERN = _elementwise(
    "extern", "The function `symbol` of a linked library, which gives the type `to` and is pure.",
    "*arguments", _extern, attributes={"symbol": str, "to": DType}, cost=20, singular=True,
)  # fmt: skip
