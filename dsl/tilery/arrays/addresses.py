"""Objects that are no arrays, but have `data_ptr()` and `dtype`. Triton takes them as pointers."""

from __future__ import annotations

import ctypes
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from tilery.arrays.kinds import ANYWHERE, NUMPY, ArrayKind
from tilery.arrays.layout import Layout
from tilery.plan.values import as_dtype, as_size
from tilery_compiler.diagnostics import CallError
from tilery_compiler.ir.types import Array, DType, Shape


class _Address(NamedTuple):
    owner: object
    address: int
    layout: Layout
    allocation: tuple[int, int]


class AddressKind(ArrayKind):
    """Believes what more an object tells of itself: `untyped_storage()`, `shape` and `stride()`."""

    def open(self, name: str, value: Any) -> tuple[Any, int, Hashable]:
        if (device := getattr(getattr(value, "device", None), "type", "cpu")) != "cpu":
            message = f"`{name}` is an address on `{device}`, and only the host's are taken"
            raise CallError("argument-device", message, help="pass the tensor itself")
        dtype = as_dtype(f"{name}.dtype", getattr(value, "dtype", None), None)
        address = as_size(f"`{name}.data_ptr()`", value.data_ptr(), None, ANYWHERE[1])
        if address % dtype.size:
            message = f"`{name}` cannot be seen as {dtype}, since its address is misaligned"
            raise CallError("argument-layout", message)
        storage = value.untyped_storage() if hasattr(value, "untyped_storage") else None
        allocation, layout = ANYWHERE, Layout.contiguous(dtype, (0,))
        if storage is not None and hasattr(storage, "nbytes"):
            allocation = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
            layout = Layout.contiguous(dtype, (max(0, allocation[1] - address) // dtype.size,))
        if hasattr(value, "shape") and hasattr(value, "stride"):
            layout = Layout(dtype, tuple(value.shape), tuple(value.stride()))
        return (
            _Address(value, address, layout, allocation),
            address,
            (layout, allocation is ANYWHERE),
        )

    def layout(self, name: str, handle: Any) -> Layout:
        layout: Layout = handle.layout
        return layout

    def empty(self, shape: Shape, dtype: DType) -> tuple[Any, int]:
        array, address = NUMPY.empty(shape, dtype)
        layout = Layout.contiguous(dtype, shape)
        return _Address(array, address, layout, NUMPY.allocation(array)), address

    def export(self, handle: Any, like: Any) -> Any:
        return handle.owner

    def as_numpy(self, handle: Any) -> Array:
        layout, (start, stop) = handle.layout, handle.layout.extent
        memory: Any = (ctypes.c_char * (stop - start)).from_address(handle.address + start)
        memory.owner = handle.owner
        strides = [stride * layout.dtype.size for stride in layout.strides]
        return np.ndarray(layout.shape, layout.dtype.numpy, memory, -start, strides)

    def allocation(self, handle: Any) -> tuple[int, int]:
        bounds: tuple[int, int] = handle.allocation
        return bounds

    def note_written(self, handle: Any) -> None:
        pass
