"""Arguments that stand for arrays: retyped ones, tensor descriptors, and mere types."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NoReturn

from tilery.arrays.device_sources import require_aligned, view_of
from tilery.arrays.device_views import DEVICE, DeviceView
from tilery.arrays.kinds import ArrayKey, ArrayKind, NotOnHost, kind_of
from tilery.arrays.layout import Layout
from tilery.arrays.tracing import is_tracing
from tilery.arrays.values import as_dtype, shown
from tilery_compiler.diagnostics import CallError
from tilery_compiler.ir.types import Array


def _kind(name: str, array: Any) -> ArrayKind:
    if (kind := kind_of(array.__class__)) is None:
        raise CallError("argument-kind", f"`{name}` must be an array, but it is {shown(array)}")
    return kind


def opened(name: str, array: Any) -> tuple[ArrayKind, Any]:
    """An array's kind and handle."""
    kind = _kind(name, array)
    try:
        return kind, kind.open(name, array)[0]
    except NotOnHost:
        if (view := view_of(name, array)) is None:
            raise
        return view.array_kind, view


class _Retyped(ArrayKind):
    """A handle is the new type, with the kind and the handle of the array beneath."""

    def open(self, name: str, value: Any) -> tuple[Any, int, ArrayKey]:
        kind, dtype = _kind(name, value.base), as_dtype("dtype", value.dtype, None)
        handle, address, key = kind.open(name, value.base)
        if address % dtype.size:
            message = f"`{name}` cannot be seen as {dtype}, since its address is misaligned"
            raise CallError("argument-layout", message)
        return (dtype, kind, handle), address, key._replace(flags=(kind, dtype, key.flags))

    def layout(self, name: str, handle: Any) -> Layout:
        dtype, kind, base = handle
        layout: Layout = kind.layout(name, base)
        if dtype.size == layout.dtype.size:
            return replace(layout, dtype=dtype)
        return replace(layout, dtype=dtype, shape=(layout.extent[1] // dtype.size,), strides=(1,))

    def as_numpy(self, handle: Any) -> Array:
        dtype, kind, base = handle
        array: Array = kind.as_numpy(base)
        array = array if array.itemsize == dtype.size else array.reshape(-1)
        retyped: Array = array.view(dtype.numpy)
        return retyped

    def allocation(self, handle: Any) -> tuple[int, int]:
        bounds: tuple[int, int] = handle[1].allocation(handle[2])
        return bounds

    def needs_gradient(self, handle: Any) -> bool:
        return bool(handle[1].needs_gradient(handle[2]))

    def note_written(self, handle: Any) -> None:
        handle[1].note_written(handle[2])


class TensorWrapper:
    """The memory of `base` as elements of another type. Other attributes are those of `base`."""

    array_kind: ClassVar[ArrayKind] = _Retyped()

    def __init__(self, base: Any, dtype: Any) -> None:
        self.base, self.dtype = base, dtype

    def __repr__(self) -> str:
        return f"TensorWrapper[{self.dtype}]({self.base!r})"

    def _device_view(self, name: str) -> DeviceView | None:
        if (base := view_of(name, self.base)) is None:
            return None
        dtype = as_dtype("dtype", self.dtype, None)
        require_aligned(name, base.address, dtype)
        layout = self.array_kind.layout(name, (dtype, DEVICE, base))
        return replace(base, layout=layout, base=lambda: base)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "base":
            raise AttributeError(name)
        found = getattr(self.base, name)
        if name in ("clone", "contiguous", "cpu", "new_empty", "to"):
            return lambda *args, **kwargs: TensorWrapper(found(*args, **kwargs), self.dtype)
        return found


def _is_traced(array: Any) -> bool:
    """Whether it is one of PyTorch's tensors, whose memory may not exist yet."""
    return is_tracing() and hasattr(array, "stride")


def reinterpret(tensor: Any, dtype: Any) -> Any:
    """`tensor` for a kernel that is to see its bits as `dtype`."""
    base = tensor.base if isinstance(tensor, TensorWrapper) else tensor
    if _is_traced(base):
        own = as_dtype("tensor", base.dtype, None)
    else:
        kind, handle = opened("tensor", base)
        own = kind.layout("tensor", handle).dtype
    is_same = own is as_dtype("dtype", dtype, None)
    return base if is_same else TensorWrapper(base, dtype)


@dataclass
class TensorDescriptor:
    """An array that a kernel reads and writes in blocks. Strides count elements."""

    base: Any
    shape: Sequence[int]
    strides: Sequence[int]
    block_shape: Sequence[int]
    padding: str = "zero"
    round_f32_to_tf32: bool = False

    @classmethod
    def from_tensor(
        cls,
        tensor: Any,
        block_shape: Sequence[int],
        padding: str = "zero",
        round_f32_to_tf32: bool = False,
    ) -> TensorDescriptor:
        if _is_traced(tensor):
            shape, strides = tuple(tensor.shape), tensor.stride()
        else:
            kind, handle = opened("tensor", tensor)
            layout = kind.layout("tensor", handle)
            shape, strides = layout.shape, layout.strides
        return cls(tensor, shape, strides, block_shape, padding, round_f32_to_tf32)


@dataclass
class MockTensor:
    """Tells `warmup` the type of an array, and its shape if that matters."""

    dtype: Any
    shape: Sequence[int] | None = None

    @staticmethod
    def wrap_dtype(arg: Any) -> Any:
        return MockTensor(arg) if type(arg).__name__ == "dtype" else arg


class _Absent(ArrayKind):
    def open(self, name: str, value: Any) -> tuple[Any, int, ArrayKey]:
        return value.layout, 0, ArrayKey.of(value.layout)

    def layout(self, name: str, handle: Any) -> Layout:
        layout: Layout = handle
        return layout

    def _refuse(self, *_: object) -> NoReturn:
        raise AssertionError("a call with placeholders is planned, but never run")

    empty = as_numpy = allocation = note_written = _refuse  # type: ignore[assignment, unused-ignore]


@dataclass(frozen=True)
class Placeholder:
    """An array without memory, in a call that is only compiled."""

    array_kind: ClassVar[ArrayKind] = _Absent()
    layout: Layout
