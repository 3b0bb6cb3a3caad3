"""DLPack's capsules for arrays on a GPU, with and without a version."""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilery.arrays.kinds import dtype_named
from tilery.arrays.layout import Layout
from tilery_compiler.diagnostics import CallError
from tilery_compiler.ir.types import DType

#: The kinds of device: the host, a GPU's own memory, and managed memory.
CPU, CUDA, MANAGED = 1, 2, 13
_TYPE_CODES = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 5: "complex{}", 6: "bool"}
_TYPE_CODES |= {10: "float8_e4m3fn", 12: "float8_e5m2"}
_READ_ONLY, _IS_COPIED = 1, 2
#: DLPack's number for CUDA's legacy default stream.
_DEFAULT_STREAM = 1


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context_and_deleter", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", DLTensor),
    )


_pointer_in, _has_name = (
    ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)((name, ctypes.pythonapi))
    for name, result in (
        ("PyCapsule_GetPointer", ctypes.c_void_p),
        ("PyCapsule_IsValid", ctypes.c_int),
    )
)


def _opened(capsule: object) -> tuple[DLTensor, int]:
    """Its tensor and its flags."""
    if not _has_name(capsule, b"dltensor_versioned"):
        return DLTensor.from_address(_pointer_in(capsule, b"dltensor")), 0
    whole = _Versioned.from_address(_pointer_in(capsule, b"dltensor_versioned"))
    if whole.major != 1:
        raise BufferError(f"it has version {whole.major} of DLPack")
    return whole.tensor, whole.flags


def read(name: str, value: Any) -> tuple[int, Layout, int, object]:
    """The address, the layout, the device and the owner, ready for the default stream.

    The owner is the capsule, which is left unused so that it frees the tensor itself.
    """
    try:
        try:
            capsule = value.__dlpack__(stream=_DEFAULT_STREAM, max_version=(1, 1))
        except TypeError:  # It is from before there were versions.
            capsule = value.__dlpack__(stream=_DEFAULT_STREAM)
        tensor, flags = _opened(capsule)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise CallError("argument-kind", f"`{name}` cannot be read: {error}") from None
    spelling = _TYPE_CODES.get(tensor.code) if tensor.lanes == 1 else None
    dtype = dtype_named(name, (spelling or f"DLPack's type {tensor.code}").format(tensor.bits))
    axes = (ctypes.c_int64 * tensor.rank).from_address
    shape = tuple(axes(tensor.shape or 0))
    strides = axes(tensor.strides) if tensor.strides else Layout.contiguous(dtype, shape).strides
    layout = Layout(dtype, shape, tuple(strides), not flags & (_READ_ONLY | _IS_COPIED))
    return tensor.data + tensor.byte_offset, layout, tensor.device_id, capsule


def capsule_of(
    interface: dict[str, Any],
    dtype: DType,
    device: int,
    owner: object,
    most: tuple[int, int] | None,
) -> Any:
    """NumPy makes it without touching the memory, and supplies the C function that frees it."""
    bits = interface | {"typestr": np.dtype(f"u{dtype.size}").str}
    array = np.asarray(SimpleNamespace(__array_interface__=bits, owner=owner))
    capsule = array.__dlpack__(max_version=most)
    tensor, _ = _opened(capsule)
    tensor.device_type, tensor.device_id = CUDA, device
    codes = {spelling.format(dtype.bits): code for code, spelling in _TYPE_CODES.items()}
    tensor.code = codes[dtype.numpy_name]
    return capsule
