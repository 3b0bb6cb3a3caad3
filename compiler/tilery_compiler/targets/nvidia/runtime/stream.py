"""Streams, whose work runs in order and after the call that asked for it, and device memory."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tilery_compiler.diagnostics import TileryError
from tilery_compiler.ir.types import Array
from tilery_compiler.targets.nvidia.runtime.api import bindings, call
from tilery_compiler.targets.nvidia.runtime.device import Device

#: The handle of the legacy default stream.
DEFAULT = 1
_SWEEPS = 8


class Buffer:
    """Memory on a device, aligned to 256 bytes, that is freed with this object."""

    def __init__(self, device: Device, size: int) -> None:
        self.address = int(device.call("cuMemAlloc", max(size, 1)))
        weakref.finalize(self, _free, device, self.address).atexit = False


def _free(device: Device, address: int) -> None:
    # After a fault every call fails, and the next one that has a caller will say so.
    with suppress(TileryError), device.current():
        call("cuCtxSynchronize")
        call("cuMemFree", address)


@cache
def _sweeper(device: Device) -> Buffer:
    return Buffer(device, 2 * device.cache_bytes)


class Stream(NamedTuple):
    device: Device
    handle: int = DEFAULT

    def finish(self) -> None:
        self.device.call("cuStreamSynchronize", self.handle)

    def upload(self, target: int, source: int, size: int) -> None:
        """From the host, whose memory must stay as it is until the stream has finished."""
        if size:
            self.device.call("cuMemcpyHtoDAsync", target, source, size, self.handle)

    def download(self, source: int, size: int) -> Array:
        """Waits for the bytes."""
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
        """Its later work starts after all that `other` has been given so far."""
        if other == self:
            return
        with self._event("DISABLE_TIMING") as event:
            call("cuEventRecord", event, other.handle)
            call("cuStreamWaitEvent", self.handle, event, 0)

    def seconds(self, enqueue: Callable[[], object]) -> float:
        """How long the device takes over the work that `enqueue` puts on this stream.

        First the device empties its cache, which also keeps it busy while `enqueue` runs.
        """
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
