"""Views of PyTorch's tensors, and of arrays with `__cuda_array_interface__` or DLPack."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilery.runtime.arrays import NotOnHost, dtype_named, kind_of
from tilery.runtime.devices.views import DEVICE, DeviceArray, DeviceView
from tilery.runtime.layout import Layout
from tilery.runtime.values import as_dtype
from tilery.runtime.wrappers import Placeholder, TensorWrapper
from tilery_compiler.diagnostics import CallError
from tilery_compiler.gpu.device import device_holding, device_numbered
from tilery_compiler.gpu.stream import DEFAULT, Stream
from tilery_compiler.ir.types import DType, Shape

#: DLPack's numbers for a GPU's own memory and for managed memory.
_ON_GPU = (2, 13)
_TYPE_CODES = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 5: "complex{}", 6: "bool"}
_TYPE_CODES |= {10: "float8_e4m3fn", 12: "float8_e5m2"}


def views_of(names: Sequence[str], values: Sequence[Any]) -> tuple[str, list[Any]]:
    """The target of a call with an array on a GPU, and its values with views for the arrays."""
    seen = list(values)
    views: dict[str, DeviceView] = {}
    others: list[str] = []
    for slot, (name, value) in enumerate(zip(names, values, strict=True)):
        if kind_of(value.__class__) and not isinstance(value, Placeholder):
            if view := view_of(name, value):
                seen[slot] = views[name] = view
            else:
                others.append(name)
    if not views:
        raise NotOnHost(next(n for n in others if not _is_on_host(n, values[names.index(n)])))
    # An empty array's interface has no address by which to find its device.
    placed = {name: view for name, view in views.items() if view.address} or views
    first, device = next((name, view.stream.device) for name, view in placed.items())
    for name in (*others, *(n for n, view in placed.items() if view.stream.device is not device)):
        where = f"on {views[name].stream.device}" if name in views else "not"
        message = f"`{first}` is on {device}, but `{name}` is {where}"
        raise CallError("argument-device", message, help="put all arrays on one device")
    for view in (view for view in views.values() if view.stream.device is not device):
        view.stream = Stream(device)
    return device.target, seen


def _is_on_host(name: str, value: Any) -> bool:
    kind = kind_of(value.__class__)
    try:
        return bool(kind and kind.open(name, value))
    except NotOnHost:
        return False


def view_of(name: str, value: Any) -> DeviceView | None:
    """None if the array is not on an NVIDIA GPU."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return _TensorView.of(name, value) if value.is_cuda else None
    if isinstance(value, DeviceArray):
        return replace(value._view, owner=value)
    if isinstance(value, TensorWrapper):
        return _retyped(name, value)
    interface = getattr(value, "__cuda_array_interface__", None)
    has_dlpack = hasattr(value, "__dlpack__") and value.__dlpack_device__()[0] in _ON_GPU
    # The interface has no names for bf16 and fp8.
    if interface and not (has_dlpack and interface["typestr"][1] == "V"):
        return _from_interface(name, value, interface)
    return _from_dlpack(name, value) if has_dlpack else None


class _TensorView(DeviceView):
    owner: Any

    @classmethod
    def of(cls, name: str, tensor: Any) -> DeviceView:
        torch, number = sys.modules["torch"], tensor.get_device()
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg():
            message = f"`{name}` is not a tensor whose values lie in memory at regular strides"
            hint = "make it one, as `to_dense()` and `resolve_neg()` do"
            raise CallError("argument-kind", message, help=hint)
        dtype = dtype_named(name, str(tensor.dtype).removeprefix("torch."))
        layout = Layout(dtype, tuple(tensor.shape), tensor.stride())
        # As in PyTorch's own generated code: `current_stream` would make an object each time.
        handle = torch._C._cuda_getCurrentRawStream(number)
        stream = Stream(device_numbered(number), handle or DEFAULT)
        return cls(_aligned(name, tensor.data_ptr(), dtype), layout, stream, True, tensor)

    def new(self, layout: Layout, stream: Stream) -> DeviceView:
        dtype = getattr(sys.modules["torch"], layout.dtype.numpy.name)
        try:
            tensor = self.owner.new_empty(layout.shape, dtype=dtype)
        except sys.modules["torch"].OutOfMemoryError:
            raise MemoryError from None
        return _TensorView(tensor.data_ptr(), layout, stream, True, tensor)

    def allocation(self) -> tuple[int, int]:
        storage = self.owner.untyped_storage()
        return storage.data_ptr(), storage.data_ptr() + storage.nbytes()

    def export(self, like: Any) -> Any:
        return self.owner

    def needs_gradient(self) -> bool:
        return bool(self.owner.requires_grad and sys.modules["torch"].is_grad_enabled())

    def note_written(self) -> None:
        sys.modules["torch"].autograd.graph.increment_version(self.owner)


def _aligned(name: str, address: int, dtype: DType, strides: Sequence[int] = ()) -> int:
    if any(number % dtype.size for number in (address, *strides)):
        message = f"the elements of `{name}` are not aligned to their {dtype.size} bytes"
        raise CallError("argument-layout", message, help="pass a copy")
    return address


def _layout(dtype: DType, shape: Shape, strides: Sequence[int] | None) -> Layout:
    return Layout.contiguous(dtype, shape) if not strides else Layout(dtype, shape, (*strides,))


def _retyped(name: str, wrapper: TensorWrapper) -> DeviceView | None:
    if (base := view_of(name, wrapper.base)) is None:
        return None
    dtype = as_dtype("dtype", wrapper.dtype, None)
    _aligned(name, base.address, dtype)
    return replace(base, layout=wrapper.array_kind.layout(name, (dtype, DEVICE, base)))


def _from_interface(name: str, value: Any, interface: Mapping[str, Any]) -> DeviceView:
    (address, is_read_only), handle = interface["data"], interface.get("stream")
    element = np.dtype(interface["typestr"])
    if interface.get("mask") is not None or handle == 0 or not element.isnative:
        message = f"`{name}` has a mask, swapped bytes or the stream 0, which kernels cannot use"
        raise CallError("argument-kind", message)
    dtype, strides = dtype_named(name, element.name), interface.get("strides") or ()
    _aligned(name, address, dtype, strides)
    layout = _layout(dtype, tuple(interface["shape"]), [step // dtype.size for step in strides])
    stream = Stream(device_holding(address) if address else device_numbered(0), handle or DEFAULT)
    return DeviceView(
        address, replace(layout, writable=not is_read_only), stream, bool(handle), value
    )


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _from_dlpack(name: str, value: Any) -> DeviceView:
    """The capsule is kept as it is, so that it frees the tensor itself."""
    try:
        capsule = value.__dlpack__(stream=DEFAULT)
        tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise CallError("argument-kind", f"`{name}` cannot be read: {error}") from None
    spelling = _TYPE_CODES.get(tensor.code) if tensor.lanes == 1 else None
    dtype = dtype_named(name, (spelling or f"DLPack's type {tensor.code}").format(tensor.bits))
    strides = tensor.strides[: tensor.ndim] if tensor.strides else None
    layout = _layout(dtype, tuple(tensor.shape[: tensor.ndim]), strides)
    address = _aligned(name, (tensor.data or 0) + tensor.byte_offset, dtype)
    return DeviceView(address, layout, Stream(device_numbered(tensor.device_id)), False, capsule)
