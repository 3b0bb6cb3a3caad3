"""Exponentials, logarithms and the error function."""

from __future__ import annotations

import math

from tilery_compiler.llvm.emitter import Reg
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


def exp(x: Reg) -> Reg:
    e, power = x.emitter, _Power(x, math.log(2))
    high, low = constants.LN2[x.bits]
    rest = e.multiply_add(power.whole, -low, e.multiply_add(power.whole, -high, power.x))
    return power.times(polynomial(rest, (1.0, 1.0, *constants.EXP[x.bits])))


def exp2(x: Reg) -> Reg:
    power = _Power(x, 1.0)
    return power.times(polynomial(power.x - power.whole, (1.0, *constants.EXP2[x.bits])))


class _Power:
    """2 to the power `whole`, the integer nearest to `x / unit`.

    A product that underflows costs some processors a hundred cycles, and masked lanes make inputs
    such as -inf common. So where the result is 0 we multiply by an exact 0 instead.
    """

    def __init__(self, x: Reg, unit: float) -> None:
        e, bias, fraction = x.emitter, BIAS[x.bits], FRACTION_BITS[x.bits]
        lowest = -(bias + fraction + 1) * unit
        self._vanishes = x < lowest
        self._uses_ldexp = e.features.ldexp
        self.x = at_most(x if self._uses_ldexp else at_least(x, lowest), (bias + 2) * unit)
        # The sum's low bits hold `whole` and two biases: one for each factor in `times`.
        offset = e.const(shifter(x) + 2 * bias, x.element)
        total = self.x + offset if unit == 1 else e.multiply_add(self.x, 1 / unit, offset)
        self._biased = to_bits(total)
        if self._uses_ldexp:
            self._exponent = (self._biased - to_bits(offset)).to("trunc", "i32")
            self.whole = self._exponent.to("sitofp", x.element)
        else:
            self.whole = total - offset

    def times(self, value: Reg) -> Reg:
        """`value`, which is near 1, times this power, rounded once."""
        e, fraction = value.emitter, FRACTION_BITS[value.bits]
        if self._uses_ldexp:
            value = e.select(self._vanishes, 0.0, value)
            call = f"call {value.type} @llvm.ldexp({value}, {self._exponent})"
            return e.pure(call, value.element, value.lanes, value, self._exponent)
        # The power may lie outside the normal range, so it comes as two factors. `outer` is such
        # that at the lowest `x` the other's exponent field is 0, which makes it 0.0.
        small = e.const(2.0 ** -(fraction + 1), value.element)
        outer = e.select(to_bits(self.x) < 0, small, 4.0)
        return value * from_bits((self._biased << fraction) - to_bits(outer)) * outer


def log(x: Reg) -> Reg:
    e, (exponent, f, tail) = x.emitter, _logarithm_parts(x)
    high, low = constants.LN2[x.bits]
    result = e.multiply_add(exponent, high, f + e.multiply_add(exponent, low, tail))
    return _with_logarithm_limits(x, result)


def log2(x: Reg) -> Reg:
    e, (exponent, f, tail) = x.emitter, _logarithm_parts(x)
    high, low = constants.LOG2_E[x.bits]
    result = exponent + e.multiply_add(f, high, e.multiply_add(f, low, tail * high))
    return _with_logarithm_limits(x, result)


def _logarithm_parts(x: Reg) -> tuple[Reg, Reg, Reg]:
    """`exponent`, `f` and `tail`, where x = 2^exponent (1 + f) and log(1 + f) = f + tail."""
    e, fraction = x.emitter, FRACTION_BITS[x.bits]
    subnormal = x < 2.0 ** (1 - BIAS[x.bits])
    bits = to_bits(e.select(subnormal, x * 2.0**fraction, x))
    shift = (bits - to_bits(e.const(math.sqrt(0.5), x.element))) >> fraction
    f = from_bits(bits - (shift << fraction)) - 1.0
    exponent = e.select(subnormal, shift - fraction, shift).to("trunc", "i32")
    return exponent.to("sitofp", x.element), f, f * f * polynomial(f, constants.LOG[x.bits])


def _with_logarithm_limits(x: Reg, result: Reg) -> Reg:
    e = x.emitter
    result = e.select(x.eq(0.0), -math.inf, e.select(x < math.inf, result, x))
    return e.select(x < 0.0, math.nan, result)


def erf(x: Reg) -> Reg:
    e, size = x.emitter, magnitude(x)
    near_zero = e.multiply_add(x, polynomial(x * x, constants.ERF[x.bits]), x)
    beyond_one = at_most(size, _ERF_LIMIT[x.bits]) - 1.0
    tail = 1.0 - exp2(polynomial(beyond_one, constants.ERF_TAIL[x.bits]))
    return e.select(size > 1.0, with_sign(tail, x), near_zero)
