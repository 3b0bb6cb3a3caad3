"""What each operator means when an operand is known only at run time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilery.language.constants import plain
from tilery.language.context import builtin, current, error
from tilery.language.matrices import dot
from tilery.language.parts import subscript
from tilery.language.semantic import convert, divide, lanewise, of_kind, to_tensor, unify, where
from tilery.language.values import Operand, tensor
from tilery_compiler.ir import ops, rules
from tilery_compiler.ir.core import OpDef
from tilery_compiler.ir.types import BOOL, I32, I64, U64, Pointer, integer_type

_RING = {"+": ops.ADD, "-": ops.SUB, "*": ops.MUL}
_RING_OF_BOOLS = {"+": ops.XOR, "-": ops.XOR, "*": ops.AND}
_BITWISE = {"&": ops.AND, "|": ops.OR, "^": ops.XOR}
_LOGICAL = {"and": ops.AND, "or": ops.OR}
_COMPARISONS = {"==": ops.EQ, "!=": ops.NE, "<": ops.LT, "<=": ops.LE, ">": ops.LT, ">=": ops.LE}
_LARGEST_EXPONENT = 1024


def operate(symbol: str, *operands: Operand) -> tensor:
    if len(operands) == 1:
        return _unary(symbol, *operands)
    return _BINARY[symbol](symbol, *operands)


@builtin
def add(x: Operand, y: Operand, sanitize_overflow: Any = True) -> tensor:
    """`x + y`."""
    return operate("+", x, y)


@builtin
def sub(x: Operand, y: Operand, sanitize_overflow: Any = True) -> tensor:
    """`x - y`."""
    return operate("-", x, y)


@builtin
def mul(x: Operand, y: Operand, sanitize_overflow: Any = True) -> tensor:
    """`x * y`."""
    return operate("*", x, y)


def _is_pointer(x: Operand) -> bool:
    return isinstance(x, tensor) and isinstance(x._element, Pointer)


def _unary(symbol: str, x: Operand) -> tensor:
    if symbol == "not":
        return lanewise(ops.NOT, convert(x, BOOL))
    if symbol == "~":
        return lanewise(ops.NOT, of_kind(x, rules.BITS, "`~`"))
    value = of_kind(x, rules.DATA, f"`{symbol}`")
    return value if symbol == "+" or value._element is BOOL else lanewise(ops.NEG, value)


def _ring(symbol: str, x: Operand, y: Operand) -> tensor:
    if symbol != "*" and _is_pointer(x):
        return _moved(x, y, back=symbol == "-")
    if symbol == "+" and _is_pointer(y):
        return _moved(y, x, back=False)
    x, y = unify(x, y, what=f"`{symbol}`")
    return lanewise((_RING_OF_BOOLS if x._element is BOOL else _RING)[symbol], x, y)


def _moved(pointer: tensor, count: Operand, *, back: bool) -> tensor:
    count = of_kind(count, rules.BITS, "a pointer's offset")
    if back:
        count = -convert(count, I64)
    return lanewise(ops.OFFSET, pointer, convert(count, I32) if count._element is BOOL else count)


def _quotient(_: str, x: Operand, y: Operand) -> tensor:
    x, y = unify(x, y, what="`//`", dividing=True)
    of_kind(x, rules.BITS, "`//`", "for floats, write `floor(x / y)`")
    return lanewise(ops.AND, x, y) if x._element is BOOL else _divide_integers(ops.QUOT, x, y)


def _remainder(_: str, x: Operand, y: Operand) -> tensor:
    x, y = unify(x, y, what="`%`", dividing=True)
    if x._element.kind == "float":
        from tilery.language.extra import libdevice

        return libdevice.fmod(x, y)
    return lanewise(ops.AND, x, ~y) if x._element is BOOL else _divide_integers(ops.REM, x, y)


def _divide_integers(kind: OpDef, x: tensor, y: tensor) -> tensor:
    """As in Triton, a GPU may take a Python kernel's indices not to have overflowed."""
    is_trusted = bool(x.shape) and not current().in_tile_source
    return lanewise(kind, x, y, **({"trusted": True} if is_trusted else {}))


