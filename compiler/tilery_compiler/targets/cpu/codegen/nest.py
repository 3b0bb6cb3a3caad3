"""One nest of loops over a shape, which feeds each vector to some sinks.

The intervals in which a row's masks hold become loop bounds. They cut it into parts, each with its
own code:

    | edge | full: wide, no masks     | edge: masks | empty: every mask is false |

A wide step takes several native vectors as one, whose instructions then overlap.
If lanes may be taken twice, the last wide step overlaps the one before, which shortens the edge.
The edge code assumes nothing, so it also takes any row for which the guard of a hint fails.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import partial, reduce
from operator import or_
from typing import TypeAlias

from tilery_compiler.ir.core import Operation, Value
from tilery_compiler.ir.types import Shape, long_axes
from tilery_compiler.llvm.emitter import Emitter, Reg
from tilery_compiler.targets.cpu.codegen.context import CpuContext, whole_steps
from tilery_compiler.targets.cpu.codegen.intervals import holds_throughout
from tilery_compiler.targets.cpu.codegen.lanes import Lanes, Position, RowHint, hints_met
from tilery_compiler.targets.cpu.codegen.storage import Reads
from tilery_compiler.targets.cpu.layout import (
    ScratchBuffer,
    is_small,
    row_shape,
    vector_axis,
    vector_width,
)
from tilery_compiler.targets.cpu.ops import INTERVAL
from tilery_compiler.targets.cpu.tuning import Tuning

#: On shorter rows, the longer edges of more vectors or rows in a step undo their gain.
_LONG_ROW = 512
#: In instructions.
_LONGEST_STEP = 480
#: An op of such a cost is one long chain on few registers. Costlier ones keep more values alive.
_CHAIN_COSTS = range(16, 20)
#: The work of more such chains than this fills their waits.
_MOST_CHAINS = 4
#: Up to this cost, a scatter's lanes are quicker computed one by one than taken out of vectors.
_CHEAP_SCATTER = 8


class Sink:
    """Something done with every vector of tiles of one shape."""

    shape: Shape
    #: How far the loops go along each axis: a constant, unless a `cpu.extent` cuts it short.
    counts: Sequence[Reg]
    #: What it evaluates: tiles, or ops whose operands it takes.
    roots: Sequence[Operation | Value]
    reads: Reads
    #: The emitter's `suffix` when it was made, which names its source.
    origin: str = ""
    #: Buffers that it fills in step with the loops, for which later sinks need not wait.
    fills: Sequence[ScratchBuffer] = ()
    #: Buffers and scalars that are ready only after the nest.
    yields: Sequence[ScratchBuffer | Value] = ()
    #: The pointers through which it writes.
    target: Value | None = None
    #: The stores that fill the gaps between each other's elements, if it makes one of them.
    group: Sequence[Operation] = ()
    #: A `cpu.interval` outside which it does nothing.
    limit: Operation | None = None
    #: Whether copies of it may take several rows side by side.
    takes_rows_in_any_order: bool = False
    #: Whether it combines neighbouring rows, and keeps nothing in registers from step to step.
    joins_rows: bool = False
    #: Whether it may take a vector again, as long as what it reads has not changed.
    may_repeat: bool = False
    #: Whether steps of one lane may stand in for those of a row's vectors.
    takes_scalars: bool = False
    #: Whether it takes every lane by itself, to a place of its own.
    scatters: bool = False
    #: How many vectors it hands on from step to step, for each one in a step.
    carries: int = 0

    def meet(self, sinks: Sequence[Sink]) -> None:
        """Before a nest, with all that it will run."""

    def joining(self, count: int) -> Sink:
        """If it `joins_rows`, a copy whose steps come for `count` rows in turn."""
        raise NotImplementedError

    def begin_row(self, width: int, stride: int) -> None:
        """Before each row, whose steps take `width` lanes, or `stride`, a multiple of that."""

    def step(self, lanes: Lanes, place: Position) -> None:
        raise NotImplementedError

    def peel(self, lanes: Lanes, row: Position) -> Reg | None:
        """How many lanes to take before the wide steps, to align them. None if it must be 0."""
        return None

    def take_at_once(self, lanes: Lanes, place: Position, count: Reg) -> bool:
        """Takes the row's last `count` lanes without a loop, if they are all alike and it can."""
        return False

    def end_row(self, row: Position) -> None:
        """After each row."""

    def finish(self) -> None:
        """After the nest."""


