"""Sparse data. `torch.compile` does not take sparse tensors."""

from __future__ import annotations

import math
import warnings

import numpy as np
import torch
from torch import Tensor, rand, randint, randn
from torch.nn import functional

from benchmarks.declared.row import Row, f32, get_num_threads, prange
from tilery_compiler.ir.types import Array


def _starts(rows: int, mean: int) -> Tensor:
    """Of rows with up to twice the mean length. Some are empty."""
    return functional.pad(randint(2 * mean + 1, (rows,)).cumsum(0), [1, 0]).int()


def _matrix(size: int, mean: int) -> tuple[Tensor, Tensor, Tensor]:
    """A square matrix whose columns are random, and ascend in each row."""
    starts = _starts(size, mean)
    lengths = starts.diff().long()
    rows = torch.repeat_interleave(lengths)
    # Each entry falls in a band of its own, so that none repeats.
    band, place = size // lengths[rows], torch.arange(len(rows)) - starts[rows]
    columns = place * band + randint(size, rows.shape) % band
    return starts, columns.int(), randn(len(rows))


def _product(starts: Tensor, columns: Tensor, values: Tensor, x: Tensor) -> Tensor:
    shape = len(starts) - 1, len(x)
    with warnings.catch_warnings(action="ignore"):  # That sparse tensors are in beta.
        return torch.sparse_csr_tensor(starts, columns, values, shape, check_invariants=False) @ x


def _spmv(starts: Array, columns: Array, values: Array, x: Array) -> Array:
    y = np.empty(len(starts) - 1, f32)
    for r in prange(len(y)):
        total = f32(0)
        # Unsigned indices spare the test for negative ones.
        for j in range(np.uint32(starts[r]), np.uint32(starts[r + 1])):
            total += values[j] * x[np.uint32(columns[j])]
        y[r] = total
    return y


SPMV = Row(
    "spmv",
    (200_000, 24),
    (37, 3),
    lambda n, mean: (*_matrix(n, mean), randn(n)),
    _product,
    numba=_spmv,
    compiled=False,
)


def _spmm(starts: Array, columns: Array, values: Array, x: Array) -> Array:
    y = np.empty((len(starts) - 1, x.shape[1]), f32)
    for r in prange(len(y)):
        y[r] = 0
        for j in range(starts[r], starts[r + 1]):
            value, found = values[j], x[columns[j]]
            for d in range(len(found)):
                y[r, d] += value * found[d]
    return y


SPMM = Row(
    "spmm",
    (50_000, 16, 64),
    (37, 3, 19),
    lambda n, mean, d: (*_matrix(n, mean), randn(n, d)),
    # Weighted bags are the same sum, and quicker than PyTorch's sparse product.
    lambda starts, columns, values, x: functional.embedding_bag(
        columns, x, starts, mode="sum", per_sample_weights=values, include_last_offset=True
    ),
    numba=_spmm,
    compiled=False,
    reference=_product,
)


def _torch_segment_softmax(starts: Tensor, scores: Tensor) -> Tensor:
    rows = torch.repeat_interleave(starts.diff(), output_size=len(scores))
    e = (scores - torch.segment_reduce(scores, "max", offsets=starts).index_select(0, rows)).exp_()
    return e / torch.segment_reduce(e, "sum", offsets=starts).index_select(0, rows)


def _numpy_segment_softmax(starts: Array, scores: Array) -> Array:
    lengths = np.diff(starts)
    firsts, lengths = starts[:-1][lengths > 0], lengths[lengths > 0]
    e: Array = np.exp(scores - np.maximum.reduceat(scores, firsts).repeat(lengths))
    e /= np.add.reduceat(e, firsts).repeat(lengths)
    return e


def _segment_softmax(starts: Array, scores: Array) -> Array:
    y = np.empty_like(scores)
    for r in prange(len(starts) - 1):
        first, stop = np.uint32(starts[r]), np.uint32(starts[r + 1])
        peak, total = f32(-3e38), f32(0)
        for j in range(first, stop):
            peak = max(peak, scores[j])
        for j in range(first, stop):
            y[j] = math.exp(scores[j] - peak)
            total += y[j]
        for j in range(first, stop):
            y[j] /= total
    return y


SEGMENT_SOFTMAX = Row(
    "segment_softmax",
    (100_000, 24),
    (37, 3),
    lambda n, mean: (starts := _starts(n, mean), randn(int(starts[-1]))),
    _torch_segment_softmax,
    _numpy_segment_softmax,
    _segment_softmax,
)


def _scatter_add(index: Array, x: Array, rows: int) -> Array:
    """Each thread owns a range of the rows, so that none races."""
    y, parts = np.zeros((rows, x.shape[1]), f32), get_num_threads()
    for part in prange(parts):
        first, stop = part * rows // parts, (part + 1) * rows // parts
        for n in range(len(index)):
            if first <= index[n] < stop:
                target = y[index[n]]
                for d in range(len(target)):
                    target[d] += x[n, d]
    return y


SCATTER_ADD = Row(
    "scatter_add",
    (200_000, 64, 20_000),
    (37, 19, 11),
    lambda n, d, rows: (randint(rows, (n,)), randn(n, d), rows),
    # With an expanded index this is parallel, and `index_add_` is not.
    lambda index, x, rows: x.new_zeros(rows, x.shape[1]).scatter_add_(
        0, index[:, None].expand_as(x), x
    ),
    numba=_scatter_add,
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