def _power(_: str, x: Operand, exponent: Operand) -> tensor:
    if not isinstance(exponent, int) or not 0 <= exponent <= _LARGEST_EXPONENT:
        from tilery.language.extra import libdevice

        x, y = unify(x, exponent, what="`**`")
        hint = f"an integer's exponent must be a compile-time one from 0 to {_LARGEST_EXPONENT}"
        return convert(libdevice.pow(of_kind(x, rules.FLOATS, "this `**`", hint), y), x._element)
    base = power = of_kind(x, rules.NUMBERS, "`**`")
    if exponent == 0:
        return where(base == base, convert(1, base._element), 1)
    for bit in f"{exponent:b}"[1:]:
        power = power * power * base if bit == "1" else power * power
    return power


def _bitwise(symbol: str, x: Operand, y: Operand) -> tensor:
    x, y = unify(x, y, what=f"`{symbol}`")
    if x._element.kind == "float":
        message = f"invalid operands of type {x._element}: `{symbol}` needs bools or integers"
        hint = "it binds tighter than a comparison, so write `(a < b) & (c < d)`"
        hint = "a power is written `**`" if symbol == "^" else hint
        raise error("bad-type", message, hint)
    return lanewise(_BITWISE[symbol], x, y)


def _logical(symbol: str, x: Operand, y: Operand) -> tensor:
    x, y = unify(*(convert(v, BOOL) if _is_pointer(v) else v for v in (x, y)), what=f"`{symbol}`")
    if x._element is BOOL:
        return lanewise(_LOGICAL[symbol], x, y)
    return where(x, y, x) if symbol == "and" else where(x, x, y)


def _shift(symbol: str, x: Operand, y: Operand) -> tensor:
    signed = to_tensor(x if isinstance(x, tensor) else y)._element.kind == "signed"
    x, y = unify(x, y, what=f"`{symbol}`")
    common = of_kind(x, rules.BITS, f"`{symbol}`")._element
    if common is BOOL:
        return lanewise(ops.AND, x, ~y)
    if symbol == "<<":
        return lanewise(ops.SHL, x, y)
    # The sign is shifted in exactly if the shifted value had one before it was promoted.
    shifted = integer_type(common.bits, signed=signed)
    return convert(lanewise(ops.SHR, convert(x, shifted), convert(y, shifted)), common)


def _compare(symbol: str, x: Operand, y: Operand) -> tensor:
    x, y = unify(*(convert(v, U64) if _is_pointer(v) else v for v in (x, y)), what=f"`{symbol}`")
    joint = (y, x) if symbol in (">", ">=") else (x, y)
    return lanewise(_COMPARISONS[symbol], *joint)


def _membership(symbol: str, *_: Operand) -> tensor:
    raise error("not-constant", f"`{symbol}` needs compile-time values", "use `==` and `or`")


_BINARY: dict[str, Callable[[str, Operand, Operand], tensor]] = {
    **dict.fromkeys(_RING, _ring),
    **dict.fromkeys(_BITWISE, _bitwise),
    **dict.fromkeys(_LOGICAL, _logical),
    **dict.fromkeys(("<<", ">>"), _shift),
    **dict.fromkeys(_COMPARISONS, _compare),
    **dict.fromkeys(("in", "not in"), _membership),
    "/": lambda _, x, y: divide(x, y),
    "//": _quotient,
    "%": _remainder,
    "**": _power,
    "@": lambda _, x, y: dot(x, y),
}


def _method(symbol: str, order: int = 1) -> Callable[..., tensor]:
    return lambda *operands: operate(symbol, *map(plain, operands[::order]))


_REFLECTED = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "lshift": "<<", "rshift": ">>", "and": "&", "or": "|", "xor": "^",
}  # fmt: skip
_OTHERS = {
    "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!=", "neg": "-", "invert": "~",
}  # fmt: skip
_METHODS = {
    **{name: _method(symbol) for name, symbol in (_REFLECTED | _OTHERS).items()},
    **{f"r{name}": _method(symbol, -1) for name, symbol in _REFLECTED.items()},
    "getitem": lambda x, index: subscript(x, index if isinstance(index, tuple) else (index,)),
}
for _name, _function in _METHODS.items():
    setattr(tensor, f"__{_name}__", _function)
