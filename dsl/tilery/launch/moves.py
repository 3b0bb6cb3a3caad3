"""Copies and fills device arrays, on the stream of their target. Elements move as their bits."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from tilery.arrays.device_views import DeviceArray, DeviceView
from tilery.arrays.layout import Layout
from tilery.frontend.tile_file import load_tile_file
from tilery.runtime.tile_kernels import KernelFile
from tilery_compiler.ir.core import Number
from tilery_compiler.ir.types import integer_type

_RANK, _BLOCK = 4, 512


@cache
def _kernels() -> KernelFile:
    return KernelFile(load_tile_file(Path(__file__).with_suffix(".tile")))


def fill(target: DeviceView, value: Number) -> None:
    layout = target.layout
    bits = np.array(value, layout.dtype.numpy).view(f"u{layout.dtype.size}").item()
    if bits == 0 and layout.is_contiguous_from(0):
        target.stream.clear(target.address, layout.extent[1])
    else:
        for part in _parts(target, target):
            _launch(_kernels().fill, bits, part)


def copy(source: DeviceView, target: DeviceView) -> None:
    """They have one shape."""
    for parts in zip(_parts(source, target), _parts(target, target), strict=True):
        _launch(_kernels().copy, *parts)


def _launch(kernel: Any, source: object, target: DeviceArray) -> None:
    kernel[(-(-math.prod(target.shape) // _BLOCK),)](source, target, BLOCK=_BLOCK)


def _parts(view: DeviceView, like: DeviceView) -> Iterator[DeviceArray]:
    """Views of four axes that together make the array. None if it is empty."""
    layout = view.layout
    shape, strides = (1,) * _RANK + layout.shape, (0,) * _RANK + layout.strides
    part = Layout(
        integer_type(8 * layout.dtype.size, signed=False), shape[-_RANK:], strides[-_RANK:]
    )
    for place in () if layout.is_empty else np.ndindex(shape[:-_RANK]):
        offset = sum(map(math.prod, zip(place, strides, strict=False))) * layout.dtype.size
        yield DeviceArray(DeviceView(view.address + offset, part, like.stream, True, view))