@contextmanager
def loops_over(e: Emitter, sizes: Sequence[Reg | int]) -> Iterator[tuple[Reg, ...]]:
    with ExitStack() as stack:
        yield tuple(stack.enter_context(e.loop(0, size, hoist=True)) for size in sizes)


def run_nest(ctx: CpuContext, sinks: Sequence[Sink]) -> None:
    for sink in sinks:
        sink.meet(sinks)
    _run_rows(ctx, sinks)
    for sink in sinks:
        with ctx.at(sink.origin):
            sink.finish()


def _run_rows(ctx: CpuContext, sinks: Sequence[Sink]) -> None:
    shape, axis = row_shape(sinks[0].shape), vector_axis(sinks[0].shape)
    if _takes_one_step(ctx, sinks):
        rows = itertools.product(*([ctx.e.const(n, "i64") for n in range(size)] for size in shape))
        _OneStep(ctx, [(copy(sink), Position(row, axis)) for row in rows for sink in sinks]).emit()
        return
    down, jammed = vector_axis(shape), _jammed_rows(sinks, ctx.tuning)
    counts = [1 if other == axis else count for other, count in enumerate(sinks[0].counts)]
    if down is None or jammed == 1 or sinks[0].counts[down].number is None:
        with loops_over(ctx.e, counts) as index:
            run_row(ctx, sinks, Position(index, axis))
        return
    groups = shape[down] // jammed
    with loops_over(ctx.e, [*counts[:down], groups, *counts[down + 1 :]]) as index:
        place = Position(index, axis)
        if all(sink.joins_rows for sink in sinks):
            _JoinedRows(ctx, sinks, place.moved(down, index[down] * jammed), down, jammed).emit()
        else:
            # Rows that are far apart each continue a stream.
            places = [place.moved(down, index[down] + n * groups) for n in range(jammed)]
            _Rows(ctx, [(copy(sink), at) for at in places for sink in sinks]).emit()


