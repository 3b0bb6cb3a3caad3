"""Clusters: blocks that start together, share a barrier and reach each other's shared memory."""

from __future__ import annotations

import numpy as np

from tilery_compiler.ir.types import Array
from tilery_compiler.targets.nvidia.simulator.batch import Batch, Unit
from tilery_compiler.targets.nvidia.simulator.clocks import WARP
from tilery_compiler.targets.nvidia.simulator.faults import ThreadFault
from tilery_compiler.targets.nvidia.simulator.forms import Action, Gate, Gated, Run, form, lanewise
from tilery_compiler.targets.nvidia.simulator.operands import Operands
from tilery_compiler.targets.nvidia.simulator.shared import in_block

_DIVERGENT = "divergent-barrier", "waits at a barrier that not all threads of its cluster reach"


class _ClusterBarrier(Unit):
    """Each thread arrives and then waits, in turn."""

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        self._size = batch.clocks.everyone
        self._arrivals, self._waits = np.zeros((2, batch.size), np.int64)
        #: What the arrivals have passed on, by cluster.
        self._known: dict[int, Array] = {}

    def arrive(self, *, releases: bool) -> None:
        batch = self._batch
        if (early := batch.mask & (self._arrivals > self._waits)).any():
            message = "arrives at its cluster's barrier again, without having waited"
            raise ThreadFault("divergent-barrier", message, int(early.argmax()))
        self._arrivals += batch.mask
        for cluster, warps in self._active_warps().items() if releases else ():
            known = batch.clocks.release(warps)
            known[self._size // WARP] = batch.clocks.tick()
            self._known[cluster] = np.maximum(known, self._known.get(cluster, known))

    def opens(self) -> Array:
        arrivals = np.where(self._batch.alive, self._arrivals, self._arrivals.max())
        return np.asarray(
            arrivals.reshape(-1, self._size).min(axis=1).repeat(self._size) > self._waits
        )

    def wait(self) -> None:
        self._waits += self._batch.mask
        for cluster, warps in self._active_warps().items():
            if cluster in self._known:
                self._batch.clocks.join_cluster(warps, self._known[cluster])

    def _active_warps(self) -> dict[int, Array]:
        warps = np.unique(self._batch.threads // WARP)
        clusters = warps * WARP // self._size
        return {cluster: warps[clusters == cluster] for cluster in set(clusters.tolist())}


@form("barrier cluster arrive release|relaxed? aligned?", since="sm_90")
def _arrive(operands: Operands, order: str, _aligned: str) -> Action:
    return lambda b: b.unit(_ClusterBarrier).arrive(releases=order != "relaxed")


@form("barrier cluster wait acquire? aligned?", since="sm_90")
def _wait(operands: Operands, *_: str) -> Action:
    gate = Gate(
        lambda batch, _: batch.unit(_ClusterBarrier).opens(), _DIVERGENT, opens_for_all=False
    )
    return Gated(gate, lambda batch: batch.unit(_ClusterBarrier).wait())


@form("mapa shared::cluster u32", since="sm_90")
def _map_address(operands: Operands) -> Run:
    return lanewise(operands, in_block, "u32", "u32", "u32")
