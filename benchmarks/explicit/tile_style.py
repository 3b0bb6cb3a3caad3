"""Launches the kernels of kernels.tile."""

from __future__ import annotations

from pathlib import Path

import numpy as np

import tilery
from tilery import cdiv
from tilery_compiler.ir.types import Array

_KERNELS = tilery.load(Path(__file__).with_name("kernels.tile"))


def fir(x: Array, taps: Array) -> Array:
    y = np.empty(len(x) - len(taps) + 1, x.dtype)
    _KERNELS.fir[(cdiv(len(y), 256),)](x, taps, y, BLOCK=256)
    return y


def median(image: Array) -> Array:
    result, (height, width) = np.empty_like(image), image.shape
    _KERNELS.median[cdiv(height, 8), cdiv(width, 256)](image, result, BY=8, BX=256)
    return result


def halve(image: Array) -> Array:
    height, width = image.shape[0] // 2, image.shape[1] // 2
    result = np.empty((height, width, 3), image.dtype)
    _KERNELS.halve[height, cdiv(width, 128)](image, result, BX=128)
    return result


def life(cells: Array) -> Array:
    following, (height, width) = np.empty_like(cells), cells.shape
    _KERNELS.life[cdiv(height, 16), cdiv(width, 128)](cells, following, BY=16, BX=128)
    return following


def garch(returns: Array) -> Array:
    variances = np.empty_like(returns)
    _KERNELS.garch[(cdiv(len(returns), 32),)](returns, variances, BLOCK=32)
    return variances


def forces(at: Array, near: Array) -> Array:
    force = np.empty_like(at)
    _KERNELS.forces[(len(at),)](at, near, force)
    return force


def tridiagonal(diagonal: Array, right: Array) -> Array:
    ratios, x = np.empty_like(right), np.empty_like(right)
    _KERNELS.tridiagonal[(cdiv(x.shape[1], 64),)](diagonal, right, ratios, x, BLOCK=64)
    return x


def edit_distance(a: Array, b: Array) -> Array:
    row, distance = np.empty(a.shape, np.int32), np.empty(a.shape[1], np.int32)
    _KERNELS.edit_distance[(cdiv(len(distance), 32),)](a, b, row, distance, BLOCK=32)
    return distance


def search(keys: Array, queries: Array) -> Array:
    places, steps = np.empty(len(queries), np.int64), len(keys).bit_length()
    _KERNELS.search[(cdiv(len(queries), 128),)](keys, queries, places, steps, BLOCK=128)
    return places


def min_plus(a: Array, b: Array) -> Array:
    c = np.empty((len(a), b.shape[1]), a.dtype)
    _KERNELS.min_plus[cdiv(len(a), 32), cdiv(b.shape[1], 64)](a, b, c, BM=32, BN=64, BK=16)
    return c
