"""Kernels that real Triton compiles, so that the simulator is tried on PTX that we did not make."""

import triton
import triton.language as tl


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


@triton.jit
def softmax(x, out, cols, BLOCK: tl.constexpr):
    j = tl.arange(0, BLOCK)
    at = tl.program_id(0) * cols + j
    v = tl.load(x + at, j < cols, -float("inf")).to(tl.float32)
    e = tl.exp(v - tl.max(v, 0))
    tl.store(out + at, e / tl.sum(e, 0), j < cols)


@triton.jit
def transpose(x, out, M, N, BLOCK: tl.constexpr):
    m = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (m < M) & (n < N)
    tl.store(out + n * M + m, tl.load(x + m * N + n, inside), inside)


@triton.jit
def order(x, sums, ordered, largest, counts, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    v = tl.load(x + i)
    tl.store(sums + i, tl.cumsum(v, 0))
    tl.store(ordered + i, tl.sort(v))
    tl.store(largest, tl.argmax(v, 0))
    tl.store(counts + tl.arange(0, 64), tl.histogram(v & 63, 64))


@triton.jit
def atomics(x, bins, top, lock, total, BLOCK: tl.constexpr):
    v = tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))
    tl.atomic_add(bins + (v.to(tl.int32) & 7), 1)
    tl.atomic_max(top, tl.max(v, 0))
    part = tl.sum(v, 0)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(total, tl.load(total) + part)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


@triton.jit
def integers(x, y, out, N: tl.constexpr):
    i = tl.arange(0, N)
    a, b = tl.load(x + i), tl.load(y + i)
    results = (a + b, a - b, a * b, a // b, a % b, a << (b & 7), a >> (b & 7), tl.minimum(a, b))
    results += (tl.maximum(a, b), a ^ ~b, tl.where(a < b, a // 7, b % 5), (a >> 2) & 7)
    for row in tl.static_range(len(results)):
        tl.store(out + row * N + i, results[row])


@triton.jit
def floats(x, y, out, N: tl.constexpr):
    i = tl.arange(0, N)
    a, b = tl.load(x + i), tl.load(y + i)
    results = (a * b - a, a / b, tl.sqrt(tl.abs(a)), tl.exp(a), tl.log(tl.abs(a)))
    results += (tl.floor(a), tl.ceil(a), tl.maximum(a, b), tl.erf(a))
    for row in tl.static_range(len(results)):
        tl.store(out + row * N + i, results[row])


@triton.jit
def waves(x, out, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.store(out + i, tl.sin(tl.load(x + i)))
    tl.store(out + N + i, tl.cos(tl.load(x + i)))


@triton.jit
def convert(x, out, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.store(out + i, tl.load(x + i).to(out.dtype.element_ty))


@triton.jit
def matmul(
    a, b, c, M, N, K,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, TA: tl.constexpr, TB: tl.constexpr,
):  # fmt: skip
    m = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    n = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    acc = tl.zeros((BM, BN), c.dtype.element_ty)
    for start in range(0, K, BK):
        ka, kb = start + tl.arange(0, BK)[None, :], start + tl.arange(0, BK)[:, None]
        left = tl.load(a + (ka * M + m if TA else m * K + ka), (m < M) & (ka < K), 0.0)
        right = tl.load(b + (n * K + kb if TB else kb * N + n), (kb < K) & (n < N), 0.0)
        acc = tl.dot(left, right, acc, out_dtype=acc.dtype)
    tl.store(c + m * N + n, acc, (m < M) & (n < N))


@triton.jit
def attention(q, k, v, out, S, BM: tl.constexpr, BN: tl.constexpr, D: tl.constexpr):
    d = tl.arange(0, D)[None, :]
    rows = (tl.program_id(0) * BM + tl.arange(0, BM)[:, None]) * D + d
    queries = tl.load(q + rows)
    top, total = tl.full((BM,), -float("inf"), tl.float32), tl.zeros((BM,), tl.float32)
    acc = tl.zeros((BM, D), tl.float32)
    for start in range(0, S, BN):
        at = (start + tl.arange(0, BN)[:, None]) * D + d
        scores = tl.dot(queries, tl.trans(tl.load(k + at)))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        total, top = total * shrink + tl.sum(weights, 1), new_top
        acc = tl.dot(weights.to(tl.float16), tl.load(v + at), acc * shrink[:, None])
    tl.store(out + rows, (acc / total[:, None]).to(tl.float16))


@triton.jit
def described_matmul(a, b, c, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m, n = tl.program_id(0) * BM, tl.program_id(1) * BN
    acc = tl.zeros((BM, BN), tl.float32)
    for k in range(0, K, BK):
        acc = tl.dot(a.load([m, k]), b.load([k, n]), acc)
    c.store([m, n], acc.to(tl.float16))


@triton.jit
def described_update(x, out):
    at = [tl.program_id(0), tl.program_id(1) * 8 - 8, 0]
    out.atomic_add([at[0], at[1] + 8, 0], x.load(at) + 1)
