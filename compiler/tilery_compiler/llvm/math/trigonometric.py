"""Sine and cosine. An angle is first split into quarter turns and a rest within about pi/4."""

from __future__ import annotations

import math

from tilery_compiler.llvm.emitter import Reg, StackVariable
from tilery_compiler.llvm.floats import from_bits, lane_by_lane, magnitude, polynomial, to_bits
from tilery_compiler.llvm.math import constants
from tilery_compiler.llvm.math.rounding import shifter

#: Up to here, a few floats hold enough digits of pi.
_HUGE = 2.0**20


def sin(x: Reg) -> Reg:
    sign = to_bits(x) & (1 << (x.bits - 1))
    return from_bits(to_bits(_sine(*_reduce(magnitude(x)))) ^ sign)


def cos(x: Reg) -> Reg:
    quarters, rest = _reduce(magnitude(x))
    return _sine(quarters + 1, rest)


def _sine(quarters: Reg, rest: Reg) -> Reg:
    e, square = rest.emitter, rest * rest
    sine = e.multiply_add(rest * square, polynomial(square, constants.SIN[rest.bits]), rest)
    cosine = polynomial(square, (1.0, *constants.COS[rest.bits]))
    chosen = e.select((quarters << (rest.bits - 1)) < 0, cosine, sine)
    return from_bits(to_bits(chosen) ^ ((quarters & 2) << (rest.bits - 2)))


def _reduce(angle: Reg) -> list[Reg]:
    """An integer whose low two bits count the quarter turns of `angle` >= 0, and the rest."""
    e, angle = angle.emitter, angle.frozen()
    usual = _reduce_moderate(angle)
    results = [StackVariable(e, value) for value in usual]
    huge = (angle > _HUGE) & (angle < math.inf)
    with e.when(e.any(huge), rarely=True):
        rare = lane_by_lane(_reduce_huge, e.select(huge, angle, _HUGE), like=usual)
        for result, replacement, value in zip(results, rare, usual, strict=True):
            result.set(e.select(huge, replacement, value))
    return [result.get() for result in results]


def _reduce_moderate(angle: Reg) -> list[Reg]:
    """Subtracts a multiple of pi/2 in parts, without rounding the products that cancel."""
    e = angle.emitter
    rest = angle if e.features.fma else angle.to("fpext", "double")
    parts = constants.HALF_PI[angle.bits] if e.features.fma else constants.HALF_PI_SHORT
    shifted = e.multiply_add(rest, 2 / math.pi, shifter(rest))
    quarters = shifted - shifter(rest)
    for part in parts:
        rest = e.multiply_add(quarters, -part, rest)
    return [to_bits(shifted).to("trunc", f"i{angle.bits}"), rest.to("fptrunc", angle.element)]


def _reduce_huge(angle: Reg) -> list[Reg]:
    """Payne and Hanek's method: in integers, with just the 192 bits of 2/pi that matter."""
    e, bits = angle.emitter, to_bits(angle.to("fpext", "double"))
    significand, exponent = bits & (2**52 - 1) | 2**52, bits.lshr(52) - 1075
    digits = e.const(constants.TWO_OVER_PI_FIXED, "i1280")
    window = digits.lshr((1216 - 190 - exponent).to("zext", "i1280")).to("trunc", "i192")
    # The quarter turns modulo 4, with 190 bits after the point.
    turns = window * significand.to("zext", "i192")
    quarters = (turns + 2**189).lshr(190).to("trunc", f"i{angle.bits}")
    # The rest in radians, with 191 bits after the point.
    fixed = ((turns << 2) >> 64) * constants.QUARTER_PI_FIXED

    def part(shifted: Reg, place: int) -> Reg:
        return shifted.to("trunc", "i64").to("sitofp", "double") * 2.0 ** (place - 191)

    rest = part(fixed >> 139, 139)
    for place in (86, 33):
        rest += part((fixed >> place) & (2**53 - 1), place)
    return [quarters, rest.to("fptrunc", angle.element)]
