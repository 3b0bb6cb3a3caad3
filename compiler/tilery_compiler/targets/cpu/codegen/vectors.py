"""Masked access to memory, for scalars and vectors alike."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from tilery_compiler.llvm.emitter import Reg
from tilery_compiler.targets.cpu.codegen.context import CpuContext
from tilery_compiler.targets.cpu.layout import CACHE_LINE


@dataclass(frozen=True)
class Addresses:
    """Of `lanes` elements of `size` bytes: a vector of pointers, or the first and a `step`."""

    pointer: Reg
    lanes: int
    size: int
    step: int = 1
    #: The same vector of pointers as one pointer and counts in i32, which gather twice as fast.
    narrow: tuple[Reg, Reg] | None = None

    @property
    def is_contiguous(self) -> bool:
        return not self.pointer.lanes and self.step == 1

    def each(self) -> Reg:
        """A pointer for each lane."""
        e = self.pointer.emitter
        if self.pointer.lanes or not self.lanes:
            return self.pointer
        counts = [lane * self.step for lane in range(self.lanes)]
        return e.address(self.pointer, e.vector(counts, "i64"), self.size)

    def of_lane(self, lane: Reg | int) -> Reg:
        e = self.pointer.emitter
        if self.pointer.lanes:
            return e.lane(self.pointer, lane)
        return e.address(self.pointer, lane * self.step, self.size)

    def backward(self) -> Addresses:
        return Addresses(self.of_lane(self.lanes - 1), self.lanes, self.size, -self.step)


def load(ctx: CpuContext, at: Addresses, mask: Reg, other: Reg) -> Reg:
    e, lanes = ctx.e, at.lanes
    if mask.number == 0:
        return other
    if mask.number == 1 and at.is_contiguous:
        return e.load(at.pointer, other.element, lanes, movable=True)
    if not lanes:
        return e.choose(mask, lambda: e.load(at.pointer, other.element), lambda: other)
    mask, other = e.splat(mask, lanes), e.splat(other, lanes)
    if at.step == 0:
        # A mask may be true only inside a loop, so this load must not be hoisted.
        zero = e.const(0, other.element)
        one = e.choose(e.any(mask), lambda: e.load(at.pointer, other.element), lambda: zero)
        return e.select(mask, one, other)
    if at.step < 0:
        return _reversed(load(ctx, at.backward(), _reversed(mask), _reversed(other)))
    if at.step > 1:
        return _load_with_gaps(ctx, at, mask, other)
    if at.pointer.lanes and at.size < 4 and ctx.machine.has_mask_registers:
        return e.select(mask, _gather_in_words(ctx, at, mask, other), other)
    if at.pointer.lanes and _takes_branches(ctx, mask):
        return e.select(mask, load(ctx, diverted(ctx, at, mask), _true(mask), other), other)
    name = "llvm.masked.gather" if at.pointer.lanes else "llvm.masked.load"
    call = f"call {other.type} @{name}({_aligned(at)}, {mask}, {other})"
    if at.pointer.lanes or ctx.machine.masks_loads_of(at.size):
        return e.effect(call, other.element, lanes)
    return e.choose(
        e.any(~mask),
        lambda: e.effect(call, other.element, lanes),
        lambda: e.load(at.pointer, other.element, lanes),
    )


def _gather_in_words(ctx: CpuContext, at: Addresses, mask: Reg, like: Reg) -> Reg:
    """No instruction gathers less. An aligned word never reaches into another page."""
    e = ctx.e
    if at.narrow:
        base, counts = at.narrow
        past = base.to("ptrtoint", "i64") & 3
        places = counts * at.size + past.to("trunc", "i32")
        within, starts = places & 3, e.address(e.address(base, -past), places >> 2, 4)
    else:
        past = at.pointer.to("ptrtoint", "i64") & 3
        within, starts = past.to("trunc", "i32"), e.address(at.pointer, -past)
    loaded = load(ctx, Addresses(starts, at.lanes, 4), mask, e.const(0, "i32", at.lanes))
    bits = loaded.lshr(within << 3).to("trunc", f"i{like.bits}")
    return bits.to("bitcast", like.element)


def _load_with_gaps(ctx: CpuContext, at: Addresses, mask: Reg, other: Reg) -> Reg:
    e, places = ctx.e, range(0, at.lanes * at.step, at.step)
    if mask.number == 1:
        # Two halves that overlap, so that nothing is read past the last lane.
        half, overlap = at.lanes * at.step // 2, at.step - 1
        starts = (at.pointer, e.address(at.pointer, half - overlap, at.size))
        low, high = (e.load(start, other.element, half, movable=True) for start in starts)
        return e.shuffle(low, [i if i < half else i + overlap for i in places], high)
    span, spread = _spanned(at, mask)
    zeros = e.const(0, other.element, span.lanes)
    call = f"call {zeros.type} @llvm.masked.load({_aligned(span)}, {spread}, {zeros})"
    return e.select(mask, e.shuffle(e.effect(call, zeros.element, span.lanes), places), other)


def _is_dense(at: Addresses) -> bool:
    """Whether the lanes lie close enough to repay a masked store over the gaps between them."""
    return bool(at.lanes) and not at.pointer.lanes and at.step > 1 and at.step * at.size <= 8


def _spanned(at: Addresses, mask: Reg) -> tuple[Addresses, Reg]:
    """The elements with the gaps between them, and a mask that leaves those out."""
    e, count = mask.emitter, at.lanes * at.step
    picks = [at.lanes if i % at.step else i // at.step for i in range(count)]
    return Addresses(at.pointer, count, at.size), e.shuffle(mask, picks, e.const(0, "i1", at.lanes))


def store(ctx: CpuContext, at: Addresses, mask: Reg, value: Reg) -> None:
    e = ctx.e
    value = e.splat(value, at.lanes)
    if not mask.lanes and mask.number is None:
        with e.when(mask):
            store(ctx, at, _true(mask), value)
    elif _is_dense(at) and ctx.machine.has_mask_registers:
        span, mask = _spanned(at, e.splat(mask, at.lanes))
        store(ctx, span, mask, e.shuffle(value, [i // at.step for i in range(span.lanes)]))
    elif mask.number == 1 and not at.pointer.lanes and at.step > 1:
        for lane in range(at.lanes):
            e.store(at.of_lane(lane), e.lane(value, lane))
    elif mask.number == 1 and at.is_contiguous:
        e.store(at.pointer, value)
    elif at.step < 0:
        store(ctx, at.backward(), _reversed(mask), _reversed(value))
    elif at.is_contiguous:
        masked = partial(e.masked_store, at.pointer, value, mask)
        if ctx.machine.has_mask_registers:
            masked()
        else:
            e.branch(e.any(~mask), masked, lambda: e.store(at.pointer, value))
    elif _takes_branches(ctx, mask):
        store(ctx, diverted(ctx, at, mask), _true(mask), value)
    else:
        each, mask = Addresses(at.each(), at.lanes, at.size), e.splat(mask, at.lanes)
        e.line(f"call void @llvm.masked.scatter({value}, {_aligned(each)}, {mask})")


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


def _takes_branches(ctx: CpuContext, mask: Reg) -> bool:
    """Whether LLVM would test lane after lane of a gather or scatter."""
    return mask.number != 1 and not ctx.machine.has_mask_registers


def diverted(ctx: CpuContext, at: Addresses, mask: Reg) -> Addresses:
    """With the idle lanes aimed at the start of scratch, which holds nothing."""
    return Addresses(ctx.e.select(mask, at.each(), ctx.scratch), at.lanes, at.size)


def _reversed(x: Reg) -> Reg:
    is_uniform = not x.lanes or x.number is not None
    return x if is_uniform else x.emitter.shuffle(x, range(x.lanes)[::-1])


def _true(like: Reg) -> Reg:
    return like.emitter.const(1, "i1")


def _aligned(at: Addresses) -> str:
    return f"{at.pointer.type} align {at.size} {at.pointer.text}"
