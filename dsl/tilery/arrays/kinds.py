"""The kinds of array that a call may hold. PyTorch is only ever found in `sys.modules`."""

from __future__ import annotations

import ctypes
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tilery.arrays.layout import Layout
from tilery.arrays.values import as_dtype, as_size
from tilery.frontend.type_names import DTYPES_BY_NAME
from tilery_compiler.diagnostics import CallError
from tilery_compiler.host_memory import array_at
from tilery_compiler.ir.types import DTYPES, Array, DType
from tilery_compiler.system import HOST

#: The allocation of a pointer about which nothing is known.
ANYWHERE = (0, 2**64 - 1)


class ArrayKey(NamedTuple):
    """All that a plan may depend on, beside an array's kind and address. Quicker than a `Layout`.

    Each part is as the array's library has it. Native code fills one with the words that it reads.
    """

    dtype: Any
    shape: Any
    strides: Any
    #: The rest of its layout: whether it is writable, aligned, and in this machine's byte order.
    flags: Any
    needs_gradient: Any

    @classmethod
    def of(cls, layout: Layout, needs_gradient: bool = False) -> ArrayKey:
        flags = layout.writable, layout.native
        return cls(layout.dtype, layout.shape, layout.strides, flags, needs_gradient)


class ArrayKind(ABC):
    """`open` and `empty` give a handle, which keeps the memory alive; the others take one."""

    is_on_device = False

    @abstractmethod
    def open(self, name: str, value: Any) -> tuple[Any, int, ArrayKey]:
        """A handle, the address, and what settles `layout` and `needs_gradient`."""

    @abstractmethod
    def layout(self, name: str, handle: Any) -> Layout: ...

    def empty(self, layout: Layout, like: Any) -> tuple[ArrayKind, Any, int]:
        """A contiguous array for a caller who passed the handle `like`. Raises MemoryError.

        Gives its kind, its handle and its address.
        """
        return NUMPY.empty(layout, None)

    @abstractmethod
    def as_numpy(self, handle: Any) -> Array:
        """The same memory."""

    @abstractmethod
    def allocation(self, handle: Any) -> tuple[int, int]:
        """The start and stop of the memory of which the array is a view."""

    def snapshot(self, handle: Any) -> Callable[[], object]:
        """A function that gives all of the array's allocation the bytes that it has now."""
        start, stop = self.allocation(handle)
        saved = bytes((ctypes.c_char * (stop - start)).from_address(start)) if start else b""
        return partial(ctypes.memmove, start, saved, len(saved))

    def export(self, handle: Any, like: Any) -> Any:
        """What the caller gets for an output, having passed the array `like`."""
        return handle

    def needs_gradient(self, handle: Any) -> bool:
        return False

    def note_written(self, handle: Any) -> None:  # noqa: B027
        """Tells the array's library that it has been changed in place."""


def dtype_named(name: str, type_name: str) -> DType:
    if type_name not in DTYPES_BY_NAME:
        message = f"`{name}` holds {type_name}, which kernels cannot use"
        raise CallError("argument-dtype", message, help=f"the types are {' '.join(DTYPES)}")
    return DTYPES_BY_NAME[type_name]


def _address(array: Array) -> int:
    # NumPy's C ABI puts the data pointer right after the object header. Reading it there makes
    # no helper objects, as `array.ctypes.data` does.
    return _word_at(id(array) + _OBJECT_HEADER).value


_word_at = ctypes.c_size_t.from_address
_OBJECT_HEADER = object.__basicsize__


class NumPyKind(ArrayKind):
    def open(self, name: str, value: Any) -> tuple[Any, int, ArrayKey]:
        key = ArrayKey(value.dtype, value.shape, value.strides, value.flags.num, False)
        return value, _address(value), key

    def layout(self, name: str, handle: Any) -> Layout:
        dtype = dtype_named(name, handle.dtype.name)
        strides = tuple(
            abs(step) // dtype.size * (-1 if step < 0 else 1) for step in handle.strides
        )
        native = handle.dtype.isnative and handle.flags.aligned
        return Layout(dtype, handle.shape, strides, handle.flags.writeable, native)

    def empty(self, layout: Layout, like: Any) -> tuple[ArrayKind, Any, int]:
        try:
            array = np.empty(layout.shape, layout.dtype.numpy)
        except ValueError:
            raise MemoryError from None
        return self, array, _address(array)

    def as_numpy(self, handle: Any) -> Array:
        return np.asarray(handle)

    def allocation(self, handle: Any) -> tuple[int, int]:
        owner = handle
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        if not owner.flags.forc:
            return byte_bounds(owner)
        start = _address(owner)
        return start, start + owner.nbytes


