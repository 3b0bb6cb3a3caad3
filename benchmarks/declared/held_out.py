"""Kernels from all fields that were written after the scheduler's rules."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, rand, randint, randn
from torch.nn import functional

from benchmarks.declared.row import Row, f32, prange
from tilery_compiler.ir.types import Array


def _torch_response_norm(x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    energy = x.square().sum((1, 2), keepdim=True).sqrt()
    return torch.addcmul(bias, x, gain * energy / (energy.mean(3, keepdim=True) + 1e-6) + 1)


def _response_norm(x: Array, gain: Array, bias: Array) -> Array:
    rows = x.reshape(len(x), -1, len(gain))
    y = np.empty_like(rows)
    for b in prange(len(x)):
        scale = np.zeros(len(gain), f32)
        for p in range(rows.shape[1]):
            for c in range(len(gain)):
                scale[c] += rows[b, p, c] * rows[b, p, c]
        scale = np.sqrt(scale)
        scale = gain * scale / f32(scale.mean() + 1e-6) + f32(1)
        for p in range(rows.shape[1]):
            for c in range(len(gain)):
                y[b, p, c] = rows[b, p, c] * scale[c] + bias[c]
    return y.reshape(x.shape)


RESPONSE_NORM = Row(
    "response_norm",
    (16, 28, 28, 384),
    (2, 3, 5, 7),
    lambda b, h, w, c: (randn(b, h, w, c), randn(c), randn(c)),
    _torch_response_norm,
    numba=_response_norm,
)


def _torch_attention_pool(x: Tensor, query: Tensor) -> Tensor:
    return ((x @ query / math.sqrt(len(query))).softmax(1)[:, None] @ x)[:, 0]


ATTENTION_POOL = Row(
    "attention_pool",
    (32, 512, 384),
    (2, 9, 5),
    lambda b, length, d: (randn(b, length, d), randn(d)),
    _torch_attention_pool,
)


def _torch_unsharp(image: Tensor, amount: float) -> Tensor:
    padded = functional.pad(image[None], [3] * 4, "replicate")[0]
    rows = reduce(torch.add, (padded[:, k : k + image.shape[1]] for k in range(7)))
    total = reduce(torch.add, (rows[k : k + len(image)] for k in range(7)))
    return image + amount * (image - total / 49)


def _unsharp(image: Array, amount: float) -> Array:
    (height, width), result = image.shape, np.empty_like(image)
    keep, take = f32(1 + amount), f32(amount / 49)
    for y in prange(height):
        sums = np.zeros(width + 6, f32)
        inner = sums[3:]
        for dy in range(-3, 4):
            row = image[min(max(y + dy, 0), height - 1)]
            for x in range(width):
                inner[x] += row[x]
        sums[:3], sums[-3:] = sums[3], sums[-4]
        for x in range(width):
            total = f32(0)
            for dx in range(7):
                total += sums[x + dx]
            result[y, x] = keep * image[y, x] - take * total
    return result


UNSHARP = Row(
    "unsharp", (2048, 2560), (9, 21), lambda h, w: (rand(h, w), 0.7), _torch_unsharp, numba=_unsharp
)


def _torch_chroma(image: Tensor) -> Tensor:
    red, green, blue = image.unbind(2)
    plane = 0.5 * blue - 0.169 * red - 0.331 * green
    return (128 + functional.avg_pool2d(plane[None], 2)[0]).byte()


def _chroma(image: Array) -> Array:
    result = np.empty((image.shape[0] // 2, image.shape[1] // 2), np.uint8)
    for y in prange(len(result)):
        a, b = image[2 * y].ravel(), image[2 * y + 1].ravel()
        for x in range(result.shape[1]):
            at = 6 * x
            red = f32(a[at]) + f32(a[at + 3]) + f32(b[at]) + f32(b[at + 3])
            green = f32(a[at + 1]) + f32(a[at + 4]) + f32(b[at + 1]) + f32(b[at + 4])
            blue = f32(a[at + 2]) + f32(a[at + 5]) + f32(b[at + 2]) + f32(b[at + 5])
            mixed = f32(0.5) * blue - f32(0.169) * red - f32(0.331) * green
            result[y, x] = np.uint8(f32(128) + f32(0.25) * mixed)
    return result


CHROMA = Row(
    "chroma",
    (2160, 3840),
    (7, 22),
    lambda h, w: (randint(256, (h, w, 3), dtype=torch.uint8),),
    _torch_chroma,
    numba=_chroma,
)


def _torch_wave(now: Tensor, before: Tensor, speed: Tensor) -> Tensor:
    (height, width), padded = now.shape, functional.pad(now, [2] * 4)

    def ring(r: int) -> Any:
        corners = (2 - r, 2), (2 + r, 2), (2, 2 - r), (2, 2 + r)
        return sum(padded[y : y + height, x : x + width] for y, x in corners)

    return 2 * now - before + speed**2 * ((16 * ring(1) - ring(2)) / 12 - 5 * now)  # type: ignore[no-any-return]


def _wave(now: Array, before: Array, speed: Array) -> Array:
    (height, width), after = now.shape, np.empty_like(now)
    outside = np.zeros(width, f32)
    for row in prange(height):
        y, mid = np.int64(row), np.zeros(width + 4, f32)
        mid[2:-2] = now[y]
        a, b = now[y - 2] if y > 1 else outside, now[y - 1] if y > 0 else outside
        c = now[y + 1] if y + 1 < height else outside
        d = now[y + 2] if y + 2 < height else outside
        for x in range(width):
            near, far = b[x] + c[x] + mid[x + 1] + mid[x + 3], a[x] + d[x] + mid[x] + mid[x + 4]
            change = (f32(16) * near - far) * f32(1 / 12) - f32(5) * mid[x + 2]
            after[y, x] = f32(2) * mid[x + 2] - before[y, x] + speed[y, x] * speed[y, x] * change
    return after


WAVE = Row(
    "wave",
    (2000, 2000),
    (9, 21),
    lambda h, w: (randn(h, w), randn(h, w), rand(h, w)),
    _torch_wave,
    numba=_wave,
)


def _torch_coulomb(atoms: Tensor, charge: Tensor, side: int) -> Tensor:
    at = torch.arange(side, dtype=atoms.dtype)[:, None] / side
    across, down = (at - atoms[:, 0]) ** 2, (at - atoms[:, 1]) ** 2 + atoms[:, 2] ** 2
    return (charge * (down[:, None] + across).rsqrt()).sum(2)


def _coulomb(atoms: Array, charge: Array, side: int) -> Array:
    potential, at = np.zeros((side, side), f32), (np.arange(side) / side).astype(f32)
    for i in prange(side):
        for n in range(len(atoms)):
            x, y, z, q = atoms[n, 0], at[i] - atoms[n, 1], atoms[n, 2], charge[n]
            for j in range(side):
                potential[i, j] += q / math.sqrt((at[j] - x) * (at[j] - x) + y * y + z * z)
    return potential


COULOMB = Row(
    "coulomb",
    (500, 256),
    (7, 5),
    lambda n, side: (rand(n, 3) + torch.tensor([0, 0, 0.1]), rand(n), side),
    _torch_coulomb,
    numba=_coulomb,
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


def _torch_page_rank(links: Tensor, rank: Tensor, degree: Tensor) -> Tensor:
    shares = (rank / degree).index_select(0, links.view(-1)).view(links.shape)
    return 0.15 / len(rank) + 0.85 * shares.sum(1)


def _page_rank(links: Array, rank: Array, degree: Array) -> Array:
    shares, y = rank / degree, np.empty_like(rank)
    for n in prange(len(rank)):
        total = f32(0)
        for k in range(links.shape[1]):
            total += shares[np.uint32(links[n, k])]
        y[n] = f32(0.15 / len(rank)) + f32(0.85) * total
    return y


PAGE_RANK = Row(
    "page_rank",
    (200_000, 20),
    (11, 3),
    lambda n, k: (randint(n, (n, k), dtype=torch.int32), rand(n), 1 + rand(n)),
    _torch_page_rank,
    numba=_page_rank,
)


def _segments(m: int, d: int) -> tuple[Tensor, Tensor]:
    starts = functional.pad(randint(1, 24, (m,)).cumsum(0), (1, 0)).int()
    return starts, randn(int(starts[-1]), d)


def _segment_max(starts: Array, x: Array) -> Array:
    y = np.empty((len(starts) - 1, x.shape[1]), f32)
    for r in prange(len(y)):
        best = y[r]
        best[:] = x[starts[r]]
        for j in range(starts[r] + 1, starts[r + 1]):
            row = x[j]
            for d in range(len(row)):
                best[d] = max(best[d], row[d])
    return y


SEGMENT_MAX = Row(
    "segment_max",
    (20_000, 32),
    (5, 3),
    _segments,
    lambda starts, x: torch.segment_reduce(x, "max", offsets=starts),
    numba=_segment_max,
    compiled=False,
)
