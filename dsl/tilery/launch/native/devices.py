"""The parts of a shortcut on PyTorch's CUDA tensors."""

from __future__ import annotations

import ctypes
import sys
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from tilery.arrays.device_sources import view_of
from tilery.arrays.device_views import DeviceView
from tilery.arrays.layout import Layout
from tilery.launch import moves
from tilery.launch.native.records import NOT_LAUNCHED, GpuLaunch, Map
from tilery_compiler.backend import Argument, Grid, Memory
from tilery_compiler.backend.devices import Device
from tilery_compiler.ir.core import Number
from tilery_compiler.ir.types import DTYPES
from tilery_compiler.targets.cpu.manifest import Slot
from tilery_compiler.targets.nvidia.ptx.tensor_maps import MAP_BYTES, Recipe, TensorMap
from tilery_compiler.targets.nvidia.runtime.api import address_of, failure
from tilery_compiler.targets.nvidia.runtime.device import DEFAULT, CudaDevice
from tilery_compiler.targets.nvidia.runtime.executable import GpuExecutable
from tilery_compiler.targets.nvidia.runtime.tensor_maps import map_encoder

_GRID = ctypes.c_int64 * 3
#: The version of CUDA whose signatures steps.py follows.
_SINCE = 4000
#: For each tensor map of a launch: the arrays, and the shapes, that it remembers.
_ARRAYS_KEPT, _SHAPES_KEPT = 256, 16


class DeviceLaunch:
    """Has a launch record like a CPU's, and then its tensor maps. The driver reads all in place."""

    def __init__(self, executable: GpuExecutable, device: Device, stream: int | None) -> None:
        assert isinstance(device, CudaDevice)
        self._kernel, self._manifest = executable.on(device), executable.manifest
        #: None for a pointer.
        self.parameters = [DTYPES.get(name) for name in self._manifest.parameters]
        end = 8 * (Slot.ARGUMENTS + len(self.parameters))
        self._map_offsets = range(end, end + MAP_BYTES * len(self._manifest.tensor_maps), MAP_BYTES)
        self._offsets = (*range(8 * Slot.ARGUMENTS, end, 8), *self._map_offsets)
        self._stream = _current_stream(device) if stream is None else stream.__index__

    def record(self, grid: Grid, arguments: Sequence[Argument]) -> bytes:
        header = bytes(_GRID(*grid)).ljust(8 * Slot.ARGUMENTS, b"\0")
        encoded = self._manifest.encode(arguments, 0, lambda _: bytes(MAP_BYTES))
        return header + b"".join(each.ljust(8, b"\0") for each in encoded)

    def natively(self) -> GpuLaunch | None:
        kernel, manifest = self._kernel, self._manifest
        if kernel.has_attributes:
            return None
        return GpuLaunch(
            get_context=address_of("cuCtxGetCurrent", _SINCE),
            launch=address_of("cuLaunchKernel", _SINCE),
            context=kernel.device.context,
            function=int(kernel.function),
            threads=manifest.threads,
            shared_bytes=manifest.shared_bytes,
            offsets=self._offsets,
            stream=self._stream,
        )

    def conclude(self, address: int, status: int) -> None:
        """Explains a failure, or makes the launch that native code has left alone."""
        if status != NOT_LAUNCHED:
            raise failure("cuLaunchKernel", status)
        table = array("Q", [address + offset for offset in self._offsets])
        blocks = self._manifest.blocks(_GRID.from_address(address))  # type: ignore[arg-type]
        self._kernel.enqueue(self._stream() or DEFAULT, blocks, table.buffer_info()[0])

    def maps(self, start: int) -> Iterator[Map]:
        """For a record that starts at the word `start`."""
        for recipe, offset in zip(self._manifest.tensor_maps, self._map_offsets, strict=True):
            terms = *recipe["sizes"], *recipe["strides"]
            places = [int(term) for term in terms if isinstance(term, str)]
            reads = tuple(start + Slot.ARGUMENTS + place for place in (recipe["base"], *places))
            yield Map(start + offset // 8, reads, self._encoder(recipe, places))

    def _encoder(self, recipe: Recipe, places: list[int]) -> Callable[[bytes], bytes]:
        """It takes the words of the array's address, and of the integers at `places`."""
        device, names = self._kernel.device, self._manifest.parameters

        @lru_cache(_SHAPES_KEPT)
        def shaped(words: bytes) -> Callable[[int], bytes]:
            # The fingerprint vouches for the alignment of the address.
            arguments: list[Argument] = [Memory(0, 0, 0)] * len(names)
            for index, place in enumerate(places):
                dtype = DTYPES[names[place]].numpy
                arguments[place] = np.frombuffer(words, dtype, 1, 8 * index).item()
            return map_encoder(device, TensorMap.from_recipe(recipe, names, arguments))

        @lru_cache(_ARRAYS_KEPT)
        def encode(words: bytes) -> bytes:
            return shaped(words[8:])(int.from_bytes(words[:8], "little"))

        return encode


def maker(device: Device, layout: Layout) -> Callable[[], object]:
    torch, number = sys.modules["torch"], device.number
    dtype = getattr(torch, layout.dtype.numpy_name)
    usual = partial(torch.empty, layout.shape, dtype=dtype, device=torch.device("cuda", number))
    # What PyTorch's own compiler calls. It is quicker, but knows only the current device.
    quick = getattr(sys.modules.get("torch._C._dynamo.guards"), "_empty_strided_cuda", None)
    if not quick or layout.is_empty:
        return usual
    current, shape, strides = torch._C._cuda_getDevice, layout.shape, layout.strides
    return lambda: quick(shape, strides, dtype) if current() == number else usual()


def filler(like: DeviceView, value: Number) -> Callable[[Any], None]:
    """For tensors of its layout. Zeros, the usual value, need no look at the tensor."""
    layout, device = like.layout, like.stream.device
    if any(np.array(value, layout.dtype.numpy).tobytes()) or not layout.is_contiguous_from(0):
        return partial(_fill, value=value)
    stream, size = _current_stream(device), layout.extent[1]
    return lambda tensor: device.stream(stream()).clear(tensor.data_ptr(), size)


def _fill(tensor: Any, value: Number) -> None:
    view = view_of("an output", tensor)
    assert view
    moves.fill(view, value)


def _current_stream(device: Device) -> Callable[[], int]:
    return partial(sys.modules["torch"]._C._cuda_getCurrentRawStream, device.number)
