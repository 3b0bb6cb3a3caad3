"""Kernels as Triton's users write them, with pointers, masks and strides."""

import tilery
import tilery.language as tl


@tilery.jit
def axpy(x_ptr, y_ptr, z_ptr, alpha, n, BLOCK_SIZE: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    inside = offsets < n
    x = tl.load(x_ptr + offsets, mask=inside)
    y = tl.load(y_ptr + offsets, mask=inside)
    tl.store(z_ptr + offsets, alpha * x + y, mask=inside)


@tilery.jit
def log_softmax(x_ptr, y_ptr, x_stride, width, BLOCK_SIZE: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK_SIZE)
    scores = tl.load(x_ptr + row * x_stride + cols, mask=cols < width, other=-float("inf"))
    shifted = scores - tl.max(scores, axis=0)
    result = shifted - tl.log(tl.sum(tl.exp(shifted), axis=0))
    tl.store(y_ptr + row * width + cols, result, mask=cols < width)


@tilery.jit
def standardise(x_ptr, y_ptr, width, BLOCK_SIZE: tl.constexpr):
    start, cols = tl.program_id(0) * width, tl.arange(0, BLOCK_SIZE)
    values = tl.load(x_ptr + start + cols, mask=cols < width, other=0.0).to(tl.float32)
    centred = tl.where(cols < width, values - tl.sum(values) / width, 0.0)
    variance = tl.sum(centred * centred) / width
    tl.store(y_ptr + start + cols, centred / tl.sqrt(variance + 1e-3), mask=cols < width)


@tilery.jit
def product(a_ptr, b_ptr, c_ptr, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    across = tl.cdiv(N, BN)
    rows = tl.program_id(0) // across * BM + tl.arange(0, BM)[:, None]
    cols = tl.program_id(0) % across * BN + tl.arange(0, BN)[None, :]
    acc = tl.zeros((BM, BN), tl.float32)
    for step in range(tl.cdiv(K, BK)):
        ks = step * BK + tl.arange(0, BK)
        a = tl.load(a_ptr + rows * K + ks[None, :], mask=(rows < M) & (ks[None, :] < K), other=0.0)
        b = tl.load(b_ptr + ks[:, None] * N + cols, mask=(ks[:, None] < K) & (cols < N), other=0.0)
        acc += tl.dot(a, b, input_precision="ieee")
    tl.store(c_ptr + rows * N + cols, acc, mask=(rows < M) & (cols < N))


@tilery.jit
def sum_of_squares(x_ptr, total_ptr, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    part = tl.load(x_ptr + i, mask=i < n, other=0.0)
    tl.atomic_add(total_ptr, tl.sum(part * part))


@tilery.jit
def softplus(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    for first in range(tl.program_id(0) * BLOCK, n, tl.num_programs(0) * BLOCK):
        i = first + tl.arange(0, BLOCK)
        v = tl.load(x_ptr + i, mask=i < n)
        tl.store(y_ptr + i, tl.maximum(v, 0) + tl.log(1 + tl.exp(-tl.abs(v))), mask=i < n)


@tilery.jit
def segment_sums(starts_ptr, x_ptr, y_ptr, BLOCK: tl.constexpr):
    segment = tl.program_id(0)
    begin, end = tl.load(starts_ptr + segment), tl.load(starts_ptr + segment + 1)
    sums = tl.zeros((BLOCK,), tl.float32)
    for at in range(begin, end, BLOCK):
        places = at + tl.arange(0, BLOCK)
        sums += tl.load(x_ptr + places, mask=places < end, other=0.0)
    tl.store(y_ptr + segment, tl.sum(sums))
