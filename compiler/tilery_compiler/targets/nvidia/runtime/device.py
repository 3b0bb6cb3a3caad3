"""Devices. Each is used through its primary context, which PyTorch and other libraries share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tilery_compiler.targets.nvidia.runtime.api import bindings, call


class Device:
    """Made by `device_numbered`."""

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
        """Makes it this thread's device, and then gives the thread back the one that it had."""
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

    def allocation(self, address: int) -> tuple[int, int]:
        """The start and stop of the allocation that holds an address."""
        start, size = self.call("cuMemGetAddressRange", address)
        return int(start), int(start) + size

    def _fact(self, name: str) -> int:
        attribute = getattr(bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", attribute, self._handle))


_devices: dict[int, Device] = {}


def device_numbered(number: int) -> Device:
    """One object for each, also when threads ask at once."""
    return _devices.get(number) or _devices.setdefault(number, Device(number))


def device_holding(address: int) -> Device:
    attribute = bindings().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return device_numbered(int(call("cuPointerGetAttribute", attribute, address)))
