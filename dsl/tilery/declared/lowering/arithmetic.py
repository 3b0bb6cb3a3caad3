"""Promotion and the operators of declared kernels: NumPy's arithmetic, in at least 32 bits."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from tilery.declared.lowering.deferring import applied, lowering
from tilery.language import operators, semantic
from tilery.language.context import error
from tilery.language.semantic import convert, fits, is_untyped, lanewise, literal_type, of_kind
from tilery.language.values import Operand, describe, is_number, tensor
from tilery_compiler.ir import ops, rules
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.types import BOOL, F32, F64, I32, I64, U64, DType

#: Those that do not take a bool as a number.
_ON_BOOLS = frozenset(("&", "|", "^", "~", "and", "or", "==", "!=", "<", "<=", ">", ">="))
_LARGEST_INTEGER_POWER, _LARGEST_FLOAT_POWER = 1024, 16


def _literal(x: Operand) -> Operand:
    """A variable that was set to an integer counts as that integer."""
    if isinstance(x, tensor) and x._widens and x.handle.dtype.is_integer:
        return x if (number := constant(x.handle)) is None else number
    return x


def is_float(x: Operand) -> bool:
    return x.handle.dtype.is_float if isinstance(x, tensor) else isinstance(x, float)


def common_type(
    operands: Sequence[Operand], *, as_float: bool = False, keeps_bools: bool = False
) -> tuple[DType, bool]:
    """The type in which they meet, and whether that is an untyped float."""
    given = [_literal(x if is_number(x) else semantic.to_tensor(x)) for x in operands]
    types = {x.handle.dtype for x in given if isinstance(x, tensor) and not is_untyped(x)}
    numbers = [x for x in given if is_number(x)]
    if any(dtype.is_float for dtype in types):
        return F64 if F64 in types else F32, False
    if any(isinstance(x, float) and literal_type(x) is F64 for x in numbers):
        return F64, False
    if as_float or any(map(is_float, given)):
        return lowering().precision or F32, True
    if keeps_bools and types | set(map(literal_type, numbers)) == {BOOL}:
        return BOOL, False
    return _integer_type(types, numbers), False


def _integer_type(types: set[DType], numbers: Sequence[int]) -> DType:
    def holds(dtype: DType, others: set[DType]) -> bool:
        return all(fits(end, dtype) for other in others for end in other.limits)

    # As in NumPy, u8 leaves u32 as it is. No type holds both u64 and a signed one.
    wide = sorted((dtype for dtype in types if dtype.bits >= 32), key=lambda dtype: dtype.bits)
    candidates = [U64] if U64 in types else [*filter(lambda t: holds(t, types), [*wide, I32, I64])]
    for dtype in [*candidates, U64]:
        if all(fits(number, dtype) for number in numbers):
            return dtype
    number = next(number for number in numbers if not fits(number, U64))
    message = f"{describe(number)} is out of range for u64, and no integer type is wider"
    raise error("out-of-range", message, "cast the other operand to i64 or to a float")


def typed(x: Operand, dtype: DType, untyped: bool = False) -> tensor:
    return tensor(convert(_literal(x), dtype).handle, widens=untyped)


def meet(*operands: Operand, as_float: bool = False, keeps_bools: bool = False) -> list[tensor]:
    dtype, untyped = common_type(operands, as_float=as_float, keeps_bools=keeps_bools)
    return [typed(x, dtype, untyped) for x in operands]


def like(model: tensor, result: tensor) -> tensor:
    """`result`, which is untyped if `model` is and has its type."""
    return tensor(result.handle, widens=is_untyped(model) and result._element is model._element)


def addend(x: Operand) -> tensor:
    """In the type of a long sum."""
    (value,) = meet(x)
    return value if is_float(value) or value._element is U64 else convert(value, I64)


def where(condition: Operand, x: Operand, y: Operand) -> tensor:
    x, y = meet(x, y, keeps_bools=True)
    return like(x, semantic.where(condition, x, y))


def operate(symbol: str, *operands: Operand) -> tensor:
    if symbol == "**":
        return _power(*operands)
    if symbol == "@":
        hint = "write the sum, as in `sum(a[m, k] * b[k, n], k)`"
        raise error("explicit-only", "`@` multiplies tiles, which a declared kernel lacks", hint)
    if symbol in ("not", "in", "not in"):
        return operators.operate(symbol, *operands)
    values = meet(*operands, as_float=symbol == "/", keeps_bools=symbol in _ON_BOOLS)
    if symbol in ("//", "%"):
        return like(values[0], applied(symbol, *values))
    return like(values[0], operators.operate(symbol, *values))


def _power(x: Operand, exponent: Operand) -> tensor:
    exponent = _literal(exponent)
    if isinstance(exponent, int) and 0 <= exponent <= _LARGEST_INTEGER_POWER:
        (base,) = meet(x)
        return like(base, base**exponent)
    base, power = meet(x, exponent, as_float=True)
    if not (is_number(exponent) and abs(exponent) <= _LARGEST_FLOAT_POWER and exponent % 0.5 == 0):
        return like(base, applied("**", base, power))
    whole = int(abs(exponent))
    if exponent == int(exponent):
        result = base**whole if exponent >= 0 else 1 / base**whole
    elif exponent < 0:
        result = applied("rsqrt", base) ** (2 * whole + 1)
    else:
        result = base**whole * applied("sqrt", base) if whole else applied("sqrt", base)
    return like(base, result)


def extreme(name: str, x: Operand, y: Operand, propagates_nan: bool) -> tensor:
    x, y = meet(x, y)
    result = lanewise(ops.MIN if name == "minimum" else ops.MAX, x, y)
    if propagates_nan and is_float(x):
        result = reduce(lambda kept, v: semantic.where(v != v, v, kept), (y, x), result)
    return like(x, result)


def index_of(x: Operand, what: str) -> tensor:
    hint = "`/` gives a float, and `//` or `cdiv` an integer"
    if not isinstance(x, int):
        x = of_kind(x, rules.BITS, what, hint)
    elif not fits(x, I64):
        raise error("out-of-range", f"{describe(x)} does not fit in i64")
    return typed(x, I64)