def _takes_one_step(ctx: CpuContext, sinks: Sequence[Sink]) -> bool:
    """Not if the code would be long: that takes time to compile, and gains nothing."""
    shape, lanes = sinks[0].shape, ctx.machine.lanes
    work = sum(sink.reads.cost for sink in sinks) * -(-math.prod(shape) // lanes)
    is_fixed = all(count.number is not None for count in sinks[0].counts)
    return is_small(shape, lanes) and is_fixed and work <= _LONGEST_STEP


def _jammed_rows(sinks: Sequence[Sink], tuning: Tuning) -> int:
    """How many rows one loop takes side by side, as in unroll-and-jam.

    Memory delivers several long streams faster than one. Rows that are each multiplied by the
    same one also compute that only once.
    """
    *_, rows, length = 1, 1, *(size for size in sinks[0].shape if size > 1)
    if sum(sink.reads.cost for sink in sinks) > tuning.memory_bound_cost:
        return 1
    if all(sink.joins_rows for sink in sinks):
        return math.gcd(rows, tuning.fast_streams)
    may = all(sink.takes_rows_in_any_order for sink in sinks)
    streams = length >= _LONG_ROW and any(sink.reads.pointers for sink in sinks)
    shares = sum(sink.carries for sink in sinks) == len(sinks) == 1 and sinks[0].reads.shares_a_row
    # Each of these rows keeps its own partial results in registers.
    return math.gcd(rows, tuning.fast_streams // 2) if may and (streams or shares) else 1


def _unroll_factor(sinks: Sequence[Sink], size: int, width: int, tuning: Tuning) -> int:
    """More vectors in a step hide each other's latency, but take registers and lengthen edges."""
    if (cost := sum(sink.reads.cost for sink in sinks)) > tuning.saturating_cost:
        return 1
    if any(sink.reads.divides for sink in sinks):
        return 2  # A step in which an index jumps is gathered whole.
    if any(sink.reads.has_doubles for sink in sinks):
        return tuning.unroll // 2
    # A loop that fills scratch waits for those stores, and not for its arithmetic.
    costliest = max(sink.reads.costliest for sink in sinks)
    waits_for_latency = costliest in _CHAIN_COSTS and cost <= _MOST_CHAINS * costliest
    if waits_for_latency and size > _LONG_ROW and not any(sink.fills for sink in sinks):
        return tuning.unroll * (2 if 2 * tuning.unroll * width <= tuning.longest_step else 1)
    return tuning.unroll


def _may_repeat(ctx: CpuContext, sinks: Sequence[Sink]) -> bool:
    """Not if an array or a buffer is read and then overwritten, as that of a carried tile is."""
    if any(sink.target in other.reads.pointers for sink in sinks for other in sinks):
        return False
    read, filled = set[ScratchBuffer](), set[ScratchBuffer]()
    for sink in sinks:
        read |= {ctx.storage.buffers[tile] for tile in sink.reads.in_step} - filled
        filled.update(sink.fills)
    return all(sink.may_repeat for sink in sinks) and read.isdisjoint(filled)


def run_row(ctx: CpuContext, sinks: Sequence[Sink], place: Position) -> None:
    if place.axis is None:
        lanes = Lanes(ctx)
        for sink in sinks:
            with ctx.at(sink.origin):
                sink.step(lanes, place)
    else:
        _Rows(ctx, [(sink, place) for sink in sinks]).emit()


#: A sink, and the row that it takes.
_Task: TypeAlias = tuple[Sink, Position]


class _Rows:
    """The loops along one row, or along several side by side."""

    def __init__(self, ctx: CpuContext, tasks: Sequence[_Task]) -> None:
        self.ctx, self.e, self.tasks = ctx, ctx.e, tasks
        shape, sinks = tasks[0][0].shape, [sink for sink, _ in tasks]
        self.axis = long_axes(shape)[-1]
        self.size, self.width = shape[self.axis], vector_width(shape, ctx.machine.lanes)
        copies = _unroll_factor(sinks, self.size, self.width, ctx.tuning)
        self.is_one_row = len({place.key for _, place in tasks}) == 1
        copies = copies if self.is_one_row else min(copies, 2)
        carried = sum(sink.carries for sink in sinks) if self.is_one_row else 0
        # Partial results may take up half of the registers.
        most = min(self.size // self.width, ctx.machine.registers // max(2 * carried, 1))
        while copies > max(most, 1):
            copies //= 2
        self.stride = copies * self.width
        met = (hint for sink, place in tasks for hint in hints_met(ctx, sink.roots, place))
        self.hints = list({(op, at.key): (op, at) for op, at in met}.values())
        self.count = sinks[0].counts[self.axis]
        self.is_even = self.size % self.stride == 0 and self.count.number is not None
        self.overlaps = bool(self._failing or not self.is_even) and _may_repeat(ctx, sinks)
        streams = {load for sink in sinks for load in sink.reads.streams}
        is_joined = not self.is_one_row and all(sink.joins_rows for sink in sinks)
        self.prefetches = not is_joined and len(streams) <= ctx.tuning.most_prefetched

    def emit(self) -> None:
        e, peel = self.e, self._peel()
        full_start, full_stop, edge_stop, has_empty_part = self._bounds(peel)
        for sink, _ in self.tasks:
            sink.begin_row(self.width, self.stride)
        ragged_end = e.const(self.size, "i64") if self.size % self.width else None
        holding = {(op, at.row.key): True for op, at in self.hints}
        # Two turns of one loop take the edges before and after, so that their code exists once.
        with e.loop(int(full_start.number == 0), 2, hoist=True) as turn:
            before = turn.eq(0)
            start = e.select(before, 0, full_stop)
            if self.size >= self.stride and _only_scatters(self.ctx, self.tasks):
                self._part_by_lanes(full_start, start, holding)
            elif self.size >= self.stride:
                self._part(
                    self.tasks, full_start, start, self.stride, holding, overlaps=self.overlaps
                )
            stop = e.select(before, e.min(full_start, edge_stop), edge_stop)
            end = stop if peel.number != 0 else ragged_end
            with self._edge_tasks(start < stop) as tasks:
                self._part(tasks, start, stop, self.width, {}, end)
        if has_empty_part:
            self._empty_part(edge_stop, ragged_end)
        self._end_rows()

    def _end_rows(self) -> None:
        for sink, place in self.tasks:
            with self.ctx.at(sink.origin):
                sink.end_row(place.row)

    @contextmanager
    def _edge_tasks(self, has_edge: Reg) -> Iterator[Sequence[_Task]]:
        yield self.tasks

    def _peel(self) -> Reg:
        zero, lanes = self.e.const(0, "i64"), Lanes(self.ctx)
        peels = [sink.peel(lanes, place.row) for sink, place in self.tasks]
        return zero if peels[0] is None or None in peels else peels[0]

    @property
    def _failing(self) -> dict[RowHint, bool]:
        return {(op, at.row.key): False for op, at in self.hints if op.kind is INTERVAL}

    def _take_at_once(self, start: Reg, stop: Reg) -> list[_Task]:
        """Lanes that lie past every interval. Gives the tasks that still need a loop over them."""
        lanes = Lanes(self.ctx, self.width, assumed=(failing := self._failing))
        return [
            (sink, place)
            for sink, place in self.tasks
            if (sink.limit, place.row.key) not in failing
            and not sink.take_at_once(lanes, place.moved(self.axis, start), stop - start)
        ]

    def _empty_part(self, start: Reg, ragged_end: Reg | None) -> None:
        size = self.count
        with self.e.when(start < size):
            busy = self._take_at_once(start, size)
            stride = self.stride if self.is_even else self.width
            self._part(busy, start, size, stride, self._failing, ragged_end)

    def _bounds(self, peel: Reg) -> tuple[Reg, Reg, Reg, bool]:
        """Where the full part starts and stops, where the edge stops, and whether more follows."""
        e, lanes = self.e, Lanes(self.ctx)
        zero, size = e.const(0, "i64"), self.count
        low, high, is_open = zero, size, e.const(1, "i1")
        ends: dict[RowHint, tuple[Reg, Reg]] = {}
        for op, at in self.hints:
            is_open &= (guard := lanes.get(op["guard"], at.row))
            if op.kind is INTERVAL:
                first, (test, last) = lanes.get(op["low"], at.row), lanes.stop(op["high"], at.row)
                low, high = first if low is zero else e.max(low, first), e.min(high, last)
                is_open &= test
                ends[op, at.row.key] = test | ~guard, e.select(guard, last, size)
        limits = [ends.get((s.limit, at.row.key)) if s.limit else None for s, at in self.tasks]
        # Where a clamp acts, the lanes are outside an interval and yet not masked off.
        is_clamped = any(sink.reads.is_clamped for sink, _ in self.tasks)
        has_empty_part = bool(ends) and None in limits and not is_clamped
        has_edge, edge_stop = e.const(1, "i1"), size
        if has_empty_part or None not in limits:
            tests, stops = zip(
                *(ends.values() if has_empty_part else filter(None, limits)), strict=True
            )
            has_edge, edge_stop = reduce(or_, tests), reduce(e.max, stops)
        if has_empty_part:
            edge_stop = e.min(whole_steps(edge_stop, self.stride), size)
        full_start = whole_steps(low, self.width) + peel
        full_stop = ((high - full_start) & -self.stride) + full_start
        if full_start.number != 0:
            full_stop = e.max(full_start, full_stop)
        if self.overlaps:
            # An edge that follows starts at a whole vector, since it writes scratch without masks.
            further = e.select(high < edge_stop, high & -self.width, high)
            full_stop = e.select((full_start < full_stop) & peel.eq(0), further, full_stop)
        full_stop = e.select(is_open, full_stop, full_start)
        return full_start, full_stop, e.select(has_edge, edge_stop, 0), has_empty_part

    def _part(
        self,
        tasks: Sequence[_Task],
        start: Reg,
        stop: Reg,
        stride: int,
        assumed: Mapping[RowHint, bool],
        end: Reg | None = None,
        *,
        overlaps: bool = False,
    ) -> None:
        """Lanes from `end` on are not live."""
        if (start >= stop).number or not tasks:
            return
        with self.e.loop(start, stop, stride, hoist=True) as position:
            position = self.e.min(position, stop - stride) if overlaps else position
            steps = [(sink, place.moved(self.axis, position)) for sink, place in tasks]
            lanes = Lanes(self.ctx, stride, assumed=assumed)
            lanes.prefetches, lanes.runs = self.prefetches, start < stop
            if end is not None:
                lanes.live = lanes.positions(steps[0][1], self.axis, "i32") < end.to("trunc", "i32")
            for sink, place in steps:
                with self.ctx.at(sink.origin):
                    sink.step(lanes, place)

    def _part_by_lanes(self, start: Reg, stop: Reg, assumed: Mapping[RowHint, bool]) -> None:
        count = min(self.stride, self.ctx.tuning.unroll)
        with self.e.loop(start, stop, count, hoist=True) as position:
            for lane in range(count):
                lanes = Lanes(self.ctx, 1, assumed=assumed)
                lanes.prefetches = False
                for sink, place in self.tasks:
                    with self.ctx.at(sink.origin):
                        sink.step(lanes, place.moved(self.axis, position + lane))


def _only_scatters(ctx: CpuContext, tasks: Sequence[_Task]) -> bool:
    is_cheap = sum(sink.reads.cost for sink, _ in tasks) <= _CHEAP_SCATTER
    return is_cheap and all(sink.scatters for sink, _ in tasks)


class _OneStep(_Rows):
    """A small tile at once. Every place is then a constant, so it can stay in registers."""

    def emit(self) -> None:
        e, zero, self.stride = self.e, self.e.const(0, "i64"), self.size
        lanes, is_full = Lanes(self.ctx), e.const(1, "i1")
        for op, at in self.hints:
            is_full &= holds_throughout(lanes, op, at.row, self.size)
        # On so few vectors, masks cost less than a branch that is hard to foresee.
        if self.ctx.machine.has_mask_registers and self.size <= 2 * self.width:
            is_full = is_full if is_full.number else zero.ne(0)
        holding = {(op, at.row.key): True for op, at in self.hints}
        full = partial(self._part, self.tasks, zero, zero + self.size, self.size, holding)
        for sink, _ in self.tasks:
            sink.begin_row(self.width, self.stride)
        if is_full.number is None:
            e.branch(is_full, full, self._edge)
        else:
            (full if is_full.number else self._edge)()
        self._end_rows()

    def _edge(self) -> None:
        sinks, zero = [sink for sink, _ in self.tasks], self.e.const(0, "i64")
        intervals = [(op, at) for op, at in self.hints if op.kind is INTERVAL]
        # In one vector, idle lanes cost less than a loop whose length is hard to foresee.
        if intervals and self.size > self.width and _is_quicker_by_lanes(self.ctx, sinks):
            self._lane_by_lane(intervals)
        else:
            self._part(self.tasks, zero, zero + self.size, self.size, {})

    def _lane_by_lane(self, intervals: Sequence[tuple[Operation, Position]]) -> None:
        """First the lanes that lie in every interval, and then any that lie in some."""
        e, scalars, size = self.e, Lanes(self.ctx), self.e.const(self.size, "i64")
        common, end = size, e.const(0, "i64")
        for op, at in intervals:
            guard, low, high = (scalars.get(op[name], at.row) for name in ("guard", "low", "high"))
            common = e.min(common, e.select(guard & low.eq(0), high, 0))
            end = e.max(end, e.select(guard, high, size))

        def take(tasks: Sequence[_Task], start: Reg | int, stop: Reg, *, holds: bool) -> None:
            with e.loop(start, stop) as lane:

                def scalar(place: Position) -> Position:
                    assert place.axis is not None
                    return Position(place.moved(place.axis, lane).index)

                lanes = Lanes(
                    self.ctx, assumed={(op, scalar(at).key): holds for op, at in intervals}
                )
                for sink, place in tasks:
                    with self.ctx.at(sink.origin):
                        sink.step(lanes, scalar(place))

        take(self.tasks, 0, common, holds=True)
        take(self.tasks, common, end, holds=False)
        with e.when(end < size):
            if busy := self._take_at_once(end, size):
                take(busy, end, size, holds=False)


def _is_quicker_by_lanes(ctx: CpuContext, sinks: Sequence[Sink]) -> bool:
    """Without mask registers, a gather takes as long for its idle lanes as for the others."""
    is_cheap = sum(sink.reads.cost for sink in sinks) <= 2 * ctx.tuning.gather_cost
    gathers = any(sink.reads.gathers for sink in sinks) and not ctx.machine.has_mask_registers
    return is_cheap and gathers and all(sink.takes_scalars for sink in sinks)


class _JoinedRows(_Rows):
    """Neighbouring rows, which the edges take one by one so that their long code exists once."""

    def __init__(
        self, ctx: CpuContext, sinks: Sequence[Sink], first: Position, down: int, count: int
    ) -> None:
        self._sinks, self._first, self._down, self._count = sinks, first, down, count
        joining = [sink.joining(count) for sink in sinks]
        super().__init__(ctx, [(s, self._row(n)) for n in range(count) for s in joining])

    def _row(self, number: Reg | int) -> Position:
        return self._first.moved(self._down, self._first.index[self._down] + number)

    @contextmanager
    def _edge_tasks(self, has_edge: Reg) -> Iterator[Sequence[_Task]]:
        with self.e.when(has_edge), self.e.loop(0, self._count, hoist=True) as number:
            yield [(sink, self._row(number)) for sink in self._sinks]
