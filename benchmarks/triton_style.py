"""The workloads as Triton's users write them, in block sizes that suit a GPU.

Strides arrive at run time, pointers move in loops, offsets wrap with `%`, and rows are padded to a
power of two.
"""

import torch

import tilery as triton
import tilery.language as tl


@triton.jit
def add_kernel(x_ptr, y_ptr, z_ptr, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < n
    z = tl.load(x_ptr + offsets, mask=mask) + tl.load(y_ptr + offsets, mask=mask)
    tl.store(z_ptr + offsets, z, mask=mask)


def add(x, y):
    z = torch.empty_like(x)
    add_kernel[(triton.cdiv(x.numel(), 1024),)](x, y, z, x.numel(), BLOCK=1024)
    return z


@triton.jit
def swiglu_kernel(gate_ptr, up_ptr, y_ptr, stride, n, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * stride
    cols = tl.arange(0, BLOCK)
    gate = tl.load(gate_ptr + start + cols, mask=cols < n, other=0).to(tl.float32)
    up = tl.load(up_ptr + start + cols, mask=cols < n, other=0)
    tl.store(y_ptr + start + cols, gate * tl.sigmoid(gate) * up, mask=cols < n)


def swiglu(gate, up):
    y, (rows, n) = torch.empty_like(gate), gate.shape
    swiglu_kernel[(rows,)](gate, up, y, gate.stride(0), n, BLOCK=triton.next_power_of_2(n))
    return y


@triton.jit
def softmax_kernel(x_ptr, y_ptr, x_stride, y_stride, n, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * x_stride + cols, mask=cols < n, other=-float("inf")).to(tl.float32)
    e = tl.exp(x - tl.max(x, axis=0))
    tl.store(y_ptr + row * y_stride + cols, e / tl.sum(e, axis=0), mask=cols < n)


def softmax(x):
    y, (rows, n) = torch.empty_like(x), x.shape
    softmax_kernel[(rows,)](x, y, x.stride(0), y.stride(0), n, BLOCK=triton.next_power_of_2(n))
    return y


@triton.jit
def layer_norm_kernel(x_ptr, w_ptr, b_ptr, y_ptr, stride, n, eps, BLOCK: tl.constexpr):
    x_ptr += tl.program_id(0) * stride
    y_ptr += tl.program_id(0) * stride
    cols = tl.arange(0, BLOCK)
    mask = cols < n
    x = tl.load(x_ptr + cols, mask=mask, other=0.0).to(tl.float32)
    centred = tl.where(mask, x - tl.sum(x, axis=0) / n, 0.0)
    scale = 1 / tl.sqrt(tl.sum(centred * centred, axis=0) / n + eps)
    y = centred * scale * tl.load(w_ptr + cols, mask=mask) + tl.load(b_ptr + cols, mask=mask)
    tl.store(y_ptr + cols, y, mask=mask)


def layer_norm(x, weight, bias):
    y, (rows, n) = torch.empty_like(x), x.shape
    layer_norm_kernel[(rows,)](
        x, weight, bias, y, x.stride(0), n, 1e-5, BLOCK=triton.next_power_of_2(n)
    )
    return y


@triton.jit
def cross_entropy_kernel(x_ptr, labels_ptr, loss_ptr, stride, n, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    x_ptr += row * stride
    peak, total = -float("inf"), 0.0
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + cols, mask=cols < n, other=-float("inf")).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(x))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(x - new_peak))
        peak = new_peak
    chosen = tl.load(x_ptr + tl.load(labels_ptr + row)).to(tl.float32)
    tl.store(loss_ptr + row, peak + tl.log(total) - chosen)


def cross_entropy(x, labels):
    loss, (rows, n) = x.new_empty(len(x)), x.shape
    cross_entropy_kernel[(rows,)](x, labels, loss, x.stride(0), n, BLOCK=4096)
    return loss


@triton.jit
def column_sum_kernel(x_ptr, y_ptr, stride_m, stride_n, m, n, BM: tl.constexpr, BN: tl.constexpr):
    rows, cols = tl.arange(0, BM), tl.program_id(0) * BN + tl.arange(0, BN)
    pointers = x_ptr + rows[:, None] * stride_m + cols[None, :] * stride_n
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, m, BM):
        total += tl.load(pointers, mask=(start + rows[:, None] < m) & (cols[None, :] < n), other=0)
        pointers += BM * stride_m
    tl.store(y_ptr + cols, tl.sum(total, axis=0), mask=cols < n)


def column_sum(x):
    y = x.new_empty(x.shape[1])
    column_sum_kernel[(triton.cdiv(len(y), 128),)](x, y, *x.stride(), *x.shape, BM=32, BN=128)
    return y


@triton.jit
def transpose_kernel(x_ptr, y_ptr, m, n, BLOCK: tl.constexpr):
    i, j = tl.program_id(0) * BLOCK, tl.program_id(1) * BLOCK
    source = tl.make_block_ptr(x_ptr, (m, n), (n, 1), (i, j), (BLOCK, BLOCK), (1, 0))
    target = tl.make_block_ptr(y_ptr, (n, m), (m, 1), (j, i), (BLOCK, BLOCK), (1, 0))
    tl.store(target, tl.trans(tl.load(source, boundary_check=(0, 1))), boundary_check=(0, 1))


def transpose(x):
    m, n = x.shape
    y = x.new_empty(n, m)
    transpose_kernel[(triton.cdiv(m, 64), triton.cdiv(n, 64))](x, y, m, n, BLOCK=64)
    return y


