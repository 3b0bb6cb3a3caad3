"""PTX that we compiled, on a GPU. The driver assembles it for each device at its first use."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

from tilery_compiler.backend import Argument, Grid
from tilery_compiler.backend.devices import Device, DeviceBuffer, DeviceExecutable, Stream
from tilery_compiler.backend.native import NativeExecutable, NativeLaunch, NeedsPython
from tilery_compiler.targets.nvidia.ptx.manifest import HEADER, Manifest, used_bytes
from tilery_compiler.targets.nvidia.runtime.device import CudaDevice
from tilery_compiler.targets.nvidia.runtime.loaded import LoadedKernel
from tilery_compiler.targets.nvidia.runtime.native import RecordLauncher
from tilery_compiler.targets.nvidia.runtime.staging import Staging
from tilery_compiler.targets.nvidia.runtime.tensor_maps import encode_map

_timed: ContextVar[list[float] | None] = ContextVar("timed", default=None)


@contextmanager
def timing() -> Iterator[list[float]]:
    seconds: list[float] = []
    token = _timed.set(seconds)
    try:
        yield seconds
    finally:
        _timed.reset(token)


class GpuExecutable(DeviceExecutable, NativeExecutable):
    def __init__(self, ptx: str, is_cooperative: bool = False) -> None:
        self._ptx, self.manifest = ptx, Manifest.from_ptx(ptx)
        self._is_cooperative = is_cooperative
        self._loaded: dict[Device, LoadedKernel] = {}

    def on(self, device: Device) -> LoadedKernel:
        if device not in self._loaded:
            assert isinstance(device, CudaDevice)
            self._loaded[device] = LoadedKernel(
                self._ptx, self.manifest, device, self._is_cooperative
            )
        return self._loaded[device]

    def launch(self, grid: Grid, arguments: Sequence[Argument]) -> None:
        """On host arrays, which are copied to the first device and back."""
        if 0 in grid:
            return
        stream = CudaDevice.numbered(0).stream()
        staging = Staging(stream, arguments)
        enqueue = self.prepare(stream, grid, staging.arguments)
        try:
            if (seconds := _timed.get()) is None:
                enqueue()
            else:
                seconds.append(stream.seconds(enqueue))
        finally:
            staging.copy_back()

    def prepare(
        self, stream: Stream, grid: Grid, arguments: Sequence[Argument]
    ) -> Callable[[], None]:
        """The launch waits for the kernel only if it asserts or prints."""
        if 0 in grid:
            return lambda: None
        manifest, device = self.manifest, stream.device
        blocks, kernel = manifest.blocks(grid, device.multiprocessors), self.on(device)
        report = DeviceBuffer(device, manifest.report_bytes) if manifest.report_bytes else None
        address = report.address if report else 0
        parameters = manifest.encode(grid, arguments, address, partial(encode_map, kernel.device))
        table = (ctypes.c_char_p * len(parameters))(*parameters)

        def launch() -> None:
            kernel.enqueue(stream.handle, blocks, ctypes.addressof(table) if parameters else 0)

        return partial(self._run_with_report, launch, stream, report) if report else launch

    def native(self, device: Device | None) -> NativeLaunch:
        if device is None:
            raise NeedsPython("its arrays must be copied to the GPU")
        if self.manifest.report_bytes:
            raise NeedsPython("its kernel asserts or prints")
        return RecordLauncher(self.on(device)).native()

    def _run_with_report(
        self, launch: Callable[[], None], stream: Stream, report: DeviceBuffer
    ) -> None:
        stream.clear(report.address, HEADER.size)
        launch()
        header = stream.download(report.address, HEADER.size)
        size = used_bytes(header.data)
        whole = stream.download(report.address, size) if size > HEADER.size else header
        self.manifest.deliver(whole.data)
