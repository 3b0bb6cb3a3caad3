"""The derivative of each elementwise function.

A rule takes the result's adjoint `g`, the result `r` and the operands, and gives each operand's
adjoint. None stands for 0.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from typing import Any

from tilery.declared.derivative import algebra
from tilery.declared.derivative.refusals import no_rule
from tilery.declared.derivative.terms import AdjointTerm
from tilery.declared.graph import Apply, Const, Node, apply, cast


class _Value:
    """A node with Python's operators."""

    def __init__(self, node: Node) -> None:
        self.node = node

    def _with(self, function: Callable[..., Node], *others: _Value | float) -> _Value:
        nodes = (x.node if isinstance(x, _Value) else algebra.number(x, self.node) for x in others)
        return _Value(function(*nodes))

    def call(self, name: str, *others: _Value | float) -> _Value:
        return self._with(lambda *nodes: apply(name, *nodes), self, *others)

    def where(self, test: _Value, other: _Value | float) -> _Value:
        return self._with(lambda *nodes: apply("where", *nodes), test, self, other)

    def unless(self, test: _Value) -> _Value:
        return _Value(algebra.masked(self.node, algebra.negation(test.node)))

    def __neg__(self) -> _Value:
        return _Value(algebra.negative(self.node))

    def __add__(self, other: _Value | float) -> _Value:
        return self._with(algebra.plus, self, other)

    def __sub__(self, other: _Value | float) -> _Value:
        return self.call("-", other)

    def __rsub__(self, other: float) -> _Value:
        return self._with(lambda x, y: apply("-", x, y), other, self)

    def __mul__(self, other: _Value | float) -> _Value:
        return self._with(algebra.times, self, other)

    def __truediv__(self, other: _Value | float) -> _Value:
        return self._with(algebra.over, self, other)


def _signed(g: _Value, x: _Value) -> _Value:
    """Times the sign of x, which is 0 at 0."""
    return (-g).where(x.call("<", 0), g).unless(x.call("==", 0))


def _power(g: _Value, r: _Value, x: _Value, y: _Value) -> tuple[_Value, _Value]:
    is_flat = x.call("==", 0).call("&", (-y).call("<=", 0))
    by_base = (g * y * x.call("**", y - 1)).unless(y.call("==", 0))
    return by_base, (g * r * x.call("log")).unless(is_flat)


def _norm(g: _Value, r: _Value, *xs: _Value) -> tuple[_Value, ...]:
    return tuple(g * x / r for x in xs)


def _inverse_norm(g: _Value, r: _Value, *xs: _Value) -> tuple[_Value, ...]:
    return tuple(-g * x * (r * r * r) for x in xs)


def _remainder(g: _Value, r: _Value, x: _Value, y: _Value) -> tuple[_Value, _Value]:
    return g, -g * ((x - r) / y).call("rint")


def _bell(x: _Value, scale: float) -> _Value:
    return (x * x * scale).call("exp")


_LN2, _LN10, _ERF, _NORMAL = math.log(2), math.log(10), 2 / math.pi**0.5, (2 * math.pi) ** -0.5

