"""The one way to the driver: `call("cuDeviceGet", 0)` gives the results, or raises."""

from __future__ import annotations

from functools import cache
from typing import Any

from tilery_compiler.diagnostics import CallError, KernelError, TileryError

_WITHOUT_GPU = "`sim:sm_80` and `sim:sm_90` run the same code without a GPU"
#: What a running kernel causes. The driver tells of it at some later call, and at all after that.
_FAULTS = frozenset(
    f"CUDA_ERROR_{name}"
    for name in (
        *("ILLEGAL_ADDRESS", "MISALIGNED_ADDRESS", "INVALID_ADDRESS_SPACE", "ILLEGAL_INSTRUCTION"),
        *("LAUNCH_FAILED", "LAUNCH_TIMEOUT", "HARDWARE_STACK_ERROR", "INVALID_PC", "ASSERT"),
    )
)
_HINTS = {
    "CUDA_ERROR_NO_DEVICE": f"check CUDA_VISIBLE_DEVICES; {_WITHOUT_GPU}",
    "CUDA_ERROR_NOT_INITIALIZED": "a forked process cannot use its parent's GPU: spawn it instead",
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": "update the NVIDIA driver",
    "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES": "use fewer warps, or set `maxnreg`",
    "CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE": "use no more programs than the GPU holds at once",
    "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED": "a kernel that asserts or prints cannot be captured",
}


class OutOfMemory(CallError, MemoryError):
    """The device has no memory left."""


@cache
def bindings() -> Any:
    """cuda-python's module `driver`, initialised."""
    try:
        from cuda.bindings import driver
    except ImportError:
        message = "the target `cuda` needs the package cuda-python, which is not installed"
        raise CallError("no-driver", message, help=_WITHOUT_GPU) from None
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError:
        message = "the target `cuda` needs an NVIDIA driver, and none was found"
        raise CallError("no-driver", message, help=_WITHOUT_GPU) from None
    if status:
        message = f"the NVIDIA driver cannot start: {_described(driver, status)}"
        raise CallError("no-driver", message, help=_HINTS.get(status.name, _WITHOUT_GPU))
    return driver


def call(name: str, *arguments: object) -> Any:
    """The function's result, a list if it has several, or None."""
    try:
        status, *results = getattr(bindings(), name)(*arguments)
    except RuntimeError as error:
        message = f"the NVIDIA driver cannot run `{name}`: {error}"
        raise CallError("driver", message, help="update the NVIDIA driver") from None
    if status:
        raise failure(name, status)
    return results[0] if len(results) == 1 else results or None


@cache
def address_of(name: str, since: int) -> int:
    """Of the C function as CUDA's version `since` had it, and not its per-thread-stream variant."""
    flags = bindings().CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM
    if not (address := int(call("cuGetProcAddress", name.encode(), since, int(flags))[0])):
        message = f"the NVIDIA driver has no `{name}`"
        raise CallError("driver", message, help="update the NVIDIA driver")
    return address


def failure(name: str, number: int) -> TileryError:
    status = bindings().CUresult(number)
    reason = _described(bindings(), status)
    if status.name in _FAULTS:
        hint = "this process cannot use the GPU again; the target `sim:sm_80` can tell the line"
        return KernelError("device-fault", f"a kernel failed on the GPU: {reason}", help=hint)
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        return OutOfMemory("out-of-memory", f"`{name}` failed: {reason}")
    return CallError("driver", f"`{name}` failed: {reason}", help=_HINTS.get(status.name))


def _described(driver: Any, status: Any) -> str:
    unknown, text = driver.cuGetErrorString(status)
    return str(status.name) if unknown else f"{text.decode()} ({status.name})"
