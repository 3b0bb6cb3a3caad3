"""A kernel on one device, whose driver has assembled its PTX."""

from __future__ import annotations

from typing import Any

from tilery_compiler.backend import Grid, OutOfResources
from tilery_compiler.diagnostics import CallError, CompileError
from tilery_compiler.targets.nvidia.ptx.limits import USUAL_SHARED_BYTES
from tilery_compiler.targets.nvidia.ptx.manifest import Manifest
from tilery_compiler.targets.nvidia.runtime.api import bindings, call
from tilery_compiler.targets.nvidia.runtime.device import CudaDevice

#: What a kernel may use without asking for it.
_USUAL_CLUSTER = 8
_LOG_BYTES = 4096


class LoadedKernel:
    """It is never unloaded. A CUDA graph may hold it, or be in the making."""

    def __init__(
        self, ptx: str, manifest: Manifest, device: CudaDevice, is_cooperative: bool
    ) -> None:
        if manifest.shared_bytes > device.shared_bytes:
            raise OutOfResources(manifest.shared_bytes, device.shared_bytes, "shared memory")
        self.device, self.manifest, attributes = device, manifest, bindings().CUfunction_attribute
        with device.current():
            function = call("cuModuleGetFunction", _assemble(ptx, device), manifest.entry.encode())
            most = call(
                "cuFuncGetAttribute", attributes.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function
            )
            if manifest.threads > most:
                raise OutOfResources(manifest.threads, most, "threads")
            if manifest.shared_bytes > USUAL_SHARED_BYTES:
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
        manifest = self.manifest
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
