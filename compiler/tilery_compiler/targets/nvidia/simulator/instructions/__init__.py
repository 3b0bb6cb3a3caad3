"""What each instruction does, one module for each family. Importing a module enters its forms."""

from tilery_compiler.targets.nvidia.simulator.forms import decode
from tilery_compiler.targets.nvidia.simulator.instructions import (  # noqa: F401
    accesses,
    atomics,
    clusters,
    control,
    conversions,
    copies,
    floats,
    integers,
    matrices,
    mbarriers,
    moves,
    registers,
    tensors,
    warpgroups,
    warps,
)

__all__ = ["decode"]
