"""The code of warp specialisation: the split into producer and consumers, and their pipes."""

from __future__ import annotations

from collections.abc import Callable

from tilery_compiler.llvm.emitter import Reg, StackVariable
from tilery_compiler.targets.nvidia.codegen.thread import Thread, computed
from tilery_compiler.targets.nvidia.layout import WARP_SIZE
from tilery_compiler.targets.nvidia.registers import RegisterSplit


def split_into_roles(
    thread: Thread,
    warps: int,
    registers: RegisterSplit,
    produce: Callable[[], object],
    consume: Callable[[], object],
) -> None:
    """The consumers come first, so that they have the numbers that layouts give them."""
    number = thread.number

    def producer() -> None:
        thread.number, thread.role = number, range(warps, warps + 1)
        thread.instruction(f"setmaxnreg.dec.sync.aligned.u32 {registers.producer}", [])
        with thread.e.when(thread.warp.eq(warps)):
            produce()

    def consumers() -> None:
        thread.role = range(warps)
        thread.instruction(f"setmaxnreg.inc.sync.aligned.u32 {registers.consumer}", [])
        consume()

    thread.e.branch(thread.warp < warps, consumers, producer)


class SlotCursor:
    """Where a thread is in a pipe."""

    def __init__(self, thread: Thread, slots: int) -> None:
        self._e, self._slots = thread.e, slots
        self._slot, self._phase = (StackVariable(self._e, self._e.const(0, "i32")) for _ in "sp")

    def advance(self) -> tuple[Reg, Reg]:
        e, slot, phase = self._e, self._slot.get(), self._phase.get()
        wraps = slot.eq(self._slots - 1)
        self._slot.set(e.select(wraps, e.const(0, "i32"), slot + 1))
        self._phase.set(phase ^ wraps.to("zext", "i32"))
        return slot, phase


def arrive(thread: Thread, mbarrier: Reg, blocks: int, when: Reg) -> None:
    """Once its warp has got here, a lane for each block arrives at that block's mbarrier."""
    lane, space = thread.number & WARP_SIZE - 1, "cta"
    thread.instruction("bar.warp.sync -1", [])
    if blocks > 1:
        rank, space = lane & blocks - 1, "cluster"
        mbarrier = computed("mapa.shared::cluster.u32 $0, $1, $2", "i32", mbarrier, rank)
    text = f"mbarrier.arrive.shared::{space}.b64 _, [$0]"
    thread.instruction(text, [mbarrier], when=when & (lane < blocks))
