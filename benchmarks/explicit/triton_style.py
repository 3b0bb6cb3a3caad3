"""Ten kernels as Triton's users write them, with the functions that launch them."""

import numpy as np

import tilery as triton
import tilery.language as tl


@triton.jit
def rotary_kernel(x_ptr, cos_ptr, sin_ptr, y_ptr, HEADS: tl.constexpr, HALF: tl.constexpr):
    token, pairs = tl.program_id(0), tl.arange(0, HALF)
    cos, sin = tl.load(cos_ptr + token * HALF + pairs), tl.load(sin_ptr + token * HALF + pairs)
    offsets = (token * HEADS + tl.arange(0, HEADS)[:, None]) * 2 * HALF + 2 * pairs[None, :]
    even, odd = tl.load(x_ptr + offsets), tl.load(x_ptr + offsets + 1)
    tl.store(y_ptr + offsets, even * cos - odd * sin)
    tl.store(y_ptr + offsets + 1, odd * cos + even * sin)


def rotary(x, cos, sin):
    y = np.empty_like(x)
    rotary_kernel[(len(x),)](x, cos, sin, y, HEADS=x.shape[1], HALF=cos.shape[1])
    return y


@triton.jit
def quantize_kernel(x_ptr, q_ptr, scales_ptr, GROUP: tl.constexpr):
    offsets = tl.program_id(0) * GROUP + tl.arange(0, GROUP)
    x = tl.load(x_ptr + offsets)
    scale = tl.maximum(tl.max(tl.abs(x)), 1e-10) / 127
    tl.store(q_ptr + offsets, tl.floor(x / scale + 0.5).to(tl.int8))
    tl.store(scales_ptr + tl.program_id(0), scale)


def quantize(x):
    q, scales = np.empty(x.shape, np.int8), np.empty(len(x), x.dtype)
    quantize_kernel[(len(x),)](x, q, scales, GROUP=x.shape[1])
    return q, scales


@triton.jit
def route_kernel(logits_ptr, weights_ptr, experts_ptr, n, K: tl.constexpr, BLOCK: tl.constexpr):
    token, experts = tl.program_id(0), tl.arange(0, BLOCK)
    logits = tl.load(logits_ptr + token * n + experts, mask=experts < n, other=-float("inf"))
    scores = tl.softmax(logits)
    for k in range(K):
        best = tl.argmax(scores, 0)
        tl.store(weights_ptr + token * K + k, tl.max(scores, 0))
        tl.store(experts_ptr + token * K + k, best)
        scores = tl.where(experts == best, -1.0, scores)


def route(logits):
    (tokens, n), k = logits.shape, 4
    weights, experts = np.empty((tokens, k), logits.dtype), np.empty((tokens, k), np.int32)
    route_kernel[(tokens,)](logits, weights, experts, n, K=k, BLOCK=triton.next_power_of_2(n))
    return weights, experts


