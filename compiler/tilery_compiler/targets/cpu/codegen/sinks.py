"""The sinks that move lanes: into scratch, out to memory, into bins, and through atomics."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilery_compiler.analysis.simplify import made_by
from tilery_compiler.ir.core import Operation, Value
from tilery_compiler.llvm.emitter import Reg
from tilery_compiler.llvm.types import from_memory, to_memory
from tilery_compiler.targets.cpu.codegen import vectors
from tilery_compiler.targets.cpu.codegen.atomics import atomics
from tilery_compiler.targets.cpu.codegen.context import CpuContext
from tilery_compiler.targets.cpu.codegen.lanes import Lanes, Position
from tilery_compiler.targets.cpu.codegen.nest import Sink, loops_over, run_row
from tilery_compiler.targets.cpu.codegen.vectors import Addresses
from tilery_compiler.targets.cpu.layout import CACHE_LINE, ScratchBuffer, vector_axis
from tilery_compiler.targets.cpu.ops import CONTIGUOUS, HINTS, INTERVAL, STREAMED, usual


class KeepSink(Sink):
    """Computes a kept tile."""

    def __init__(self, ctx: CpuContext, op: Operation) -> None:
        self._value = op.result
        self.shape, self.counts, self.roots = op.result.shape, ctx.counts(op.result), [op]
        self.fills = [replace(ctx.storage.buffers[op.result], table=None)]
        self.reads = ctx.storage.reads([op.result], defining=op.result)
        self.limit, self.may_repeat = (
            ctx.storage.flows.limit(op.result),
            not op.attrs.get("volatile"),
        )

    def take_at_once(self, lanes: Lanes, place: Position, count: Reg) -> bool:
        lanes.define(self._value, place)  # for the sinks that follow
        return False

    def step(self, lanes: Lanes, place: Position) -> None:
        vector = lanes.e.splat(lanes.define(self._value, place), lanes.width)
        (buffer,), ctx = self.fills, lanes.ctx
        # A larger buffer has left the first-level cache by the time that it is filled again.
        if buffer.type.count * buffer.type.element.size > ctx.tuning.l1_bytes:
            ahead = lanes.e.address(ctx.address(buffer, place.index), ctx.tuning.prefetch_distance)
            vectors.prefetch(ahead, lanes.width * buffer.type.element.size, level=1)
        ctx.write(buffer, place.index, vector)


def borrow(ctx: CpuContext, load: Operation) -> None:
    """Notes where each row of a loaded tile lies, and copies only those that are not whole."""
    e, keep, table = ctx.e, KeepSink(ctx, load), ctx.storage.buffers[load.result].table
    hint, interval = load["pointers"].op, made_by(load["mask"], INTERVAL)
    assert hint is not None and table is not None

    def locate(lanes: Lanes, rows: Position) -> tuple[Reg, Reg]:
        is_whole, start = (lanes.whole(hint[name], rows) for name in ("guard", "starts"))
        if interval is not None:
            guard, low, high = (lanes.get(interval[n], rows) for n in ("guard", "low", "high"))
            is_whole &= guard & low.eq(0) & (high >= keep.counts[-1])
        return is_whole, start

    def take_row(index: tuple[Reg, ...]) -> None:
        is_whole, start = locate(Lanes(ctx), Position(index))
        ctx.write(table, index, e.select(is_whole, start, ctx.address(keep.fills[0], index)))
        with e.when(~is_whole):
            run_row(ctx, [keep], Position(index, len(index) - 1))

    shape, axis = table.type.shape, vector_axis(table.type.shape)
    counts, width = [*keep.counts[:-1], e.const(1, "i64")], ctx.machine.lanes // 2
    if axis is None or shape[axis] % width or counts[axis].number is None:
        with loops_over(e, counts) as index:
            take_row(index)
        return
    # Short rows are read in little more time than it takes to find them one by one.
    with loops_over(e, [*counts[:axis], shape[axis] // width, *counts[axis + 1 :]]) as index:
        rows = Position(index, axis).moved(axis, first := index[axis] * width)
        are_whole, starts = locate(Lanes(ctx, width), rows)
        ctx.write(table, rows.index, starts)
        with e.when(e.any(~are_whole)), e.loop(first, first + width) as row:
            take_row(rows.moved(axis, row).index)


class CopySink(Sink):
    """Puts a tile in a buffer, or in a `view` of it that has the tile's type.

    If it there `becomes` another tile, only the lanes that are needed of that one are copied.
    """

    def __init__(
        self,
        ctx: CpuContext,
        value: Value,
        buffer: ScratchBuffer,
        view: ScratchBuffer | None = None,
        *,
        becomes: Value | None = None,
    ) -> None:
        self._value, self._view, self.counts = value, view or buffer, ctx.counts(becomes or value)
        self.shape, self.roots, self.yields = value.shape, [value], [buffer]
        self.reads = ctx.storage.reads([value])

    def step(self, lanes: Lanes, place: Position) -> None:
        lanes.ctx.write(self._view, place.index, lanes.whole(self._value, place))


class InterleaveSink(Sink):
    """Puts the lanes of two tiles in a buffer in turn."""

    def __init__(self, ctx: CpuContext, op: Operation) -> None:
        self._tiles, self._buffer = op.args, ctx.storage.buffers[op.result]
        self.shape, self.roots, self.yields = op.args[0].shape, [op], [self._buffer]
        self.counts = ctx.counts(op)
        self.reads = ctx.storage.reads(op.args)

    def step(self, lanes: Lanes, place: Position) -> None:
        e, width, (*row, position) = lanes.e, lanes.width, place.index
        even, odd = (to_memory(lanes.whole(tile, place)) for tile in self._tiles)
        both = e.shuffle(even, [i // 2 + i % 2 * width for i in range(2 * width)], odd)
        for number, half in enumerate(e.split(both, width)):
            start = position * 2 + number * width
            # The buffer's rows are padded to one vector, not two.
            with e.when((start < self._buffer.type.shape[-1]) | int(lanes.live.number == 1)):
                e.store(lanes.ctx.address(self._buffer, (*row, start)), half)


class StoreSink(Sink):
    may_repeat = True

    def __init__(self, ctx: CpuContext, op: Operation) -> None:
        self._pointers, self._mask, self._value = op.args
        self.shape, self.roots, self.target = self._value.shape, [op], self._pointers
        self.reads, self.limit = ctx.storage.reads(op.args), made_by(self._mask, INTERVAL)
        self.counts, self._streamed = ctx.counts(op), made_by(self._value, STREAMED)

    def peel(self, lanes: Lanes, row: Position) -> Reg | None:
        hint, e = made_by(self._pointers, CONTIGUOUS), lanes.e
        if self._streamed is None or hint is None:
            return e.const(0, "i64")
        start, size = lanes.get(hint["starts"], row), self._value.element.size
        # The row's last lines are stored in the ordinary way, and would hold up all behind them.
        length = self.shape[vector_axis(self.shape) or 0]
        end = e.address(start, lanes.get(self.limit["high"], row) if self.limit else length, size)
        vectors.prefetch(e.address(end, -CACHE_LINE), 3 * CACHE_LINE, level=1)
        count = vectors.bytes_to_next_line(start).lshr(size.bit_length() - 1)
        return e.select(lanes.get(self._streamed["condition"], row), count, 0)

    def step(self, lanes: Lanes, place: Position) -> None:
        mask = lanes.mask(self._mask, place)
        if mask.number == 0:
            return
        e, value = lanes.e, to_memory(lanes.get(self._value, place))
        fills_lines = mask.number == 1 and lanes.width * value.bits % (8 * CACHE_LINE) == 0

        def through_caches(at: Addresses) -> None:
            vectors.store(lanes.ctx, at, mask, value)
            if mask.number == 1 and at.is_contiguous:
                lanes.look_ahead(self._pointers, place)

        def store(at: Addresses) -> Reg:
            if self._streamed is None or not (at.is_contiguous and fills_lines):
                through_caches(at)
                return mask
            is_aligned = vectors.bytes_to_next_line(at.pointer).eq(0)
            e.branch(
                lanes.get(self._streamed["condition"], place) & is_aligned,
                lambda: vectors.stream(at.pointer, e.splat(value, lanes.width)),
                lambda: through_caches(at),
            )
            return mask

        lanes.access(self._pointers, place, store)


class InterleavedStoreSink(StoreSink):
    """Where all of its group take whole vectors, the last shuffles them into one store."""

    def __init__(self, ctx: CpuContext, op: Operation) -> None:
        super().__init__(ctx, op)
        self._op, self.group = op, ctx.storage.interleaved[op]
        #: The vectors of this step so far, if the whole group is in the nest.
        self._waiting: dict[Operation | Value, Reg] | None = None

    def meet(self, sinks: Sequence[Sink]) -> None:
        members = [x for x in sinks if isinstance(x, type(self)) and x.group is self.group]
        if len(members) == len(self.group):
            self._waiting = {} if self is members[0] else members[0]._waiting

    def step(self, lanes: Lanes, place: Position) -> None:
        e, waiting, count = lanes.e, self._waiting, len(self.group)
        if waiting is None or not all(lanes.is_plain(op, place) for op in self.group):
            super().step(lanes, place)
            return
        waiting[self._op] = to_memory(lanes.whole(self._value, place))
        if len(waiting) < count:
            return
        pointers, parts = self.group[0]["pointers"], [waiting.pop(op) for op in self.group]

        def store(at: Addresses) -> Reg:
            # A register at a time, since LLVM makes slow code of a longer shuffle.
            width = min(lanes.width, 4 * lanes.ctx.machine.lanes // at.size)
            for n, pieces in enumerate(zip(*(e.split(x, width) for x in parts), strict=True)):
                joined = e.join([*pieces, *pieces[: (1 << (count - 1).bit_length()) - count]])
                picks = [i % count * width + i // count for i in range(count * width)]
                e.store(at.of_lane(n * width), e.shuffle(joined, picks))
            return lanes.live

        lanes.access(pointers, place, store)
        lanes.look_ahead(pointers, place)


class PrefetchSink(Sink):
    def __init__(self, ctx: CpuContext, op: Operation) -> None:
        self._pointers, self.counts = op["pointers"], ctx.counts(op)
        self.shape, self.roots, self.reads = self._pointers.shape, [op], ctx.storage.reads(op.args)

    def step(self, lanes: Lanes, place: Position) -> None:
        def fetch(at: Addresses) -> Reg:
            if at.is_contiguous:
                # A row that is not aligned reaches into one more line.
                vectors.prefetch(at.pointer, max(at.lanes - 1, 0) * at.size + CACHE_LINE, level=1)
            return lanes.live

        lanes.access(self._pointers, place, fetch)


class HistogramSink(Sink):
    def __init__(self, ctx: CpuContext, op: Operation) -> None:
        self._ctx, (self._values,), self._bins = ctx, op.args, ctx.storage.buffers[op.result]
        self.shape, self.roots, self.yields = self._values.shape, [op], [self._bins]
        self.counts, self.reads = ctx.counts(op), ctx.storage.reads(op.args)

    def begin_row(self, width: int, stride: int) -> None:
        e, lanes = self._ctx.e, self._ctx.machine.lanes
        with e.loop(0, self._bins.type.count, lanes) as start:
            self._ctx.write(self._bins, [start], e.const(0, "i32", lanes))

    def step(self, lanes: Lanes, place: Position) -> None:
        e, ctx, size = lanes.e, lanes.ctx, self._bins.type.count
        values = lanes.whole(self._values, place)
        # Lanes that are in no bin count in the room behind the buffer, spread so that none waits.
        spare = e.vector([size + lane % 16 for lane in range(lanes.width)], "i32")
        bins = e.select(values.below(size) & lanes.live, values.to("trunc", "i32"), spare)
        for lane in range(lanes.width):
            index = [e.lane(bins, lane).to("zext", "i64")]
            ctx.write(self._bins, index, ctx.read(self._bins, index, 0, movable=False) + 1)


class AtomicSink(Sink):
    def __init__(self, ctx: CpuContext, op: Operation) -> None:
        self._op = op
        self.shape, self.roots, self.target = op.result.shape, [op], op.args[0]
        self.counts, self.reads = ctx.counts(op), ctx.storage.reads(op.args)
        self._is_used = ctx.storage.is_used(op.result)
        self.limit = None if self._is_used else made_by(op["mask"], INTERVAL)
        self.scatters = not (self._is_used or made_by(usual(op.args[0]), *HINTS))

    def step(self, lanes: Lanes, place: Position) -> None:
        ctx, op, result = lanes.ctx, self._op, self._op.result
        mask = lanes.mask(op["mask"], place)
        values = [to_memory(lanes.whole(arg, place)) for arg in op.args[2:]]
        if mask.number == 1 and op.attrs["scope"] != "program":
            # A locked instruction waits for its line, and lets no later one start meanwhile.
            lanes.look_ahead(op.args[0], place, writes=True)
        old = lanes.access(op.args[0], place, lambda at: atomics(ctx, op, at, mask, values))
        if not result.shape:
            ctx.scalars[result] = from_memory(old, result.element)
        elif self._is_used:
            ctx.write(ctx.storage.buffers[result], place.index, old)
