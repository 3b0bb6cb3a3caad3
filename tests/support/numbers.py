"""Awkward values of each element type, and ways to compare floats."""

import ml_dtypes
import numpy as np


def edge_values(dtype):
    """A few dozen values at and beside the limits of the IR type `dtype`."""
    if dtype.kind == "bool":
        return np.array([False, True])
    if dtype.is_integer:
        low, high = dtype.limits
        sizes = (
            0,
            1,
            2,
            3,
            7,
            dtype.bits - 1,
            dtype.bits,
            dtype.bits + 1,
            high // 2,
            high - 1,
            high,
        )
        values = {dtype.wrap(sign * size) for size in sizes for sign in (1, -1)} | {low}
        return np.array(sorted(values), dtype.numpy)
    info = ml_dtypes.finfo(dtype.numpy)
    limits = map(float, (info.smallest_subnormal, info.smallest_normal, info.eps, info.max))
    sizes = np.array(
        [0, 0.3, 0.5, 1, 1 + float(info.eps), 1.5, 2.5, 3, 100, *limits, np.inf, np.nan]
    )
    with np.errstate(all="ignore"):
        return np.concatenate([sizes, -sizes]).astype(dtype.numpy)


def random_bits(rng, dtype, count):
    """Values of the IR type `dtype` with every bit pattern as likely as any other."""
    if dtype.kind == "bool":
        return rng.random(count) < 0.5
    return rng.integers(0, 256, count * dtype.size, np.uint8).view(dtype.numpy)


def with_neighbours(values, reach=1):
    """`values` and those within `reach` bit patterns of them."""
    bits = values.view(f"i{values.itemsize}")
    return np.concatenate([bits + step for step in range(-reach, reach + 1)]).view(values.dtype)


def assert_same_bits(actual, expected, *inputs):
    """Zeros must agree in sign, but any NaN stands for any other."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    bits = f"u{actual.itemsize}"
    with np.errstate(invalid="ignore"):
        both_nan = (actual != actual) & (expected != expected)
    wrong = (actual.view(bits) != expected.view(bits)) & ~both_nan
    shown = [array[wrong][:4] for array in (actual, expected, *inputs)]
    assert not wrong.any(), "got {}, not {}, for {}".format(*shown[:2], shown[2:])


def ulp_errors(actual, exact, rest=0.0):
    """How far `actual` is from the f64 sum `exact + rest`, in last places of its own type.

    It is infinite for a wrong NaN, infinity or sign of zero.
    """
    info = np.finfo(actual.dtype)
    with np.errstate(all="ignore"):
        nearest = exact.astype(actual.dtype)
        size = np.maximum(np.abs(exact), float(info.smallest_normal))
        place = np.ldexp(1.0, np.frexp(size)[1] - 1 - info.nmant)
        errors = np.abs((actual - exact) / place - rest / place)
    same = (actual == nearest) & (np.signbit(actual) == np.signbit(nearest))
    same |= np.isnan(actual) & np.isnan(nearest)
    ordinary = np.isfinite(nearest) & np.isfinite(actual) & ((nearest != 0) | (actual != 0))
    return np.where(ordinary, errors, np.where(same, 0.0, np.inf))


def exact_values(function, *args):
    """An mpmath `function` on arrays, as the nearest f64 values and what they lack."""
    import mpmath

    with mpmath.workprec(100):
        exact = [
            function(*map(mpmath.mpf, lane))
            for lane in zip(*(a.tolist() for a in args), strict=True)
        ]
        nearest = [float(value) for value in exact]
        rest = [float(value - near) for value, near in zip(exact, nearest, strict=True)]
    return np.array(nearest), np.array(rest)
