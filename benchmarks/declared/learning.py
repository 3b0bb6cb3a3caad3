"""Deep learning. Products are left to BLAS and oneDNN, which loops in Numba do not approach.

Numba's `layer_norm`, `softmax` and `cross_entropy` are those of `benchmarks.numba_kernels`.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, rand, randint, randn
from torch.nn import functional

from benchmarks.declared.row import Row, f32, prange
from tilery_compiler.ir.types import Array

MATMUL = Row(
    "matmul",
    (1024, 1024, 1024),
    (13, 37, 19),
    lambda m, k, n: (randn(m, k), randn(k, n)),
    torch.matmul,
    np.matmul,
)

LINEAR_GELU = Row(
    "linear_gelu",
    (512, 768, 3072),
    (13, 37, 19),
    lambda m, k, n: (randn(m, k), randn(n, k) / k**0.5, randn(n)),
    lambda x, weight, bias: functional.gelu(functional.linear(x, weight, bias)),
)

BATCHED_MATMUL = Row(
    "batched_matmul",
    (96, 196, 64, 196),
    (3, 7, 11, 18),
    lambda b, m, k, n: (randn(b, m, k), randn(b, k, n)),
    torch.bmm,
    np.matmul,
)


def _matvec(a: Array, x: Array) -> Array:
    y = np.empty(len(a), f32)
    for i in prange(len(a)):
        total = f32(0)
        for j in range(len(x)):
            total += a[i, j] * x[j]
        y[i] = total
    return y


MATVEC = Row(
    "matvec",
    (4096, 4096),
    (13, 37),
    lambda m, n: (randn(m, n), randn(n)),
    torch.mv,
    np.matmul,
    _matvec,
)

LAYER_NORM = Row(
    "layer_norm",
    (4096, 768),
    (5, 37),
    lambda m, n: (randn(m, n), randn(n), randn(n)),
    lambda x, weight, bias: functional.layer_norm(x, x.shape[1:], weight, bias),
)


def _rms_norm(x: Array, residual: Array, weight: Array) -> tuple[Array, Array]:
    y, total = np.empty_like(x), np.empty_like(x)
    for i in prange(len(x)):
        squares = f32(0)
        for j in range(len(weight)):
            h = x[i, j] + residual[i, j]
            total[i, j] = h
            squares += h * h
        scale = f32(1 / math.sqrt(squares / len(weight) + 1e-6))
        for j in range(len(weight)):
            y[i, j] = total[i, j] * scale * weight[j]
    return y, total


RMS_NORM = Row(
    "rms_norm",
    (2048, 2048),
    (5, 37),
    lambda m, n: (randn(m, n), randn(m, n), randn(n)),
    lambda x, residual, w: (functional.rms_norm(h := x + residual, w.shape, w, 1e-6), h),
    numba=_rms_norm,
)


def _group_norm(x: Array, weight: Array, bias: Array, groups: int) -> Array:
    size = x.shape[1] // groups
    parts = x.reshape(len(x) * groups, size, -1)
    y = np.empty_like(parts)
    for part in prange(len(parts)):
        values = parts[part].ravel()
        total = squares = f32(0)
        for i in range(len(values)):
            total += values[i]
        mean = total / f32(len(values))
        for i in range(len(values)):
            squares += (values[i] - mean) * (values[i] - mean)
        scale = f32(1 / math.sqrt(squares / len(values) + 1e-5))
        for k in range(size):
            c = np.int64(part) % groups * size + k
            gain, shift = scale * weight[c], bias[c]
            for i in range(parts.shape[2]):
                y[part, k, i] = (parts[part, k, i] - mean) * gain + shift
    return y.reshape(x.shape)


GROUP_NORM = Row(
    "group_norm",
    (4, 320, 64, 64, 32),
    (2, 6, 5, 7, 2),
    lambda b, c, h, w, groups: (randn(b, c, h, w), randn(c), randn(c), groups),
    lambda x, weight, bias, groups: functional.group_norm(x, groups, weight, bias),
    numba=_group_norm,
)

SOFTMAX = Row("softmax", (4096, 1000), (5, 37), lambda m, n: (randn(m, n),), lambda x: x.softmax(1))

CROSS_ENTROPY = Row(
    "cross_entropy",
    (256, 32000),
    (5, 37),
    lambda m, n: (randn(m, n), randint(n, (m,))),
    lambda x, labels: functional.cross_entropy(x, labels, reduction="none"),
)

CAUSAL_ATTENTION = Row(
    "causal_attention",
    (8, 1024, 64),
    (2, 19, 8),
    lambda *shape: (randn(shape), randn(shape), randn(shape)),
    # The fused kernel wants four axes.
    lambda q, k, v: functional.scaled_dot_product_attention(
        q[None], k[None], v[None], is_causal=True
    )[0],
)

CONV2D = Row(
    "conv2d",
    (8, 64, 56, 56, 64),
    (2, 3, 7, 9, 5),
    lambda b, c, h, w, f: (randn(b, c, h, w), randn(f, c, 3, 3), randn(f)),
    lambda x, weight, bias: functional.conv2d(x, weight, bias, padding=1),
)


def _depthwise_conv(x: Array, weight: Array) -> Array:
    batch, channels, height, width = x.shape
    y = np.empty_like(x)
    for c in prange(channels):
        padded, taps = np.zeros((height + 2, width + 2), f32), weight[c].copy()
        for b in range(batch):
            for i in range(height):
                for j in range(width):
                    padded[i + 1, j + 1] = x[b, c, i, j]
            for i in range(height):
                for j in range(width):
                    total = f32(0)
                    for di in range(3):
                        for dj in range(3):
                            total += padded[i + di, j + dj] * taps[di, dj]
                    y[b, c, i, j] = total
    return y


DEPTHWISE_CONV = Row(
    "depthwise_conv",
    (8, 144, 56, 56),
    (2, 3, 7, 9),
    lambda b, c, h, w: (randn(b, c, h, w), randn(c, 3, 3)),
    lambda x, weight: functional.conv2d(x, weight[:, None], padding=1, groups=len(weight)),
    numba=_depthwise_conv,
)


def _max_pool(x: Array) -> Array:
    batch, channels, height, width = x.shape
    y = np.empty((batch, channels, (height + 1) // 2, (width + 1) // 2), f32)
    for c in prange(channels):
        peaks = np.empty(width + 2, f32)
        for b in range(batch):
            for i in range(y.shape[2]):
                # A repeated edge does not change a maximum.
                above, below = x[b, c, max(2 * i - 1, 0)], x[b, c, min(2 * i + 1, height - 1)]
                for j in range(width):
                    peaks[j + 1] = max(above[j], x[b, c, 2 * i, j], below[j])
                peaks[0], peaks[-1] = peaks[1], peaks[-2]
                for j in range(y.shape[3]):
                    y[b, c, i, j] = max(peaks[2 * j], peaks[2 * j + 1], peaks[2 * j + 2])
    return y


MAX_POOL = Row(
    "max_pool",
    (8, 64, 112, 112),
    (2, 3, 7, 10),
    lambda *shape: (randn(shape),),
    lambda x: functional.max_pool2d(x, 3, 2, 1),
    numba=_max_pool,
)


def _fused_adam(p: Tensor, m: Tensor, v: Tensor, grad: Tensor, *settings: Any) -> None:
    """What `torch.optim.Adam(fused=True)` calls."""
    step, rate, beta1, beta2, eps = settings
    options: Any = {"weight_decay": 0, "amsgrad": False, "maximize": False}
    steps = [torch.tensor(float(step))]
    torch._fused_adam_(
        [p], [grad], [m], [v], [], steps, lr=rate, beta1=beta1, beta2=beta2, eps=eps, **options
    )


def _plain_adam(p: Tensor, m: Tensor, v: Tensor, grad: Tensor, *settings: Any) -> None:
    step, rate, beta1, beta2, eps = settings
    m.lerp_(grad, 1 - beta1)
    v.lerp_(grad * grad, 1 - beta2)
    p -= rate / (1 - beta1**step) * m / ((v / (1 - beta2**step)).sqrt() + eps)


def _adam(
    p: Array,
    m: Array,
    v: Array,
    grad: Array,
    step: int,
    rate: float,
    beta1: float,
    beta2: float,
    eps: float,
) -> None:
    stride, unbias = f32(rate / (1 - beta1**step)), f32(1 / (1 - beta2**step))
    for i in prange(len(p)):
        first = f32(beta1) * m[i] + f32(1 - beta1) * grad[i]
        second = f32(beta2) * v[i] + f32(1 - beta2) * grad[i] * grad[i]
        m[i], v[i] = first, second
        p[i] -= stride * first / (math.sqrt(second * unbias) + f32(eps))


ADAM = Row(
    "adam",
    (2**22,),
    (37,),
    # Small weights, so that the check sees the step.
    lambda n: (randn(n) / 100, randn(n), rand(n) + 0.1, randn(n), 100, 1e-3, 0.9, 0.999, 1e-8),
    _fused_adam,
    numba=_adam,
    compiled=_plain_adam,
    updated=3,
)


def _torch_scan(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    y, state = torch.empty_like(x), x.new_zeros(len(x), *a.T.shape)
    driven, rates = dt * x, a.T.contiguous()
    for t in range(x.shape[1]):
        state *= (dt[:, t, None] * rates).exp_()
        state.addcmul_(b[:, t, :, None], driven[:, t, None])
        y[:, t, None] = c[:, t, None] @ state
    return y


def _selective_scan(x: Array, dt: Array, a: Array, b: Array, c: Array) -> Array:
    y, rates = np.zeros_like(x), a.T.copy()
    for i in prange(len(x)):
        state = np.zeros_like(rates)
        for t in range(x.shape[1]):
            for n in range(len(rates)):
                for d in range(len(a)):
                    decayed = math.exp(dt[i, t, d] * rates[n, d]) * state[n, d]
                    state[n, d] = decayed + dt[i, t, d] * x[i, t, d] * b[i, t, n]
                    y[i, t, d] += state[n, d] * c[i, t, n]
    return y


SELECTIVE_SCAN = Row(
    "selective_scan",
    (2, 512, 1536, 16),
    (2, 9, 19, 4),
    lambda b, t, d, n: (
        *(randn(b, t, d), rand(b, t, d) / 10, -1 - n * rand(d, n)),
        *(randn(b, t, n), randn(b, t, n)),
    ),
    _torch_scan,
    numba=_selective_scan,
    compiled=False,  # It would unroll every step.
)


def _embedding_bag(ids: Array, table: Array) -> Array:
    y = np.empty((len(ids), table.shape[1]), f32)
    for b in prange(len(ids)):
        y[b] = 0
        for k in range(ids.shape[1]):
            found = table[ids[b, k]]
            for d in range(len(found)):
                y[b, d] += found[d]
    return y


EMBEDDING_BAG = Row(
    "embedding_bag",
    (4096, 32, 100_000, 128),
    (5, 7, 11, 19),
    lambda b, k, v, d: (randint(v, (b, k)), randn(v, d)),
    lambda ids, table: functional.embedding_bag(ids, table, mode="sum"),
    numba=_embedding_bag,
)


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
