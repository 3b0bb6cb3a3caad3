"""What the library's kernels compute, in plain NumPy."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]


def softmax(x: Array) -> Array:
    e = np.exp(x - x.max(axis=-1, keepdims=True, initial=-np.inf))
    return np.asarray(e / e.sum(axis=-1, keepdims=True))


def layer_norm(x: Array, weight: Array | None, bias: Array | None, eps: float) -> Array:
    y: Array = (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(x.var(axis=-1, keepdims=True) + eps)
    if weight is not None:
        y *= weight
    if bias is not None:
        y += bias
    return y


def attention(
    q: Array, k: Array, v: Array, bias: Array | None, scale: float, offset: int, *, CAUSAL: bool
) -> Array:
    k, v = (np.repeat(x, q.shape[-3] // k.shape[-3], axis=-3) for x in (k, v))
    scores = scale * (q @ k.mT)
    if bias is not None:
        scores += bias
    if CAUSAL:
        scores = np.where(np.tri(*scores.shape[-2:], offset, dtype=bool), scores, -np.inf)
    sees_no_key = np.isneginf(scores).all(axis=-1, keepdims=True)
    return np.where(sees_no_key, 0, softmax(np.where(sees_no_key, 0, scores)) @ v)


def paged_attention(
    q: Array, k_pages: Array, v_pages: Array, table: Array, lengths: Array, scale: float
) -> Array:
    o = np.empty((*q.shape[:2], v_pages.shape[3]))
    size = k_pages.shape[1]
    for b, length in enumerate(lengths):
        pages, slots = np.divmod(np.arange(length), size)
        k, v = (x[table[b, pages], slots].swapaxes(0, 1) for x in (k_pages, v_pages))
        o[b] = attention(q[b, :, None], k, v, None, scale, 0, CAUSAL=False)[:, 0]
    return o


def gelu(x: Array, *, APPROXIMATE: bool) -> Array:
    if APPROXIMATE:
        # In f32, 1 + tanh keeps no digits of the left tail.
        wide = x.astype(np.float64)
        curve = np.tanh(math.sqrt(2 / math.pi) * (wide + 0.044715 * wide**3))
    else:
        curve = np.vectorize(math.erf, otypes=[x.dtype])(x / math.sqrt(2))
    return np.asarray(0.5 * x * (1 + curve))


def swiglu(gate: Array, up: Array) -> Array:
    return np.asarray(gate / (1 + np.exp(-gate)) * up)


def rms_norm(x: Array, weight: Array | None, eps: float) -> Array:
    y: Array = x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + eps)
    return y if weight is None else y * weight


def cross_entropy(logits: Array, labels: Array) -> Array:
    counted = (labels >= 0) & (labels < logits.shape[-1])
    rows, loss = logits[counted], np.zeros(labels.shape)
    rows -= rows.max(axis=-1, keepdims=True, initial=-np.inf)
    loss[counted] = np.log(np.exp(rows).sum(axis=-1)) - rows[np.arange(len(rows)), labels[counted]]
    return loss


def rope(x: Array, cos: Array, sin: Array, *, INTERLEAVED: bool) -> Array:
    half = x.shape[-1] // 2
    left, right = (np.s_[0::2], np.s_[1::2]) if INTERLEAVED else (np.s_[:half], np.s_[half:])
    turned = (x[..., left] + 1j * x[..., right]) * (cos + 1j * sin)
    x[..., left], x[..., right] = turned.real, turned.imag
    return x


def dropout(x: Array, p: float, seed: int) -> Array:
    words = _philox(seed, np.arange(x.size, dtype=np.uint64)).view(np.int32)
    uniform = np.where(words < 0, ~words, words).astype(np.float32) * np.float32(4.6566127342e-10)
    kept = uniform.reshape(x.shape) >= np.float32(p)
    return np.divide(x, 1 - p, out=np.zeros_like(x), where=kept)


def _philox(seed: int, counters: Array) -> Array:
    """The first word of Philox 4x32 with ten rounds. Words are held in 64 bits."""
    word = 0xFFFFFFFF
    k0, k1 = seed & word, seed >> 32 & word
    c0, c1, c2, c3 = counters & word, counters >> 32, counters * 0, counters * 0
    for _ in range(10):
        a, b = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = b >> 32 ^ c1 ^ k0, b & word, a >> 32 ^ c3 ^ k1, a & word
        k0, k1 = k0 + 0x9E3779B9 & word, k1 + 0xBB67AE85 & word
    return c0.astype(np.uint32)


def embedding(ids: Array, table: Array) -> Array:
    inside = (ids >= 0) & (ids < len(table))
    y = np.zeros((*ids.shape, table.shape[1]), table.dtype)
    y[inside] = table[ids[inside]]
    return y


def row_sum(x: Array) -> Array:
    return np.asarray(x.sum(axis=-1, dtype=np.float64))


def column_sum(x: Array) -> Array:
    return np.asarray(x.sum(axis=tuple(range(x.ndim - 1)), dtype=np.float64))


def cumsum(x: Array) -> Array:
    return x.cumsum(axis=-1, dtype=np.float64 if x.dtype.kind == "f" else x.dtype)


def argmax(x: Array) -> Array:
    return np.asarray(x.argmax(axis=-1))


def histogram(x: Array, *, BINS: int) -> Array:
    return np.bincount(x[(x >= 0) & (x < BINS)], minlength=BINS)


def linear(x: Array, weight: Array, bias: Array | None) -> Array:
    y: Array = x @ weight.T
    return y if bias is None else y + bias


def matmul_int8(a: Array, b: Array) -> Array:
    # Exact in float64, where NumPy's product is much faster than in integers.
    return (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64).astype(np.int32)


def _in_panels(levels: Array) -> Array:
    """[N, ...] as [N / 128, ..., 128], padded with zeros."""
    padded = np.zeros((-(-len(levels) // 128) * 128, *levels.shape[1:]), levels.dtype)
    padded[: len(levels)] = levels
    return np.moveaxis(padded.reshape(len(padded) // 128, 128, *levels.shape[1:]), 1, -1)


def _from_panels(packed: Array, count: int) -> Array:
    rows = np.moveaxis(packed, -1, 1)
    return rows.reshape(128 * len(rows), *rows.shape[2:])[:count]


def _levels(values: Array, steps: Array, lowest: int, highest: int) -> Array:
    ratios = np.divide(values, steps, out=np.zeros_like(values), where=steps > 0)
    return np.asarray(np.nan_to_num(np.rint(ratios), nan=lowest).clip(lowest, highest))


def quantize_int8(weight: Array) -> tuple[Array, Array]:
    scales = np.abs(weight).max(axis=1, initial=-np.inf) / np.float32(127)
    return _in_panels(_levels(weight, scales[:, None], -127, 127).astype(np.int8)), scales


def quantize_int4(weight: Array, *, GROUP: int, T: np.dtype[Any]) -> tuple[Array, Array, Array]:
    groups = weight.reshape(len(weight), weight.shape[1] // GROUP, GROUP)
    offsets = groups.min(axis=2)
    scales = ((groups.max(axis=2) - offsets) / np.float32(15)).astype(T).astype(np.float32)
    levels = _levels(groups - offsets[..., None], scales[..., None], 0, 15).astype(np.uint8)
    low, high = np.split(levels, 2, axis=2)
    return _in_panels(low + 16 * high), scales.T, offsets.T


def linear_int8(x: Array, packed: Array, scales: Array, bias: Array | None) -> Array:
    return linear(x, _from_panels(packed, len(scales)) * scales[:, None], bias)


def linear_int4(
    x: Array, packed: Array, scales: Array, offsets: Array, bias: Array | None
) -> Array:
    pairs = _from_panels(packed, scales.shape[1])
    levels = np.concatenate([pairs & 15, pairs >> 4], axis=2)
    weight = levels * scales.T[..., None] + offsets.T[..., None]
    return linear(x, weight.reshape(len(weight), x.shape[-1]), bias)


def conv2d(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: int,
    padding: int,
    dilation: int,
    *,
    P: int,
    Q: int,
) -> Array:
    padded = np.pad(x, [(0, 0)] * (x.ndim - 2) + [(padding, padding)] * 2)
    y = np.zeros((*x.shape[:-3], len(weight), P, Q), x.dtype)
    for r, s in np.ndindex(weight.shape[2:]):
        pixels = padded[..., r * dilation :: stride, s * dilation :: stride][..., :P, :Q]
        y += np.einsum("fc,...cpq->...fpq", weight[:, :, r, s], pixels, optimize=True)
    return y if bias is None else y + bias[:, None, None]
