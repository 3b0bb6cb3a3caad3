"""What the library's kernels compute, in plain NumPy."""

from __future__ import annotations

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
