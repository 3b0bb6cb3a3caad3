"""What this machine can do at best, on all of its cores."""

from __future__ import annotations

import torch

from benchmarks.timing import median_seconds
from tilery_compiler.ir.types import F32
from tilery_compiler.targets.cpu.machine import machine_for
from tilery_compiler.targets.cpu.profiling.peaks import operations_per_second


def flops_per_second() -> float:
    return operations_per_second(machine_for(None), F32)


def bytes_per_second() -> float:
    """Read and written by PyTorch's copy of 256 MB. Smaller arrays may do better, from a cache."""
    source, target = torch.ones(2**26), torch.ones(2**26)
    return 2 * source.nbytes / median_seconds({"copy": lambda: target.copy_(source)}, 3)["copy"]
