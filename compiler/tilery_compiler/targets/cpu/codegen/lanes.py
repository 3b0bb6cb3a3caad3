"""Computes one vector of a tile, by computing the same lanes of the lazy tiles that it needs.

A result is a scalar wherever its lanes are all alike, and the emitter hoists those.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tilery_compiler.analysis.access import varies
from tilery_compiler.analysis.simplify import made_by, unbroadcast
from tilery_compiler.ir import ops
from tilery_compiler.ir.axes import axis_origins
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.core import Operation, Value
from tilery_compiler.ir.types import BF16, F32, F64, I32, I64, Shape, long_axes
from tilery_compiler.llvm.convert import round_to_bfloat
from tilery_compiler.llvm.elementwise import elementwise
from tilery_compiler.llvm.emitter import Reg
from tilery_compiler.llvm.math.division import divide_all
from tilery_compiler.llvm.types import from_memory, memory_type, to_memory
from tilery_compiler.targets.cpu import ops as cpu
from tilery_compiler.targets.cpu.codegen import probes, vectors
from tilery_compiler.targets.cpu.codegen.context import ZEROS, CpuContext
from tilery_compiler.targets.cpu.codegen.probes import WITHIN_I32
from tilery_compiler.targets.cpu.codegen.vectors import Addresses
from tilery_compiler.targets.cpu.layout import vector_axis

#: How many ops of an interval's end are looked through.
_DEEPEST = 12


@dataclass(frozen=True, slots=True)
class Position:
    """The lane at `index` or, if there is an `axis`, the vector that starts there."""

    index: tuple[Reg, ...]
    axis: int | None = None

    def moved(self, axis: int, position: Reg) -> Position:
        return Position((*self.index[:axis], position, *self.index[axis + 1 :]), self.axis)

    @property
    def row(self) -> Position:
        """The same row, in a tile that has one lane for each."""
        assert self.axis is not None
        zero = self.index[self.axis].emitter.const(0, "i64")
        return Position(self.moved(self.axis, zero).index)

    @property
    def key(self) -> tuple[object, ...]:
        return self.axis, *(position.text for position in self.index)


#: A hint at one row or, in a step of scalars, at one lane.
RowHint: TypeAlias = tuple[Operation, tuple[object, ...]]


def operand_place(op: Operation, place: Position, zero: Reg) -> Position:
    """Where in its operand an op that moves whole axes finds `place`."""
    origins = axis_origins(op)
    assert origins is not None
    index = [zero] * len(op.args[0].shape)
    for position, origin in zip(place.index, origins, strict=True):
        if origin is not None:
            index[origin] = position
    return Position(tuple(index), None if place.axis is None else origins[place.axis])


def hints_met(
    ctx: CpuContext, roots: Sequence[Operation | Value], place: Position
) -> Iterator[tuple[Operation, Position]]:
    """The hints along the row at `place`, in lazy tiles and in the operands of ops."""
    zero, seen = ctx.e.const(0, "i64"), set()
    work = [(root, place) for root in roots]
    while work:
        item, at = work.pop()
        op = item if isinstance(item, Operation) else item.op if ctx.storage.is_lazy(item) else None
        if op is None or at.axis is None or (op, at.key) in seen:
            continue
        seen.add((op, at.key))
        if op.kind in cpu.HINTS:
            # Only contiguous lanes can be told by a test of each vector.
            if not op.attrs.get("may_jump") or op.kind is cpu.STRIDED:
                yield op, at
            work += [(op["within"], at)] if op.kind is cpu.INTERVAL else []
        elif op.kind is cpu.INTERIOR:
            work += [(op["plain"], at), (op["inside"], at)]
        elif op.kind is cpu.PREFETCHING:
            work.append((op.args[0], at))
        elif axis_origins(op) is not None:
            work.append((op.args[0], operand_place(op, at, zero)))
        else:
            work += [(arg, at) for arg in op.args]


class Lanes:
    """One step of a loop: `width` lanes, of which `live` lie inside the tile.

    `assumed` holds the hints that the loop has checked for this step: a contiguous row, or an
    interval that covers all of the step (True) or none of it (False).
    """

    def __init__(
        self,
        ctx: CpuContext,
        width: int = 0,
        live: Reg | None = None,
        assumed: Mapping[RowHint, bool] | None = None,
    ) -> None:
        self.ctx, self.e, self.width = ctx, ctx.e, width
        self.live = self.e.const(1, "i1") if live is None else live
        self.prefetches = True
        #: Whether the loop takes any step, if that is known before it.
        self.runs: Reg | None = None
        self._assumed = assumed or {}
        self._known: dict[tuple[Value, tuple[object, ...]], Reg] = {}
        self._prefetched: set[tuple[Value, tuple[object, ...]]] = set()

    def get(self, value: Value, place: Position) -> Reg:
        if not value.shape:
            return self.ctx.scalars[value]
        known = self._known.get((value, place.key))
        if known is not None and known.scope.is_open:
            return known
        if self.ctx.storage.is_lazy(value):
            return self.define(value, place)
        buffer = self.ctx.storage.buffers[value]
        return self._remember(value, place, self.ctx.read(buffer, place.index, self._count(place)))

    def whole(self, value: Value, place: Position) -> Reg:
        """As `get`, but never narrowed to a scalar."""
        return self.e.splat(self.get(value, place), self._count(place))

    def define(self, value: Value, place: Position) -> Reg:
        """Computes `value` from its operands, even if it is kept."""
        assert value.op is not None
        with self.ctx.at(value.op):
            return self._remember(value, place, self._compute(value.op, place))

    def mask(self, value: Value, place: Position) -> Reg:
        mask = self.get(value, place)
        return mask if place.axis is None else mask & self.live

    def access(self, pointers: Value, place: Position, use: Callable[[Addresses], Reg]) -> Reg:
        """Calls `use` with the addresses, once for each form that they may turn out to have."""
        e, pointers = self.e, self._form(pointers, place)
        hint = made_by(pointers, cpu.CONTIGUOUS, cpu.STRIDED, cpu.PITCHED)
        if hint is None or place.axis is None:
            return self._unproven(pointers, place, use)
        guard, size = self.get(hint["guard"], place.row), pointers.pointee.size
        if (hint, place.row.key) in self._assumed:
            guard = e.const(1, "i1")
        is_pitched, step = hint.kind is cpu.PITCHED, hint.attrs.get("step", 1)
        pitch = self.get(hint["pitch"], place) if is_pitched else e.const(step, "i64")
        first = e.address(
            self.get(hint["starts"], place.row), place.index[place.axis] * pitch, size
        )

        def addresses() -> Addresses:
            if is_pitched:
                return Addresses.in_column(first, self.width, size, pitch)
            return Addresses(first, self.width, size, step)

        return e.choose(
            ~guard,
            lambda: self.access(hint["pointers"], place, use),
            lambda: use(addresses()),
            rarely=not hint.attrs.get("may_jump"),
        )

    def _form(self, tile: Value, place: Position) -> Value:
        """The operand that a `cpu.interior` takes in this step."""
        if (op := made_by(tile, cpu.INTERIOR)) is None:
            return tile
        inside = op["inside"].op
        is_inside = inside and place.axis is not None and self._assumed.get((inside, place.row.key))
        return op["plain" if is_inside else "tile"]

    def is_plain(self, access: Operation, place: Position) -> bool:
        """Whether this step takes all its lanes, and at the addresses that its hint gives."""
        forms = (self._form(arg, place) for arg in access.args[:2])
        hints = (form.op for form in forms if constant(form) is not True)
        holds = all(self._assumed.get((hint, place.row.key)) for hint in hints if hint)
        return holds and self.mask(access["mask"], place).number == 1

    def _unproven(self, pointers: Value, place: Position, use: Callable[[Addresses], Reg]) -> Reg:
        root, at, steps = self._offsets(pointers, place)
        base, varying = self.get(root, at), [step for step in steps if step[1].lanes]
        if not base.lanes and len(varying) == 1 and varying[0][1].bits >= 32:
            for offset, count in steps:
                base = base if count.lanes else elementwise(self.e, offset, [base, count])
            return probes.access(varying[0][0], base, varying[0][1], use)
        each, width = self.get(pointers, place), self._count(place)
        return use(Addresses(each, width, pointers.pointee.size, int(each.lanes == width)))

    def _offsets(
        self, pointers: Value, place: Position
    ) -> tuple[Value, Position, list[tuple[Operation, Reg]]]:
        """The pointers from which these were moved, their place, and the count of each move."""
        steps = []
        while (op := pointers.op) is not None and self.ctx.storage.is_lazy(pointers):
            if op.kind is ops.OFFSET:
                steps.append((op, self.get(op["count"], place)))
            elif op.kind is ops.BROADCAST:
                place = operand_place(op, place, self.e.const(0, "i64"))
            else:
                break
            pointers = op.args[0]
        return pointers, place, steps

    def look_ahead(self, pointers: Value, place: Position, *, writes: bool = False) -> None:
        """Prefetches what the loops will reach a little later."""
        hint = made_by(self._form(pointers, place), cpu.CONTIGUOUS, cpu.STRIDED)
        if hint is None or place.axis is None or not self.prefetches:
            return
        if (pointers, place.key) in self._prefetched:
            return
        self._prefetched.add((pointers, place.key))
        e, shape, row = self.e, pointers.shape, place.row
        if (size := pointers.pointee.size * hint.attrs.get("step", 1)) <= 0:
            return
        (*outer, _), reach = long_axes(shape), self.ctx.tuning.prefetch_distance
        if not outer and shape[place.axis] * size < reach:
            return
        counts = self.ctx.counts(pointers)
        row_bytes = e.max(counts[place.axis] * size, 1)
        is_short = (row_bytes <= 2 * reach) & bool(outer)
        if is_short.number != 0:
            rows = e.binary("udiv", row_bytes + (reach - 1), row_bytes)
            below = row.index[outer[-1]] + e.select(is_short, rows, 0)
            # Rows that are only computed go on past the tile's end, often into the next tile.
            if not self.ctx.storage.is_computed(hint["starts"]):
                below = e.min(below, counts[outer[-1]] - 1)
            row = row.moved(outer[-1], below)
        distance = e.select(is_short, e.const(0, "i64"), reach // size)
        ahead = place.index[place.axis] + distance
        is_looked_up = self._is_looked_up(pointers)
        if counts[place.axis].number is None and (
            is_looked_up or self.ctx.storage.is_written_in_a_loop(pointers)
        ):
            # The next trip starts elsewhere, and another thread may be writing what follows.
            ahead = e.min(ahead, counts[place.axis] - self.width)
        first = e.address(self.get(hint["starts"], row), ahead, size)
        vectors.prefetch(first, self.width * size, level=1, writes=writes)
        if is_looked_up:
            # No next row brings in the line that an unaligned one ends in.
            vectors.prefetch(e.address(first, self.width * size - 1), 1, level=1, writes=writes)

    def _is_looked_up(self, pointers: Value) -> bool:
        hint = made_by(pointers, cpu.CONTIGUOUS, cpu.STRIDED)
        return hint is not None and self.ctx.storage.is_looked_up(hint["starts"])

    def positions(self, place: Position, axis: int, element: str = "i64") -> Reg:
        """Each lane's place along an axis."""
        first = place.index[axis].to("trunc", element)
        return first + self.e.vector(range(self.width), element) if axis == place.axis else first

    def stop(self, high: Value, row: Position, depth: int = _DEEPEST) -> tuple[Reg, Reg]:
        """An interval's end, as a test without which it is 0, and its value otherwise.

        Mostly only the test differs from row to row, so that work on the value leaves their loop.
        """
        op = high.op if depth and (not high.shape or self.ctx.storage.is_lazy(high)) else None
        if op and op.kind is ops.MIN:
            (one, x), (other, y) = (self.stop(arg, row, depth - 1) for arg in op.args)
            return one & other, self.e.min(x, y)
        if op and op.kind is ops.SELECT and constant(op.args[2]) == 0:
            is_open, value = self.stop(op.args[1], row, depth - 1)
            return is_open & self.get(op.args[0], row), value
        if op and axis_origins(op) is not None:
            return self.stop(op.args[0], operand_place(op, row, self.e.const(0, "i64")), depth - 1)
        return self.e.const(1, "i1"), self.get(high, row)

    def _count(self, place: Position) -> int:
        return 0 if place.axis is None else self.width

    def _remember(self, value: Value, place: Position, result: Reg) -> Reg:
        self._known[value, place.key] = result
        return result

    def _compute(self, op: Operation, place: Position) -> Reg:
        kind = op.kind
        if kind is ops.SELECT and (taken := self.get(op.args[0], place).number) is not None:
            return self.get(op.args[1 if taken else 2], place)
        if kind is ops.SELECT and op.attrs.get(cpu.RARE):
            return self._rare_select(op, place)
        if kind in (ops.LT, ops.LE) and (less := self._narrow_comparison(op, place)) is not None:
            return less
        if kind in (ops.EQ, ops.NE) and (equal := self._narrow_equality(op, place)) is not None:
            return equal if kind is ops.EQ else ~equal
        if kind is ops.CAST and (single := self._through_bfloat(op)):
            return round_to_bfloat(self.get(single, place), has_long_nans=_has_long_nans(single))
        if kind.elementwise:
            return self._elementwise(op, [self.get(arg, place) for arg in op.args])
        if kind is ops.IOTA:
            return self.positions(place, 0, "i32")
        if kind is ops.LOAD:
            return self._load(op, place)
        if kind is cpu.INTERVAL and place.axis is not None:
            return self._interval(op, place)
        if kind is cpu.INTERVAL and self._assumed.get((op, place.key)):
            return self.get(op["within"], place)
        if kind in cpu.HINTS or kind is cpu.STREAMED:
            return self.get(op.args[0], place)
        if kind is cpu.INTERIOR:
            return self.get(self._form(op.result, place), place)
        if kind is cpu.PREFETCHING:
            return self._prefetching(op, place)
        if kind is ops.SLICE:
            return self._slice(op, place)
        if kind is ops.GATHER:
            return self._gather(op, place)
        return self.get(op.args[0], operand_place(op, place, self.e.const(0, "i64")))

    def _rare_select(self, op: Operation, place: Position) -> Reg:
        condition, no = self.get(op.args[0], place), self.whole(op.args[2], place)
        return self.e.choose(
            self.e.any(condition),
            lambda: self.e.select(condition, self.get(op.args[1], place), no),
            lambda: no,
        )

    def _through_bfloat(self, cast: Operation) -> Value | None:
        """The f32 that it widens again. Its lanes then need not be packed in between."""
        inner = made_by(cast["x"], ops.CAST) if self.ctx.storage.is_lazy(cast["x"]) else None
        if inner and (inner["x"].element, cast["x"].element, cast.result.element) == (
            F32,
            BF16,
            F32,
        ):
            return inner["x"]
        return None

    def _narrow_comparison(self, op: Operation, place: Position) -> Reg | None:
        """Of widened indices with one bound. In i32 it takes half the vectors, and no joining."""
        for is_swapped in (False, True):
            wide, bound = op.args[::-1] if is_swapped else op.args
            cast = made_by(wide, ops.CAST) if self.ctx.storage.is_lazy(wide) else None
            if cast is None or wide.element is not I64 or cast.args[0].element not in WITHIN_I32:
                continue
            x, y = self.get(cast.args[0], place), self.get(bound, place)
            if y.lanes or not x.lanes:
                continue
            (low, high), e = I32.limits, self.e
            x = x.resized("i32", signed=cast.args[0].element.kind == "signed")
            near = e.max(e.min(y, high), low).to("trunc", "i32")
            is_strict = (op.kind is ops.LT) != is_swapped
            less = (x < near) | (y > high) if is_strict else (x <= near) & (y >= low)
            return ~less if is_swapped else less
        return None

    def _narrow_equality(self, op: Operation, place: Position) -> Reg | None:
        """Of consecutive indices with one number, as in a one-hot row. It picks a lane in i32."""
        for indices, other in (op.args, op.args[::-1]) if op.args[0].element is I64 else ():
            first = self._first_of_run(indices, place)
            if first is not None and not (y := self.get(other, place)).lanes:
                lane = self.e.binary("llvm.umin", y - first, self.width).to("trunc", "i32")
                return self.e.vector(range(self.width), "i32").eq(lane)
        return None

    def _first_of_run(self, value: Value, place: Position) -> Reg | None:
        """Its first lane, if it is an i64 that counts up by one."""
        op = value.op if self.ctx.storage.is_lazy(value) and place.axis is not None else None
        if op and op.kind in (ops.BROADCAST, ops.RESHAPE) and axis_origins(op) is not None:
            return self._first_of_run(op.args[0], operand_place(op, place, self.e.const(0, "i64")))
        if op and op.kind is ops.CAST and made_by(op["x"], ops.IOTA):
            return place.index[0]
        for run, other in (op.args, op.args[::-1]) if op and op.kind is ops.ADD else ():
            first = self._first_of_run(run, place)
            if first is not None and not (y := self.get(other, place)).lanes:
                return first + y
        return None

    def _elementwise(self, op: Operation, args: Sequence[Reg]) -> Reg:
        if op.kind in (ops.QUOT, ops.REM):
            x, y = args
            if x.lanes and x.bits >= 32 and not y.lanes and y.number is None:
                return probes.divide(op, x, y)
        if op.kind is ops.DIV and op.result.element in (F32, F64) and self.e.features.fma:
            x, y = args
            # Only wide steps repay the reciprocal. The results are the same either way.
            native = self.ctx.machine.lanes
            if x.lanes > native and not (y.lanes or self.ctx.tuning.divides_quickly):
                return self.e.join(divide_all(self.e.split(x, native), y))
        return elementwise(self.e, op, args)

    def _load(self, op: Operation, place: Position) -> Reg:
        mask = self.mask(op["mask"], place)
        if mask.number == 0:
            return self.get(op["other"], place)
        if mask.number == 1:
            other = self.e.const(0, memory_type(op.result.element))
            if op not in self.ctx.storage.cached:
                self.look_ahead(op.args[0], place)
            if (shuffled := self._from_window(op, place)) is not None:
                return from_memory(shuffled, op.result.element)
            if (shared := self._shared(op, place)) is not None:
                return from_memory(shared, op.result.element)
        else:
            other = to_memory(self.get(op["other"], place))
            if self._is_looked_up(op["pointers"]):
                self.look_ahead(op["pointers"], place)

        def load(at: Addresses) -> Reg:
            return vectors.load(self.ctx, *self._diverted(op, place, at, mask), other)

        return from_memory(self.access(op.args[0], place, load), op.result.element)

    def _diverted(
        self, load: Operation, place: Position, at: Addresses, mask: Reg
    ) -> tuple[Addresses, Reg]:
        """Sends a row that is all masked off to zeros, and gives the mask that it needs there.

        Even an idle lane costs hundreds of cycles if its page is not mapped. Besides, loads of
        different rows then share one mask.
        """
        hint = made_by(self._form(load["mask"], place), cpu.INTERVAL)
        is_near = at.lanes and not at.pointer.lanes and 0 < at.lanes * at.step * at.size <= ZEROS
        if hint is None or not is_near or (hint, place.row.key) in self._assumed:
            return at, mask
        guard, (is_open, stop) = self.get(hint["guard"], place.row), self._end(hint, place)
        if guard.number == 1 and _is_zero_bits(load["other"]):
            mask = self._up_to(stop, hint, place) & self.live
        pointer = self.e.select(is_open | ~guard, at.pointer, self.ctx.zeros)
        return replace(at, pointer=pointer), mask

    def _shared(self, op: Operation, place: Position) -> Reg | None:
        """The one element that all lanes load. It leaves the loop, and so does work on it."""
        if self.runs is None or place.axis is None or varies(op["pointers"], place.axis):
            return None
        pointer = self.e.select(self.runs, self.get(op["pointers"], place), self.ctx.scratch)
        return self.e.load(pointer, memory_type(op.result.element), movable=True)

    def _from_window(self, op: Operation, place: Position) -> Reg | None:
        """Its lanes out of the loads at both ends of its window, if this step makes those whole."""
        window, width = self.ctx.storage.windows.get(op), self.width
        if window is None or place.axis is None or width < self.ctx.machine.lanes:
            return None
        first, last, span, offset = window
        if not all(self.is_plain(each, place) for each in (first, last, op)):
            return None
        zero, true = self.e.const(0, memory_type(op.result.element)), self.e.const(1, "i1")
        low, high = (
            self.access(each.args[0], place, lambda at: vectors.load(self.ctx, at, true, zero))
            for each in (first, last)
        )
        picks = range(offset, offset + width)
        return self.e.shuffle(low, [i if i < width else width + i - span for i in picks], high)

    def _interval(self, op: Operation, place: Position) -> Reg:
        assert place.axis is not None
        covers = self._assumed.get((op, place.row.key))
        if covers is not None:
            return self.get(op["within"], place) if covers else self.e.const(0, "i1")
        if self.get(op["guard"], place.row).number != 1:
            return self.get(op.args[0], place)
        return self._up_to(self.e.select(*self._end(op, place), 0), op, place)

    def _end(self, interval: Operation, place: Position) -> tuple[Reg, Reg]:
        is_open, stop = self.stop(interval["high"], place.row)
        return is_open, stop.to("trunc", "i32")

    def _up_to(self, high: Reg, interval: Operation, place: Position) -> Reg:
        assert place.axis is not None
        low = self.get(interval["low"], place.row).to("trunc", "i32")
        positions = self.positions(place, place.axis, "i32")
        inside = positions < high if low.number == 0 else (positions < high) & (positions >= low)
        return inside & self.get(interval["within"], place)

    def _prefetching(self, op: Operation, place: Position) -> Reg:
        if place.axis is None:
            return self.get(op.args[0], place)
        for starts in op.rest if self.prefetches and all(self._assumed.values()) else ():
            size = starts.pointee.size
            first = self.e.address(self.get(starts, place.row), place.index[place.axis], size)
            vectors.prefetch(first, self.width * size)
        return self.get(op.args[0], place)

    def _slice(self, op: Operation, place: Position) -> Reg:
        axis, start, step = (op.attrs[name] for name in ("axis", "start", "step"))
        source = op.args[0]
        first = place.moved(axis, place.index[axis] * step + start)
        if _stays_a_vector(place, source.shape) and (axis != place.axis or step == 1):
            return self.get(source, first)
        assert place.axis is not None
        buffer, size = self.ctx.storage.buffers[source], source.element.size
        pointer = self.ctx.address(buffer, first.index)
        pitch = buffer.strides[place.axis] * (step if axis == place.axis else 1)
        if abs(pitch) <= cpu.WIDEST_STEPS[size]:
            return self._read(source, Addresses(pointer, self.width, size, pitch), self.live)
        column = Addresses.in_column(pointer, self.width, size, self.e.const(pitch, "i64"))
        return self._read(source, column, self.live)

    def _gather(self, op: Operation, place: Position) -> Reg:
        (source, indices), axis = op.args, op.attrs["axis"]
        index = self.get(indices, place).resized("i64", signed=indices.element.kind == "signed")
        inside = index.below(source.shape[axis])
        if not index.lanes and axis != place.axis and _stays_a_vector(place, source.shape):
            row = self.get(source, place.moved(axis, self.e.select(inside, index, 0)))
            return self.e.select(inside, row, 0)
        mask = inside & self.live
        if not (index.lanes and axis == place.axis and _stays_a_vector(place, source.shape)):
            return self._pick(source, place, axis, index, mask)
        e, first = self.e, self.e.lane(index, 0)
        start = self.ctx.address(self.ctx.storage.buffers[source], place.moved(axis, first).index)
        return e.choose(
            e.any((index - first).ne(e.vector(range(index.lanes), "i64"))),
            lambda: self._pick(source, place, axis, index, mask),
            lambda: self._read(source, Addresses(start, self.width, source.element.size), mask),
        )

    def _pick(self, source: Value, place: Position, axis: int, position: Reg, mask: Reg) -> Reg:
        """The lanes of a kept tile that have `position` along `axis`, one by one."""
        index = [self.positions(place, other) for other in range(len(place.index))]
        index[axis] = position
        pointers = self.ctx.address(self.ctx.storage.buffers[source], index)
        at = Addresses(self.e.splat(pointers, self.width), self.width, source.element.size)
        return self._read(source, at, mask)

    def _read(self, source: Value, at: Addresses, mask: Reg) -> Reg:
        zero = self.e.const(0, memory_type(source.element))
        return from_memory(vectors.load(self.ctx, at, mask, zero), source.element)


def _has_long_nans(single: Value) -> bool:
    """Arithmetic gives an operand's NaN or the default one, so bf16 operands leave it short."""
    op = made_by(single, ops.ADD, ops.SUB, ops.MUL, ops.FMA)
    casts = [made_by(unbroadcast(arg), ops.CAST) for arg in op.args] if op else [None]
    return not all(x and (x["x"].element is BF16 or x["x"].dtype.is_integer) for x in casts)


def _is_zero_bits(tile: Value) -> bool:
    return (number := constant(tile)) == 0 and math.copysign(1, number) > 0


def _stays_a_vector(place: Position, shape: Shape) -> bool:
    """Whether the lanes at `place` are neighbours in a tile of this shape too."""
    return place.axis is None or place.axis == vector_axis(shape)
