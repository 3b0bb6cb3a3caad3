"""The state of a batch: some blocks of a launch that run side by side.

A register is one NumPy array of bits with an element for every thread of the batch. Instructions
replace these arrays and never change them, so registers may share one.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from tilery_compiler.backend import Grid
from tilery_compiler.ir.types import Array
from tilery_compiler.targets.nvidia.simulator.clocks import WARP, Clocks
from tilery_compiler.targets.nvidia.simulator.memory import (
    WINDOWS,
    FixedSpace,
    GlobalMemory,
    StateSpace,
)
from tilery_compiler.targets.nvidia.simulator.profile import Profile
from tilery_compiler.targets.nvidia.simulator.shared import SharedMemory, across_cluster


class Unit:
    """State that only some instructions need, made when it is first asked for."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    def finish(self) -> None:
        """Called once every thread has exited."""


U = TypeVar("U", bound=Unit)


@dataclass(frozen=True)
class LaunchConfig:
    grid: Grid
    #: In a block, which has one axis.
    threads: int
    #: The blocks of a cluster, which follow one another along the grid's first axis.
    cluster: int
    shared_bytes: int
    local_bytes: int
    #: Of each thread as it starts, if the kernel says.
    registers: int | None
    parameters: bytes
    constants: bytes
    memory: GlobalMemory
    profile: Profile | None
    #: Whether the code promises what `ordering.py` checks.
    keeps_order: bool


class Batch:
    def __init__(self, launch: LaunchConfig, blocks: range) -> None:
        self.launch, self.blocks = launch, blocks
        self.size = size = launch.threads * len(blocks)
        self.registers: list[Array] = []
        self.clocks = Clocks(launch.threads, launch.cluster, len(blocks))
        self.shared = SharedMemory(launch.shared_bytes, launch.threads, len(blocks), self.clocks)
        self.spaces: dict[str, StateSpace] = {
            "global": launch.memory,
            "shared": self.shared,
            "local": FixedSpace("local", launch.local_bytes, 1, size),
            "const": FixedSpace("constant", len(launch.constants), size, 1, launch.constants),
            "param": FixedSpace("parameter", len(launch.parameters), size, 1, launch.parameters),
        }
        self.all_threads = np.arange(size)
        #: The threads that have not exited.
        self.alive = np.ones(size, np.bool_)
        #: The threads that run the instruction at hand; None for all.
        self.active: Array | None = None
        #: The same, but None also if all others have exited, so that their registers do not matter.
        self.writing: Array | None = None
        #: Set by an instruction that may be waiting in a loop for another thread.
        self.polled = False
        #: The same, if that thread may be another batch's.
        self.polled_others = False
        #: Differs after changes to memory that such a loop might see.
        self.changes = 0
        self._units: dict[type[Unit], Any] = {}

    def unit(self, kind: type[U]) -> U:
        if kind not in self._units:
            self._units[kind] = kind(self)
        unit: U = self._units[kind]
        return unit

    def poll(self, space: StateSpace) -> None:
        self.polled = True
        self.polled_others |= space is self.launch.memory

    def finish(self) -> None:
        for unit in self._units.values():
            unit.finish()
        self.shared.check_remote_reads()

    @property
    def mask(self) -> Array:
        return np.ones(self.size, np.bool_) if self.active is None else self.active

    @property
    def threads(self) -> Array:
        """The numbers of the active threads."""
        return self.all_threads if self.active is None else self.active.nonzero()[0]

    def pick(self, values: Array) -> Array:
        """The active threads' part of `values`."""
        return values if self.active is None else values[self.active]

    def spread(self, values: Array) -> Array:
        """Undoes `pick`."""
        if self.active is None:
            return values
        full = np.zeros(self.size, values.dtype)
        full[self.active] = values
        return full

    def resolve(self, space: str, addresses: Array) -> tuple[StateSpace, Array]:
        """The space that is named, or else the one into which generic addresses point."""
        if space == "shared::cluster":
            return self.shared, across_cluster(addresses)
        if space:
            return self.spaces[space], addresses
        for name, window in WINDOWS.items():
            if int(addresses[0]) >> 48 == window >> 48:
                return self.spaces[name], addresses - window
        return self.launch.memory, addresses

    def block(self, thread: Any) -> tuple[Any, Any, Any]:
        """The place in the grid of a thread's block, or of those of an array of threads."""
        width, height, _ = self.launch.grid
        block = self.blocks.start + thread // self.launch.threads
        return block % width, block // width % height, block // (width * height)

    def program(self, thread: Any) -> tuple[Any, Any, Any]:
        """The same for its cluster, which is the block itself in most launches."""
        x, y, z = self.block(thread)
        return x // self.launch.cluster, y, z


def _special_registers() -> dict[str, Callable[[Batch], Array | int]]:
    def lane_bit(batch: Batch) -> Array:
        return 1 << batch.all_threads % WARP

    def rank(batch: Batch) -> Array:
        return batch.all_threads // batch.launch.threads % batch.launch.cluster

    def along(axis: int) -> dict[str, Callable[[Batch], Array | int]]:
        return {
            "%tid": lambda b: 0 if axis else b.all_threads % b.launch.threads,
            "%ntid": lambda b: 1 if axis else b.launch.threads,
            "%ctaid": lambda b: b.block(b.all_threads)[axis],
            "%nctaid": lambda b: b.launch.grid[axis],
            "%clusterid": lambda b: b.program(b.all_threads)[axis],
            "%nclusterid": lambda b: b.launch.grid[axis] // (1 if axis else b.launch.cluster),
            "%cluster_ctaid": lambda b: 0 if axis else rank(b),
            "%cluster_nctaid": lambda b: 1 if axis else b.launch.cluster,
        }

    return {
        "%laneid": lambda b: b.all_threads % WARP,
        "%warpid": lambda b: b.all_threads % b.launch.threads // WARP,
        "%lanemask_eq": lane_bit,
        "%lanemask_lt": lambda b: lane_bit(b) - 1,
        "%lanemask_le": lambda b: 2 * lane_bit(b) - 1,
        "%lanemask_gt": lambda b: -2 * lane_bit(b),
        "%lanemask_ge": lambda b: -lane_bit(b),
        "%cluster_ctarank": rank,
        "%cluster_nctarank": lambda b: b.launch.cluster,
        "WARP_SZ": lambda b: WARP,
        **{f"{name}.{'xyz'[axis]}": f for axis in range(3) for name, f in along(axis).items()},
    }


SPECIAL_REGISTERS = _special_registers()