class MaskedKind(NumPyKind):
    def open(self, name: str, value: Any) -> tuple[Any, int, ArrayKey]:
        message = f"`{name}` is a masked array, and a kernel would not see its mask"
        raise CallError("argument-kind", message, help=f"pass `{name}.filled(value)`")


class DLPackKind(NumPyKind):
    """Any other library's arrays, seen through NumPy."""

    def open(self, name: str, value: Any) -> tuple[Any, int, ArrayKey]:
        if dlpack_device(name, value) not in (1, 3):
            raise NotOnHost(name)  # DLPack's 1 and 3 are plain and pinned host memory.
        try:
            array, is_writable = np.from_dlpack(value), not is_immutable(value)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            if not hasattr(value, "__array__"):
                raise CallError("argument-kind", f"`{name}` cannot be read: {error}") from None
            # NumPy takes neither bf16 nor fp8 through DLPack. This may be a copy.
            array, is_writable = np.asarray(value).view(), False
        if not is_writable:
            array.flags.writeable = False
        return super().open(name, array)

    def export(self, handle: Any, like: Any) -> Any:
        has_namespace = hasattr(like, "__array_namespace__")
        return like.__array_namespace__().asarray(handle) if has_namespace else handle


def dlpack_device(name: str, value: Any) -> int | None:
    """DLPack's number for the kind of device that it is on. None if it has no DLPack."""
    if not hasattr(type(value), "__dlpack__"):
        return None
    try:
        return int(value.__dlpack_device__()[0])
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        message = f"`{name}` does not lie in the memory of one device: {error}"
        hint = "pass an array that is whole, on one device, and not deleted"
        if type(value).__name__.endswith("Tracer"):
            message = f"`{name}` is being traced by JAX, so it has no memory"
            hint = "call it outside `jit`, `grad` and `vmap`, or through `jax.pure_callback`"
        raise CallError("argument-kind", message, help=hint) from None


def is_immutable(value: object) -> bool:
    """These libraries never change an array, but their DLPack capsules do not say so."""
    libraries = (cls.__module__.partition(".")[0] for cls in type(value).__mro__)
    return not {"jax", "jaxlib", "tensorflow"}.isdisjoint(libraries)


def tensor_memory(name: str, tensor: Any) -> tuple[int, tuple[int, ...]]:
    """The address and the strides of one of PyTorch's tensors, on any device."""
    try:
        address, strides = tensor.data_ptr(), tensor.stride()
        if (address or not tensor.numel()) and not tensor.is_neg():
            return address, strides
    except RuntimeError:
        pass
    message = f"`{name}` is not a tensor whose values lie in memory at regular strides"
    hint = "make it one, as `to_dense()` and `resolve_neg()` do"
    raise CallError("argument-kind", message, help=hint)


class TorchKind(ArrayKind):
    def open(self, name: str, value: Any) -> tuple[Any, int, ArrayKey]:
        if not value.is_cpu:
            raise NotOnHost(name)
        address, strides = tensor_memory(name, value)
        misalignment = address % value.itemsize
        key = ArrayKey(value.dtype, value.shape, strides, misalignment, self.needs_gradient(value))
        return value, address, key

    def layout(self, name: str, handle: Any) -> Layout:
        dtype = dtype_named(name, str(handle.dtype).removeprefix("torch."))
        native = handle.data_ptr() % dtype.size == 0
        return Layout(dtype, tuple(handle.shape), handle.stride(), native=native)

    def empty(self, layout: Layout, like: Any) -> tuple[ArrayKind, Any, int]:
        try:
            tensor = sys.modules["torch"].empty(
                layout.shape, dtype=_torch_dtype(layout.dtype), device="cpu"
            )
        except RuntimeError:
            raise MemoryError from None
        address, size = tensor.data_ptr(), tensor.nbytes
        if size >= HUGE_BYTES:  # As NumPy does for its own arrays.
            HOST.prefer_huge_pages(address, size)
        return self, tensor, address

    def as_numpy(self, handle: Any) -> Array:
        # `Tensor.numpy` refuses bf16, and leaves the tensor unable to be resized.
        layout = self.layout("", handle)
        return array_at(handle.data_ptr(), layout.dtype, layout.shape, layout.strides, handle)

    def allocation(self, handle: Any) -> tuple[int, int]:
        storage = handle.untyped_storage()
        return storage.data_ptr(), storage.data_ptr() + storage.nbytes()

    def needs_gradient(self, handle: Any) -> bool:
        return bool(handle.requires_grad and sys.modules["torch"].is_grad_enabled())

    def note_written(self, handle: Any) -> None:
        sys.modules["torch"].autograd.graph.increment_version(handle)


