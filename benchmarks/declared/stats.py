"""Statistics. Peers may use the usual identities, such as distances by a matrix product."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, rand, randint, randn
from torch.nn import functional

from benchmarks.declared.row import Row, f32, prange
from tilery_compiler.ir.types import Array


def _column_moments(x: Array) -> tuple[Array, Array]:
    """One pass, in float64 so that the squares do not cancel."""
    sums, squares = np.zeros((8, x.shape[1])), np.zeros((8, x.shape[1]))
    for part in prange(8):
        for i in range(part * len(x) // 8, (part + 1) * len(x) // 8):
            line = x[i]
            for j in range(len(line)):
                value = np.float64(line[j])
                sums[part, j] += value
                squares[part, j] += value * value
    means = sums.sum(0) / len(x)
    return means.astype(f32), (squares.sum(0) / len(x) - means * means).astype(f32)


COLUMN_MOMENTS = Row(
    "column_moments",
    (20_000, 500),
    (37, 19),
    lambda n, d: (randn(n, d) + randn(d),),
    # `var_mean` is several times slower along columns.
    lambda x: (means := x.mean(0), (x - means).square_().mean(0)),
    lambda x: (x.mean(0), x.var(0)),
    _column_moments,
)


def _numpy_distances(a: Array, b: Array) -> Any:
    squares = -2 * a @ b.T
    squares += (a * a).sum(1)[:, None]
    squares += (b * b).sum(1)
    return np.sqrt(np.maximum(squares, 0, out=squares), out=squares)


def _distances(a: Array, b: Array) -> Array:
    result, across = np.empty((len(a), len(b)), f32), b.T.copy()
    for i in prange(len(a)):
        line = result[i]
        line[:] = 0
        for d in range(len(across)):
            own = a[i, d]
            for j in range(len(b)):
                line[j] += (own - across[d, j]) * (own - across[d, j])
        for j in range(len(b)):
            line[j] = math.sqrt(line[j])
    return result


DISTANCES = Row(
    "distances",
    (2000, 2000, 32),
    (13, 19, 7),
    lambda m, n, d: (randn(m, d), randn(n, d)),
    torch.cdist,
    _numpy_distances,
    _distances,
)


def _kmeans_assign(points: Array, centres: Array) -> Array:
    """Transposes a block of points, so that vectors run along it."""
    labels = np.empty(len(points), np.int32)
    for block in prange((len(points) + 255) // 256):
        across = points[block * 256 : block * 256 + 256].T.copy()
        found, count = labels[block * 256 : block * 256 + 256], across.shape[1]
        least, squares = np.full(count, 3e38, f32), np.empty(count, f32)
        for k in range(len(centres)):
            squares[:] = 0
            for d in range(len(across)):
                own = centres[k, d]
                for i in range(count):
                    squares[i] += (across[d, i] - own) * (across[d, i] - own)
            for i in range(count):
                found[i] = np.int32(k) if squares[i] < least[i] else found[i]
                least[i] = min(least[i], squares[i])
    return labels


KMEANS_ASSIGN = Row(
    "kmeans_assign",
    (100_000, 64, 16),
    (37, 5, 7),
    lambda n, k, d: (randn(n, d), randn(k, d)),
    lambda points, c: torch.addmm((c * c).sum(1), points, c.T, alpha=-2).min(1).indices,
    lambda points, c: ((c * c).sum(1) + points @ (-2 * c.T)).argmin(1),
    _kmeans_assign,
    outliers=1e-4,
)


def _fusable_density(x: Tensor, samples: Tensor, width: float) -> Tensor:
    terms = (x[:, None] - samples).square_().mul_(-0.5 / width**2).exp_()
    return terms.mean(1) / (width * math.sqrt(2 * math.pi))


def _kernel_density(x: Array, samples: Array, width: float) -> Array:
    density, scale = np.empty_like(x), f32(-0.5 / width**2)
    for i in prange(len(x)):
        total = f32(0)
        for j in range(len(samples)):
            total += math.exp(scale * (x[i] - samples[j]) * (x[i] - samples[j]))
        density[i] = total / (len(samples) * width * math.sqrt(2 * math.pi))
    return density


KERNEL_DENSITY = Row(
    "kernel_density",
    (2000, 10_000),
    (13, 37),
    # So wide that next to no term is subnormal, which would slow some contenders and not others.
    lambda m, n: (torch.linspace(-3, 3, m), randn(n), 0.5),
    lambda x, *rest: torch.cat([_fusable_density(part, *rest) for part in x.split(40)]),
    numba=_kernel_density,
    compiled=_fusable_density,
)


def _dot_product(x: Array, y: Array) -> Any:
    total = f32(0)
    for i in prange(len(x)):
        total += x[i] * y[i]
    return total


DOT_PRODUCT = Row(
    "dot_product",
    (2**23,),
    (137,),
    lambda n: (rand(n), rand(n)),
    torch.dot,
    np.dot,
    _dot_product,
    tolerance=2e-4,
)


def _numpy_rolling_mean(x: Array, window: int) -> Any:
    sums = np.zeros((len(x), x.shape[1] + 1), f32)
    x.cumsum(1, out=sums[:, 1:])
    return (sums[:, window:] - sums[:, :-window]) / window


def _torch_rolling_mean(x: Tensor, window: int) -> Tensor:
    sums = functional.pad(x, [1, 0]).cumsum_(1)
    return (sums[:, window:] - sums[:, :-window]).div_(window)


def _rolling_mean(x: Array, window: int) -> Array:
    y, scale = np.empty((len(x), x.shape[1] - window + 1), f32), f32(1 / window)
    for s in prange(len(x)):
        entering, total = x[s, window:], f32(0)
        for t in range(window):
            total += x[s, t]
        y[s, 0] = total * scale
        for t in range(len(entering)):
            total += entering[t] - x[s, t]
            y[s, t + 1] = total * scale
    return y


ROLLING_MEAN = Row(
    "rolling_mean",
    (1000, 4000, 30),
    (3, 37, 6),
    lambda s, n, window: (randn(s, n), window),
    _torch_rolling_mean,
    _numpy_rolling_mean,
    _rolling_mean,
    compiled=lambda x, window: x.unfold(1, window, 1).mean(2),
)


def _covariance(x: Any) -> Any:
    """NumPy sees that the product is symmetric, and computes half of it."""
    centred = x - x.mean(0)
    return centred.T @ centred / (len(x) - 1)


COVARIANCE = Row(
    "covariance",
    (10_000, 256),
    (37, 7),
    lambda n, d: (randn(n, d) + randn(d),),
    _covariance,
    _covariance,
    reference=lambda x: torch.cov(x.T),
)


def _drawdown(price: Array) -> Array:
    y = np.empty(len(price), f32)
    for s in prange(len(price)):
        peak, least = price[s, 0], f32(1)
        for t in range(price.shape[1]):
            peak = max(peak, price[s, t])
            least = min(least, price[s, t] / peak)
        y[s] = 1 - least
    return y


DRAWDOWN = Row(
    "drawdown",
    (2000, 2500),
    (3, 37),
    lambda s, n: ((randn(s, n) / 50).cumsum(1).exp(),),
    lambda price: 1 - (price / price.cummax(1).values).amin(1),
    lambda price: 1 - (price / np.maximum.accumulate(price, 1)).min(1),
    _drawdown,
    is_derivable=False,
)


def _numpy_mahalanobis(x: Array, centre: Array, precision: Array) -> Any:
    return np.einsum("ni,ni->n", (d := x - centre) @ precision.T, d)


MAHALANOBIS = Row(
    "mahalanobis",
    (100_000, 48),
    (9, 5),
    lambda n, d: (randn(n, d), randn(d), randn(d, d)),
    lambda x, centre, precision: ((x - centre) @ precision.T * (x - centre)).sum(1),
    _numpy_mahalanobis,
)


def _torch_smooth(at: Tensor, x: Tensor, y: Tensor) -> Tensor:
    weight = (1 + 100 * (at[:, None] - x) ** 2).reciprocal()
    return (weight * y).sum(1) / weight.sum(1)


def _smooth(at: Array, x: Array, y: Array) -> Array:
    fitted = np.empty_like(at)
    for m in prange(len(at)):
        total = weights = f32(0)
        for n in range(len(x)):
            weight = f32(1) / (f32(1) + f32(100) * (at[m] - x[n]) * (at[m] - x[n]))
            total, weights = total + weight * y[n], weights + weight
        fitted[m] = total / weights
    return fitted


SMOOTH = Row(
    "smooth",
    (2000, 10_000),
    (5, 37),
    lambda m, n: (rand(m), rand(n), rand(n)),
    _torch_smooth,
    numba=_smooth,
)


def _torch_correlate(x: Tensor, target: Tensor) -> Tensor:
    p, q = x - x.mean(0), target - target.mean()
    return q @ p * (p.square().sum(0) * (q @ q)).rsqrt()


def _correlate(x: Array, target: Array) -> Array:
    (count, width), parts, q = x.shape, 16, target - target.mean()
    sums = np.zeros((3, parts, width), f32)
    for part in prange(parts):
        totals = sums[0, part]
        for n in range(part * count // parts, (part + 1) * count // parts):
            for d in range(width):
                totals[d] += x[n, d]
    centre = sums[0].sum(0) / f32(count)
    for part in prange(parts):
        both, squares = sums[1, part], sums[2, part]
        for n in range(part * count // parts, (part + 1) * count // parts):
            for d in range(width):
                p = x[n, d] - centre[d]
                both[d] += p * q[n]
                squares[d] += p * p
    r: Array = sums[1].sum(0) / np.sqrt(sums[2].sum(0) * (q * q).sum())
    return r


def _related(n: int, d: int) -> tuple[Tensor, Tensor]:
    target = randn(n)
    return randn(n, d) + target[:, None] * randn(d), target


CORRELATE = Row("correlate", (40_000, 200), (37, 5), _related, _torch_correlate, numba=_correlate)


def _torch_ranks(x: Tensor) -> Tensor:
    ordered = x.sort(1).values
    below, through = (torch.searchsorted(ordered, x, right=right) for right in (False, True))
    return (below + through + 1).to(x.dtype) / 2


def _ranks(x: Array) -> Array:
    rank = np.empty_like(x)
    for m in prange(len(x)):
        for i in range(x.shape[1]):
            total, own = f32(0.5), x[m, i]
            for j in range(x.shape[1]):
                total += f32(1) if x[m, j] < own else f32(0.5) if x[m, j] == own else f32(0)
            rank[m, i] = total
    return rank


RANKS = Row(
    "ranks",
    (2000, 200),
    (3, 21),
    lambda m, n: (randint(n, (m, n)).float(),),
    _torch_ranks,
    numba=_ranks,
    is_derivable=False,
)


def _torch_welch(x: Tensor, treated: Tensor) -> Tensor:
    groups = torch.stack([treated, ~treated], 1).to(x.dtype)
    counts = groups.sum(0)
    means = x @ groups / counts
    squares = (x - torch.where(treated, means[:, :1], means[:, 1:])).square() @ groups
    return (means[:, 0] - means[:, 1]) * (squares / (counts * (counts - 1))).sum(1).rsqrt()


def _welch(x: Array, treated: Array) -> Array:
    t, chosen = np.empty(len(x), f32), treated.astype(f32)
    count = chosen.sum()
    rest = f32(len(chosen)) - count
    for g in prange(len(x)):
        one = total = first = both = f32(0)
        for n in range(len(chosen)):
            one, total = one + chosen[n] * x[g, n], total + x[g, n]
        one, other = one / count, (total - one) / rest
        for n in range(len(chosen)):
            gap = x[g, n] - other - chosen[n] * (one - other)
            first, both = first + chosen[n] * gap * gap, both + gap * gap
        spread = first / (count * (count - 1)) + (both - first) / (rest * (rest - 1))
        t[g] = (one - other) / np.sqrt(spread)
    return t


WELCH = Row(
    "welch",
    (20_000, 300),
    (5, 37),
    lambda g, n: (randn(g, n), torch.randperm(n) % 3 == 0),
    _torch_welch,
    numba=_welch,
)