RULES: dict[str, Callable[..., Any]] = {
    "+": lambda g, r, x, y: (g, g),
    "-": lambda g, r, x, y: (g, -g),
    "*": lambda g, r, x, y: (g * y, g * x),
    "/": lambda g, r, x, y: (g / y, -g * r / y),
    "**": _power,
    "%": _remainder,
    "neg": lambda g, r, x: -g,
    "abs": lambda g, r, x: _signed(g, x),
    "acos": lambda g, r, x: -g * (1 - x * x).call("rsqrt"),
    "acosh": lambda g, r, x: g * (x * x - 1).call("rsqrt"),
    "asin": lambda g, r, x: g * (1 - x * x).call("rsqrt"),
    "asinh": lambda g, r, x: g * (x * x + 1).call("rsqrt"),
    "atan": lambda g, r, x: g / (x * x + 1),
    "atan2": lambda g, r, y, x: (g * x / (x * x + y * y), -g * y / (x * x + y * y)),
    "atanh": lambda g, r, x: g / (1 - x * x),
    "cbrt": lambda g, r, x: g / (r * r * 3),
    "copysign": lambda g, r, x, y: ((g * (r / x)).unless(x.call("==", 0)), None),
    "cos": lambda g, r, x: -g * x.call("sin"),
    "cosh": lambda g, r, x: g * x.call("sinh"),
    "cospi": lambda g, r, x: g * (x.call("sinpi") * -math.pi),
    "cyl_bessel_i0": lambda g, r, x: g * x.call("cyl_bessel_i1"),
    "cyl_bessel_i1": lambda g, r, x: (
        g * (x.call("cyl_bessel_i0") - r / x).where(x.call("!=", 0), 0.5)
    ),
    "erf": lambda g, r, x: g * (_bell(x, -1) * _ERF),
    "erfc": lambda g, r, x: g * (_bell(x, -1) * -_ERF),
    "erfcinv": lambda g, r, x: g * (_bell(r, 1) * (-1 / _ERF)),
    "erfcx": lambda g, r, x: g * (x * r * 2 - _ERF),
    "erfinv": lambda g, r, x: g * (_bell(r, 1) * (1 / _ERF)),
    "exp": lambda g, r, x: g * r,
    "exp10": lambda g, r, x: g * r * _LN10,
    "exp2": lambda g, r, x: g * r * _LN2,
    "expm1": lambda g, r, x: g * (r + 1),
    "fdim": lambda g, r, x, y: (g.unless(x.call("<=", y)), -g.unless(x.call("<=", y))),
    "fma": lambda g, r, x, y, z: (g * y, g * x, g),
    "fmod": _remainder,
    "hypot": _norm,
    "j0": lambda g, r, x: -g * x.call("libdevice.j1"),
    "j1": lambda g, r, x: g * (x.call("libdevice.j0") - r / x).where(x.call("!=", 0), 0.5),
    "ldexp": lambda g, r, x, n: (g._with(lambda *xs: Apply(g.node.dtype, "ldexp", xs), g, n), None),
    "log": lambda g, r, x: g / x,
    "log10": lambda g, r, x: g / (x * _LN10),
    "log1p": lambda g, r, x: g / (x + 1),
    "log2": lambda g, r, x: g / (x * _LN2),
    "nextafter": lambda g, r, x, y: (g, None),
    "norm3d": _norm,
    "norm4d": _norm,
    "normcdf": lambda g, r, x: g * (_bell(x, -0.5) * _NORMAL),
    "normcdfinv": lambda g, r, x: g * (_bell(r, 0.5) * (1 / _NORMAL)),
    "rcbrt": lambda g, r, x: -g * r / (x * 3),
    "rcp": lambda g, r, x: -g * (r * r),
    "remainder": _remainder,
    "rhypot": _inverse_norm,
    "rnorm3d": _inverse_norm,
    "rnorm4d": _inverse_norm,
    "rsqrt": lambda g, r, x: g * (r * r * r * -0.5),
    "saturatef": lambda g, r, x: g.unless(r.call("!=", x)),
    "sigmoid": lambda g, r, x: g * (r * (1 - r)),
    "sin": lambda g, r, x: g * x.call("cos"),
    "sinh": lambda g, r, x: g * x.call("cosh"),
    "sinpi": lambda g, r, x: g * (x.call("cospi") * math.pi),
    "sqrt": lambda g, r, x: g / (r * 2),
    "tan": lambda g, r, x: g * (r * r + 1),
    "tanh": lambda g, r, x: g * (1 - r * r),
    "y0": lambda g, r, x: -g * x.call("libdevice.y1"),
    "y1": lambda g, r, x: g * (x.call("libdevice.y0") - r / x),
}
_SYNONYMS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "divide": "/", "pow": "**", "scalbn": "ldexp",
    "double2float": "cast",
}  # fmt: skip
#: A higher power is left to the product rule, which squares.
_LOW_POWER = 4
#: Their results are floats that stay the same between jumps.
STEPS = frozenset(("//", "ceil", "floor", "logb", "nearbyint", "rint", "round", "trunc"))


