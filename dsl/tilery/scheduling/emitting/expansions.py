"""The functions that explicit kernels lack, in terms of those that they have.

`quotient` and `remainder` stand for an explicit kernel's `//` and `%`, which round toward zero.
"""

from __future__ import annotations

from tilery.declared.affine import affine
from tilery.declared.graph import ZERO, Apply, Const, Node, all_of, apply, cast, const
from tilery.scheduling.domain import Domain
from tilery.scheduling.nodes import minus, plus, times
from tilery_compiler.ir.types import I64


def expanded(node: Apply, domain: Domain) -> Node | None:
    match node.function, node.arguments:
        case "//" | "%", (x, y):
            return _floored(node.function, x, y, domain)
        case "clamped", (index, size):
            return apply("minimum", apply("maximum", index, ZERO), plus(size, -1))
        case "wrapped", (index, size) if domain.stays_inside(
            index, times(size, -1), times(size, 2)
        ):
            # An index that strays by less than a period needs no division.
            above = apply("where", apply("<", index, size), index, minus(index, size))
            return apply("where", apply("<", index, ZERO), plus(index, size), above)
        case "wrapped", (index, size):
            return _rotated(index, size, domain) or apply("%", index, size)
        case "mirrored", (index, size):
            period = apply("maximum", plus(times(size, 2), -2), const(1))
            is_near = domain.stays_inside(index, times(period, -1), period)
            place = apply("abs", index) if is_near else apply("%", index, period)
            return apply("minimum", place, apply("-", period, place))
    return None


def _rotated(index: Node, size: Node, domain: Domain) -> Node | None:
    """An axis plus any shift: only the shift is divided, outside the axis's loop."""
    for axis in reversed(domain.ordered(index.axes)):
        shift = minus(index, axis)
        is_inside = domain.proves(ZERO, axis) and domain.proves(axis, size, 1)
        if is_inside and axis not in shift.axes:
            moved = apply("+", apply("%", shift, size), axis)
            return apply("where", apply("<", moved, size), moved, apply("-", moved, size))
    return None


def _floored(function: str, x: Node, y: Node, domain: Domain) -> Node:
    dtype, zero, is_natural = x.dtype, const(0, x.dtype), domain.is_natural
    quotient, rest = apply("quotient", x, y), apply("remainder", x, y)
    divisor = y.value if isinstance(y, Const) and dtype.is_integer else 0
    is_plain = dtype.kind == "unsigned" or (
        dtype.is_integer and dtype.bits == 64 and is_natural(affine(x)) and is_natural(affine(y))
    )
    if is_plain:
        return quotient if function == "//" else rest
    if divisor > 0 and int(divisor).bit_count() == 1:
        if function == "%":
            return apply("&", x, const(divisor - 1, dtype))
        return apply(">>", x, const(int(divisor).bit_length() - 1, dtype))
    is_off = apply("<", rest, zero)
    is_positive = (
        y.value > 0 if isinstance(y, Const) else dtype is I64 and is_natural(affine(y) - 1)
    )
    if not is_positive:
        signs = apply("!=", is_off, apply("<", y, zero))
        is_off = all_of([apply("!=", rest, zero), signs, apply("!=", y, zero)])
    if function == "%":
        return apply("where", is_off, apply("+", rest, y), rest)
    if dtype.is_float:
        # As NumPy does, so that `1.0 // 0.1` agrees with `1.0 % 0.1`.
        exact = apply("floor", apply("+", apply("/", apply("-", x, rest), y), const(0.5, dtype)))
        quotient = apply("where", apply("==", y, zero), apply("/", x, y), exact)
    return apply("-", quotient, cast(is_off, dtype))
