"""Relatives of the error function, and the gamma function."""

from __future__ import annotations

import math

from tilery.language.extra.libdevice import constants
from tilery.language.extra.libdevice import floats as f
from tilery.language.extra.libdevice.extended import Extended, extend
from tilery.language.extra.libdevice.trigonometric import sinpi as _sinpi
from tilery.language.semantic import convert, where
from tilery.language.values import tensor
from tilery_compiler.ir.types import F64

#: Stirling's series in 1 / z^2, B(2n) / (2n (2n - 1)), which is exact enough from `_SHIFT` on.
_STIRLING = (
    1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156, -3617 / 122400,
)  # fmt: skip
_SHIFT = 10


def _scaled_tail(size: tensor) -> tensor:
    """exp(size^2) erfc(size), for size >= 0."""
    capped = f.least(size, 2.0**60)
    shape = f.polynomial(f.div(capped - 4, capped + 4), constants.ERFCX)
    return f.div(shape, size + 0.5)


@f.real
def erfcx(x: tensor, /) -> tensor:
    tail = _scaled_tail(f.size(x))
    return where(x < 0, 2 * (extend(x) * x).exp() - tail, tail)


@f.real
def erfc(x: tensor, /) -> tensor:
    tail = _scaled_tail(f.size(x)) * (extend(x) * -x).exp()
    return where(x < 0, 2 - tail, tail)


@f.real
def normcdf(x: tensor, /) -> tensor:
    tail = 0.5 * _scaled_tail(f.size(x) * math.sqrt(0.5)) * (extend(x) * x * -0.5).exp()
    return where(x < 0, tail, 1 - tail)


def _inverse(level: tensor, tail: tensor) -> tensor:
    """The x with erf(x) = `level`. `tail` is 1 - |level|, with all its digits."""
    size = f.size(level)
    central = size * f.polynomial(size * size, constants.ERFINV)
    root = f.sqrt(-f.log(tail))
    outer = root * f.polynomial(f.log(root) - 1.5, constants.ERFCINV)
    return f.times_sign(where(size <= 0.5, central, where(tail == 0, math.inf, outer)), level)


@f.real
def erfinv(x: tensor, /) -> tensor:
    return _inverse(x, 1 - f.size(x))


@f.real
def erfcinv(x: tensor, /) -> tensor:
    return _inverse(1 - x, f.least(x, 2 - x))


@f.real
def normcdfinv(x: tensor, /) -> tensor:
    return math.sqrt(2) * _inverse(2 * x - 1, 2 * f.least(x, 1 - x))


def _log_gamma_of_positive(x: tensor) -> Extended:
    """Stirling's series, after the recurrence has moved a small `x` up by `_SHIFT`."""
    small, product = x < _SHIFT, extend(x)
    for step in range(1, _SHIFT):
        product *= extend(x) + float(step)
    z = extend(x) + where(small, f.like(x, _SHIFT), 0)
    inverse, logarithm = f.div(1, z.high), z.log()
    series = inverse * f.polynomial(inverse * inverse, _STIRLING)
    total = (z + -0.5) * (logarithm + -1.0) + constants.STIRLING_CONSTANT + series
    return total + (-product.log()).where(small, 0.0)


def _log_gamma(x: tensor) -> Extended:
    """log |gamma(x)|, by reflection for a negative `x`."""
    size = f.size(x)
    direct = _log_gamma_of_positive(size)
    sine = Extended(f.size(_sinpi(convert(x, F64))), extend(x).low)
    reflected = -(direct + sine.log() + extend(size).log()) + constants.LOG_PI
    # So close to 0, the sine may be subnormal and only the pole matters.
    return reflected.where(x < -(2.0**-70), direct)


@f.real
def lgamma(x: tensor, /) -> tensor:
    between_zeros = (x - 1) * (x - 2) * f.polynomial(x - 1.5, constants.LGAMMA) + 0.0
    result = where(f.size(x - 1.5) < 0.75, between_zeros, _log_gamma(x).rounded())
    return where((f.size(x) == math.inf) | ((x < 0) & (f.trunc(x) == x)), math.inf, result)


@f.real
def tgamma(x: tensor, /) -> tensor:
    size = _log_gamma(x).exp()
    signed = where(f.trunc(x) == x, math.nan, f.times_sign(size, _sinpi(x)))
    return where(x < 0, signed, f.times_sign(size, x))
