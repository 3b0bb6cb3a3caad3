"""Copies of a launch's host arrays on a device, which overlap and are aligned as the arrays are."""

from __future__ import annotations

import ctypes
from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from tilery_compiler.backend import Argument, BoundedPointer
from tilery_compiler.backend.devices import DeviceBuffer, Stream
from tilery_compiler.diagnostics import CallError
from tilery_compiler.host_memory import merged_spans

_ALIGNMENT = 256


class Staging:
    def __init__(self, stream: Stream, arguments: Sequence[Argument]) -> None:
        self._stream = stream
        self._spans = merged_spans(
            (a.start, a.stop) for a in arguments if isinstance(a, BoundedPointer)
        )
        if any(start == 0 < stop for start, stop in self._spans):
            message = "an argument is only an address, so it cannot be copied to the GPU"
            raise CallError("argument-kind", message, help="pass an array")
        self._buffers, self._shifts = [], []
        for start, stop in self._spans:
            buffer = DeviceBuffer(stream.device, start % _ALIGNMENT + stop - start)
            self._buffers.append(buffer)
            self._shifts.append(buffer.address + start % _ALIGNMENT - start)
            stream.upload(start + self._shifts[-1], start, stop - start)
        #: The launch's arguments, as the device sees them.
        self.arguments = [self._moved(a) if isinstance(a, BoundedPointer) else a for a in arguments]

    def copy_back(self) -> None:
        """Writes only bytes that differ, since an input may lie in read-only memory."""
        for (start, stop), shift in zip(self._spans, self._shifts, strict=True):
            if new := self._stream.download(start + shift, stop - start).data:
                old = np.asarray((ctypes.c_uint8 * len(new)).from_address(start))
                np.copyto(old, new, where=old != new)

    def _moved(self, memory: BoundedPointer) -> BoundedPointer:
        place = bisect_right(self._spans, memory.start, key=lambda span: span[0]) - 1
        shift = self._shifts[place]
        return BoundedPointer(memory.address + shift, memory.start + shift, memory.stop + shift)
