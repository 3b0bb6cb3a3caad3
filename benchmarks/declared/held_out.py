"""Kernels from all fields that were written after the scheduler's rules."""

from __future__ import annotations

import math
from functools import reduce

import numpy as np
import torch
from torch import Tensor, rand, randint, randn
from torch.nn import functional

from benchmarks.declared.row import Row, f32, get_num_threads, prange
from tilery_compiler.ir.types import Array


def _torch_gated_norm(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x * functional.silu(gate), x.shape[2:], eps=1e-5) * weight


GATED_NORM = Row(
    "gated_norm",
    (2048, 8, 256),
    (3, 2, 19),
    lambda m, g, n: (randn(m, g, n), randn(m, g, n), randn(g, n)),
    _torch_gated_norm,
)


def _torch_channel_attention(x: Tensor, taps: Tensor) -> Tensor:
    scale = functional.conv1d(x.mean((2, 3))[:, None], taps[None, None], padding=2).sigmoid()
    return x * scale[:, 0, :, None, None]


CHANNEL_ATTENTION = Row(
    "channel_attention",
    (32, 192, 28, 28),
    (2, 7, 3, 5),
    lambda b, c, h, w: (randn(b, c, h, w), randn(5)),
    _torch_channel_attention,
)


def _torch_decode_video(luma: Tensor, colour: Tensor) -> Tensor:
    u, v = (colour.float() - 128).repeat_interleave(2, 0).repeat_interleave(2, 1).unbind(2)
    planes = luma + 1.402 * v, luma - 0.344 * u - 0.714 * v, luma + 1.772 * u
    return torch.stack(planes, 2).clamp(0, 255).byte()


