"""The bits of `float` and `double` values, and other pieces that math and conversions share."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilery_compiler.llvm.emitter import Reg

#: The stored bits of the significand, and the exponent's bias, by the float's width.
FRACTION_BITS = {32: 23, 64: 52}
BIAS = {32: 127, 64: 1023}


def to_bits(x: Reg) -> Reg:
    return x.to("bitcast", f"i{x.bits}")


def from_bits(bits: Reg) -> Reg:
    return bits.to("bitcast", "float" if bits.bits == 32 else "double")


def magnitude(x: Reg) -> Reg:
    return x.emitter.intrinsic("llvm.fabs", x)


def with_sign(x: Reg, sign: Reg) -> Reg:
    return x.emitter.intrinsic("llvm.copysign", x, sign)


def at_most(x: Reg, limit: float) -> Reg:
    """Keeps NaN."""
    return x.emitter.select(x > limit, limit, x)


def at_least(x: Reg, limit: float) -> Reg:
    """Keeps NaN."""
    return x.emitter.select(x < limit, limit, x)


def polynomial(x: Reg, coefficients: Sequence[float]) -> Reg:
    """Horner's rule. The constant term comes first."""
    total = x.emitter.const(coefficients[-1], x.element)
    for coefficient in reversed(coefficients[:-1]):
        total = x.emitter.multiply_add(total, x, coefficient)
    return total


def round_to_odd(nearest: Reg, error: Reg) -> Reg:
    """Of the two floats around `nearest + error`, the odd one, unless `error` is 0 or NaN.

    Rounding that to a type with at least two bits less gives what rounding the exact value would.
    """
    bits, inexact = to_bits(nearest), magnitude(error) > 0.0
    went_up = inexact & ((bits < 0) ^ (to_bits(error) < 0))
    return from_bits((bits - went_up.to("zext", bits.element)) | inexact.to("zext", bits.element))


def lane_by_lane(
    function: Callable[..., Sequence[Reg]], *args: Reg, like: Sequence[Reg]
) -> list[Reg]:
    """Runs a function of scalars in a loop, so that long and rare code is written only once.

    Its results have the types of `like`.
    """
    e = args[0].emitter
    if not args[0].lanes:
        return list(function(*args))
    return e.lane_by_lane(lambda lane: function(*(e.lane(arg, lane) for arg in args)), like)
