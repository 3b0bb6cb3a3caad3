"""PTX that we compiled, on a GPU. The driver assembles it for each device at its first use."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from tilery_compiler.backend import Argument, Grid, OutOfResources
from tilery_compiler.backend.devices import DeviceBuffer, DeviceExecutable, Stream
from tilery_compiler.diagnostics import CallError, CompileError
from tilery_compiler.targets.nvidia.ptx.manifest import HEADER, Manifest, used_bytes
from tilery_compiler.targets.nvidia.runtime.api import bindings, call
from tilery_compiler.targets.nvidia.runtime.device import CudaDevice
from tilery_compiler.targets.nvidia.runtime.staging import Staging
from tilery_compiler.targets.nvidia.runtime.tensor_maps import encode_map

#: What a kernel may use without asking for it.
_USUAL_SHARED_BYTES, _USUAL_CLUSTER = 48 << 10, 8
_LOG_BYTES = 4096
_timed: ContextVar[list[float] | None] = ContextVar("timed", default=None)


@contextmanager
def timing() -> Iterator[list[float]]:
    seconds: list[float] = []
    token = _timed.set(seconds)
    try:
        yield seconds
    finally:
        _timed.reset(token)


class GpuExecutable(DeviceExecutable):
    def __init__(self, ptx: str, is_cooperative: bool = False) -> None:
        self._ptx, self.manifest = ptx, Manifest.from_ptx(ptx)
        self._is_cooperative = is_cooperative
        self._loaded: dict[CudaDevice, LoadedKernel] = {}

    def on(self, device: CudaDevice) -> LoadedKernel:
        if device not in self._loaded:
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
        assert isinstance(device, CudaDevice)
        blocks, kernel = manifest.blocks(grid), self.on(device)
        report = DeviceBuffer(device, manifest.report_bytes) if manifest.report_bytes else None
        address = report.address if report else 0
        parameters = manifest.encode(arguments, address, partial(encode_map, device))
        table = (ctypes.c_char_p * len(parameters))(*parameters)

        def launch() -> None:
            kernel.enqueue(stream.handle, blocks, ctypes.addressof(table) if parameters else 0)

        return partial(self._run_with_report, launch, stream, report) if report else launch

    def _run_with_report(
        self, launch: Callable[[], None], stream: Stream, report: DeviceBuffer
    ) -> None:
        stream.clear(report.address, HEADER.size)
        launch()
        header = stream.download(report.address, HEADER.size)
        size = used_bytes(header.data)
        whole = stream.download(report.address, size) if size > HEADER.size else header
        self.manifest.deliver(whole.data)


class LoadedKernel:
    """It is never unloaded. A CUDA graph may hold it, or be in the making."""

    def __init__(
        self, ptx: str, manifest: Manifest, device: CudaDevice, is_cooperative: bool
    ) -> None:
        if manifest.shared_bytes > device.shared_bytes:
            raise OutOfResources(manifest.shared_bytes, device.shared_bytes, "shared memory")
        self.device, self._manifest, attributes = device, manifest, bindings().CUfunction_attribute
        with device.current():
            function = call("cuModuleGetFunction", _assemble(ptx, device), manifest.entry.encode())
            most = call(
                "cuFuncGetAttribute", attributes.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function
            )
            if manifest.threads > most:
                raise OutOfResources(manifest.threads, most, "threads")
            if manifest.shared_bytes > _USUAL_SHARED_BYTES:
                attribute = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                call("cuFuncSetAttribute", function, attribute, manifest.shared_bytes)
            if manifest.cluster > _USUAL_CLUSTER:
                attribute = attributes.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
                call("cuFuncSetAttribute", function, attribute, 1)
        self.function, self._is_cooperative = function, is_cooperative
        #: Whether `cuLaunchKernel` cannot say all that its launches need.
        self.has_attributes = is_cooperative or manifest.cluster > 1

    def enqueue(self, stream: int, blocks: Grid, table: int) -> None:
        """`table` is the address of the parameters' addresses."""
        manifest = self._manifest
        if self.has_attributes:
            config = _launch_config(manifest, blocks, stream, self._is_cooperative)
            self.device.call("cuLaunchKernelEx", config, self.function, table, 0)
        else:
            shape = *blocks, manifest.threads, 1, 1, manifest.shared_bytes
            self.device.call("cuLaunchKernel", self.function, *shape, stream, table, 0)


def _assemble(ptx: str, device: CudaDevice) -> Any:
    names, log = bindings().CUjit_option, bytearray(_LOG_BYTES)
    options = [names.CU_JIT_ERROR_LOG_BUFFER, names.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
    try:
        return call("cuModuleLoadDataEx", ptx.encode() + b"\0", 2, options, [log, len(log)])
    except CallError as error:
        if not (said := log.partition(b"\0")[0].decode(errors="replace").strip()):
            raise
        message = f"the driver refused the PTX for {device.name} ({device.model}): {said}"
        raise CompileError("assembler", message, help=error.diagnostic.help) from None


def _launch_config(manifest: Manifest, blocks: Grid, stream: int, is_cooperative: bool) -> Any:
    driver = bindings()
    config, attributes = driver.CUlaunchConfig(), []
    if manifest.cluster > 1:
        attributes.append(attribute := driver.CUlaunchAttribute())
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster = attribute.value.clusterDim
        cluster.x, cluster.y, cluster.z = manifest.cluster, 1, 1
    if is_cooperative:
        attributes.append(attribute := driver.CUlaunchAttribute())
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        attribute.value.cooperative = 1
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks
    config.blockDimX, config.blockDimY, config.blockDimZ = manifest.threads, 1, 1
    config.sharedMemBytes, config.hStream = manifest.shared_bytes, stream
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config
