"""Devices, with streams. Each is used through its primary context, which libraries share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tilery_compiler.backend.devices import Device, DeviceBuffer, Stream
from tilery_compiler.diagnostics import TileryError
from tilery_compiler.ir.types import Array
from tilery_compiler.targets.nvidia.runtime.api import bindings, call

#: The handle of the legacy default stream.
DEFAULT = 1
_SWEEPS = 8


class CudaDevice(Device):
    _made: ClassVar[dict[int, CudaDevice]] = {}

    @classmethod
    def numbered(cls, number: int) -> CudaDevice:
        """One object for each, also when threads ask at once."""
        return cls._made.get(number) or cls._made.setdefault(number, cls(number))

    @classmethod
    def holding(cls, address: int) -> CudaDevice:
        attribute = bindings().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        return cls.numbered(int(call("cuPointerGetAttribute", attribute, address)))

    def __init__(self, number: int) -> None:
        self.number, self._handle = number, call("cuDeviceGet", number)
        self.name = call("cuDeviceGetName", 256, self._handle).partition(b"\0")[0].decode()
        major, minor = (self._fact(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        self.generation, self.model = major, f"sm_{major}{minor}"
        self.target = f"cuda:{self.model}"
        self.shared_bytes = self._fact("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.multiprocessors = self._fact("MULTIPROCESSOR_COUNT")
        self.threads_per_multiprocessor = self._fact("MAX_THREADS_PER_MULTIPROCESSOR")
        self.cache_bytes = self._fact("L2_CACHE_SIZE")
        self.context = int(call("cuDevicePrimaryCtxRetain", self._handle))

    def __repr__(self) -> str:
        return f"cuda:{self.number}"

    @contextmanager
    def current(self) -> Iterator[None]:
        if self._is_current():
            yield
            return
        call("cuCtxPushCurrent", self.context)
        try:
            yield
        finally:
            call("cuCtxPopCurrent")

    def call(self, name: str, *arguments: object) -> Any:
        if self._is_current():  # Entering `current` would take as long as a launch.
            return call(name, *arguments)
        with self.current():
            return call(name, *arguments)

    def _is_current(self) -> bool:
        return int(call("cuCtxGetCurrent")) == self.context

    def stream(self, handle: int | None = None) -> CudaStream:
        return CudaStream(self, handle or DEFAULT)

    def allocate(self, size: int) -> int:
        return int(self.call("cuMemAlloc", size))

    def free(self, address: int) -> None:
        # After a fault every call fails, and the next one that has a caller will say so.
        with suppress(TileryError), self.current():
            call("cuCtxSynchronize")
            call("cuMemFree", address)

    def allocation(self, address: int) -> tuple[int, int]:
        start, size = self.call("cuMemGetAddressRange", address)
        return int(start), int(start) + size

    def _fact(self, name: str) -> int:
        attribute = getattr(bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", attribute, self._handle))


@cache
def _sweeper(device: CudaDevice) -> DeviceBuffer:
    return DeviceBuffer(device, 2 * device.cache_bytes)


class CudaStream(NamedTuple):
    """A `Stream`."""

    device: CudaDevice
    handle: int = DEFAULT

    def finish(self) -> None:
        self.device.call("cuStreamSynchronize", self.handle)

    def upload(self, target: int, source: int, size: int) -> None:
        if size:
            self.device.call("cuMemcpyHtoDAsync", target, source, size, self.handle)

    def download(self, source: int, size: int) -> Array:
        data = np.empty(size, np.uint8)
        if size:
            self.device.call("cuMemcpyDtoHAsync", data.ctypes.data, source, size, self.handle)
        self.finish()
        return data

    def copy(self, target: int, source: int, size: int) -> None:
        if size:
            self.device.call("cuMemcpyDtoDAsync", target, source, size, self.handle)

    def clear(self, target: int, size: int) -> None:
        if size:
            self.device.call("cuMemsetD8Async", target, 0, size, self.handle)

    def follow(self, other: Stream) -> None:
        if other == self:
            return
        with self._event("DISABLE_TIMING") as event:
            call("cuEventRecord", event, other.handle)
            call("cuStreamWaitEvent", self.handle, event, 0)

    def seconds(self, enqueue: Callable[[], object]) -> float:
        """First the device empties its cache, which also keeps it busy while `enqueue` runs."""
        with self._event("DEFAULT") as start, self._event("DEFAULT") as stop:
            for _ in range(_SWEEPS):
                self.clear(_sweeper(self.device).address, 2 * self.device.cache_bytes)
            call("cuEventRecord", start, self.handle)
            enqueue()
            call("cuEventRecord", stop, self.handle)
            call("cuEventSynchronize", stop)
            return float(call("cuEventElapsedTime", start, stop)) / 1000

    @contextmanager
    def _event(self, flag: str) -> Iterator[Any]:
        with self.device.current():
            event = call("cuEventCreate", getattr(bindings().CUevent_flags, f"CU_EVENT_{flag}"))
            try:
                yield event
            finally:
                call("cuEventDestroy", event)
