"""Simplifies single values: constants, and what the ranges of axes decide."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tilery.declared.affine import Affine, affine
from tilery.declared.graph import (
    FALSE,
    TRUE,
    ZERO,
    Apply,
    Axis,
    Const,
    Node,
    all_of,
    apply,
    cast,
    const,
)
from tilery.scheduling.domain import Domain
from tilery.scheduling.nodes import minus, plus, times
from tilery.scheduling.rewriting.narrowing import narrowed, truncated
from tilery_compiler.ir.types import BOOL, I32, I64

_FOLDED: dict[str, Callable[..., Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    "minimum": min,
    "maximum": max,
}


def folded(domain: Domain, node: Node) -> Node:
    if narrow := narrowed(node, domain):
        return cast(narrow, node.dtype)
    if not isinstance(node, Apply):
        return node
    function, arguments, proves = node.function, node.arguments, domain.proves
    if node.dtype is I64 and function in ("+", "-", "*", "neg"):
        return affine(node).node
    numbers = [x.value for x in arguments if isinstance(x, Const) and not x.dtype.is_float]
    if function in _FOLDED and len(numbers) == len(arguments):
        return const(_FOLDED[function](*numbers), node.dtype)
    is_index = isinstance(arguments[0], Node) and arguments[0].dtype is I64
    match function, arguments:
        case "cast", (Const(_, value),) if numbers and node.dtype.bits >= 32:
            if abs(value) < 2**24 and (value >= 0 or node.dtype.kind != "unsigned"):
                return const(value, node.dtype)
        case "cast", (x,) if node.dtype.is_integer and node.dtype.bits <= 32 and x.dtype is I64:
            return cast(truncated(x), node.dtype)
        case "cast", (Apply(wide, "cast", (x,)),) if wide is I64 and x.dtype is I32:
            return cast(x, node.dtype)
        case "cast", (x,) if node.dtype.is_float and is_index and x.axes:
            # Few processors convert a vector of i64.
            return cast(cast(x, I32), node.dtype) if domain.is_within(x, I32.limits[1]) else node
        case "sqrt", (Const(dtype, value),) if value > 0:
            return const(float(np.sqrt(dtype.numpy.type(value))), dtype)
        case "/", (x, Const(dtype, value)) if _has_exact_reciprocal(value):
            return apply("*", x, const(1 / value, dtype))
        case "where", (Const(_, holds), yes, no):
            return yes if holds else no  # type: ignore[no-any-return]
        case "&", (x, y) if node.dtype is BOOL:
            return FALSE if FALSE in arguments else all_of([x, y])
        case "//" | "%", (Const(), Const()) if node.dtype is I64 and numbers[1] > 0:
            return const(divmod(numbers[0], numbers[1])[function == "%"])
        case "//" | "%", (x, y) if is_index and (parts := _divided(x, y, domain)):
            whole, rest = parts
            if proves(ZERO, rest) and proves(rest, y, 1):
                return whole if function == "//" else rest
            left = folded(domain, apply(function, rest, y))
            return plus(whole, left) if function == "//" else left
        case ">>" | "&", (x, Const(_, n)) if is_index and _is_of_axes(x) and 0 < n < 32:
            if function == ">>" or not int(n) & (int(n) + 1):
                divisor = const(1 << int(n) if function == ">>" else n + 1)
                return folded(domain, apply("//" if function == ">>" else "%", x, divisor))
        case "<" | "<=", (x, y) if is_index:
            gap = int(function == "<")
            return TRUE if proves(x, y, gap) else FALSE if proves(y, x, 1 - gap) else node
        case "minimum" | "maximum", (x, y) if is_index and (proves(x, y) or proves(y, x)):
            return x if proves(x, y) == (function == "minimum") else y  # type: ignore[no-any-return]
        case "%" | "clamped" | "wrapped" | "mirrored", (x, y) if is_index:
            if proves(ZERO, x) and proves(x, y, 1):
                return x  # type: ignore[no-any-return]
        case "cast", (Apply(_, "normalized", (power, scale)),) if node.dtype.is_float:
            # A softmax's weights may be rounded before they are normalised.
            if node.dtype.bits > power.dtype.bits:
                return apply("normalized", cast(power, node.dtype), cast(scale, node.dtype))
    return node


def _is_of_axes(index: Node) -> bool:
    """Whether it is a sum of small multiples of axes, unlike a hash, which may wrap."""
    terms = affine(index).terms
    return bool(terms) and all(isinstance(x, Axis) and abs(n) < 2**16 for x, n in terms.items())


def _divided(index: Node, divisor: Node, domain: Domain) -> tuple[Node, Node] | None:
    """As `whole * divisor + rest`, if `whole` is a sum of axes."""
    form, number = affine(index), affine(divisor).number
    if number is not None and number > 0 and _is_of_axes(index) and abs(form.constant) < 2**32:
        whole = Affine({x: n // number for x, n in form.terms.items() if n % number == 0})
        return (whole.node, (form - whole * number).node) if whole.terms else None
    for axis in index.axes - divisor.axes if number is None else ():
        rest = minus(index, times(axis, divisor))
        if axis not in rest.axes and domain.proves(ZERO, rest) and domain.proves(rest, divisor, 1):
            return axis, rest
    return None


def _has_exact_reciprocal(number: float) -> bool:
    fraction, exponent = math.frexp(number)
    return abs(fraction) == 0.5 and abs(exponent) < 100
