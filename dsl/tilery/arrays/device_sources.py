"""Views of PyTorch's tensors, and of arrays with `__cuda_array_interface__` or DLPack."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tilery.arrays import dlpack
from tilery.arrays.device_views import DeviceArrayKind, DeviceView
from tilery.arrays.kinds import (
    TORCH,
    ArrayKind,
    dlpack_device,
    dtype_named,
    is_immutable,
    kind_of,
    tensor_memory,
)
from tilery.arrays.layout import Layout
from tilery_compiler.backend.target import gpus
from tilery_compiler.diagnostics import CallError
from tilery_compiler.ir.types import DType, Shape


def view_of(name: str, value: Any) -> DeviceView | None:
    """None if the array is not on an NVIDIA GPU."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return _from_tensor(name, value) if value.is_cuda else None
    if hasattr(type(value), "_device_view"):  # One of our own.
        own: DeviceView | None = value._device_view(name)
        return own
    kind, interface = dlpack_device(name, value), getattr(value, "__cuda_array_interface__", None)
    if kind in (dlpack.CUDA, dlpack.MANAGED) and not (interface and _says_enough(interface)):
        view = _from_dlpack(name, value)
    elif interface:
        view = _from_interface(name, value, interface)
    else:
        return None
    base: Any = getattr(value, "base", None)
    if kind_of(base.__class__):
        view.base = partial(view_of, "base", base)
    is_read_only = is_immutable(value) or (interface and interface["data"][1])
    return replace(view, layout=replace(view.layout, writable=False)) if is_read_only else view


def _says_enough(interface: Mapping[str, Any]) -> bool:
    """Before version 3 it does not tell when the array is ready. It cannot name bf16 or fp8."""
    return bool(interface["version"] >= 3 and not _is_nameless(interface["typestr"]))


def _is_nameless(typestr: str) -> bool:
    return typestr[1:].startswith("V") or typestr[1:] == "f1"


class _TensorKind(DeviceArrayKind):
    """A view's owner is one of PyTorch's tensors."""

    def empty(self, layout: Layout, like: DeviceView) -> tuple[ArrayKind, DeviceView, int]:
        torch = sys.modules["torch"]
        try:
            new = like.owner.new_empty(layout.shape, dtype=getattr(torch, layout.dtype.numpy_name))
        except torch.OutOfMemoryError:
            raise MemoryError from None
        return self, _TensorView(new.data_ptr(), layout, like.stream, True, new), new.data_ptr()

    def allocation(self, handle: DeviceView) -> tuple[int, int]:
        return TORCH.allocation(handle.owner)

    storage = allocation

    def export(self, handle: DeviceView, like: Any) -> Any:
        return handle.owner

    def needs_gradient(self, handle: DeviceView) -> bool:
        return TORCH.needs_gradient(handle.owner)

    def note_written(self, handle: DeviceView) -> None:
        TORCH.note_written(handle.owner)


class _TensorView(DeviceView):
    array_kind, names_stream = _TensorKind(), False


def _from_tensor(name: str, tensor: Any) -> DeviceView:
    address, strides = tensor_memory(name, tensor)
    dtype, number = dtype_named(name, str(tensor.dtype).removeprefix("torch.")), tensor.get_device()
    # As in PyTorch's own generated code: `current_stream` would make an object each time.
    stream = (
        gpus().numbered(number).stream(sys.modules["torch"]._C._cuda_getCurrentRawStream(number))
    )
    layout = Layout(dtype, tuple(tensor.shape), strides)
    return _TensorView(require_aligned(name, address, dtype), layout, stream, True, tensor)


def require_aligned(name: str, address: int, dtype: DType, strides: Sequence[int] = ()) -> int:
    if any(number % dtype.size for number in (address, *strides)):
        message = f"the elements of `{name}` are not aligned to their {dtype.size} bytes"
        raise CallError("argument-layout", message, help="pass a copy")
    return address


def _layout(dtype: DType, shape: Shape, strides: Sequence[int] | None) -> Layout:
    return Layout.contiguous(dtype, shape) if not strides else Layout(dtype, shape, (*strides,))


def _from_interface(name: str, value: Any, interface: Mapping[str, Any]) -> DeviceView:
    address, handle = interface["data"][0], interface.get("stream")
    if _is_nameless(typestr := interface["typestr"]):
        message = f"`{name}` calls its elements `{typestr}`, which is no type's name"
        raise CallError("argument-dtype", message, help="pass it as an array that has DLPack")
    element = np.dtype(typestr)
    if interface.get("mask") is not None or handle == 0 or not element.isnative:
        message = f"`{name}` has a mask, swapped bytes or the stream 0, which kernels cannot use"
        raise CallError("argument-kind", message)
    dtype, strides = dtype_named(name, element.name), interface.get("strides") or ()
    require_aligned(name, address, dtype, strides)
    layout = _layout(dtype, tuple(interface["shape"]), [step // dtype.size for step in strides])
    stream = (gpus().holding(address) if address else gpus().numbered(0)).stream(handle)
    return DeviceView(address, layout, stream, bool(handle), value)


def _from_dlpack(name: str, value: Any) -> DeviceView:
    address, layout, device, owner = dlpack.read(name, value)
    stream = gpus().numbered(device).stream()
    return DeviceView(require_aligned(name, address, layout.dtype), layout, stream, False, owner)
