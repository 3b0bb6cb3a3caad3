"""The quickest functions that make and fill the new arrays of a shortcut."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tilery.arrays.kinds import HUGE_BYTES, NUMPY, ArrayKind
from tilery.arrays.layout import Layout
from tilery.arrays.wrappers import opened
from tilery.launch.executor import fill
from tilery_compiler.backend.devices import Device
from tilery_compiler.ir.core import Number


def maker(kind: ArrayKind, layout: Layout, device: Device | None) -> Callable[[], object]:
    if kind is NUMPY:
        return partial(np.empty, layout.shape, layout.dtype.numpy)
    torch, guards = sys.modules["torch"], sys.modules.get("torch._C._dynamo.guards")
    shape, strides, dtype = layout.shape, layout.strides, getattr(torch, layout.dtype.numpy_name)
    # What PyTorch's own compiler calls: `torch.empty` spends longer on its arguments alone.
    quick = getattr(guards, "_empty_strided_cuda" if device else "_empty_strided_cpu", None)
    if not device:
        if quick and 0 < layout.extent[1] < HUGE_BYTES:
            return partial(quick, shape, strides, dtype)
        return lambda: kind.empty(layout, None)[1]
    number = device.number
    usual = partial(torch.empty, shape, dtype=dtype, device=torch.device("cuda", number))
    if not quick or layout.is_empty:
        return usual
    current = torch._C._cuda_getDevice  # The quick one knows only this device.
    return lambda: quick(shape, strides, dtype) if current() == number else usual()


def filler(
    kind: ArrayKind, layout: Layout, device: Device | None, value: Number
) -> Callable[[Any], None]:
    if not device:
        return partial(fill, kind, value=value)
    if any(np.array(value, layout.dtype.numpy).tobytes()) or not layout.is_contiguous_from(0):
        return lambda tensor: fill(*opened("an output", tensor), value)
    # Zeros, the usual value, need no look at the tensor.
    stream, size = current_stream(device), layout.extent[1]
    return lambda tensor: device.stream(stream()).clear(tensor.data_ptr(), size)


def current_stream(device: Device) -> Callable[[], int]:
    return partial(sys.modules["torch"]._C._cuda_getCurrentRawStream, device.number)
