"""Built-ins that work lane by lane."""

from __future__ import annotations

import builtins
import enum
import importlib
from collections.abc import Callable
from typing import Any

from tilery.language import arguments, constant_arithmetic
from tilery.language.context import builtin, current
from tilery.language.semantic import (
    at_least_f32,
    convert,
    divide,
    lanewise,
    of_kind,
    to_tensor,
    unify,
    where,
)
from tilery.language.values import Operand, is_number, method, tensor
from tilery_compiler.ir import ops, rules
from tilery_compiler.ir.core import OpDef
from tilery_compiler.ir.types import BOOL, integer_type


class PropagateNan(enum.Enum):
    NONE = 0
    ALL = 1


def _float(x: Operand, name: str) -> tensor:
    value = float(x) if is_number(x) else x
    return of_kind(value, rules.FLOATS, f"`{name}`", "cast it to a float type first")


def _float_function(kind: OpDef) -> Callable[[Operand], tensor]:
    def function(x: Operand) -> tensor:
        return lanewise(kind, _float(x, kind.name))

    function.__name__ = function.__qualname__ = kind.name
    function.__doc__ = kind.doc
    return method(function)


exp, exp2, log, log2 = map(_float_function, (ops.EXP, ops.EXP2, ops.LOG, ops.LOG2))
sin, cos, erf = map(_float_function, (ops.SIN, ops.COS, ops.ERF))
sqrt, rsqrt, floor, ceil = map(_float_function, (ops.SQRT, ops.RSQRT, ops.FLOOR, ops.CEIL))


@method
def sqrt_rn(x: Operand) -> tensor:
    """The square root, correctly rounded on every target."""
    return lanewise(ops.SQRT, _float(x, "sqrt_rn"), exact=True)


@builtin
def div_rn(x: Operand, y: Operand) -> tensor:
    """`x / y`, correctly rounded on every target."""
    x, y = unify(x, y, what="`div_rn`", dividing=True)
    return lanewise(ops.DIV, _float(x, "div_rn"), y, exact=True)


@builtin
def fdiv(x: Operand, y: Operand, ieee_rounding: Any = False, approx: Any = False) -> tensor:
    """`x / y`, or `div_rn` with `ieee_rounding`."""
    if arguments.flag(ieee_rounding, "`ieee_rounding`"):
        return div_rn(x, y)
    return divide(x, y, accuracy="rounded") if current().in_tile_source else divide(x, y)


@builtin
def fma(x: Operand, y: Operand, z: Operand) -> tensor:
    """`x * y + z`, rounded once."""
    x, y, z = unify(x, y, z, what="`fma`")
    return lanewise(ops.FMA, x, y, z) if x._element.kind == "float" else to_tensor(x * y + z)


@method
def abs(x: Operand) -> Operand:
    """The magnitude."""
    if is_number(x):
        return builtins.abs(x)
    value = of_kind(x, rules.DATA, "`abs`")
    return lanewise(ops.ABS, value) if value._element.kind in ("signed", "float") else value


@method
def sigmoid(x: Operand) -> tensor:
    """`1 / (1 + exp(-x))`."""
    value = _float(x, "sigmoid")
    wide = at_least_f32(value)
    result = lanewise(ops.DIV, convert(1, wide._element), 1 + exp(-wide), accuracy="rough")
    return convert(result, value._element)


def _extreme(kind: OpDef, x: Operand, y: Operand, propagate_nan: Any) -> tensor:
    x, y = unify(x, y, what=f"`{kind}imum`")
    result = lanewise(kind, x, y)
    mode = arguments.choice(propagate_nan, tuple(PropagateNan), "`propagate_nan`")
    if mode is PropagateNan.ALL and x._element.kind == "float":
        return where(x != x, x, where(y != y, y, result))
    return result


@builtin
def minimum(x: Operand, y: Operand, propagate_nan: Any = PropagateNan.NONE) -> tensor:
    """The lesser value in each lane. NaN is skipped unless `propagate_nan` is `ALL`."""
    return _extreme(ops.MIN, x, y, propagate_nan)


@builtin
def maximum(x: Operand, y: Operand, propagate_nan: Any = PropagateNan.NONE) -> tensor:
    """The greater value in each lane. NaN is skipped unless `propagate_nan` is `ALL`."""
    return _extreme(ops.MAX, x, y, propagate_nan)


@builtin
def clamp(x: Operand, min: Operand, max: Operand, propagate_nan: Any = PropagateNan.NONE) -> tensor:
    """`x`, kept from `min` to `max`."""
    x, low, high = unify(x, min, max, what="`clamp`")
    return minimum(maximum(x, low, propagate_nan), high, propagate_nan)


@builtin
def umulhi(x: Operand, y: Operand) -> tensor:
    """The upper half of the double-width product, with both operands read as unsigned."""
    x, y = unify(x, y, what="`umulhi`")
    common = of_kind(x, rules.INTEGERS, "`umulhi`")._element
    unsigned = integer_type(common.bits, signed=False)
    return convert(lanewise(ops.MULHI, convert(x, unsigned), convert(y, unsigned)), common)


@method
def cdiv(x: Operand, div: Operand) -> Operand:
    """`(x + (div - 1)) // div`: the quotient of positive integers, rounded up."""
    return constant_arithmetic.cdiv(*(v if is_number(v) else to_tensor(v) for v in (x, div)))


@method
def logical_and(x: Operand, y: Operand) -> tensor:
    """Whether both are non-zero."""
    return convert(x, BOOL) & convert(y, BOOL)


@method
def logical_or(x: Operand, y: Operand) -> tensor:
    """Whether either is non-zero."""
    return convert(x, BOOL) | convert(y, BOOL)


@builtin
def swizzle2d(
    i: Operand, j: Operand, size_i: Operand, size_j: Operand, size_g: Operand
) -> tuple[tensor, tensor]:
    """Reorders a row-major grid so that it walks down groups of `size_g` rows, column by column."""
    place, group_size = to_tensor(i) * size_j + j, size_g * size_j
    first_row = place // group_size * size_g
    rows, within = minimum(size_i - first_row, size_g), place % group_size
    return first_row + within % rows, within // rows


def __getattr__(name: str) -> Any:
    """Triton once kept the functions of `libdevice` here, and kernels still ask for them."""
    if name.startswith("_"):
        raise AttributeError(name)
    if name in ("max", "min"):
        return maximum if name == "max" else minimum
    return getattr(importlib.import_module("tilery.language.extra.libdevice"), name)
