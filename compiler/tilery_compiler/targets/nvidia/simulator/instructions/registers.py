"""`setmaxnreg`: a warpgroup gives registers to its block's pool, or waits to take some."""

from __future__ import annotations

import numpy as np

from tilery_compiler.ir.types import Array
from tilery_compiler.targets.nvidia.simulator.batch import Batch, Unit
from tilery_compiler.targets.nvidia.simulator.faults import BadPtx, ThreadFault
from tilery_compiler.targets.nvidia.simulator.forms import Gate, Gated, form
from tilery_compiler.targets.nvidia.simulator.instructions.warpgroups import GROUP
from tilery_compiler.targets.nvidia.simulator.instructions.warps import aligned
from tilery_compiler.targets.nvidia.simulator.operands import Operands

_STARVED = "deadlock", "waits for registers that no warpgroup gives up, or for its own warpgroup"
_PER_MULTIPROCESSOR = 1 << 16


class _RegisterPool(Unit):
    """Threads that exit are not counted on to give theirs back."""

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        threads, each = batch.launch.threads, batch.launch.registers
        if each is None or threads % GROUP or each * threads > _PER_MULTIPROCESSOR:
            message = "moves registers, which takes whole warpgroups and a `.maxnreg` that fits"
            raise ThreadFault("registers", message)
        self._total = each * threads // GROUP
        #: By block and warpgroup.
        self._held = np.full((len(batch.blocks), threads // GROUP), each)

    def _groups(self, threads: Array) -> Array:
        return np.asarray(threads.reshape(*self._held.shape, GROUP).all(axis=2))

    def can_have(self, threads: Array, count: int) -> Array:
        groups = self._groups(threads)
        fits = np.where(groups, count, self._held).sum(axis=1, keepdims=True) <= self._total
        return np.asarray((groups & fits).repeat(GROUP))

    def set(self, count: int, direction: str) -> None:
        groups = self._groups(self._batch.mask)
        held = self._held[groups]
        if (held > count if direction == "inc" else held < count).any():
            message = f"goes from {held[0]} registers to {count} with `setmaxnreg.{direction}`"
            raise ThreadFault("registers", message)
        self._held[groups] = count


@form("setmaxnreg inc|dec sync aligned u32", since="sm_90a")
def _set_registers(operands: Operands, direction: str) -> Gated:
    count = operands.number(operands.take(1)[0])
    if count not in range(24, 257, 8):
        raise BadPtx("`setmaxnreg` takes a multiple of 8 from 24 to 256")
    together = aligned(lambda batch: batch.unit(_RegisterPool).set(count, direction), GROUP)
    if direction == "dec":
        return together

    def opens(batch: Batch, threads: Array) -> Array:
        return batch.unit(_RegisterPool).can_have(threads, count)

    return Gated(Gate(opens, _STARVED, opens_for_all=False), together.run)
