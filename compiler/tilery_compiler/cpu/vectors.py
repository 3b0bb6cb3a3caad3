"""Masked access to memory, for scalars and vectors alike."""

from __future__ import annotations

from tilery_compiler.cpu.frame import Frame
from tilery_compiler.cpu.layout import CACHE_LINE
from tilery_compiler.llvm.emitter import Reg

#: Loops prefetch this many bytes ahead. The hardware's own prefetching stops at each page and is
#: slow to start on a new row, and stores would otherwise fetch their lines one after another.
AHEAD = 2048


def load(frame: Frame, pointer: Reg, mask: Reg, other: Reg, lanes: int) -> Reg:
    """`lanes` values from a vector of pointers, or from one pointer onward."""
    e = pointer.emitter
    if mask.number == 0:
        return other
    if mask.number == 1 and not pointer.lanes:
        return e.load(pointer, other.element, lanes, movable=True)
    if not lanes:
        return e.choose(mask, lambda: e.load(pointer, other.element), lambda: other)
    mask, other = e.splat(mask, lanes), e.splat(other, lanes)
    if _takes_branches(frame, pointer, mask):
        spare, everything = e.select(mask, pointer, frame.scratch), e.const(1, "i1")
        return e.select(mask, load(frame, spare, everything, other, lanes), other)
    name = "llvm.masked.gather" if pointer.lanes else "llvm.masked.load"
    text = f"call {other.type} @{name}({_aligned(pointer, other)}, {mask}, {other})"
    return e.effect(text, other.element, lanes)


def store(frame: Frame, pointer: Reg, mask: Reg, value: Reg, lanes: int) -> None:
    e = pointer.emitter
    value = e.splat(value, lanes)
    if not mask.lanes and not pointer.lanes:
        with e.when(mask):
            e.store(pointer, value)
    elif mask.number == 1 and not pointer.lanes:
        e.store(pointer, value)
    elif _takes_branches(frame, pointer, mask):
        store(frame, e.select(mask, pointer, frame.scratch), e.const(1, "i1"), value, lanes)
    else:
        name = "llvm.masked.scatter" if pointer.lanes else "llvm.masked.store"
        e.line(f"call void @{name}({value}, {_aligned(pointer, value)}, {e.splat(mask, lanes)})")


def _takes_branches(frame: Frame, pointer: Reg, mask: Reg) -> bool:
    """Whether LLVM would test lane after lane. Aiming idle lanes at the unused start of scratch is
    quicker, to run and to compile.
    """
    return bool(pointer.lanes) and mask.number != 1 and not frame.machine.has_mask_registers


def stream(pointer: Reg, value: Reg) -> None:
    """Stores whole lines past the caches. Other threads see them only after a `fence`."""
    pointer.emitter.line(f"store {value}, {pointer}, align {CACHE_LINE}, !nontemporal !{{i32 1}}")


def bytes_to_next_line(pointer: Reg) -> Reg:
    return -pointer.to("ptrtoint", "i64") & (CACHE_LINE - 1)


def prefetch(pointer: Reg, size: int, *, level: int = 2) -> None:
    """Asks for `size` bytes to be brought into a level of the cache. Any address will do."""
    e = pointer.emitter
    for offset in range(0, size, CACHE_LINE):
        e.line(
            f"call void @llvm.prefetch({e.address(pointer, offset)}, i32 0, i32 {4 - level}, i32 1)"
        )


def _aligned(pointer: Reg, value: Reg) -> str:
    return f"{pointer.type} align {value.bits // 8} {pointer.text}"