def _decode_video(luma: Array, colour: Array) -> Array:
    (height, width), low, high = luma.shape, f32(0), f32(255)
    image = np.empty((height, width, 3), np.uint8)
    for y in prange(height):
        levels, pairs, row = luma[y], colour[y // 2].ravel(), image[y].ravel()
        for x in range(width // 2):
            u, v = f32(pairs[2 * x]) - f32(128), f32(pairs[2 * x + 1]) - f32(128)
            red, green, blue = f32(1.402) * v, f32(-0.344) * u - f32(0.714) * v, f32(1.772) * u
            for k in range(2):
                level, at = f32(levels[2 * x + k]), 6 * x + 3 * k
                row[at] = np.uint8(min(max(level + red, low), high))
                row[at + 1] = np.uint8(min(max(level + green, low), high))
                row[at + 2] = np.uint8(min(max(level + blue, low), high))
    return image


DECODE_VIDEO = Row(
    "decode_video",
    (2160, 3840),
    (6, 22),
    lambda h, w: (randint(256, (h, w)).byte(), randint(256, (h // 2, w // 2, 2)).byte()),
    _torch_decode_video,
    numba=_decode_video,
)


def _torch_similarity(a: Tensor, b: Tensor) -> Tensor:
    def mean(x: Tensor) -> Tensor:
        rows = reduce(torch.add, (x[k : k + len(x) - 6] for k in range(7)))
        return reduce(torch.add, (rows[:, k : k + x.shape[1] - 6] for k in range(7))) / 49

    mp, mq = mean(a), mean(b)
    both, squares = mp * mq, mp * mp + mq * mq
    spread, shared = mean(a * a + b * b) - squares, mean(a * b) - both
    return (2 * both + 1e-4) * (2 * shared + 9e-4) / ((squares + 1e-4) * (spread + 9e-4))


def _similarity(a: Array, b: Array) -> Array:
    width, share = a.shape[1], f32(1 / 49)
    result = np.empty((len(a) - 6, width - 6), f32)
    for y in prange(len(result)):
        sums = np.zeros((4, width), f32)
        ps, qs, both, squares = sums[0], sums[1], sums[2], sums[3]
        for dy in range(7):
            p, q = a[y + dy], b[y + dy]
            for x in range(width):
                ps[x] += p[x]
                qs[x] += q[x]
                both[x] += p[x] * q[x]
                squares[x] += p[x] * p[x] + q[x] * q[x]
        for x in range(width - 6):
            mp = mq = shared = spread = f32(0)
            for dx in range(7):
                mp, mq = mp + ps[x + dx], mq + qs[x + dx]
                shared, spread = shared + both[x + dx], spread + squares[x + dx]
            mp, mq = mp * share, mq * share
            level = mp * mp + mq * mq
            above = (f32(2) * mp * mq + f32(1e-4)) * (
                f32(2) * (shared * share - mp * mq) + f32(9e-4)
            )
            result[y, x] = above / ((level + f32(1e-4)) * (spread * share - level + f32(9e-4)))
    return result


SIMILARITY = Row(
    "similarity",
    (1080, 1920),
    (9, 25),
    lambda h, w: (rand(h, w), rand(h, w)),
    _torch_similarity,
    numba=_similarity,
)


def _torch_advect(field: Tensor, u: Tensor, v: Tensor) -> Tensor:
    (height, width), padded = field.shape, functional.pad(field, [4] * 4).view(-1)
    down, across = (-v).floor(), (-u).floor()
    rows = torch.arange(4, height + 4)[:, None] + down.long()
    at = rows * (width + 8) + torch.arange(4, width + 4) + across.long()
    upper, lower = (padded[x].lerp(padded[x + 1], -u - across) for x in (at, at + width + 8))
    return upper.lerp(lower, -v - down)


def _advect(field: Array, u: Array, v: Array) -> Array:
    (height, width), moved = field.shape, np.empty_like(field)
    for y in prange(height):
        for x in range(width):
            down, across = np.floor(-v[y, x]), np.floor(-u[y, x])
            s, t, total = -v[y, x] - down, -u[y, x] - across, f32(0)
            for dy in range(2):
                for dx in range(2):
                    i, j = np.int64(y) + np.int64(down) + dy, x + np.int64(across) + dx
                    if 0 <= i < height and 0 <= j < width:
                        total += (s if dy else f32(1) - s) * (t if dx else f32(1) - t) * field[i, j]
            moved[y, x] = total
    return moved


ADVECT = Row(
    "advect",
    (1500, 1500),
    (9, 21),
    lambda h, w: (randn(h, w), 5 * rand(h, w) - 2.5, 5 * rand(h, w) - 2.5),
    _torch_advect,
    numba=_advect,
)


def _torch_lorenz(start: Tensor, steps: int) -> Tensor:
    x, y, z = start.T.contiguous()
    for _ in range(steps):
        x, y, z = x + 0.02 * (y - x), y + 0.002 * (x * (28 - z) - y), z + 0.002 * (x * y - 2.5 * z)
    return torch.stack([x, y, z], 1)


def _lorenz(start: Array, steps: int) -> Array:
    end = np.empty_like(start)
    for block in prange(-(-len(start) // 512)):
        own = start[512 * block : 512 * block + 512]
        xs, ys, zs = own[:, 0].copy(), own[:, 1].copy(), own[:, 2].copy()
        for _ in range(steps):
            for n in range(len(own)):
                x, y, z = xs[n], ys[n], zs[n]
                xs[n] = x + f32(0.02) * (y - x)
                ys[n] = y + f32(0.002) * (x * (f32(28) - z) - y)
                zs[n] = z + f32(0.002) * (x * y - f32(2.5) * z)
        for n in range(len(own)):
            end[512 * block + n, 0], end[512 * block + n, 1] = xs[n], ys[n]
            end[512 * block + n, 2] = zs[n]
    return end


LORENZ = Row(
    "lorenz",
    (200_000, 100),
    (21, 5),
    lambda n, steps: (randn(n, 3), steps),
    _torch_lorenz,
    numba=_lorenz,
    compiled=False,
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


def _graph(n: int, mean: int) -> tuple[Tensor, ...]:
    starts = functional.pad(randint(1, 2 * mean, (n,)).cumsum(0), (1, 0)).int()
    edges = int(starts[-1])
    return starts, randint(n, (edges,)).int(), rand(edges), 10 * rand(n)


def _torch_relax(starts: Tensor, source: Tensor, length: Tensor, before: Tensor) -> Tensor:
    paths = before.index_select(0, source) + length
    return before.minimum(torch.segment_reduce(paths, "min", offsets=starts))


def _relax(starts: Array, source: Array, length: Array, before: Array) -> Array:
    after = np.empty_like(before)
    for n in prange(len(before)):
        least = before[n]
        for e in range(np.uint32(starts[n]), np.uint32(starts[n + 1])):
            least = min(least, before[np.uint32(source[e])] + length[e])
        after[n] = least
    return after


RELAX = Row("relax", (200_000, 10), (37, 3), _graph, _torch_relax, numba=_relax, compiled=False)


def _mesh(n: int, each: int) -> tuple[Tensor, ...]:
    first = torch.arange(n).repeat_interleave(each)
    ends = torch.stack([first, (first + randint(1, min(n, 500), first.shape)) % n], 1)
    return ends.int(), rand(len(ends)), randn(n, 3)


def _torch_springs(ends: Tensor, rest: Tensor, points: Tensor) -> Tensor:
    one, other = ends.long().unbind(1)
    d = points[other] - points[one]
    pull = d * (1 - rest * d.square().sum(1).rsqrt())[:, None]
    return torch.zeros_like(points).index_add(0, one, pull).index_add(0, other, -pull)


def _springs(ends: Array, rest: Array, points: Array) -> Array:
    parts = get_num_threads()
    forces = np.zeros((parts, len(points), 3), f32)
    for part in prange(parts):
        force = forces[part]
        for e in range(part * len(ends) // parts, (part + 1) * len(ends) // parts):
            a, b = np.uint32(ends[e, 0]), np.uint32(ends[e, 1])
            x, y = points[b, 0] - points[a, 0], points[b, 1] - points[a, 1]
            z = points[b, 2] - points[a, 2]
            share = f32(1) - rest[e] / f32(math.sqrt(x * x + y * y + z * z))
            for c, d in enumerate((x, y, z)):
                force[a, c] += share * d
                force[b, c] -= share * d
    for part in range(1, parts):
        forces[0] += forces[part]
    total: Array = forces[0]
    return total


SPRINGS = Row("springs", (200_000, 6), (23, 2), _mesh, _torch_springs, numba=_springs)