#: From this size on, page faults in a new array cost more than most kernels that fill it.
HUGE_BYTES = 4 << 20


@lru_cache
def _torch_dtype(dtype: DType) -> Any:
    return getattr(sys.modules["torch"], dtype.numpy_name)


class _Address(NamedTuple):
    owner: object
    address: int
    layout: Layout
    allocation: tuple[int, int]


@lru_cache(maxsize=256, typed=True)
def _cached_dtype(name: str, given: object) -> DType:
    return as_dtype(f"{name}.dtype", given, None)


class AddressKind(ArrayKind):
    """Objects that are no arrays, but have `data_ptr()` and `dtype`. Triton takes them as pointers.

    It believes what more one tells of itself: `untyped_storage()`, `shape` and `stride()`.
    """

    def open(self, name: str, value: Any) -> tuple[Any, int, ArrayKey]:
        address, allocation, parts = self.describe(name, value)
        key = ArrayKey(*parts)
        layout = Layout(key.dtype, key.shape, key.strides)
        return _Address(value, address, layout, allocation), address, key

    @staticmethod
    def describe(name: str, value: Any) -> tuple[int, tuple[int, int], tuple[Any, ...]]:
        """Its address, its allocation and the parts of its key. With no shape, it is one row."""
        if hasattr(value, "device") and (device := getattr(value.device, "type", "cpu")) != "cpu":
            message = f"`{name}` is an address on `{device}`, and only the host's are taken"
            raise CallError("argument-device", message, help="pass the tensor itself")
        # A repeated launch comes here too, so the usual case takes the fewest steps.
        given, address = getattr(value, "dtype", None), value.data_ptr()
        try:
            dtype = _cached_dtype(name, given)
        except TypeError:  # It has no hash.
            dtype = _cached_dtype.__wrapped__(name, given)
        if type(address) is not int or not 0 <= address <= ANYWHERE[1]:
            address = as_size(f"`{name}.data_ptr()`", address, None, ANYWHERE[1])
        if address % dtype.size:
            message = f"`{name}` cannot be seen as {dtype}, since its address is misaligned"
            raise CallError("argument-layout", message)
        storage = value.untyped_storage() if hasattr(value, "untyped_storage") else None
        allocation = ANYWHERE
        if storage is not None and hasattr(storage, "nbytes"):
            allocation = (start := storage.data_ptr()), start + storage.nbytes()
        is_bounded = allocation is not ANYWHERE
        if hasattr(value, "shape") and hasattr(value, "stride"):
            shape, strides = tuple(value.shape), tuple(value.stride())
        else:
            size = (allocation[1] - address) // dtype.size if is_bounded else 0
            shape, strides = (size if size > 0 else 0,), (1,)
        return address, allocation, (dtype, shape, strides, is_bounded, False)

    def layout(self, name: str, handle: Any) -> Layout:
        layout: Layout = handle.layout
        return layout

    def as_numpy(self, handle: Any) -> Array:
        owner, address, layout, _ = handle
        return array_at(address, layout.dtype, layout.shape, layout.strides, owner)

    def allocation(self, handle: Any) -> tuple[int, int]:
        bounds: tuple[int, int] = handle.allocation
        return bounds


class NotOnHost(CallError):
    """The array may be on a GPU. This reaches the caller only if it is not."""

    def __init__(self, name: str) -> None:
        message = f"`{name}` is neither in the host's memory nor on an NVIDIA GPU"
        super().__init__("argument-device", message, help="copy it to the CPU first")
        self.args = (name,)


NUMPY, TORCH = NumPyKind(), TorchKind()
_DLPACK = DLPackKind()


@lru_cache(maxsize=256)
def kind_of(cls: type) -> ArrayKind | None:
    """None if values of this class are not arrays."""
    if isinstance(own := getattr(cls, "array_kind", None), ArrayKind):
        return own
    if issubclass(cls, np.ndarray):
        masked = sys.modules.get("numpy.ma")
        return MaskedKind() if masked and issubclass(cls, masked.MaskedArray) else NUMPY
    torch = sys.modules.get("torch")
    if torch and issubclass(cls, torch.Tensor):
        return TORCH
    if hasattr(cls, "__dlpack__") or hasattr(cls, "__cuda_array_interface__"):
        return _DLPACK
    return AddressKind() if hasattr(cls, "data_ptr") else None
