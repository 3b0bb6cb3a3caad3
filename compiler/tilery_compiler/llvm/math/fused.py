"""`x * y + z` with one rounding, also on machines without the instruction."""

from __future__ import annotations

import math

from tilery_compiler.llvm.emitter import Reg
from tilery_compiler.llvm.floats import from_bits, lane_by_lane, magnitude, round_to_odd, to_bits

#: The exponent of the last place of a subnormal double.
_LOWEST_PLACE = -1074


def fma(x: Reg, y: Reg, z: Reg) -> Reg:
    e = x.emitter
    x, y, z = e.match(x, y, z)
    if e.features.fma:
        return e.intrinsic("llvm.fma", x, y, z)
    return unrounded_fma(x, y, z).to("fptrunc", "float") if x.bits == 32 else _fuse_doubles(x, y, z)


def unrounded_fma(x: Reg, y: Reg, z: Reg) -> Reg:
    """For floats, a double that rounds to any narrower type as the exact result would.

    As doubles the product is exact, and Knuth's two-sum gives what the addition loses.
    """
    x, y, z = (value.to("fpext", "double") for value in (x, y, z))
    product = x * y
    total = product + z
    share = total - product
    lost = (product - (total - share)) + (z - share)
    return round_to_odd(total, lost)


def _fuse_doubles(x: Reg, y: Reg, z: Reg) -> Reg:
    def is_ordinary(value: Reg) -> Reg:
        return value.ne(0.0) & (magnitude(value) < math.inf)

    e = x.emitter
    (fused,) = lane_by_lane(_fuse_as_integers, x, y, z, like=[x])
    fused = e.select(is_ordinary(z), fused, e.select(z.eq(0.0), x * y, z))
    return e.select(is_ordinary(x) & is_ordinary(y), fused, x * y + z)


def _fuse_as_integers(x: Reg, y: Reg, z: Reg) -> list[Reg]:
    """For finite doubles other than 0."""
    e = x.emitter
    (x_digits, x_place), (y_digits, y_place), (z_digits, z_place) = map(_unpack, (x, y, z))
    # Both terms end just below bit 126, which leaves room for a carry and a sign.
    product, product_place = (x_digits * y_digits) << 20, x_place + y_place - 20
    addend, addend_place = z_digits << 73, z_place - 73
    place = e.max(product_place, addend_place)
    total = _shift_to_odd(product, place - product_place)
    total += _shift_to_odd(addend, place - addend_place)
    size = _pack(e.select(total < 0, -total, total), place)
    return [e.select(total.eq(0), 0.0, e.select(total < 0, -size, size))]


def _unpack(x: Reg) -> tuple[Reg, Reg]:
    """A signed i128 of 53 significant bits, and the power of two that scales it to `x`."""
    e, bits = x.emitter, to_bits(magnitude(x))
    scale = e.max(bits.lshr(52) - 1, 0)
    digits = bits - (scale << 52)
    spare = _leading_zeros(digits) - 11
    digits = (digits << spare).to("zext", "i128")
    return e.select(x < 0.0, -digits, digits), scale + _LOWEST_PLACE - spare


def _pack(digits: Reg, place: Reg) -> Reg:
    """The double nearest to `digits * 2^place`, for a positive i128."""
    e, spare = digits.emitter, _leading_zeros(digits) - 1
    digits, place = digits << spare, place - spare.to("trunc", "i64")
    last_place = e.max(place + 127 - 53, _LOWEST_PLACE)
    guarded = _shift_to_odd(digits, last_place - place - 2).to("trunc", "i64")
    rounded = (guarded + 1 + (guarded.lshr(2) & 1)).lshr(2)
    # The leading digit carries into the exponent field, as does a rounding up.
    bits = (e.min(last_place - _LOWEST_PLACE, 2046) << 52) + rounded
    return from_bits(e.binary("llvm.umin", bits, 2047 << 52))


def _shift_to_odd(digits: Reg, count: Reg) -> Reg:
    """A right shift that sets the last bit if it drops any."""
    count = digits.emitter.min(count, 127).to("zext", "i128")
    kept = digits >> count
    return kept | (kept << count).ne(digits).to("zext", "i128")


def _leading_zeros(x: Reg) -> Reg:
    return x.emitter.intrinsic("llvm.ctlz", x, flag="i1 false")
