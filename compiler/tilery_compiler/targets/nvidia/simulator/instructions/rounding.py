"""Floats as the chip rounds them, on top of the IR's own arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from tilery_compiler.ir import numerics
from tilery_compiler.ir.numerics import bits_of, two_sum
from tilery_compiler.ir.types import DTYPES, F64, Array

#: The IR's type for each of NumPy's.
IR_TYPES = {dtype.numpy: dtype for dtype in DTYPES.values()}
_SMALLEST_F32 = 2.0**-126
float_facts: Callable[[np.dtype[Any]], Any] = ml_dtypes.finfo


def canonical(x: Array) -> Array:
    """Every NaN that arithmetic makes has all bits set but the sign. Those of f64 keep theirs."""
    if x.itemsize == 8 or not np.count_nonzero(is_nan := x != x):
        return x
    return np.where(is_nan, (1 << 8 * x.itemsize - 1) - 1, bits_of(x)).view(x.dtype)


def flushed(x: Array) -> Array:
    """With zeros of the same sign for subnormal numbers."""
    is_tiny = np.abs(x) < float_facts(x.dtype).smallest_normal
    return np.where(is_tiny, x * x.dtype.type(0), x)


def saturated(x: Array) -> Array:
    zero, one = x.dtype.type(0), x.dtype.type(1)
    return np.asarray(np.where(x > zero, np.minimum(x, one), zero))


def rounded(x: Array, dtype: np.dtype[Any], mode: str) -> Array:
    """`x` in a float type. A directed `mode` needs an `x` that compares exactly as an f64."""
    nearest = numerics.cast(x, IR_TYPES[x.dtype], IR_TYPES[dtype])
    if mode in ("", "rn"):
        return nearest
    exact, near = x.astype(F64.numpy), nearest.astype(F64.numpy)
    away = (exact > 0) & (mode == "rp") | (exact < 0) & (mode == "rm")
    # Floats of one sign are ordered as their bits are.
    step_out, step_in = np.abs(near) < np.abs(exact), np.abs(near) > np.abs(exact)
    bits = bits_of(nearest)
    return np.asarray(np.where(away, bits + step_out, bits - step_in)).view(dtype)


def multiply_add(a: Array, b: Array, c: Array) -> Array:
    """`a * b + c`, rounded once to nearest."""
    if a.itemsize == 2:
        return rounded(numerics.fused_multiply_add(a, b, c), a.dtype, "rn")
    total, is_unsure = (_quick_f32 if a.itemsize == 4 else _quick_f64)(a, b, c)
    if np.count_nonzero(is_unsure):
        total[is_unsure] = numerics.fused_multiply_add(a[is_unsure], b[is_unsure], c[is_unsure])
    return total


def _quick_f32(a: Array, b: Array, c: Array) -> tuple[Array, Array]:
    """Rounding twice is wrong only from the middle of two f32s, which is elsewhere if subnormal."""
    product = np.multiply(a, b, dtype=np.float64)
    wide = product + c
    total = wide.astype(np.float32)
    is_tie = wide.view(np.uint64) << 35 == 1 << 63
    if np.count_nonzero(is_tiny := np.abs(total) <= _SMALLEST_F32):
        is_tie |= is_tiny & (total != wide)
    if (ties := is_tie.nonzero()[0]).size:
        is_tie[ties] = two_sum(product[ties], c[ties].astype(np.float64))[1] != 0
    return total, is_tie


def _halves(x: Array) -> tuple[Array, Array]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _quick_f64(a: Array, b: Array, c: Array) -> tuple[Array, Array]:
    """Splits the product exactly, and rounds the small terms to odd. Marks the extremes."""
    (a1, a0), (b1, b0), product = _halves(a), _halves(b), a * b
    error = a0 * b0 - (((product - a1 * b1) - a0 * b1) - a1 * b0)
    head, tail = two_sum(c, product)
    total = head + numerics.sum_to_odd(tail, error)
    is_plain = (a == 0) | (b == 0) | ~np.isfinite(a) | ~np.isfinite(b) | np.isnan(c)
    is_safe = np.isfinite(total) & (np.abs(product) > 2.0**-900)
    return np.where(is_plain, product + c, total), ~(is_plain | is_safe)
