"""One nest of loops over a shape, which feeds each vector to some sinks.

The runs of a row's masks become loop bounds. They cut it into parts, each with its own code:

    | edge | full: wide, no masks     | edge: masks | empty: every run is false |

A wide step takes several native vectors as one, whose instructions then overlap.
The edge code assumes nothing, so it also takes any row whose hints are not sure.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import reduce

from tilery_compiler.cpu.frame import Frame
from tilery_compiler.cpu.lanes import Lanes, Place, RowHint, hints_met
from tilery_compiler.cpu.layout import Buffer, row_shape, vector_axis, vector_width
from tilery_compiler.cpu.ops import RUN
from tilery_compiler.cpu.plan import Reads
from tilery_compiler.ir.core import Op, Value
from tilery_compiler.ir.types import Shape
from tilery_compiler.llvm.emitter import Emitter, Reg


class Sink:
    """Something done with every vector of tiles of one shape."""

    shape: Shape
    #: What it evaluates: tiles, or ops whose operands it takes.
    roots: Sequence[Op | Value]
    reads: Reads
    #: Buffers that it fills in step with the loops, for which later sinks need not wait.
    fills: Sequence[Buffer] = ()
    #: Buffers and scalars that are ready only after the nest.
    yields: Sequence[Buffer | Value] = ()
    #: The pointers through which it writes.
    target: Value | None = None
    #: A run outside which it does nothing.
    limit: Op | None = None

    def begin_row(self, width: int, stride: int) -> None:
        """Before each row, whose steps take `width` lanes, or `stride`, a multiple of that."""

    def step(self, lanes: Lanes, place: Place) -> None:
        raise NotImplementedError

    def lead(self, lanes: Lanes, row: Place) -> Reg | None:
        """How many lanes it would have the wide steps start later. None if they must not."""
        return None

    def take_at_once(self, lanes: Lanes, place: Place, count: Reg) -> bool:
        """Takes the row's last `count` lanes without a loop, if they are all alike and it can."""
        return False

    def end_row(self, row: Place) -> None:
        """After each row."""


@contextmanager
def loops_over(e: Emitter, sizes: Sequence[int]) -> Iterator[tuple[Reg, ...]]:
    with ExitStack() as stack:
        yield tuple(stack.enter_context(e.loop(0, size, hoist=True)) for size in sizes)


def run_nest(frame: Frame, sinks: Sequence[Sink]) -> None:
    shape = sinks[0].shape
    with loops_over(frame.e, row_shape(shape)) as index:
        run_row(frame, sinks, Place(index, vector_axis(shape)))


def run_row(frame: Frame, sinks: Sequence[Sink], place: Place) -> None:
    if place.axis is None:
        lanes = Lanes(frame)
        for sink in sinks:
            sink.step(lanes, place)
    else:
        _Row(frame, sinks, place, place.axis).emit()


class _Row:
    def __init__(self, frame: Frame, sinks: Sequence[Sink], place: Place, axis: int) -> None:
        self.frame, self.e, self.sinks, self.place, self.axis = frame, frame.e, sinks, place, axis
        shape = sinks[0].shape
        self.size, self.width = shape[axis], vector_width(shape, frame.machine.lanes)
        cost = sum(sink.reads.cost for sink in sinks)
        self.copies = 4 if cost <= 64 else 2 if cost <= 160 else 1
        while self.copies > 1 and self.copies * self.width > self.size:
            self.copies //= 2
        self.stride = self.copies * self.width
        self.hints = list(hints_met(frame, [root for s in sinks for root in s.roots], place))

    def emit(self) -> None:
        e = self.e
        lead = self._lead()
        full_start, full_stop, edge_stop, has_empty_part = self._bounds(lead)
        for sink in self.sinks:
            sink.begin_row(self.width, self.stride)
        ragged_end = e.const(self.size, "i64") if self.size % self.width else None
        holding = {(op, at.row.key): True for op, at in self.hints}
        # Two turns of one loop take the edges before and after, so that their code exists once.
        with e.loop(int(full_start.number == 0), 2, hoist=True) as turn:
            before = turn.eq(0)
            start = e.select(before, 0, full_stop)
            if self.size >= self.stride:
                self._part(self.sinks, full_start, start, self.stride, holding)
            stop = e.select(before, e.min(full_start, edge_stop), edge_stop)
            end = stop if lead.number != 0 else ragged_end
            self._part(self.sinks, start, stop, self.width, {}, end)
        if has_empty_part:
            self._empty_part(edge_stop, ragged_end)
        for sink in self.sinks:
            sink.end_row(self.place.row)

    def _lead(self) -> Reg:
        zero, lanes = self.e.const(0, "i64"), Lanes(self.frame)
        leads = [sink.lead(lanes, self.place.row) for sink in self.sinks]
        return zero if leads[0] is None or None in leads else leads[0]

    def _empty_part(self, start: Reg, ragged_end: Reg | None) -> None:
        failing = {(op, at.row.key): False for op, at in self.hints if op.kind is RUN}
        size, row = self.e.const(self.size, "i64"), self.place.row.key
        with self.e.when(start < size):
            lanes = Lanes(self.frame, self.width, assumed=failing)
            place = self.place.moved(self.axis, start)
            busy = [sink for sink in self.sinks if (sink.limit, row) not in failing]
            busy = [sink for sink in busy if not sink.take_at_once(lanes, place, size - start)]
            stride = self.width if self.size % self.stride else self.stride
            self._part(busy, start, size, stride, failing, ragged_end)

    def _bounds(self, lead: Reg) -> tuple[Reg, Reg, Reg, bool]:
        e, lanes = self.e, Lanes(self.frame)
        zero, size = e.const(0, "i64"), e.const(self.size, "i64")
        low, high = zero, size
        ends: dict[RowHint, Reg] = {}
        for op, at in self.hints:
            sure = lanes.get(op.args[1], at.row)
            if op.kind is RUN:
                run_low, run_high = (lanes.get(arg, at.row) for arg in op.args[2:4])
                low, high = (
                    e.max(low, run_low) if low is not zero else run_low,
                    e.min(high, run_high),
                )
                ends[op, at.row.key] = e.select(sure, run_high, size)
            high = e.select(sure, high, 0)
        limits = [ends.get((s.limit, self.place.row.key)) if s.limit else None for s in self.sinks]
        if all(limit is not None for limit in limits):
            edge_stop, has_empty_part = reduce(e.max, [x for x in limits if x is not None]), False
        elif ends:
            edge_stop, has_empty_part = (
                e.min(self._round_up(reduce(e.max, ends.values())), size),
                True,
            )
        else:
            edge_stop, has_empty_part = size, False
        full_start = self._round_up(low) + lead
        full_stop = ((high - lead) & -self.stride) + lead
        if full_start.number != 0:
            full_stop = e.max(full_start, full_stop)
        return full_start, full_stop, edge_stop, has_empty_part

    def _round_up(self, position: Reg) -> Reg:
        return (position + (self.stride - 1)) & -self.stride

    def _part(
        self,
        sinks: Sequence[Sink],
        start: Reg,
        stop: Reg,
        stride: int,
        assumed: Mapping[RowHint, bool],
        end: Reg | None = None,
    ) -> None:
        """Lanes from `end` on are not live."""
        if (start >= stop).number or not sinks:
            return
        with self.e.loop(start, stop, stride, hoist=True) as position:
            place = self.place.moved(self.axis, position)
            lanes = Lanes(self.frame, stride, assumed=assumed)
            if end is not None:
                lanes.live = lanes.positions(place, self.axis, "i32") < end.to("trunc", "i32")
            for sink in sinks:
                sink.step(lanes, place)
