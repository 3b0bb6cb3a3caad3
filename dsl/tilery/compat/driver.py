"""Answers what host code asks Triton's driver about the device, for the current target.

Unless one has been asked for, that is PyTorch's GPU if it has one, as Triton's users expect.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from tilery.compat.compiling import GPUTarget
from tilery.compat.kernels import JITFunction
from tilery.plan.targets import current_target, torch_on_gpu
from tilery.plan.variants import front_end_digest
from tilery_compiler.backend.target import GPU_FAMILY, DeviceProperties, gpus, target_on


def _properties(device: Any = None) -> DeviceProperties:
    """`device` is a GPU's number, or has it as `index`. By default it is the current one."""
    torch = torch_on_gpu()
    if not torch and current_target() != GPU_FAMILY:
        return DeviceProperties.of(current_target())
    if not isinstance(number := getattr(device, "index", device), int):
        number = torch.cuda.current_device() if torch else 0
    return target_on(gpus().numbered(number)).properties


class Driver:
    def __init__(self) -> None:
        self.utils = self

    def get_current_target(self) -> GPUTarget:
        found = _properties()
        return GPUTarget(found.kind, found.capability)

    def get_current_device(self) -> int:
        return int(torch.cuda.current_device()) if (torch := torch_on_gpu()) else 0

    def get_current_stream(self, device: object = None) -> int:
        return (
            int(torch.cuda.current_stream(device).cuda_stream) if (torch := torch_on_gpu()) else 0
        )

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device(f"cuda:{self.get_current_device()}" if torch_on_gpu() else "cpu")

    def get_benchmarker(self) -> Any:
        from tilery.testing import do_bench

        return do_bench

    def get_device_properties(self, device: object = None) -> dict[str, int]:
        found = _properties(device)
        # What a CPU lacks it claims as a large GPU has it, so that no configuration is pruned.
        gpu = found if found.multiprocessors else DeviceProperties.of("sim:sm_90")
        return {
            "multiprocessor_count": found.multiprocessors or found.cores,
            "max_shared_mem": gpu.shared_bytes,
            "max_num_regs": gpu.registers_per_multiprocessor,
            "warpSize": gpu.warp_size,
        }


class BaseBackend:
    """For imports and annotations. Tilery has no back ends of this kind, and calls none."""

    def __init__(self, target: GPUTarget) -> None:
        self.target = target


class InterpretedFunction(JITFunction):
    """For `isinstance`: `jit` makes none, since here the interpreter is only another target."""


driver = SimpleNamespace(active=Driver())
backends: dict[str, object] = {}
triton_key = front_end_digest
