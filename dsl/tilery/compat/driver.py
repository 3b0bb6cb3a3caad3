"""Answers what host code asks Triton's driver about the device, for the current target."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from tilery.runtime.compiling import GPUTarget
from tilery.runtime.jit import JITFunction
from tilery.runtime.targets import current_target, device_of
from tilery.runtime.variants import front_end_digest

#: The CPU has no such memory, so it answers as a large GPU does and no configuration is pruned.
_SHARED_BYTES = 227 << 10
_REGISTERS = 1 << 16
_WARP_SIZE = 32


def _capability() -> int | None:
    """That of the GPU which the current target names, if it is one."""
    target = current_target()
    model = "".join(filter(str.isdigit, target))
    return int(model or 80) if device_of(target) == "cuda" else None


class Driver:
    def __init__(self) -> None:
        self.utils = self

    def get_current_target(self) -> GPUTarget:
        capability = _capability()
        return GPUTarget("cuda", capability) if capability else GPUTarget("cpu", 0)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cpu")

    def get_benchmarker(self) -> Any:
        from tilery.testing import do_bench

        return do_bench

    def get_device_properties(self, device: object = None) -> dict[str, int]:
        from tilery_compiler.cpu.pool import thread_count
        from tilery_compiler.cuda.chip import Chip

        capability = _capability()
        return {
            "multiprocessor_count": thread_count(),
            "max_shared_mem": Chip(capability).shared_bytes if capability else _SHARED_BYTES,
            "max_num_regs": _REGISTERS,
            "warpSize": _WARP_SIZE,
        }


class InterpretedFunction(JITFunction):
    """For `isinstance`: `jit` makes none, since here the interpreter is only another target."""


driver = SimpleNamespace(active=Driver())
backends: dict[str, object] = {}
triton_key = front_end_digest
