"""Kernels from all fields that were written after the scheduler's rules."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, rand, randint, randn
from torch.nn import functional

from benchmarks.declared.row import Row, f32, get_num_threads, prange
from tilery_compiler.ir.types import Array


def _torch_distil(student: Tensor, teacher: Tensor, heat: float) -> Tensor:
    p, q = (teacher / heat).log_softmax(1), (student / heat).log_softmax(1)
    return (p.exp() * (p - q)).sum(1)


DISTIL = Row(
    "distil",
    (256, 16_000),
    (3, 37),
    lambda m, n: (3 * randn(m, n), 3 * randn(m, n), 2.0),
    _torch_distil,
)


def _torch_local_attention(q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
    """Each block of queries takes its own block of keys and the one before."""
    blocks, places = q.shape[1] // window, torch.arange(2 * window)
    keys, values = (
        functional.pad(x, (0, 0, window, 0)).unfold(1, 2 * window, window).transpose(2, 3)
        for x in (k, v)
    )
    behind = places[window:, None] - places
    is_there = torch.arange(blocks)[:, None, None] * window + places >= window
    mask = (behind >= 0) & (behind < window) & is_there
    queries = q.reshape(len(q), blocks, window, -1)
    return functional.scaled_dot_product_attention(queries, keys, values, mask[None]).flatten(1, 2)


LOCAL_ATTENTION = Row(
    "local_attention",
    (8, 2048, 64, 128),
    (2, 24, 16, 8),
    lambda h, s, d, window: (randn(h, s, d), randn(h, s, d), randn(h, s, d), window),
    _torch_local_attention,
)


def _torch_harris(image: Tensor) -> Tensor:
    def window(x: Tensor) -> Tensor:
        rows = x[:-2] + x[1:-1] + x[2:]
        return rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]

    gx, gy = image[1:-1, 2:] - image[1:-1, :-2], image[2:, 1:-1] - image[:-2, 1:-1]
    xx, yy, xy = window(gx * gx), window(gy * gy), window(gx * gy)
    return xx * yy - xy * xy - 0.04 * (xx + yy) ** 2


def _harris(image: Array) -> Array:
    response = np.empty((len(image) - 4, image.shape[1] - 4), f32)
    for y in prange(len(response)):
        for x in range(response.shape[1]):
            xx = yy = xy = f32(0)
            for dy in range(3):
                for dx in range(3):
                    gx = image[y + dy + 1, x + dx + 2] - image[y + dy + 1, x + dx]
                    gy = image[y + dy + 2, x + dx + 1] - image[y + dy, x + dx + 1]
                    xx, yy, xy = xx + gx * gx, yy + gy * gy, xy + gx * gy
            response[y, x] = xx * yy - xy * xy - f32(0.04) * (xx + yy) * (xx + yy)
    return response


HARRIS = Row(
    "harris", (1440, 2560), (9, 25), lambda h, w: (rand(h, w),), _torch_harris, numba=_harris
)


def _torch_composite(top: Tensor, under: Tensor) -> Tensor:
    alpha = top[..., 3:].int()
    return ((top[..., :3] * alpha + under * (255 - alpha) + 127) // 255).byte()


def _composite(top: Array, under: Array) -> Array:
    image, u32 = np.empty_like(under), np.uint32
    for y in prange(len(top)):
        over, below, row = top[y].ravel(), under[y].ravel(), image[y].ravel()
        for x in range(top.shape[1]):
            alpha = u32(over[4 * x + 3])
            for c in range(3):
                mixed = over[4 * x + c] * alpha + below[3 * x + c] * (u32(255) - alpha) + u32(127)
                row[3 * x + c] = u32(mixed) // u32(255)
    return image


COMPOSITE = Row(
    "composite",
    (1440, 2560),
    (5, 23),
    lambda h, w: (randint(256, (h, w, 4)).byte(), randint(256, (h, w, 3)).byte()),
    _torch_composite,
    numba=_composite,
)


def _torch_maxwell(ez: Tensor, hx: Tensor, hy: Tensor) -> tuple[Tensor, ...]:
    u = hx - 0.5 * (functional.pad(ez[1:], (0, 0, 0, 1)) - ez)
    v = hy + 0.5 * (functional.pad(ez[:, 1:], (0, 1)) - ez)
    curl = v - functional.pad(v[:, :-1], (1, 0)) - u + functional.pad(u[:-1], (0, 0, 1, 0))
    return ez + 0.5 * curl, u, v


def _maxwell(ez: Array, hx: Array, hy: Array) -> tuple[Array, ...]:
    e, u, v = np.empty_like(ez), np.empty_like(ez), np.empty_like(ez)
    (height, width), half, zeros = ez.shape, f32(0.5), np.zeros(ez.shape[1], f32)
    for y in prange(height):
        below = ez[y + 1] if y + 1 < height else zeros
        for x in range(width):
            u[y, x] = hx[y, x] - half * (below[x] - ez[y, x])
        for x in range(width - 1):
            v[y, x] = hy[y, x] + half * (ez[y, x + 1] - ez[y, x])
        v[y, -1] = hy[y, -1] - half * ez[y, -1]
    for y in prange(height):
        above = u[np.int64(y) - 1] if y else zeros
        e[y, 0] = ez[y, 0] + half * (v[y, 0] - u[y, 0] + above[0])
        for x in range(width - 1):
            curl = v[y, x + 1] - v[y, x] - u[y, x + 1] + above[x + 1]
            e[y, x + 1] = ez[y, x + 1] + half * curl
    return e, u, v


MAXWELL = Row(
    "maxwell",
    (1500, 1500),
    (9, 21),
    lambda h, w: (randn(h, w), randn(h, w), randn(h, w)),
    _torch_maxwell,
    numba=_maxwell,
)


def _scene(rays: int, spheres: int) -> tuple[Tensor, ...]:
    ahead = torch.tensor([0.0, 0.0, 4.0])
    return (
        functional.normalize(randn(rays, 3) + ahead),
        randn(spheres, 3) + ahead,
        rand(spheres) / 2,
    )


def _torch_ray_depth(rays: Tensor, centres: Tensor, radii: Tensor) -> Tensor:
    along = rays @ centres.T
    inside = radii**2 - centres.square().sum(1) + along**2
    return torch.where(inside > 0, along - inside.clamp(min=1e-30).sqrt(), 100).amin(1)


def _ray_depth(rays: Array, centres: Array, radii: Array) -> Array:
    depth, gaps = np.full(len(rays), 100, f32), radii * radii - (centres * centres).sum(1)
    for block in prange(-(-len(rays) // 512)):
        own, least = rays[512 * block : 512 * block + 512], depth[512 * block : 512 * block + 512]
        xs, ys, zs = own[:, 0].copy(), own[:, 1].copy(), own[:, 2].copy()
        for s in range(len(radii)):
            x, y, z, gap = centres[s, 0], centres[s, 1], centres[s, 2], gaps[s]
            for r in range(len(own)):
                along = xs[r] * x + ys[r] * y + zs[r] * z
                inside = gap + along * along
                hit = along - np.sqrt(abs(inside))
                least[r] = min(least[r], hit if inside > 0 else f32(100))
    return depth


#: A ray that grazes a sphere may hit it or miss it, and its gradient has no bound.
RAY_DEPTH = Row(
    "ray_depth",
    (200_000, 100),
    (21, 5),
    _scene,
    _torch_ray_depth,
    numba=_ray_depth,
    outliers=1e-3,
    is_derivable=False,
)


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


def _edges(n: int, each: int, d: int) -> tuple[Tensor, ...]:
    source, target = randint(n, (2, n * each))
    return source, target, 1.0 + target.bincount(minlength=n), randn(n, d)


def _torch_propagate(source: Tensor, target: Tensor, degree: Tensor, x: Tensor) -> Tensor:
    scale = degree.rsqrt()[:, None]
    return torch.zeros_like(x).index_add(0, target, (x * scale).index_select(0, source)) * scale


def _propagate(source: Array, target: Array, degree: Array, x: Array) -> Array:
    parts = get_num_threads()
    sums = np.zeros((parts, len(x), x.shape[1]), f32)
    for part in prange(parts):
        for e in range(part * len(source) // parts, (part + 1) * len(source) // parts):
            a, b = np.uint64(source[e]), np.uint64(target[e])
            scale = f32(1) / np.sqrt(degree[a] * degree[b])
            for d in range(x.shape[1]):
                sums[part, b, d] += scale * x[a, d]
    for part in range(1, parts):
        sums[0] += sums[part]
    total: Array = sums[0]
    return total


PROPAGATE = Row(
    "propagate", (30_000, 12, 32), (23, 3, 5), _edges, _torch_propagate, numba=_propagate
)


def _blocks(m: int, mean: int) -> tuple[Tensor, ...]:
    starts = functional.pad(randint(1, 2 * mean, (m,)).cumsum(0), (1, 0)).int()
    count = int(starts[-1])
    return starts, randint(m, (count,)).int(), randn(count, 4, 4), randn(m, 4)


def _torch_block_spmv(starts: Tensor, columns: Tensor, blocks: Tensor, x: Tensor) -> Tensor:
    terms = (blocks * x.index_select(0, columns)[:, None]).sum(2)
    return torch.segment_reduce(terms, "sum", offsets=starts)


def _block_spmv(starts: Array, columns: Array, blocks: Array, x: Array) -> Array:
    y, flat, xs = np.empty((len(starts) - 1, 4), f32), blocks.ravel(), x.ravel()
    for r in prange(len(y)):
        a = b = c = d = f32(0)
        for z in range(np.uint32(starts[r]), np.uint32(starts[r + 1])):
            for j in range(4):
                at, value = np.uint64(16 * z + j), xs[np.uint64(4 * columns[z] + j)]
                a, b = a + flat[at] * value, b + flat[at + np.uint64(4)] * value
                c, d = c + flat[at + np.uint64(8)] * value, d + flat[at + np.uint64(12)] * value
        y[r, 0], y[r, 1], y[r, 2], y[r, 3] = a, b, c, d
    return y


BLOCK_SPMV = Row(
    "block_spmv",
    (40_000, 12),
    (13, 3),
    _blocks,
    _torch_block_spmv,
    numba=_block_spmv,
    compiled=False,
)
