"""The ways in which a trial's arrays lie in memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tilery.frontend.signature import Parameter
from tilery_compiler.ir.types import Array, Shape

CONTIGUOUS, BROADCAST = "contiguous", "broadcast"


def _padded(shape: Shape) -> tuple[Shape, tuple[slice, ...]]:
    return tuple(size + 3 for size in shape), tuple(slice(1, size + 1) for size in shape)


#: Each gives the shape of a larger array, and the index that cuts the wanted shape out of it.
_CUTS: dict[str, Callable[[Shape], tuple[Shape, tuple[slice, ...]]]] = {
    "padded": _padded,
    "strided": lambda shape: ((*shape[:-1], 2 * shape[-1]), (slice(None, None, 2),)),
    "reversed": lambda shape: (shape, (slice(None, None, -1),) * len(shape)),
}
ARRANGEMENTS = (CONTIGUOUS, "transposed", *_CUTS, BROADCAST)


def arrangements_of(parameter: Parameter) -> tuple[str, ...]:
    """Only an input can repeat its elements."""
    return tuple(name for name in ARRANGEMENTS if name != BROADCAST or parameter.access == "in")


def repeated(parameter: Parameter, array: Array) -> Array:
    """With the axes that may be 1 cut to 1, or if there are none, with a first stride of 0."""
    if not array.size or not array.ndim:
        return array
    cuts = tuple(slice(1 if axis.broadcasts else None) for axis in parameter.shape)
    is_declared = any(axis.broadcasts for axis in parameter.shape)
    return array[cuts].copy() if is_declared else np.broadcast_to(array[:1].copy(), array.shape)


def arranged(array: Array, arrangement: str) -> Array:
    """A copy with the same values. What lies between its elements is NaN, or has every bit set."""
    if arrangement == BROADCAST:
        return array
    if arrangement not in _CUTS or not array.ndim:
        return array.copy(order="F" if arrangement == "transposed" else "C")
    shape, cuts = _CUTS[arrangement](array.shape)
    index: Any = (..., *cuts)
    view: Array = filled(shape, array.dtype, 0xFF)[index]
    view[...] = array
    return view


def filled(shape: Shape, dtype: np.dtype[np.generic], byte: int) -> Array:
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8).fill(byte & 1 if dtype == np.bool_ else byte)
    return array
