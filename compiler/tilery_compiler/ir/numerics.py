"""The arithmetic of the IR on NumPy arrays, where NumPy's own differs or is undefined."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tilery_compiler.ir.types import BF16, BOOL, F8E4M3, F8E5M2, F32, F64, Array, DType

LARGEST_8_BIT = {F8E4M3: 448.0, F8E5M2: 57344.0}


def bits_of(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def cast(x: Array, source: DType, target: DType) -> Array:
    if target is BOOL:
        return np.asarray(x != 0)
    if not target.is_float:
        return (
            _saturate(x.astype(np.float64), target) if source.is_float else x.astype(target.numpy)
        )
    if not target.is_narrow_float:
        return x.astype(target.numpy)
    single = _round_to_odd(x, source)
    if target in LARGEST_8_BIT:
        largest = np.float32(LARGEST_8_BIT[target])
        keep = np.isinf(single) & (target is F8E5M2)
        single = np.where(keep, single, np.clip(single, -largest, largest))
    return np.asarray(single).astype(target.numpy)


def rounded(number: float, dtype: DType) -> float:
    """As `cast` to a float type. Compiling for bf16 thus spares the slow import of ml_dtypes."""
    if dtype is F64:
        return number
    with np.errstate(all="ignore"):
        if dtype is F32:
            return float(np.float32(number))
        if dtype is not BF16:
            return float(cast(np.array(number), F64, dtype))
        bits = int(bits_of(_round_to_odd(np.array(number), F64)))
    nearest = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
    return number if number != number else float(np.uint32(nearest).view(np.float32))


def _round_to_odd(x: Array, source: DType) -> Array:
    """`x` in f32, odd if inexact, so that a second rounding gives what a single one would."""
    if source.is_float and source is not F64:
        return x.astype(np.float32)
    if source.is_integer and source.bits == 64:
        # Even f64 is too short for these: let one bit stand for the low eleven.
        sticky = np.where(x & 0x7FF, x >> 11 | 1, x >> 11) << 11
        x = np.where(np.abs(x.astype(np.float64)) < 2**53, x, sticky)
    wide = x.astype(np.float64)
    single = wide.astype(np.float32)
    bits = single.view(np.uint32) - (np.abs(single) > np.abs(wide)).astype(np.uint32)
    inexact = (single != wide) & ~np.isnan(wide)
    return np.asarray(bits | inexact.astype(np.uint32)).view(np.float32)


def _saturate(x: Array, target: DType) -> Array:
    low, high = (target.numpy.type(limit) for limit in target.limits)
    inside = np.where((x > float(low)) & (x < float(high)), x, 0).astype(target.numpy)
    return np.where(x >= float(high), high, np.where(x <= float(low), low, inside))


def minimum(x: Array, y: Array) -> Array:
    """Unlike `np.fmin`, passes over a signalling NaN as it does a quiet one."""
    return np.where((x < y) | (y != y), x, y)


def maximum(x: Array, y: Array) -> Array:
    return np.where((x > y) | (y != y), x, y)


def remainder(x: Array, y: Array) -> Array:
    return np.where(y == 0, x, np.fmod(x, y))


def quotient(x: Array, y: Array) -> Array:
    return np.asarray((x - remainder(x, y)) // y)


def exactly(function: Callable[..., int]) -> Callable[..., Array]:
    """Applies `function(bits, *lanes)` to Python's unbounded integers, lane by lane."""

    def apply(*args: Array) -> Array:
        lanes = np.frompyfunc(function, 1 + len(args), 1)
        exact = lanes(8 * args[0].itemsize, *(arg.astype(object) for arg in args))
        return np.asarray(exact, dtype=args[0].dtype)

    return apply


def two_sum(x: Array, y: Array) -> tuple[Array, Array]:
    """The rounded sum, and exactly what rounding lost."""
    total = np.asarray(x + y)
    share = total - x
    return total, (x - (total - share)) + (y - share)


def sum_to_odd(x: Array, y: Array) -> Array:
    """Of f64s. It is odd if inexact, so that a second rounding gives what a single one would."""
    total, lost = two_sum(x, y)
    to_odd = np.isfinite(total) & (lost != 0) & (bits_of(total) % 2 == 0)
    return np.where(to_odd, np.nextafter(total, np.copysign(np.inf, lost)), total)


def fused_multiply_add(x: Array, y: Array, z: Array) -> Array:
    """`x * y + z` in f64, such that rounding it to the operands' type rounds once."""
    if x.dtype == np.float64:
        return np.asarray(np.frompyfunc(_exact_multiply_add, 3, 1)(x, y, z), dtype=np.float64)
    return sum_to_odd(x.astype(np.float64) * y, z.astype(np.float64))


def _exact_multiply_add(x: float, y: float, z: float) -> float:
    if not (np.isfinite(x) and np.isfinite(y)) or x == 0 or y == 0:
        return x * y + z
    if not np.isfinite(z):
        return z
    (a, b), (c, d), (e, f) = x.as_integer_ratio(), y.as_integer_ratio(), z.as_integer_ratio()
    numerator = a * c * f + e * b * d
    try:
        return numerator / (b * d * f)
    except OverflowError:
        return np.inf if numerator > 0 else -np.inf
