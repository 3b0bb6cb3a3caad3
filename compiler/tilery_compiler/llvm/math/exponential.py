"""Exponentials, logarithms and the error function."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from tilery_compiler.llvm.emitter import Operand, Reg
from tilery_compiler.llvm.floats import (
    BIAS,
    FRACTION_BITS,
    at_least,
    at_most,
    from_bits,
    magnitude,
    polynomial,
    to_bits,
    with_sign,
)
from tilery_compiler.llvm.math import constants
from tilery_compiler.llvm.math.rounding import shifter

#: From here on erf rounds to 1.
_ERF_LIMIT = {32: 4.0, 64: 6.0}
#: A test of this many lanes at once, for results out of range, pays for a branch.
_TESTED_LANES = 8

_Rest: TypeAlias = Callable[[Reg, Reg], Reg]


def exp(x: Reg) -> Reg:
    def rest(x: Reg, whole: Reg) -> Reg:
        e, (high, low) = x.emitter, constants.LN2[x.bits]
        reduced = e.multiply_add(whole, -low, e.multiply_add(whole, -high, x))
        return polynomial(reduced, (1.0, 1.0, *constants.EXP[x.bits]))

    return _power(x, math.log(2), rest)


def exp2(x: Reg) -> Reg:
    return _power(x, 1.0, _rest_of_exp2)


def _rest_of_exp2(x: Reg, whole: Reg) -> Reg:
    return polynomial(x - whole, (1.0, *constants.EXP2[x.bits]))


def _power(x: Reg, unit: float, rest: _Rest) -> Reg:
    """`rest(x, whole)`, which is near 1, times 2^`whole`, the integer nearest to `x / unit`."""
    e = x.emitter
    if e.features.ldexp or x.lanes <= _TESTED_LANES:
        return _any_power(x, unit, rest)
    limit = e.const((BIAS[x.bits] - 2) * unit, x.element)
    return e.choose(
        _any_above(to_bits(magnitude(x)), to_bits(limit)),
        lambda: _any_power(x, unit, rest),
        lambda: _normal_power(x, unit, rest),
        rarely=True,
    )


def _any_above(bits: Reg, limit: Reg) -> Reg:
    """As unsigned numbers."""
    e, bits = bits.emitter, bits.frozen()
    while bits.lanes > _TESTED_LANES:
        bits = e.binary("llvm.umax", *e.split(bits, bits.lanes // 2))
    return e.any(limit.below(bits))


def _normal_power(x: Reg, unit: float, rest: _Rest) -> Reg:
    """For a result that is a normal number, `whole` is simply added to the exponent's field."""
    offset = shifter(x)
    total = _in_units(x, unit, offset)
    return from_bits(to_bits(rest(x, total - offset)) + (to_bits(total) << FRACTION_BITS[x.bits]))


def _any_power(x: Reg, unit: float, rest: _Rest) -> Reg:
    """A product that underflows costs some processors a hundred cycles, and masked lanes make
    inputs such as -inf common. So where the result is 0 we multiply by an exact 0 instead.
    """
    e, bias, fraction = x.emitter, BIAS[x.bits], FRACTION_BITS[x.bits]
    lowest = -(bias + fraction + 1) * unit
    clamped = at_most(x if e.features.ldexp else at_least(x, lowest), (bias + 2) * unit)
    # The sum's low bits hold `whole` and two biases: one for each factor below.
    offset = e.const(shifter(x) + 2 * bias, x.element)
    total = _in_units(clamped, unit, offset)
    if e.features.ldexp:
        exponent = (to_bits(total) - to_bits(offset)).to("trunc", "i32")
        value = e.select(x < lowest, 0.0, rest(clamped, exponent.to("sitofp", x.element)))
        call = f"call {value.type} @llvm.ldexp({value}, {exponent})"
        return e.pure(call, value.element, value.lanes, value, exponent)
    # The power may lie outside the normal range, so it comes as two factors. `outer` is such
    # that at the lowest `x` the other's exponent field is 0, which makes it 0.0.
    outer = e.select(to_bits(clamped) < 0, e.const(2.0 ** -(fraction + 1), x.element), 4.0)
    inner = from_bits((to_bits(total) << fraction) - to_bits(outer))
    return rest(clamped, total - offset) * inner * outer


def _in_units(x: Reg, unit: float, offset: Operand) -> Reg:
    return x + offset if unit == 1 else x.emitter.multiply_add(x, 1 / unit, offset)


def log(x: Reg) -> Reg:
    e, (high, low) = x.emitter, constants.LN2[x.bits]

    def total(exponent: Reg, f: Reg, tail: Reg) -> Reg:
        return e.multiply_add(exponent, high, f + e.multiply_add(exponent, low, tail))

    return _logarithm(x, total)


def log2(x: Reg) -> Reg:
    e, (high, low) = x.emitter, constants.LOG2_E[x.bits]

    def total(exponent: Reg, f: Reg, tail: Reg) -> Reg:
        return exponent + e.multiply_add(f, high, e.multiply_add(f, low, tail * high))

    return _logarithm(x, total)


def _logarithm(x: Reg, total: Callable[[Reg, Reg, Reg], Reg]) -> Reg:
    """`total(exponent, f, tail)`, where x = 2^exponent (1 + f) and log(1 + f) = f + tail."""
    e, fraction, least = x.emitter, FRACTION_BITS[x.bits], 2.0 ** (1 - BIAS[x.bits])

    def of_normal(x: Reg, scale: Operand = 0) -> Reg:
        shift = (to_bits(x) - to_bits(e.const(math.sqrt(0.5), x.element))) >> fraction
        f = from_bits(to_bits(x) - (shift << fraction)) - 1.0
        exponent = (shift - scale).to("trunc", "i32").to("sitofp", x.element)
        return total(exponent, f, f * f * polynomial(f, constants.LOG[x.bits]))

    def of_any() -> Reg:
        scale = e.select(x < least, e.const(fraction, f"i{x.bits}"), 0)
        result = of_normal(e.select(x < least, x * 2.0**fraction, x), scale)
        result = e.select(x.eq(0.0), -math.inf, e.select(x < math.inf, result, x))
        return e.select(x < 0.0, math.nan, result)

    if e.features.ldexp or x.lanes <= _TESTED_LANES:
        return of_any()
    first, last = (to_bits(e.const(each, x.element)) for each in (least, math.inf))
    is_unusual = _any_above(to_bits(x) - first, last - first - 1)
    return e.choose(is_unusual, of_any, lambda: of_normal(x), rarely=True)


def _normal_exp2(x: Reg) -> Reg:
    return _normal_power(x, 1, _rest_of_exp2)


def erf(x: Reg, exp2: Callable[[Reg], Reg] = _normal_exp2) -> Reg:
    e, size = x.emitter, magnitude(x)
    near_zero = e.multiply_add(x, polynomial(x * x, constants.ERF[x.bits]), x)
    beyond_one = at_most(size, _ERF_LIMIT[x.bits]) - 1.0
    tail = 1.0 - exp2(polynomial(beyond_one, constants.ERF_TAIL[x.bits]))
    return e.select(size > 1.0, with_sign(tail, x), near_zero)
