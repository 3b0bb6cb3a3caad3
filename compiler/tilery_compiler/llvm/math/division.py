"""Correctly rounded quotients by one divisor, from its reciprocal.

With `r = 1 / y` and `q = x * r`, the fused `q - (q * y - x) * r` rounds as `x / y` does
(Brisebarre, Muller and Raina, 2004). Where a step overflows or underflows, they are divided out.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_, truediv

from tilery_compiler.llvm.emitter import Reg, StackVariable
from tilery_compiler.llvm.floats import BIAS, FRACTION_BITS, magnitude


def divide_all(
    dividends: Sequence[Reg],
    y: Reg,
    *,
    divide: Callable[[Reg, Reg], Reg] = truediv,
    quick_zeros: bool = False,
) -> list[Reg]:
    """For a scalar `y`, on a machine with fused multiply-adds. `divide` rounds correctly.

    `quick_zeros` spends a comparison a lane so that zeros are not divided out.
    """
    e, tiny = y.emitter, 2.0 ** (2 - BIAS[y.bits])
    r = divide(e.const(1, y.element), y)
    # From `least` on, a quotient is normal, and its dividend is large enough for an exact residual.
    least = magnitude(r) * (tiny * 2.0 ** (FRACTION_BITS[y.bits] + 2)) + tiny
    is_ordinary = (magnitude(r) >= tiny) & (magnitude(y) >= tiny)
    least = e.select(is_ordinary, least, math.nan)
    # A zero keeps its sign only if the divisor is positive.
    zero = e.select(is_ordinary & (y > 0.0), e.const(0, y.element), math.nan)

    quotients, failures = [], []
    for x in dividends:
        q = x * r
        q = e.multiply_add(-e.multiply_add(q, y, -x), r, q)
        quotients.append(StackVariable(e, q))
        # An overflow has left a NaN.
        failed = e.binary("fcmp ult", magnitude(q), least)
        failures.append(failed & x.ne(zero) if quick_zeros else failed)
    with e.when(e.any(reduce(or_, failures)), rarely=True):
        for x, quotient in zip(dividends, quotients, strict=True):
            quotient.set(divide(x, y))
    return [quotient.get() for quotient in quotients]