@triton.jit
def cumsum_kernel(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    offsets = tl.program_id(0) * n + cols
    x = tl.load(x_ptr + offsets, mask=cols < n, other=0).to(tl.float32)
    tl.store(y_ptr + offsets, tl.cumsum(x, axis=0), mask=cols < n)


def cumsum(x):
    y, (rows, n) = torch.empty_like(x), x.shape
    cumsum_kernel[(rows,)](x, y, n, BLOCK=triton.next_power_of_2(n))
    return y


@triton.jit
def blur_kernel(x_ptr, y_ptr, height, width, BR: tl.constexpr, BC: tl.constexpr):
    rows = tl.program_id(1) * BR + tl.arange(0, BR)[:, None]
    cols = tl.program_id(0) * BC + tl.arange(0, BC)[None, :]
    mask = (rows < height) & (cols < width)
    total = tl.zeros((BR, BC), tl.float32)
    for i in tl.static_range(3):
        for j in tl.static_range(3):
            total += tl.load(x_ptr + (rows + i) * (width + 2) + cols + j, mask=mask, other=0)
    tl.store(y_ptr + rows * width + cols, total / 9, mask=mask)


def blur(x):
    y = x.new_empty(x.shape[0] - 2, x.shape[1] - 2)
    blur_kernel[(triton.cdiv(y.shape[1], 256), triton.cdiv(y.shape[0], 8))](
        x, y, *y.shape, BR=8, BC=256
    )
    return y


@triton.jit
def matmul_kernel(
    a_ptr, b_ptr, c_ptr, M, N, K, stride_am, stride_ak, stride_bk, stride_bn, stride_cm, stride_cn,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(N, BN)
    rows = tl.program_id(0) // across * BM + tl.arange(0, BM)
    cols = tl.program_id(0) % across * BN + tl.arange(0, BN)
    ks = tl.arange(0, BK)
    a_ptrs = a_ptr + ((rows % M)[:, None] * stride_am + ks[None, :] * stride_ak)
    b_ptrs = b_ptr + (ks[:, None] * stride_bk + (cols % N)[None, :] * stride_bn)
    acc = tl.zeros((BM, BN), tl.float32)
    for k in range(tl.cdiv(K, BK)):
        a = tl.load(a_ptrs, mask=ks[None, :] < K - k * BK, other=0.0)
        b = tl.load(b_ptrs, mask=ks[:, None] < K - k * BK, other=0.0)
        acc = tl.dot(a, b, acc)
        a_ptrs += BK * stride_ak
        b_ptrs += BK * stride_bk
    c_ptrs = c_ptr + stride_cm * rows[:, None] + stride_cn * cols[None, :]
    tl.store(c_ptrs, acc, mask=(rows[:, None] < M) & (cols[None, :] < N))


def matmul(a, b):
    (m, k), n = a.shape, b.shape[1]
    c, bm = a.new_empty(m, n), min(128, max(16, triton.next_power_of_2(m)))
    grid = (triton.cdiv(m, bm) * triton.cdiv(n, 256),)
    matmul_kernel[grid](
        a, b, c, m, n, k, *a.stride(), *b.stride(), *c.stride(), BM=bm, BN=256, BK=64
    )
    return c


def linear(x, weight):
    return matmul(x, weight.T)


@triton.jit
def embedding_kernel(ids_ptr, table_ptr, y_ptr, n, d, BN: tl.constexpr, BD: tl.constexpr):
    rows, features = tl.program_id(0) * BN + tl.arange(0, BN), tl.arange(0, BD)
    ids = tl.load(ids_ptr + rows, mask=rows < n, other=0)
    mask = (rows[:, None] < n) & (features[None, :] < d)
    found = tl.load(table_ptr + ids[:, None] * d + features[None, :], mask=mask)
    tl.store(y_ptr + rows[:, None] * d + features[None, :], found, mask=mask)


def embedding(ids, table):
    y = table.new_empty(len(ids), table.shape[1])
    embedding_kernel[(triton.cdiv(len(y), 16),)](
        ids, table, y, *y.shape, BN=16, BD=triton.next_power_of_2(y.shape[1])
    )
    return y


@triton.jit
def attention_kernel(
    q_ptr, k_ptr, v_ptr, o_ptr, stride_h, stride_s, length, scale,
    D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(1).to(tl.int64) * stride_h
    rows, features = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, D)
    places = head + rows[:, None] * stride_s + features[None, :]
    q = tl.load(q_ptr + places, mask=rows[:, None] < length, other=0.0)
    peak = tl.full((BM,), -float("inf"), tl.float32)
    total, acc = tl.zeros((BM,), tl.float32), tl.zeros((BM, D), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * BM, BN):
        cols = start + tl.arange(0, BN)
        offsets = head + cols[:, None] * stride_s + features[None, :]
        k = tl.load(k_ptr + offsets, mask=cols[:, None] < length, other=0.0)
        scores = tl.dot(q, tl.trans(k)) * scale
        scores = tl.where(rows[:, None] >= cols[None, :], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        v = tl.load(v_ptr + offsets, mask=cols[:, None] < length, other=0.0)
        acc = acc * decay[:, None] + tl.dot(weights.to(v.dtype), v)
        peak = new_peak
    tl.store(o_ptr + places, acc / total[:, None], mask=rows[:, None] < length)


def attention(q, k, v):
    o, (batch, heads, length, d) = torch.empty_like(q), q.shape
    grid = (triton.cdiv(length, 128), batch * heads)
    attention_kernel[grid](q, k, v, o, *q.stride()[1:3], length, d**-0.5, D=d, BM=128, BN=64)
    return o
