"""Clusters: blocks that start together, share a barrier and reach each other's shared memory."""

from __future__ import annotations

import numpy as np

from tilery_compiler.ir.types import Array
from tilery_compiler.targets.nvidia.simulator.clocks import WARP
from tilery_compiler.targets.nvidia.simulator.faults import Fault
from tilery_compiler.targets.nvidia.simulator.instructions.forms import (
    Gate,
    Gated,
    Meaning,
    form,
    lanewise,
    without_operands,
)
from tilery_compiler.targets.nvidia.simulator.machine import Machine, Unit
from tilery_compiler.targets.nvidia.simulator.shared import in_block

_DIVERGENT = "divergent-barrier", "waits at a barrier that not all threads of its cluster reach"


class _Barrier(Unit):
    """Each thread arrives and then waits, in turn."""

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self._size = machine.clocks.everyone
        self._arrivals, self._waits = np.zeros((2, machine.size), np.int64)
        #: What the arrivals have passed on, by cluster.
        self._known: dict[int, Array] = {}

    def arrive(self, *, releases: bool) -> None:
        machine = self._machine
        if (early := machine.mask & (self._arrivals > self._waits)).any():
            message = "arrives at its cluster's barrier again, without having waited"
            raise Fault("divergent-barrier", message, int(early.argmax()))
        self._arrivals += machine.mask
        for cluster, warps in self._active_warps().items() if releases else ():
            known = machine.clocks.release(warps)
            known[self._size // WARP] = machine.clocks.tick()
            self._known[cluster] = np.maximum(known, self._known.get(cluster, known))

    def opens(self) -> Array:
        arrivals = np.where(self._machine.alive, self._arrivals, self._arrivals.max())
        return np.asarray(
            arrivals.reshape(-1, self._size).min(axis=1).repeat(self._size) > self._waits
        )

    def wait(self) -> None:
        self._waits += self._machine.mask
        for cluster, warps in self._active_warps().items():
            if cluster in self._known:
                self._machine.clocks.join_cluster(warps, self._known[cluster])

    def _active_warps(self) -> dict[int, Array]:
        warps = np.unique(self._machine.threads // WARP)
        clusters = warps * WARP // self._size
        return {cluster: warps[clusters == cluster] for cluster in set(clusters.tolist())}


@form("barrier cluster arrive release|relaxed? aligned?", since="sm_90")
def _arrive(order: str, _aligned: str) -> Meaning:
    return without_operands(lambda m: m.unit(_Barrier).arrive(releases=order != "relaxed"))


@form("barrier cluster wait acquire? aligned?", since="sm_90")
def _wait(*_: str) -> Meaning:
    gate = Gate(lambda machine, _: machine.unit(_Barrier).opens(), _DIVERGENT, opens_for_all=False)
    return without_operands(Gated(gate, lambda machine: machine.unit(_Barrier).wait()))


@form("mapa shared::cluster u32", since="sm_90")
def _map_address() -> Meaning:
    return lanewise(in_block, "u32", "u32", "u32")
