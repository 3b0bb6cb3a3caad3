"""What the library's backward kernels compute, in plain NumPy, by the forward op's name."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Arrays = tuple[Array, ...]


def _rows(x: Array) -> Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1]).astype(np.float64)


def _chances(scores: Array) -> Array:
    """Softmax, but zeros where all scores are -inf."""
    peak = scores.max(axis=-1, keepdims=True, initial=-np.inf)
    e = np.exp(scores - np.where(np.isneginf(peak), 0, peak), dtype=np.float64)
    return np.asarray(e / np.maximum(e.sum(axis=-1, keepdims=True), 1))


def add(grad_z: Array) -> Arrays:
    return grad_z, grad_z


def softmax(y: Array, grad_y: Array) -> Array:
    return np.asarray(y * (grad_y - (y * grad_y).sum(axis=-1, keepdims=True, dtype=np.float64)))


def gelu(x: Array, grad_y: Array, *, APPROXIMATE: bool) -> Array:
    x = x.astype(np.float64)
    if APPROXIMATE:
        curve = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
        slope = (1 - curve**2) * math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * x**2)
    else:
        curve = np.vectorize(math.erf, otypes=[x.dtype])(x / math.sqrt(2))
        slope = math.sqrt(2 / math.pi) * np.exp(-(x**2) / 2)
    return np.asarray(0.5 * grad_y * (1 + curve + x * slope))


def swiglu(gate: Array, up: Array, grad_y: Array) -> Arrays:
    opening = 1 / (1 + np.exp(-gate.astype(np.float64)))
    silu = gate * opening
    return grad_y * up * (opening + silu * (1 - opening)), grad_y * silu


def cross_entropy(logits: Array, labels: Array, grad_loss: Array) -> Array:
    is_label = labels[..., None] == np.arange(logits.shape[-1])
    counted = is_label.any(axis=-1, keepdims=True)
    return np.where(counted, (_chances(logits) - is_label) * grad_loss[..., None], 0)


def embedding(ids: Array, grad_y: Array, *, V: int) -> Array:
    inside = (ids >= 0) & (ids < V)
    grad_table = np.zeros((V, grad_y.shape[-1]))
    np.add.at(grad_table, ids[inside], grad_y[inside])
    return grad_table


def rms_norm(x: Array, grad_y: Array, weight: Array | None, eps: float) -> Arrays:
    x, count = x.astype(np.float64), max(x.shape[-1], 1)
    length = np.sqrt((x * x).sum(axis=-1, keepdims=True) / count + eps)
    normal, incoming = x / length, grad_y if weight is None else grad_y * weight
    along = (incoming * normal).sum(axis=-1, keepdims=True) / count
    return (incoming - normal * along) / length, _rows(grad_y * normal).sum(axis=0)


def layer_norm(x: Array, grad_y: Array, weight: Array | None, eps: float) -> Arrays:
    def centred(a: Array) -> Array:
        return np.asarray(a - a.sum(axis=-1, keepdims=True, dtype=np.float64) / max(a.shape[-1], 1))

    grad_centred, grad_weight = rms_norm(centred(x), grad_y, weight, eps)
    return centred(grad_centred), grad_weight, _rows(grad_y).sum(axis=0)


def matmul(a: Array, b: Array, grad_c: Array) -> Arrays:
    return grad_c @ b.T, _rows(a).T @ _rows(grad_c)


def linear(x: Array, weight: Array, grad_y: Array) -> Arrays:
    return grad_y @ weight, _rows(grad_y).T @ _rows(x), _rows(grad_y).sum(axis=0)


def attention(
    q: Array,
    k: Array,
    v: Array,
    o: Array,
    grad_o: Array,
    bias: Array | None,
    scale: float,
    offset: int,
    peaks: Array | None,
    totals: Array | None,
    *,
    CAUSAL: bool,
) -> Arrays:
    groups = k.shape[-3]
    sharing = q.shape[-3] // max(groups, 1)

    def by_group(x: Array) -> Array:
        return np.asarray(x.reshape(*x.shape[:-3], groups, sharing, *x.shape[-2:]).sum(axis=-3))

    k, v = (np.repeat(x, sharing, axis=-3) for x in (k, v))
    scores = scale * (q @ k.mT)
    if bias is not None:
        scores += bias
    if CAUSAL:
        scores = np.where(np.tri(*scores.shape[-2:], offset, dtype=bool), scores, -np.inf)
    weights = _chances(scores)
    if peaks is not None and totals is not None:
        shifts = peaks * np.log(2) if bias is None else peaks
        weights = np.exp(scores - shifts[..., None]) / totals[..., None]
    grad_scores = weights * (grad_o @ v.mT - (grad_o * o).sum(axis=-1, keepdims=True))
    grad_k, grad_v = by_group(scale * grad_scores.mT @ q), by_group(weights.mT @ grad_o)
    return scale * grad_scores @ k, grad_k, grad_v, grad_scores
