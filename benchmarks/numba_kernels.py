"""The workloads in Numba: parallel over rows, with the fast-math flags that let loops vectorise."""

from __future__ import annotations

import math
from typing import TypeVar

import numba
import numpy as np
from numba import prange

from tilery_compiler.ir.types import Array

_Function = TypeVar("_Function")


def kernel(function: _Function) -> _Function:
    compiled: _Function = numba.njit(parallel=True, fastmath=True)(function)
    return compiled


@kernel
def add(x: Array, y: Array) -> Array:
    z = np.empty_like(x)
    for i in prange(len(x)):
        z[i] = x[i] + y[i]
    return z


@kernel
def swiglu(gate: Array, up: Array) -> Array:
    y = np.empty_like(gate)
    for i in prange(gate.shape[0]):
        for j in range(gate.shape[1]):
            y[i, j] = gate[i, j] / (np.float32(1) + math.exp(-gate[i, j])) * up[i, j]
    return y


@kernel
def softmax(x: Array) -> Array:
    y = np.empty_like(x)
    for i in prange(x.shape[0]):
        peak, total = x[i, 0], np.float32(0)
        for j in range(x.shape[1]):
            peak = max(peak, x[i, j])
        for j in range(x.shape[1]):
            y[i, j] = math.exp(x[i, j] - peak)
            total += y[i, j]
        scale = np.float32(1) / total
        for j in range(x.shape[1]):
            y[i, j] *= scale
    return y


@kernel
def layer_norm(x: Array, weight: Array, bias: Array) -> Array:
    y, count = np.empty_like(x), np.float32(x.shape[1])
    for i in prange(x.shape[0]):
        total = squares = np.float32(0)
        for j in range(x.shape[1]):
            total += x[i, j]
        mean = total / count
        for j in range(x.shape[1]):
            squares += (x[i, j] - mean) * (x[i, j] - mean)
        scale = np.float32(1 / math.sqrt(squares / count + 1e-5))
        for j in range(x.shape[1]):
            y[i, j] = (x[i, j] - mean) * scale * weight[j] + bias[j]
    return y


@kernel
def cross_entropy(x: Array, labels: Array) -> Array:
    loss = np.empty(x.shape[0], np.float32)
    for i in prange(x.shape[0]):
        peak, total = x[i, 0], np.float32(0)
        for j in range(x.shape[1]):
            peak = max(peak, x[i, j])
        for j in range(x.shape[1]):
            total += math.exp(x[i, j] - peak)
        loss[i] = math.log(total) + peak - x[i, labels[i]]
    return loss


@kernel
def column_sum(x: Array) -> Array:
    parts = np.zeros((8, x.shape[1]), np.float32)
    for part in prange(8):
        for i in range(part * x.shape[0] // 8, (part + 1) * x.shape[0] // 8):
            for j in range(x.shape[1]):
                parts[part, j] += x[i, j]
    total: Array = parts.sum(0)
    return total


@kernel
def transpose(x: Array) -> Array:
    y = np.empty((x.shape[1], x.shape[0]), np.float32)
    for block in prange((x.shape[1] + 31) // 32):
        for start in range(0, x.shape[0], 32):
            for j in range(block * 32, min(block * 32 + 32, x.shape[1])):
                for i in range(start, min(start + 32, x.shape[0])):
                    y[j, i] = x[i, j]
    return y


@kernel
def cumsum(x: Array) -> Array:
    y = np.empty_like(x)
    for i in prange(x.shape[0]):
        total = np.float32(0)
        for j in range(x.shape[1]):
            total += x[i, j]
            y[i, j] = total
    return y


@kernel
def blur(x: Array) -> Array:
    y = np.empty((x.shape[0] - 2, x.shape[1] - 2), np.float32)
    for i in prange(y.shape[0]):
        for j in range(y.shape[1]):
            total = np.float32(0)
            for down in range(3):
                total += x[i + down, j] + x[i + down, j + 1] + x[i + down, j + 2]
            y[i, j] = total / np.float32(9)
    return y
