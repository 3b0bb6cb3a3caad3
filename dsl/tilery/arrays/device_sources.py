"""Views of PyTorch's tensors, and of arrays with `__cuda_array_interface__` or DLPack."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tilery.arrays import dlpack
from tilery.arrays.device_views import DeviceView
from tilery.arrays.kinds import (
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
        return _TensorView.of(name, value) if value.is_cuda else None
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
    return view.laid_out(replace(view.layout, writable=False)) if is_read_only else view


def _says_enough(interface: Mapping[str, Any]) -> bool:
    """Before version 3 it does not tell when the array is ready. It cannot name bf16 or fp8."""
    return bool(interface["version"] >= 3 and not _is_nameless(interface["typestr"]))


def _is_nameless(typestr: str) -> bool:
    return typestr[1:].startswith("V") or typestr[1:] == "f1"


class _TensorView(DeviceView):
    names_stream = False
    owner: Any

    @classmethod
    def of(cls, name: str, tensor: Any) -> DeviceView:
        torch, number = sys.modules["torch"], tensor.get_device()
        address, strides = tensor_memory(name, tensor)
        dtype = dtype_named(name, str(tensor.dtype).removeprefix("torch."))
        layout = Layout(dtype, tuple(tensor.shape), strides)
        # As in PyTorch's own generated code: `current_stream` would make an object each time.
        handle = torch._C._cuda_getCurrentRawStream(number)
        stream = gpus().numbered(number).stream(handle)
        return cls(require_aligned(name, address, dtype), layout, stream, True, tensor)

    def new(self, layout: Layout) -> DeviceView:
        dtype = getattr(sys.modules["torch"], layout.dtype.numpy.name)
        try:
            tensor = self.owner.new_empty(layout.shape, dtype=dtype)
        except sys.modules["torch"].OutOfMemoryError:
            raise MemoryError from None
        return _TensorView(tensor.data_ptr(), layout, self.stream, True, tensor)

    def storage(self) -> tuple[int, int]:
        storage = self.owner.untyped_storage()
        return storage.data_ptr(), storage.data_ptr() + storage.nbytes()

    allocation = storage

    def export(self, like: Any) -> Any:
        return self.owner

    def needs_gradient(self) -> bool:
        return bool(self.owner.requires_grad and sys.modules["torch"].is_grad_enabled())

    def note_written(self) -> None:
        sys.modules["torch"].autograd.graph.increment_version(self.owner)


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