@triton.jit
def batch_norm_kernel(x_ptr, mean_ptr, var_ptr, y_ptr, n, channels, area, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask, channel = offsets < n, offsets // area % channels
    mean, var = tl.load(mean_ptr + channel, mask=mask), tl.load(var_ptr + channel, mask=mask)
    y = (tl.load(x_ptr + offsets, mask=mask) - mean) * tl.rsqrt(var + 1e-5)
    tl.store(y_ptr + offsets, tl.maximum(y, 0.0), mask=mask)


def batch_norm(x, mean, var):
    y, grid = np.empty_like(x), (triton.cdiv(x.size, 1024),)
    batch_norm_kernel[grid](x, mean, var, y, x.size, *x.shape[1:], BLOCK=1024)
    return y


@triton.jit
def _compose(gate, value, later_gate, later_value):
    return gate * later_gate, value * later_gate + later_value


@triton.jit
def recurrence_kernel(gates_ptr, x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    steps = tl.arange(0, BLOCK)
    offsets, mask = tl.program_id(0) * n + steps, steps < n
    gates, x = tl.load(gates_ptr + offsets, mask=mask), tl.load(x_ptr + offsets, mask=mask)
    _, y = tl.associative_scan((gates, x), 0, _compose)
    tl.store(y_ptr + offsets, y, mask=mask)


def recurrence(gates, x):
    y, (rows, n) = np.empty_like(x), x.shape
    recurrence_kernel[(rows,)](gates, x, y, n, BLOCK=triton.next_power_of_2(n))
    return y


@triton.jit
def index_add_kernel(x_ptr, index_ptr, y_ptr, rows, width, BM: tl.constexpr, BN: tl.constexpr):
    m, n = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, BN)
    mask = (m < rows)[:, None] & (n < width)[None, :]
    index = tl.load(index_ptr + m, mask=m < rows)
    x = tl.load(x_ptr + m[:, None] * width + n[None, :], mask=mask)
    tl.atomic_add(y_ptr + index[:, None] * width + n[None, :], x, mask=mask, sem="relaxed")


def index_add(x, index, count):
    (rows, width), y = x.shape, np.zeros((count, x.shape[1]), x.dtype)
    grid = (triton.cdiv(rows, 16),)
    index_add_kernel[grid](x, index, y, rows, width, BM=16, BN=triton.next_power_of_2(width))
    return y


@triton.jit
def _tap(image_ptr, y, x, height, width):
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    return tl.load(image_ptr + y * width + x, mask=inside, other=0.0)


@triton.jit
def sample_kernel(image_ptr, points_ptr, out_ptr, n, height, width, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = (tl.load(points_ptr + 2 * i, mask=i < n) + 1) * 0.5 * (width - 1)
    y = (tl.load(points_ptr + 2 * i + 1, mask=i < n) + 1) * 0.5 * (height - 1)
    left, top = tl.floor(x).to(tl.int32), tl.floor(y).to(tl.int32)
    total = tl.zeros([BLOCK], tl.float32)
    for dy in tl.static_range(2):
        for dx in tl.static_range(2):
            weight = (1 - tl.abs(x - (left + dx))) * (1 - tl.abs(y - (top + dy)))
            total += weight * _tap(image_ptr, top + dy, left + dx, height, width)
    tl.store(out_ptr + i, total, mask=i < n)


def sample(image, points):
    out, grid = np.empty(len(points), image.dtype), (triton.cdiv(len(points), 256),)
    sample_kernel[grid](image, points, out, len(points), *image.shape, BLOCK=256)
    return out


@triton.jit
def _corners(boxes_ptr, i, n):
    at, mask = boxes_ptr + 4 * i, i < n
    return tl.load(at, mask), tl.load(at + 1, mask), tl.load(at + 2, mask), tl.load(at + 3, mask)


@triton.jit
def overlap_kernel(a_ptr, b_ptr, out_ptr, m, n, BLOCK: tl.constexpr):
    i = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]
    j = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    ax, ay, ar, ab = _corners(a_ptr, i, m)
    bx, by, br, bb = _corners(b_ptr, j, n)
    width = tl.maximum(tl.minimum(ar, br) - tl.maximum(ax, bx), 0.0)
    shared = width * tl.maximum(tl.minimum(ab, bb) - tl.maximum(ay, by), 0.0)
    union = (ar - ax) * (ab - ay) + (br - bx) * (bb - by) - shared
    tl.store(out_ptr + i * n + j, shared / union, mask=(i < m) & (j < n))


def overlap(a, b):
    out = np.empty((len(a), len(b)), a.dtype)
    overlap_kernel[triton.cdiv(len(a), 64), triton.cdiv(len(b), 64)](
        a, b, out, *out.shape, BLOCK=64
    )
    return out


@triton.jit
def decode_kernel(q_ptr, k_ptr, v_ptr, out_ptr, n, scale, D: tl.constexpr, BLOCK: tl.constexpr):
    head, d = tl.program_id(0), tl.arange(0, D)
    q = tl.load(q_ptr + head * D + d)
    peak, total, acc = -float("inf"), 0.0, tl.zeros([D], tl.float32)
    for start in range(0, n, BLOCK):
        t = start + tl.arange(0, BLOCK)
        offsets = (head * n + t[:, None]) * D + d[None, :]
        k = tl.load(k_ptr + offsets, mask=t[:, None] < n, other=0.0)
        scores = tl.where(t < n, tl.sum(q[None, :] * k, 1) * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 0))
        p, decay = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
        v = tl.load(v_ptr + offsets, mask=t[:, None] < n, other=0.0)
        acc = acc * decay + tl.sum(p[:, None] * v, 0)
        peak, total = new_peak, total * decay + tl.sum(p, 0)
    tl.store(out_ptr + head * D + d, acc / total)


def decode(q, k, v):
    out, (heads, n, d) = np.empty_like(q), k.shape
    decode_kernel[(heads,)](q, k, v, out, n, d**-0.5, D=d, BLOCK=64)
    return out


@triton.jit
def causal_conv_kernel(
    x_ptr, w_ptr, y_ptr, steps, channels, TAPS: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr
):
    t = (tl.program_id(0) * BT + tl.arange(0, BT))[:, None]
    c = (tl.program_id(1) * BC + tl.arange(0, BC))[None, :]
    acc = tl.zeros([BT, BC], tl.float32)
    for tap in tl.static_range(TAPS):
        past = t - (TAPS - 1) + tap
        mask = (past >= 0) & (past < steps) & (c < channels)
        x = tl.load(x_ptr + past * channels + c, mask=mask, other=0.0)
        acc += x * tl.load(w_ptr + c * TAPS + tap, mask=c < channels)
    tl.store(y_ptr + t * channels + c, acc * tl.sigmoid(acc), mask=(t < steps) & (c < channels))


def causal_conv(x, w):
    y, grid = np.empty_like(x), (triton.cdiv(len(x), 32), triton.cdiv(len(w), 64))
    causal_conv_kernel[grid](x, w, y, *x.shape, TAPS=w.shape[1], BT=32, BC=64)
    return y
