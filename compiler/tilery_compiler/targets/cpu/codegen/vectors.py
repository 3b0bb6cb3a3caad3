"""Masked access to memory, for scalars and vectors alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import accumulate
from operator import or_

from tilery_compiler.llvm.emitter import Reg
from tilery_compiler.targets.cpu.codegen.context import CpuContext
from tilery_compiler.targets.cpu.layout import CACHE_LINE

#: Counts below this, and their differences, fit in i32.
_NEAR = 2**29
#: No system has smaller pages.
_PAGE = 4096


@dataclass(frozen=True)
class Addresses:
    """Of `lanes` elements of `size` bytes: a vector of pointers, or the first and a `step`."""

    pointer: Reg
    lanes: int
    size: int
    step: int = 1
    #: The same vector of pointers as one pointer and counts in i32 or i64, if it has that form.
    indexed: tuple[Reg, Reg] | None = None
    #: Whether neighbouring lanes often lie close together, as when an image is enlarged.
    creeps: bool = False
    #: For evenly spaced pointers: the first, and the bytes from each to the next.
    column: tuple[Reg, Reg] | None = None

    @classmethod
    def in_column(cls, first: Reg, lanes: int, size: int, pitch: Reg) -> Addresses:
        e = first.emitter
        each = e.address(first, e.vector(range(lanes), "i64") * (pitch * size))
        return cls(each, lanes, size, column=(first, pitch * size))

    def down_column(self) -> list[Reg]:
        """Each pointer from the one before, which is quicker than taking them out of a vector."""
        assert self.column
        first, pitch = self.column
        return [*accumulate([pitch] * (self.lanes - 1), first.emitter.address, initial=first)]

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
        read = partial(e.load, at.pointer, other.element)
        return e.choose(mask, read, lambda: other, usually=True)
    mask, other = e.splat(mask, lanes), e.splat(other, lanes)
    if at.step == 0:
        # A mask may be true only inside a loop, so this load must not be hoisted.
        zero = e.const(0, other.element)
        one = e.choose(e.any(mask), lambda: e.load(at.pointer, other.element), lambda: zero)
        return e.select(mask, one, other)
    if at.column and not ctx.machine.has_mask_registers:
        return e.choose(
            e.any(~mask),
            lambda: load(ctx, replace(at, column=None), mask, other),
            lambda: e.gather([e.load(each, other.element) for each in at.down_column()]),
        )
    if at.step < 0:
        return _reversed(load(ctx, at.backward(), _reversed(mask), _reversed(other)))
    if not (at.pointer.lanes or mask.number or ctx.machine.masks_loads_of(at.size)):
        return _load_within_a_page(ctx, at, mask, other)
    if at.step > 1:
        return _load_with_gaps(ctx, at, mask, other)
    if at.creeps and at.size <= 4 and lanes >= ctx.machine.lanes >= 16:
        return _load_nearby(ctx, at, mask, other)
    if at.creeps and at.size == 4 and ctx.machine.gathers and lanes >= ctx.machine.lanes == 8:
        return _load_unaligned_nearby(ctx, at, mask, other)
    if at.pointer.lanes and at.size < 4 and _gathers_words(ctx, mask):
        return e.select(mask, _gather_in_words(ctx, at, mask, other), other)
    if at.pointer.lanes and mask.number != 1 and not ctx.machine.gathers:
        # Idle lanes read the start of scratch, so that none needs a branch.
        diverted = Addresses(e.select(mask, at.pointer, ctx.scratch), lanes, at.size)
        return e.select(mask, load(ctx, diverted, _true(mask), other), other)
    return _masked_load(ctx, at, mask, other)


def _load_within_a_page(ctx: CpuContext, at: Addresses, mask: Reg, other: Reg) -> Reg:
    """Where no instruction masks a load. If one lane in a page may be read, so may the others."""
    e, span = ctx.e, ((at.lanes - 1) * at.step + 1) * at.size
    crosses = (at.pointer.to("ptrtoint", "i64") & (_PAGE - 1)) > _PAGE - span

    def one_lane(lane: Reg) -> list[Reg]:
        return [e.load(at.of_lane(lane), other.element)]

    def whole() -> Reg:
        return e.select(mask, _load_all(at, other.element, movable=False), other)

    is_unsafe = crosses | ~e.any(mask)
    return e.choose(
        is_unsafe, lambda: e.lane_by_lane(one_lane, [other], mask)[0], whole, rarely=True
    )


def _gathers_words(ctx: CpuContext, mask: Reg) -> bool:
    """Eight lanes without a mask are as quickly loaded one by one."""
    return ctx.machine.has_mask_registers or (ctx.machine.gathers and mask.number != 1)


def _masked_load(ctx: CpuContext, at: Addresses, mask: Reg, other: Reg) -> Reg:
    name = "llvm.masked.gather" if at.pointer.lanes else "llvm.masked.load"
    if ctx.machine.masks_by_sign and at.size >= 4 and not at.pointer.lanes:
        # If LLVM 22.1 finds late that such a mask is constant, it may load every lane, or abort.
        signs = ctx.e.opaque(mask.to("sext", f"i{8 * at.size}"))
        mask = signs < 0
    call = f"call {other.type} @{name}({_aligned(at)}, {mask}, {other})"
    return ctx.e.effect(call, other.element, at.lanes)


def _load_nearby(ctx: CpuContext, at: Addresses, mask: Reg, other: Reg) -> Reg:
    """Permutes two aligned vectors, if they hold all of a register's lanes. Else it gathers."""
    assert at.indexed
    e, lanes, (base, counts) = ctx.e, ctx.machine.lanes, at.indexed
    span, windows, fits = 4 * lanes, list[tuple[Reg, Reg]](), e.const(1, "i1")
    for part, live in zip(e.split(counts, lanes), e.split(mask, lanes), strict=True):
        first = e.address(base, e.lane(part, 0), at.size)
        past = first.to("ptrtoint", "i64") & (span - 1)
        places = part - (e.lane(part, 0) - past.lshr(at.size // 2).to("trunc", part.element))
        # From a start in this range, the difference cannot have wrapped.
        fits &= e.lane(part, 0).below(_NEAR)
        fits &= e.lane(live, 0) & ~e.any(live & ~places.below(2 * span // at.size))
        places = e.select(live, places.to("trunc", "i32") * at.size, 0)
        windows.append((e.address(first, -past), places))

    def permuted(start: Reg, places: Reg) -> Reg:
        # The second vector may lie in another page, so it is read only if a lane needs it.
        is_high, words = places >= span, places.lshr(2) & (lanes - 1)
        starts = start, e.select(e.any(is_high), e.address(start, span), start)
        low, high = (
            e.gather([e.lane(source, e.lane(words, lane)) for lane in range(lanes)])
            for source in [e.load(each, "i32", lanes) for each in starts]
        )
        return _from_words(e.select(is_high, high, low), places & 3, other)

    return e.choose(
        fits,
        lambda: e.select(mask, e.join([permuted(*each) for each in windows]), other),
        lambda: load(ctx, replace(at, creeps=False), mask, other),
    )


def _load_unaligned_nearby(ctx: CpuContext, at: Addresses, mask: Reg, other: Reg) -> Reg:
    """As `_load_nearby`, for AVX2, whose gathers are too short to repay as many tests."""
    assert at.indexed
    e, lanes, (base, counts) = ctx.e, ctx.machine.lanes, at.indexed
    windows, misses, fits = list[tuple[Reg, Reg]](), list[Reg](), e.const(1, "i1")
    for part, live in zip(e.split(counts, lanes), e.split(mask, lanes), strict=True):
        first = e.address(base, count := e.lane(part, 0), at.size)
        # Within the page of a live lane, the others may be read too.
        fits &= (first.to("ptrtoint", "i64") & (_PAGE - 1)) <= _PAGE - 2 * lanes * at.size
        fits &= count.below(_NEAR) & e.lane(live, 0)
        misses.append(e.select(live, (part - count) & -2 * lanes, 0))
        windows.append((first, (part - count).to("trunc", "i32").frozen()))

    def permuted(start: Reg, places: Reg) -> Reg:
        halves = e.split(e.load(start, "i32", 2 * lanes), lanes)
        low, high = (e.intrinsic("llvm.x86.avx2.permd", half, places) for half in halves)
        return e.select(places < lanes, low, high).to("bitcast", other.element)

    return e.choose(
        fits & ~e.any(reduce(or_, misses).ne(0)),
        lambda: e.select(mask, e.join([permuted(*each) for each in windows]), other),
        lambda: load(ctx, replace(at, creeps=False), mask, other),
    )


def _gather_in_words(ctx: CpuContext, at: Addresses, mask: Reg, like: Reg) -> Reg:
    """No instruction gathers less. An aligned word never reaches into another page."""
    e = ctx.e

    def words(starts: Reg, within: Reg) -> Reg:
        loaded = load(ctx, Addresses(starts, at.lanes, 4), mask, e.const(0, "i32", at.lanes))
        return _from_words(loaded, within, like)

    def by_pointers() -> Reg:
        past = at.pointer.to("ptrtoint", "i64") & 3
        return words(e.address(at.pointer, -past), past.to("trunc", "i32"))

    def by_counts(base: Reg, counts: Reg) -> Reg:
        """In i32, they gather twice as fast."""
        past = base.to("ptrtoint", "i64") & 3
        counts, count = counts.to("trunc", "i32"), 4 // at.size
        # Whole words are counted apart, so that no offset in bytes overflows.
        places = (counts & (count - 1)) * at.size + past.to("trunc", "i32")
        whole = (counts >> (count // 2)) + (places >> 2)
        return words(e.address(e.address(base, -past), whole, 4), places & 3)

    if not at.indexed:
        return by_pointers()
    if at.indexed[1].bits == 32:
        return by_counts(*at.indexed)
    is_far = e.any(mask & ~at.indexed[1].below(_NEAR))
    return e.choose(is_far, by_pointers, partial(by_counts, *at.indexed), rarely=True)


def _from_words(words: Reg, within: Reg, like: Reg) -> Reg:
    """The elements that start so many bytes into words."""
    bits = words if like.bits == 32 else words.lshr(within << 3).to("trunc", f"i{like.bits}")
    return bits.to("bitcast", like.element)


def _load_all(at: Addresses, element: str, *, movable: bool) -> Reg:
    e = at.pointer.emitter
    if at.step == 1:
        return e.load(at.pointer, element, at.lanes, movable=movable)
    # Two halves that overlap, so that nothing is read past the last lane.
    span, half = (at.lanes - 1) * at.step + 1, at.lanes * at.step // 2
    if half * at.size % 16:
        half = 1 << (span - 1).bit_length() - 1  # Other lengths take several instructions.
    overlap = 2 * half - span
    starts = (at.pointer, e.address(at.pointer, half - overlap, at.size))
    low, high = (e.load(start, element, half, movable=movable) for start in starts)
    places = range(0, at.lanes * at.step, at.step)
    return e.shuffle(low, [i if i < half else i + overlap for i in places], high)


def _load_with_gaps(ctx: CpuContext, at: Addresses, mask: Reg, other: Reg) -> Reg:
    e, places = ctx.e, range(0, at.lanes * at.step, at.step)
    if mask.number == 1:
        return _load_all(at, other.element, movable=True)
    span, spread = _spanned(at, mask)
    zeros = e.const(0, other.element, span.lanes)
    return e.select(mask, e.shuffle(_masked_load(ctx, span, spread, zeros), places), other)


def _is_dense(at: Addresses) -> bool:
    """Whether the lanes lie close enough to repay a masked store over the gaps between them."""
    return bool(at.lanes) and not at.pointer.lanes and at.step > 1 and at.step * at.size <= 8


def _spanned(at: Addresses, mask: Reg) -> tuple[Addresses, Reg]:
    """The elements with the gaps between them, and a mask that leaves those out."""
    e, count = mask.emitter, at.lanes * at.step
    picks = [at.lanes if i % at.step else i // at.step for i in range(count)]
    span = Addresses(at.pointer, count, at.size)
    if mask.number == 1:
        # LLVM would not fold the shuffle, and would put its result together bit by bit.
        return span, e.vector([pick < at.lanes for pick in picks], "i1")
    return span, e.shuffle(mask, picks, e.const(0, "i1", at.lanes))


def store(ctx: CpuContext, at: Addresses, mask: Reg, value: Reg) -> None:
    e = ctx.e
    value = e.splat(value, at.lanes)
    if not mask.lanes and mask.number is None:
        with e.when(mask, usually=True):
            store(ctx, at, _true(mask), value)
    elif at.column and not ctx.machine.has_mask_registers:
        masked = partial(store, ctx, replace(at, column=None), mask, value)
        e.branch(e.any(~mask), masked, partial(_store_lanes, at.down_column, value))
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
    elif not ctx.machine.has_mask_registers:
        for_each_lane(ctx, at, mask, [value], e.store)
    else:
        each, mask = Addresses(at.each(), at.lanes, at.size), e.splat(mask, at.lanes)
        e.line(f"call void @llvm.masked.scatter({value}, {_aligned(each)}, {mask})")


def for_each_lane(
    ctx: CpuContext,
    at: Addresses,
    mask: Reg,
    values: Sequence[Reg],
    act: Callable[..., object],
) -> None:
    """Calls `act` with each lane's address and values, in order. Idle lanes act on scratch."""
    e = ctx.e
    base, places = at.indexed or (None, at.each())
    place, operands = _spilled(places), [*map(_spilled, values)]

    def take(lane: Reg | int, is_live: Reg) -> None:
        pointer = place(lane) if base is None else e.address(base, place(lane), at.size)
        act(e.select(is_live, pointer, ctx.scratch), *(value(lane) for value in operands))

    def take_all() -> None:
        for lane in range(at.lanes):
            take(lane, _true(mask))

    def take_some() -> None:
        flags = _spilled(e.splat(mask, at.lanes).to("zext", "i32"))
        with e.loop(0, at.lanes) as lane:
            take(lane, flags(lane).ne(0))

    if mask.number == 1:
        take_all()
    else:
        e.branch(e.any(~mask), take_some, take_all)


def _spilled(vector: Reg) -> Callable[[Reg | int], Reg]:
    """Gives its lanes by way of the stack, since loading one costs less than extracting it."""
    e, size = vector.emitter, vector.bits // 8
    if vector.lanes <= 1 or vector.number is not None:
        return partial(e.lane, vector)
    e.line(f"store volatile {vector}, {(room := e.allocate(vector.type))}")
    return lambda lane: e.effect(
        f"load volatile {vector.element}, {e.address(room, lane, size)}", vector.element
    )


def _store_lanes(pointers: Callable[[], Sequence[Reg]], value: Reg) -> None:
    for lane, pointer in enumerate(pointers()):
        value.emitter.store(pointer, value.emitter.lane(value, lane))


def stream(pointer: Reg, value: Reg) -> None:
    """Stores whole lines past the caches. Other threads see them only after a `fence`."""
    pointer.emitter.line(f"store {value}, {pointer}, align {CACHE_LINE}, !nontemporal !{{i32 1}}")


def bytes_to_next_line(pointer: Reg) -> Reg:
    return -pointer.to("ptrtoint", "i64") & (CACHE_LINE - 1)


def prefetch(pointer: Reg, size: int, *, level: int = 2, writes: bool = False) -> None:
    """Asks for `size` bytes to be brought into a level of the cache. Any address will do."""
    e = pointer.emitter
    for offset in range(0, size, CACHE_LINE):
        line = e.address(pointer, offset)
        e.line(f"call void @llvm.prefetch({line}, i32 {writes:d}, i32 {4 - level}, i32 1)")


def _reversed(x: Reg) -> Reg:
    is_uniform = not x.lanes or x.number is not None
    return x if is_uniform else x.emitter.shuffle(x, range(x.lanes)[::-1])


def _true(like: Reg) -> Reg:
    return like.emitter.const(1, "i1")


def _aligned(at: Addresses) -> str:
    return f"{at.pointer.type} align {at.size} {at.pointer.text}"
