"""An array on a GPU as a call sees it, and the one that a call gives to a user of no library."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NoReturn

import numpy as np

from tilery.arrays import dlpack
from tilery.arrays.kinds import NUMPY, ArrayKey, ArrayKind
from tilery.arrays.layout import Layout
from tilery_compiler.backend.devices import DeviceBuffer, Stream
from tilery_compiler.backend.target import gpus
from tilery_compiler.diagnostics import CallError
from tilery_compiler.host_memory import array_at
from tilery_compiler.ir.types import Array, Shape


class DeviceArrayKind(ArrayKind):
    """A handle is a `DeviceView`."""

    is_on_device = True

    def open(self, name: str, value: Any) -> tuple[Any, int, ArrayKey]:
        return value, value.address, ArrayKey.of(value.layout, self.needs_gradient(value))

    def layout(self, name: str, handle: DeviceView) -> Layout:
        return handle.layout

    def empty(self, layout: Layout, like: DeviceView) -> tuple[ArrayKind, DeviceView, int]:
        buffer = DeviceBuffer(like.stream.device, layout.extent[1])
        return self, DeviceView(buffer.address, layout, like.stream, True, buffer), buffer.address

    def as_numpy(self, handle: DeviceView) -> Array:
        """A copy, which therefore cannot be written."""
        layout, (start, stop) = handle.layout, handle.layout.extent
        data = handle.stream.download(handle.address + start, stop - start)
        array = array_at(data.ctypes.data - start, layout.dtype, layout.shape, layout.strides, data)
        array.flags.writeable = False
        return array

    def allocation(self, handle: DeviceView) -> tuple[int, int]:
        return (0, 0) if handle.layout.is_empty else handle.stream.device.allocation(handle.address)

    def storage(self, handle: DeviceView) -> tuple[int, int]:
        """The memory of the whole array. Its `allocation` may be a pool, which others use too."""
        if whole := handle.base():
            return whole.array_kind.storage(whole)
        start, stop = handle.layout.extent
        return handle.address + start, handle.address + stop

    def snapshot(self, handle: DeviceView) -> Callable[[], object]:
        (start, stop), stream = self.storage(handle), handle.stream
        saved = DeviceBuffer(stream.device, stop - start)
        stream.copy(saved.address, start, stop - start)
        return lambda: stream.copy(start, saved.address, stop - start)

    def export(self, handle: DeviceView, like: Any) -> Any:
        """As an array of the library of `like`, if that has `from_dlpack` or `asarray`."""
        namespace = getattr(like, "__array_namespace__", None)
        library = namespace() if namespace else sys.modules[type(like).__module__.partition(".")[0]]
        # Another array's stream is sure to exist only as long as that array does.
        lasting = handle.stream.device.stream()
        lasting.follow(handle.stream)
        array = DeviceArray(replace(handle, stream=lasting))
        take = getattr(library, "from_dlpack", None) or getattr(library, "asarray", None)
        with lasting.device.current():
            return take(array) if take else array


DEVICE = DeviceArrayKind()


@dataclass(eq=False)
class DeviceView:
    array_kind: ClassVar[DeviceArrayKind] = DEVICE
    #: Whether `stream` is the array's own, and not just its library's current one.
    names_stream: ClassVar[bool] = True

    address: int
    layout: Layout
    #: The array is ready for work on this stream.
    stream: Stream
    #: Whether its library will go on using that stream. If not, a call must finish before it ends.
    keeps_stream: bool
    #: Keeps the memory alive.
    owner: Any
    #: Gives the array that it is a view of, if its library tells.
    base: Callable[[], DeviceView | None] = lambda: None

    def reshaped(self, shape: Shape) -> DeviceView:
        """Of a contiguous array."""
        return replace(self, layout=Layout.contiguous(self.layout.dtype, shape))


class DeviceArray:
    """An array on a GPU, which other libraries take by DLPack or `__cuda_array_interface__`."""

    def __init__(self, view: DeviceView) -> None:
        self._view = view
        self.shape, self.dtype = view.layout.shape, view.layout.dtype.numpy

    def __repr__(self) -> str:
        return f"<DeviceArray {self._view.layout} on {self._view.stream.device}>"

    def _device_view(self, name: str) -> DeviceView:
        return replace(self._view, owner=self)

    @classmethod
    def from_numpy(cls, values: Any, device: int = 0) -> DeviceArray:
        """A contiguous copy on the GPU with this number."""
        array = np.asarray(values)
        array = np.asarray(array, array.dtype.newbyteorder("="), order="C")
        layout = Layout.contiguous(NUMPY.layout("values", array).dtype, array.shape)
        stream = gpus().numbered(device).stream()
        buffer = DeviceBuffer(stream.device, array.nbytes)
        stream.upload(buffer.address, array.ctypes.data, array.nbytes)
        stream.finish()
        return cls(DeviceView(buffer.address, layout, stream, True, buffer))

    def numpy(self) -> Array:
        """A copy on the host, made once the work on the array has finished."""
        return DEVICE.as_numpy(self._view).copy()

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise CallError("argument-device", f"{self} is not on the host", help="call `.numpy()`")

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        view = self._view
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (0 if view.layout.is_empty else view.address, False),
            "strides": tuple(stride * self.dtype.itemsize for stride in view.layout.strides),
            "stream": view.stream.handle,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._view.stream.device.number

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        view, device = self._view, self._view.stream.device
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError(f"{self} can be shared, but not copied; `.numpy()` copies it")
        if stream != -1:
            device.stream(stream).follow(view.stream)
        interface = self.__cuda_array_interface__ | {"data": (view.address, False)}
        return dlpack.capsule_of(interface, view.layout.dtype, device.number, self, max_version)
