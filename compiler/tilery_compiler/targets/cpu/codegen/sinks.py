"""The sinks that move lanes: into scratch, out to memory, into bins, and through atomics."""

from __future__ import annotations

from dataclasses import replace

from tilery_compiler.analysis.simplify import made_by
from tilery_compiler.ir.core import Op, Value
from tilery_compiler.llvm.emitter import Reg
from tilery_compiler.llvm.types import from_memory, to_memory
from tilery_compiler.targets.cpu.codegen import vectors
from tilery_compiler.targets.cpu.codegen.atomics import atomics
from tilery_compiler.targets.cpu.codegen.frame import Frame
from tilery_compiler.targets.cpu.codegen.lanes import Lanes, Place
from tilery_compiler.targets.cpu.codegen.nest import Sink, loops_over, run_row
from tilery_compiler.targets.cpu.codegen.vectors import Addresses
from tilery_compiler.targets.cpu.layout import CACHE_LINE, Buffer, vector_axis
from tilery_compiler.targets.cpu.ops import CONTIGUOUS, RUN, STREAMED


class Keep(Sink):
    """Computes a kept tile."""

    def __init__(self, frame: Frame, op: Op) -> None:
        self._value = op.result
        self.shape, self.roots = op.result.shape, [op]
        self.fills = [replace(frame.plan.buffers[op.result], table=None)]
        self.reads = frame.plan.reads([op.result], defining=op.result)
        self.limit = frame.plan.flows.limit(op.result)

    def take_at_once(self, lanes: Lanes, place: Place, count: Reg) -> bool:
        lanes.define(self._value, place)  # for the sinks that follow
        return False

    def step(self, lanes: Lanes, place: Place) -> None:
        vector = lanes.e.splat(lanes.define(self._value, place), lanes.width)
        (buffer,), frame = self.fills, lanes.frame
        # A larger buffer has left the first-level cache by the time that it is filled again.
        if buffer.type.count * buffer.type.element.size > frame.tuning.l1_bytes:
            ahead = lanes.e.address(
                frame.address(buffer, place.index), frame.tuning.prefetch_distance
            )
            vectors.prefetch(ahead, lanes.width * buffer.type.element.size, level=1)
        frame.write(buffer, place.index, vector)


def borrow(frame: Frame, load: Op) -> None:
    """Notes where each row of a loaded tile lies, and copies only those that are not whole."""
    e, keep, table = frame.e, Keep(frame, load), frame.plan.buffers[load.result].table
    hint, run = load["pointers"].op, made_by(load["mask"], RUN)
    assert hint is not None and table is not None
    with loops_over(e, [*map(frame.extent, table.type.shape)]) as index:
        lanes, row = Lanes(frame), Place(index)
        is_whole, start = (lanes.get(hint[name], row) for name in ("sure", "starts"))
        if run is not None:
            sure, low, high = (lanes.get(run[name], row) for name in ("sure", "low", "high"))
            is_whole &= sure & low.eq(0) & (high >= frame.extent(keep.shape[-1]))
        frame.write(table, index, e.select(is_whole, start, frame.address(keep.fills[0], index)))
        with e.when(~is_whole):
            run_row(frame, [keep], Place(index, len(index) - 1))


class Copy(Sink):
    """Puts a tile in a buffer, or in a `view` of it that has the tile's type."""

    def __init__(
        self, frame: Frame, value: Value, buffer: Buffer, view: Buffer | None = None
    ) -> None:
        self._value, self._view = value, view or buffer
        self.shape, self.roots, self.yields = value.shape, [value], [buffer]
        self.reads = frame.plan.reads([value])

    def step(self, lanes: Lanes, place: Place) -> None:
        lanes.frame.write(self._view, place.index, lanes.whole(self._value, place))


class Store(Sink):
    def __init__(self, frame: Frame, op: Op) -> None:
        self._pointers, self._mask, self._value = op.args
        self.shape, self.roots, self.target = self._value.shape, [op], self._pointers
        self.reads, self.limit = frame.plan.reads(op.args), made_by(self._mask, RUN)
        self._streamed = made_by(self._value, STREAMED)

    def lead(self, lanes: Lanes, row: Place) -> Reg | None:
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

    def step(self, lanes: Lanes, place: Place) -> None:
        mask = lanes.mask(self._mask, place)
        if mask.number == 0:
            return
        e, value = lanes.e, to_memory(lanes.get(self._value, place))
        fills_lines = mask.number == 1 and lanes.width * value.bits % (8 * CACHE_LINE) == 0

        def through_caches(at: Addresses) -> None:
            vectors.store(lanes.frame, at, mask, value)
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


class Tally(Sink):
    def __init__(self, frame: Frame, op: Op) -> None:
        self._frame, (self._values,), self._counts = frame, op.args, frame.plan.buffers[op.result]
        self.shape, self.roots, self.yields = self._values.shape, [op], [self._counts]
        self.reads = frame.plan.reads(op.args)

    def begin_row(self, width: int, stride: int) -> None:
        e, lanes = self._frame.e, self._frame.machine.lanes
        with e.loop(0, self._counts.type.count, lanes) as start:
            self._frame.write(self._counts, [start], e.const(0, "i32", lanes))

    def step(self, lanes: Lanes, place: Place) -> None:
        e, frame, size = lanes.e, lanes.frame, self._counts.type.count
        values = lanes.whole(self._values, place)
        # Lanes that are in no bin count in the room behind the buffer, spread so that none waits.
        spare = e.vector([size + lane % 16 for lane in range(lanes.width)], "i32")
        bins = e.select(values.below(size) & lanes.live, values.to("trunc", "i32"), spare)
        for lane in range(lanes.width):
            index = [e.lane(bins, lane).to("zext", "i64")]
            frame.write(self._counts, index, frame.read(self._counts, index, 0, movable=False) + 1)


class Atomic(Sink):
    def __init__(self, frame: Frame, op: Op) -> None:
        self._op = op
        self.shape, self.roots, self.target = op.result.shape, [op], op.args[0]
        self.reads = frame.plan.reads(op.args)
        self._is_used = frame.plan.is_used(op.result)
        self.limit = None if self._is_used else made_by(op["mask"], RUN)

    def step(self, lanes: Lanes, place: Place) -> None:
        frame, op, result = lanes.frame, self._op, self._op.result
        mask = lanes.mask(op["mask"], place)
        values = [to_memory(lanes.whole(arg, place)) for arg in op.args[2:]]
        old = lanes.access(op.args[0], place, lambda at: atomics(frame, op, at, mask, values))
        if not result.shape:
            frame.scalars[result] = from_memory(old, result.element)
        elif self._is_used:
            frame.write(frame.plan.buffers[result], place.index, old)
