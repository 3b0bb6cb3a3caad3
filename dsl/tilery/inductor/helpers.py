"""What Inductor's kernels call as `triton_helpers`, with the names and arguments that they use.

These are compiled, not run. A kernel that calls one which is missing falls back to PyTorch.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import tilery.language as tl
from tilery.compat.kernels import jit
from tilery.language.extra import libdevice

Tile: TypeAlias = Any
#: A mean, the sum of the squares about it, and the number of terms.
Moments: TypeAlias = tuple[Tile, Tile, Tile]


@jit
def promote_to_tensor(x: Tile) -> Tile:
    return x + tl.zeros([1], tl.int1)


@jit
def device_assert_then(holds: Tile, message: str, result: Tile) -> Tile:
    tl.device_assert(holds, message)
    return result


@jit
def remainder_integer(a: Tile, b: Tile) -> Tile:
    """With the sign of `b`."""
    rest = a % b
    return tl.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@jit
def div_floor_integer(a: Tile, b: Tile) -> Tile:
    rest = a % b
    return a // b - ((rest != 0) & ((rest < 0) != (b < 0)))


@jit
def randint64(seed: Tile, offset: Tile, low: Tile, high: Tile) -> Tile:
    first, second, _, _ = tl.randint4x(seed, offset)
    bits = first.to(tl.uint32).to(tl.uint64) << 32 | second.to(tl.uint32).to(tl.uint64)
    return low + (bits % tl.cast(high - low, tl.uint64)).to(tl.int64)


@jit
def frexp(x: Tile) -> tuple[Tile, Tile]:
    exponent = tl.where((x != 0) & (x - x == 0), libdevice.ilogb(x) + 1, 0)
    return libdevice.ldexp(x, -exponent), exponent


# PyTorch's extremes are NaN if any operand is.


@jit
def maximum(a: Tile, b: Tile) -> Tile:
    return tl.where((a > b) | (a != a), a, b)


@jit
def minimum(a: Tile, b: Tile) -> Tile:
    return tl.where((a < b) | (a != a), a, b)


@jit
def any(x: Tile, axis: int) -> Tile:
    return tl.reduce_or(x, axis)


@jit
def _or_nan(extreme: Tile, x: Tile, axis: int) -> Tile:
    if x.dtype.is_floating():
        return tl.where(any(x != x, axis), float("nan"), extreme).to(x.dtype)
    return extreme.to(x.dtype)


@jit
def max2(x: Tile, axis: int) -> Tile:
    return _or_nan(tl.max(x, axis), x, axis)


@jit
def min2(x: Tile, axis: int) -> Tile:
    return _or_nan(tl.min(x, axis), x, axis)


@jit
def _better(wins: Tile, a: Tile, a_at: Tile, b: Tile, b_at: Tile) -> tuple[Tile, Tile]:
    """NaN beats any number, and of equals the first wins."""
    is_tied = (a == b) | ((a != a) & (b != b))
    takes_a = tl.where(is_tied, a_at < b_at, wins | (a != a))
    return tl.where(takes_a, a, b), tl.where(takes_a, a_at, b_at)


@jit
def maximum_with_index(a: Tile, a_at: Tile, b: Tile, b_at: Tile) -> Any:
    return _better(a > b, a, a_at, b, b_at)


@jit
def minimum_with_index(a: Tile, a_at: Tile, b: Tile, b_at: Tile) -> Any:
    return _better(a < b, a, a_at, b, b_at)


@jit
def _first_of(extreme: Tile, x: Tile, at: Tile, axis: int) -> tuple[Tile, Tile]:
    """Two plain reductions are quicker than one of pairs."""
    is_it = (x == tl.expand_dims(extreme, axis)) | (x != x)
    return extreme, tl.min(tl.where(is_it, at, at.dtype.get_int_max_value()), axis)


@jit
def max_with_index(x: Tile, at: Tile, axis: int) -> Any:
    return _first_of(max2(x, axis), x, at, axis)


@jit
def min_with_index(x: Tile, at: Tile, axis: int) -> Any:
    return _first_of(min2(x, axis), x, at, axis)


@jit
def _times(a: Tile, b: Tile) -> Tile:
    return a * b


@jit
def prod(x: Tile, axis: int) -> Tile:
    return tl.reduce(x, axis, _times)


@jit
def select_one(x: Tile, mask: Tile, dim: int, keep_dims: bool = False) -> Tile:
    """The one lane along `dim` where `mask` is true."""
    return tl.sum(tl.where(mask, x, tl.zeros_like(x)), dim, keep_dims=keep_dims).to(x.dtype)


@jit
def welford_reduce(x: Tile, mean: Tile, squares: Tile, count: Tile, is_first: Tile) -> Moments:
    """Adds one term to moments, which start as zeros."""
    moved = mean + (x - mean) / (count + 1)
    return moved, squares + (x - mean) * (x - moved), count + 1


@jit
def welford_combine(
    mean: Tile, squares: Tile, count: Tile, other: Tile, other_squares: Tile, other_count: Tile
) -> Moments:
    total, gap = count + other_count, other - mean
    step = gap * (other_count / tl.maximum(total, 1))
    return mean + step, squares + other_squares + step * count * gap, total


@jit
def welford(means: Tile, squares: Tile, counts: Tile, axis: int) -> Moments:
    total = tl.sum(counts, axis, keep_dims=True)
    mean = tl.sum(means * (counts / tl.maximum(total, 1)), axis)
    gaps = means - tl.expand_dims(mean, axis)
    return mean, tl.sum(squares + counts * gaps * gaps, axis), tl.sum(counts, axis)
