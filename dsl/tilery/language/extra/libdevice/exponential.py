"""Powers, logarithms and hyperbolic functions."""

from __future__ import annotations

import math

from tilery.language import math as core
from tilery.language.context import builtin
from tilery.language.extra.libdevice import constants
from tilery.language.extra.libdevice import floats as f
from tilery.language.extra.libdevice.extended import extend
from tilery.language.semantic import at_least_f32, convert, where
from tilery.language.values import Operand, is_number, tensor
from tilery_compiler.ir import ops
from tilery_compiler.ir.types import F64

#: Where exp is close to overflowing, though half of it may not.
_NEAR_OVERFLOW = {32: 88, 64: 709}
#: From here on, the 1 in sqrt(x^2 + 1) is lost.
_LARGE = 2.0**28


@builtin
def pow(x: Operand, y: Operand, /) -> tensor:
    """`x` to the power `y`, with C's rules for zeros, infinities and negative `x`."""
    base, exponent = f.operands("pow", x, y)
    if is_number(y) and y in range(1, 3 if base._element is F64 else 17):
        # The wider type absorbs the rounding of these few products.
        return convert((base if y == 2 else convert(base, F64)) ** int(y), base._element)
    # An integer exponent keeps all its digits.
    is_integer = isinstance(y, tensor) and y._element.kind != "float"
    exponent = convert(y if is_integer else exponent, F64)
    wide = at_least_f32(base)
    size = (extend(f.size(wide)).log() * exponent).exp()
    size = where((exponent == 0) | (wide == 1) | ((wide == -1) & (exponent == exponent)), 1, size)
    result = where(f.is_odd(exponent), f.times_sign(size, wide), size)
    undefined = (wide < 0) & (wide > -math.inf) & (f.trunc(exponent) != exponent)
    return convert(where(undefined, math.nan, result), base._element)


@f.real
def exp10(x: tensor, /) -> tensor:
    return (extend(x) * constants.LN10).exp()


@f.real
def log10(x: tensor, /) -> tensor:
    return (extend(x).log() * constants.LOG10_E).rounded()


@f.real
def cbrt(x: tensor, /) -> tensor:
    return f.times_sign((extend(f.size(x)).log() * constants.TWO_THIRDS * 0.5).exp(), x)


@f.real
def rcbrt(x: tensor, /) -> tensor:
    return f.times_sign((extend(f.size(x)).log() * constants.TWO_THIRDS * -0.5).exp(), x)


@f.real
def expm1(x: tensor, /) -> tensor:
    near_zero = where(x == 0, x, x + x * x * f.polynomial(x, constants.EXPM1))
    return where(f.size(x) < 0.75, near_zero, f.exp(x) - 1)


@f.real
def log1p(x: tensor, /) -> tensor:
    total = f.add(x, 1)
    lost = f.rough_div(x - (total - 1), total)
    # Close to 0 the two terms are of one size, and their errors would add up.
    is_tiny = f.size(x) < 2.0 ** -(f.fraction_bits(x) // 2 + 1)
    return where(is_tiny, x * (x * -0.5) + x, f.log(total) + where(lost == lost, lost, 0))


@f.real
def tanh(x: tensor, /) -> tensor:
    size = f.size(x)
    near_one = 1 - 2 * f.rough_div(1, core.exp(size + size) + 1)
    return f.times_sign(where(size < 0.625, f.odd_polynomial(size, constants.TANH), near_one), x)


def _half_sum(size: tensor, sign: int) -> tensor:
    """(exp(size) + sign exp(-size)) / 2."""
    huge = size > _NEAR_OVERFLOW[size._element.bits]
    power = f.exp(where(huge, size * 0.5, size))
    return where(huge, power * 0.5 * power, power * 0.5 + f.div(0.5 * sign, power))


@f.real
def sinh(x: tensor, /) -> tensor:
    size = f.size(x)
    near_zero = f.odd_polynomial(size, constants.SINH)
    return f.times_sign(where(size < 1, near_zero, _half_sum(size, -1)), x)


@f.real
def cosh(x: tensor, /) -> tensor:
    return _half_sum(f.size(x), 1)


def _log1p_or_double(moderate: tensor, size: tensor) -> tensor:
    """log1p(moderate), or log(2 size) where `size` is so large that they agree."""
    large = size > _LARGE
    logarithm = log1p(where(large, size - 1, moderate))
    return where(large, logarithm + math.log(2), logarithm)


@f.real
def asinh(x: tensor, /) -> tensor:
    size, square = f.size(x), x * x
    return f.times_sign(_log1p_or_double(size + f.div(square, 1 + f.sqrt(1 + square)), size), x)


@f.real
def acosh(x: tensor, /) -> tensor:
    above = where(x < 1, math.nan, x - 1)
    return _log1p_or_double(above + f.sqrt(above * above + 2 * above), x)


@f.real
def atanh(x: tensor, /) -> tensor:
    size = f.size(x)
    return f.times_sign(0.5 * log1p(f.div(size + size, 1 - size)), x)


fast_expf, fast_logf, fast_log2f = (
    f.from_op(f"fast_{kind}f", f.rough(kind)) for kind in (ops.EXP, ops.LOG, ops.LOG2)
)
fast_exp10f, fast_log10f, fast_powf, fast_tanhf = exp10, log10, pow, tanh
