"""Which accesses each warp knows to be over: a vector clock for every warp of a batch.

Time counts barriers and accesses to shared memory. Barriers tell warps about each other's past.
A block that is launched alone is a cluster of one.
"""

from __future__ import annotations

import numpy as np

from tilery_compiler.ir.types import Array
from tilery_compiler.targets.nvidia.simulator.syntax import Instruction

WARP = 32


class Clocks:
    def __init__(self, threads: int, cluster: int, blocks: int) -> None:
        self._block_warps = threads // WARP
        self._warps = warps = cluster * self._block_warps
        #: Numbers past a cluster's threads stand for all of them at once, and for its TMA.
        self.everyone, self.tma = warps * WARP, (warps + 1) * WARP
        #: For each warp of the batch, what it knows of each warp of its cluster and of those two.
        self._known = np.zeros((blocks * self._block_warps, warps + 2), np.int32)
        #: When each warp last passed a barrier, of however many warps, and one of its cluster.
        self._met = np.zeros((2, len(self._known)), np.int32)
        self._proxy_fences = np.zeros((blocks // cluster, warps + 2), np.int32)
        self._instructions: list[Instruction | None] = [None]
        #: The instruction that is running.
        self.instruction: Instruction | None = None
        #: Every thread knows that everything up to this time is over.
        self.settled = 0

    @property
    def now(self) -> int:
        return len(self._instructions) - 1

    def tick(self, started: int | None = None) -> int:
        """The time of a new access, or of the end of one that `started` earlier."""
        self._instructions.append(self._instructions[started] if started else self.instruction)
        return self.now

    def instruction_at(self, time: int) -> Instruction | None:
        return self._instructions[time]

    def seen(self, threads: Array, others: Array) -> Array:
        """Up to when each thread knows the past of another, numbered within their cluster."""
        return np.asarray(self._known.take(threads // WARP * (self._warps + 2) + others // WARP))

    def seen_by_warp(self, threads: Array) -> Array:
        return self._known.take(threads // WARP, axis=0)[:, : self._warps]

    def seen_in_own_warp(self, threads: Array) -> Array:
        warps = np.arange(len(self._known))
        return self._known[warps, warps % self._warps].take(threads // WARP)

    def last_barriers(self, threads: Array) -> Array:
        """In two rows: when each thread last met others of its block, and its whole cluster."""
        return self._met.take(threads // WARP, axis=1)

    def join_cluster(self, warps: Array, known: Array) -> None:
        """These warps have waited for arrivals, up to the time in the place of `everyone`."""
        self.acquire(warps, known)
        self._met[:, warps] = np.maximum(self._met[:, warps], known[self._warps])

    def join_warps(self, warps: Array) -> None:
        """The lanes of each of these warps learn of each other."""
        self._known[warps, warps % self._warps] = self.now

    def join_blocks(self, present: Array) -> None:
        """In each block, the warps that are `present` learn all that any of them knows."""
        self.tick()
        self.join_warps(np.flatnonzero(present))
        self._met[0, present] = self.now
        present = present.reshape(-1, self._block_warps, 1)
        known = self._known.reshape(len(present), self._block_warps, -1)
        pooled = (known * present).max(axis=1, keepdims=True)
        pooled[present.all(axis=(1, 2)), :, self._warps] = self.now
        np.copyto(known, pooled, where=present)
        if self._warps == self._block_warps and present.all():
            self.settled = self.now

    def release(self, warps: Array) -> Array:
        """What some warps of one cluster pass on by arriving at a barrier."""
        known: Array = self._known[warps].max(axis=0)
        known[warps % self._warps] = self.now
        return known

    def release_copies(self) -> Array:
        """What TMA passes on when a copy has landed."""
        known = np.zeros(self._warps + 2, np.int32)
        known[-1] = self.now
        return known

    def acquire(self, warps: Array, known: Array | int) -> None:
        self._known[warps] = np.maximum(self._known[warps], known)

    def fence_proxy(self, threads: Array) -> None:
        self._proxy_fences[threads // self.everyone, threads % self.everyone // WARP] = self.now

    def lacks_proxy_fence(self, threads: Array, others: Array, times: Array) -> Array:
        """Where neither warp has fenced since the other's ordinary access at that time."""
        blocks, local = np.divmod(threads, self.everyone)
        fences = self._proxy_fences
        lacks: Array = times > np.maximum(
            fences[blocks, others // WARP], fences[blocks, local // WARP]
        )
        for time in np.unique(times[lacks]):
            # Compilers put no fence between `cp.async` and `wgmma`, so copies need none here.
            instruction = self._instructions[time]
            if instruction and instruction.name in ("cp", "wgmma"):
                lacks &= times != time
        return lacks
