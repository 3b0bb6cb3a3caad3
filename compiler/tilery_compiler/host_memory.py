"""Reaches this process's memory from NumPy, by address."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilery_compiler.ir.types import Array, DType, Shape


def items_at(address: int, count: int, dtype: np.dtype[Any], stride: int) -> Array:
    """A writable view of `count` items that are `stride` bytes apart. Nothing is checked."""
    return _view(address, dtype.str, (count,), (stride,), None)


def array_at(
    address: int, dtype: DType, shape: Shape, strides: Sequence[int], owner: object = None
) -> Array:
    """A writable view, which keeps `owner` alive. Strides count elements."""
    if 0 in shape:
        return np.empty(shape, dtype.numpy)
    steps = tuple(stride * dtype.size for stride in strides)
    return _view(address, f"=u{dtype.size}", shape, steps, owner).view(dtype.numpy)


def _view(address: int, typestr: str, shape: Shape, strides: Shape, owner: object) -> Array:
    facts = {"data": (address, False), "shape": shape, "strides": strides}
    interface = {"version": 3, "typestr": typestr, **facts}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def merged_spans(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Starts and stops in order, with those that overlap or touch made one."""
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(stop, merged[-1][1])
        else:
            merged.append((start, stop))
    return merged


def turns(addresses: Array) -> Iterator[Array]:
    """Splits the lanes of an atomic into groups without a repeated address, earlier lanes first."""
    order = np.argsort(addresses, kind="stable")
    ordered = addresses[order]
    ranks = np.arange(order.size) - np.searchsorted(ordered, ordered)
    by_rank = order[np.argsort(ranks, kind="stable")]
    yield from np.split(by_rank, np.cumsum(np.bincount(ranks))[:-1])