def plain_name(node: Apply) -> str:
    """Without what only chooses a rounding or an approximation."""
    name = node.function.removeprefix("libdevice.")
    name = re.sub(r"^fast_(\w+)f$|^(\w+)_r[dnuz]$", lambda found: found[1] or found[2], name)
    return _SYNONYMS.get(name, name)


def adjoints(node: Apply, term: AdjointTerm) -> Iterator[tuple[Node, AdjointTerm]]:
    """Operands, each with what it gets of the node's adjoint."""
    g, name = term.value, plain_name(node)
    match name, node.arguments:
        case "cast", (x,) if x.dtype.is_float:
            yield x, term.of(cast(g, algebra.wide(x.dtype)))
        case "where", (test, yes, no):
            yield from ((yes, term.of(g, test)), (no, term.of(g, algebra.negation(test))))
        case "minimum", (Apply(_, "maximum", (x, low)) as raised, high):
            # This is `clamp`, which passes the whole gradient at its bounds.
            is_capped = apply("<", high, raised)
            yield x, term.of(g, apply("<=", low, x), apply("<=", x, high))
            yield low, term.of(g, algebra.negation(apply("<=", low, x)), apply("~", is_capped))
            yield high, term.of(g, is_capped)
        case "minimum" | "maximum", (x, y):
            yield from ((a, _if_chosen(name, term, a, b)) for a, b in ((x, y), (y, x)))
        case "*", (whole, Apply(_, "sqrt", (x,)) as root) if exponent := _exponent(whole, x):
            # This is `x ** 1.5` or the like, whose slope at 0 the product rule would make NaN.
            slope = algebra.product(
                [algebra.number(exponent + 0.5, g), *[x] * (exponent - 1), root]
            )
            yield x, term.of(algebra.times(g, slope))
        case "*", (x, _) if 1 < (exponent := _exponent(node, base := _base(x))) <= _LOW_POWER:
            slope = algebra.product([algebra.number(exponent, g), *[base] * (exponent - 1)])
            yield base, term.of(algebra.times(g, slope))
        case _ if name in RULES:
            found = RULES[name](*map(_Value, (g, node, *node.children)))
            pairs = zip(node.children, found if isinstance(found, tuple) else [found], strict=True)
            yield from ((x, term.of(adjoint.node)) for x, adjoint in pairs if adjoint is not None)
        case "cast", _:
            raise no_rule("a float that is made from the bits of another", node.span)
        case _:
            raise no_rule(f"`{node.function}`", node.span)


def _if_chosen(name: str, term: AdjointTerm, x: Node, other: Node) -> AdjointTerm:
    """A tie shares the gradient, and a NaN is skipped."""
    wins = [apply("<=", *((x, other) if name == "minimum" else (other, x)))]
    if not isinstance(other, Const) or math.isnan(other.value):
        wins.append(apply("!=", other, other))
    g = _Value(term.value)
    return term.of((g * 0.5).where(_Value(apply("==", x, other)), g).node, algebra.either(wins))


def _base(power: Node) -> Node:
    if isinstance(power, Apply) and power.function == "*":
        inner = _base(power.children[0])
        return inner if _exponent(power, inner) else power
    return power


def _exponent(power: Node, base: Node) -> int:
    """0 if it is no product of the base alone."""
    if power is not base and isinstance(power, Apply) and power.function == "*":
        counts = [_exponent(x, base) for x in dict.fromkeys(power.children)]
        return sum(counts) * (3 - len(counts)) if all(counts) else 0
    return int(power is base)
