"""The matrix product of kept tiles, a block of registers at a time.

Copying the operands to scratch (storage.py) does what packing does in a BLAS: it brings them into
the cache, widened and with padded rows. A panel of B then stays in the first-level cache while the
rows of A pass by it. Narrow operands are packed into words (packing.py), and the same loops then
take a word where they would take an element.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.core import Operation, Value
from tilery_compiler.llvm.emitter import Emitter, Reg, StackVariable
from tilery_compiler.llvm.types import literal
from tilery_compiler.targets.cpu.codegen import amx, vectors
from tilery_compiler.targets.cpu.codegen.context import CpuContext, count_steps
from tilery_compiler.targets.cpu.codegen.lanes import Lanes, Position
from tilery_compiler.targets.cpu.codegen.nest import loops_over
from tilery_compiler.targets.cpu.codegen.packing import PackedOperands
from tilery_compiler.targets.cpu.dot_instructions import AMX_SIDE
from tilery_compiler.targets.cpu.layout import CACHE_LINE, vector_width
from tilery_compiler.targets.cpu.machine import Machine
from tilery_compiler.targets.cpu.ops import is_packed

#: More rows than this only use up address registers.
_MOST_ROWS = 12
_PAIRED_BLOCK = 8, 2
#: For bf16 that must be widened after all. That is rare, so its code is kept short.
_WIDENED_BLOCK = 4, 2
#: A chunk is this many steps along the inner dimension. Each starts with a burst of prefetches.
_CHUNK = 16
_LONGEST_BURST = 16
_Item = TypeVar("_Item")


def emit_product(ctx: CpuContext, op: Operation) -> None:
    _ProductWriter(ctx, op).emit()


def register_block(machine: Machine, rows: int, vectors: int) -> tuple[int, int]:
    """The rows and vectors of the block of sums, for a tile that has so many of each."""
    down, across = machine.dot_block
    sums = down * across
    if vectors < across:
        return min(sums // vectors, _MOST_ROWS), across
    if rows < down:
        # B may be read in place, up to a multiple of `least_sums` vectors that blocks must divide.
        return down, max(across, machine.tuning.least_sums >> (rows - 1).bit_length())
    if 4 * (rows % down) >= rows:
        # Much of the tile would fall to a partial block. A lower and wider one may leave none.
        heights = (n for n in range(down, 0, -1) if rows % n == 0 == sums % n)
        down = next((n for n in heights if sums + sums // n < machine.registers), down)
    return down, sums // down


class _ProductWriter:
    def __init__(self, ctx: CpuContext, op: Operation) -> None:
        self.ctx, self.e, self.op = ctx, ctx.e, op
        *self.batch, self.rows, columns = op.result.shape
        self.packed = PackedOperands(ctx, op) if is_packed(op) else None
        self.depth = self.packed.words if self.packed else op.args[0].shape[-1]
        self.width = vector_width((columns,), ctx.machine.lanes * 4 // op.result.element.size)
        self.step = self.width or 1
        self.vectors = math.ceil(columns / self.step)
        self.block_rows, self.block_vectors = register_block(ctx.machine, self.rows, self.vectors)
        if self.packed and self.packed.rows > 1:
            # Whole pairs of rows, and room for B, whose vectors take two registers each.
            self.block_rows, self.block_vectors = _PAIRED_BLOCK
        start, result = (ctx.storage.buffers.get(tile) for tile in (op["accumulator"], op.result))
        is_borrowed = any(
            ctx.storage.buffers[x].table for x in ctx.storage.reads([op["b"]]).in_step
        )
        is_long = columns * op.result.element.size >= ctx.tuning.fast_stream_bytes
        #: Whether B is read from memory, best a few whole rows at a time, with the sums in scratch.
        self.streams = is_borrowed and not self.packed and start == result and is_long
        self.upcoming = [tile.op for tile in op.rest if tile.op]
        takes_amx = bool(self.packed and self.packed.takes_amx)
        block = amx.BLOCK_SHAPE if takes_amx else (self.block_rows, self.block_vectors)
        down, across = self.rows / block[0], self.vectors / block[1]
        #: Along the inner dimension, by all blocks together.
        self.steps = math.prod(self.batch) * math.ceil(down) * math.ceil(across) * self.depth
        lines = max((x["starts"].type.count * _lines_in_row(x) for x in self.upcoming), default=1)
        if takes_amx:
            longest = AMX_SIDE
        elif self.streams:
            longest = ctx.tuning.fast_streams
        else:
            longest = min(_CHUNK, max(_LONGEST_BURST * self.steps // lines, 2))
        self.chunk = max(n for n in range(1, longest + 1) if self.depth % n == 0)
        #: Whether the code that is being written widens packed words, and takes no dot instruction.
        self.widens = False
        self.chunks_done = StackVariable(self.e, self.e.const(0, "i64"))

    def emit(self) -> None:
        e, scalars = self.e, self.ctx.scalars
        rows, columns, depth = (scalars[self.op[name]] for name in ("rows", "columns", "depth"))
        columns = e.min(columns, self.ctx.counts(self.op.result)[-1])
        vectors = count_steps(columns, self.step)
        with e.section(), loops_over(e, self.batch) as outer:
            underflows = e.const(0, "i1")
            if self.packed:
                depth = count_steps(depth, self.packed.group)
                whole_chunks = _divide(depth + (self.chunk - 1), self.chunk)[0] * self.chunk
                underflows = self.packed.pack(outer, e.min(rows, self.rows), columns, whole_chunks)
            with e.when(~underflows):
                if self.packed and self.packed.takes_amx:
                    self._sweep_with_amx(self.packed, outer, rows, vectors, depth)
                else:
                    self._sweep(outer, rows, vectors, depth)
            if underflows.number is None:
                self.widens, (self.block_rows, self.block_vectors) = True, _WIDENED_BLOCK
                self.upcoming = []
                with e.when(underflows, rarely=True):
                    self._sweep(outer, rows, vectors, depth)

    def _sweep(self, outer: Sequence[Reg], rows: Reg, vectors: Reg, depth: Reg) -> None:
        with self._bands(depth) as band:
            for vector, across, height in self._panels(vectors):
                places = [(vector + j) * self.step for j in range(across)]
                excess = self._excess(places, depth)
                for row, down in _blocks(self.e, self.rows, height, rows):
                    self._block(outer, [row + i for i in range(down)], places, band, excess)

    def _sweep_with_amx(
        self, packed: PackedOperands, outer: Sequence[Reg], rows: Reg, vectors: Reg, depth: Reg
    ) -> None:
        e, ctx, start = self.e, self.ctx, self.op["accumulator"]
        tiles = amx.TileRegisters(ctx, packed, self.op.result.type)
        result, bands = ctx.storage.buffers[self.op.result], count_steps(rows, AMX_SIDE)
        for vector, across in _blocks(e, self.vectors, amx.BLOCK, vectors):
            columns = [(vector + j) * self.step for j in range(across)]
            for band, down in _blocks(e, self.rows // AMX_SIDE, amx.BLOCK, bands):
                tops = [(band + i) * AMX_SIDE for i in range(down)]
                # From zero, since the instruction for bf16 would flush a subnormal accumulator.
                tiles.clear(down, across)
                with e.loop(0, depth, self.chunk, hoist=True) as word:
                    self._prefetch_upcoming()
                    tiles.multiply_add(tops, word, columns)
                tiles.store(down, across)
                with e.loop(0, down * AMX_SIDE) as row:
                    for j, column in enumerate(columns):
                        place, own = (*outer, tops[0] + row, column), e.const(j * AMX_SIDE, "i64")
                        sums = ctx.read(tiles.sums, (row, own), self.width, movable=False)
                        ctx.write(result, place, self._read(start, place, self.width) + sums)
        tiles.release()

    def _panels(self, needed: Reg) -> Iterator[tuple[Reg, int, int]]:
        """In loops, the first vector of a panel of B, and the vectors and rows of its blocks."""
        e, down, across = self.e, self.block_rows, self.block_vectors
        is_plain = (down, across) == self.ctx.machine.dot_block and self.rows >= _MOST_ROWS
        if needed.number is not None or not is_plain or self.vectors < across:
            yield from ((*panel, down) for panel in _blocks(e, self.vectors, across, needed))
            return
        # A last panel that is part empty goes a vector at a time, in taller blocks.
        needed = e.min(needed, self.vectors)
        with e.loop(0, whole := needed & -across, across) as vector:
            yield vector, across, down
        with e.loop(whole, needed) as vector:
            yield vector, 1, _MOST_ROWS

    def _excess(self, columns: Sequence[Reg], depth: Reg) -> list[Reg]:
        """What flipping the left operand adds to each row's sums, if it is flipped."""
        e, packed = self.e, self.packed
        if not (packed and packed.is_flipped):
            return []
        zeros = [[e.const(0, "i32", self.ctx.machine.lanes)] * len(columns)] * packed.rows
        totals = [[StackVariable(e, zero) for zero in line] for line in zeros]
        with e.loop(0, depth, hoist=True) as k:
            b_row = [self._right((), k, column) for column in columns]
            self._multiply_add([packed.flipped_zeros] * packed.rows, b_row, totals)
        return self._arranged([[total.get() for total in line] for line in totals])[0]

    def _multiply_add(
        self, a: Sequence[Reg], b_row: Sequence[Reg], totals: Sequence[Sequence[StackVariable]]
    ) -> None:
        """For as many rows as an instruction takes."""
        for b, *column in zip(b_row, *totals, strict=True):
            sums = [total.get() for total in column]
            if self.packed and self.widens:
                for x, y in zip(self.packed.widened(a[0]), self.packed.widened(b), strict=True):
                    sums = [self.e.multiply_add(x, y, sums[0])]
            elif self.packed:
                sums = self.packed.multiply_add(a, b, sums)
            else:
                sums = [self.e.multiply_add(a[0], b, sums[0])]
            for total, vector in zip(column, sums, strict=True):
                total.set(vector)

    def _arranged(self, lines: Sequence[Sequence[Reg]]) -> list[list[Reg]]:
        """Rows of sums as the instruction holds them, or the other way round."""
        if not self.packed:
            return [[*line] for line in lines]
        groups = (zip(*group, strict=True) for group in _groups(lines, self.packed.rows))
        columns = (map(self.packed.arranged, group) for group in groups)
        return [[*line] for group in columns for line in zip(*group, strict=True)]

    def _read(self, tile: Value, index: Sequence[Reg], lanes: int) -> Reg:
        if (number := constant(tile)) is not None:
            return self.e.splat(literal(self.e, number, tile.dtype), lanes)
        return self.ctx.read(self.ctx.storage.buffers[tile], index, lanes, movable=False)

    def _left(self, outer: Sequence[Reg], row: Reg, k: Reg) -> Reg:
        if self.packed:
            return self.ctx.read(self.packed.a, (row, k), 0, movable=False)
        return self._read(self.op["a"], (*outer, row, k), 0)

    def _right(self, outer: Sequence[Reg], k: Reg, column: Reg) -> Reg:
        if self.packed:
            return self.ctx.read(self.packed.b, (k, column), self.ctx.machine.lanes, movable=False)
        b, index = self.op["b"], (*outer, k, column)
        if self.ctx.storage.is_lazy(b):
            return Lanes(self.ctx, self.width).whole(b, Position(index, len(index) - 1))
        return self._read(b, index, self.width)

    @contextmanager
    def _bands(self, depth: Reg) -> Iterator[tuple[Reg | int, Reg]]:
        """The ranges of the inner dimension that every block takes before any takes the next."""
        if self.streams:
            with self.e.loop(0, depth, self.chunk) as first:
                yield first, first + self.chunk
        else:
            yield 0, depth

    def _block(
        self,
        outer: Sequence[Reg],
        rows: Sequence[Reg],
        columns: Sequence[Reg],
        band: tuple[Reg | int, Reg],
        excess: Sequence[Reg],
    ) -> None:
        e, ctx, start = self.e, self.ctx, self.op["accumulator"]
        height = self.packed.rows if self.packed else 1
        rows = [*rows, *[rows[-1]] * (-len(rows) % height)]

        def first_sums(row: Reg) -> list[Reg]:
            sums = [self._read(start, (*outer, row, column), self.width) for column in columns]
            # A dot instruction takes whole vectors, however short the rows are.
            sums = [_resized(x, ctx.machine.lanes) for x in sums] if self.packed else sums
            return [x - y for x, y in zip(sums, excess, strict=True)] if excess else sums

        # The instruction for bf16 would flush an accumulator that is subnormal.
        adds_last = bool(self.packed and self.packed.is_float)
        zeros = [e.const(0, "float", ctx.machine.lanes)] * len(columns)
        firsts = [zeros if adds_last else first_sums(row) for row in rows]
        totals = [[StackVariable(e, x) for x in line] for line in self._arranged(firsts)]
        # Unrolling further is slower, most likely since each load of B would skip a page a trip.
        unroll = math.gcd(self.chunk, 2)
        with e.loop(*band, self.chunk, hoist=True) as chunk:
            self._prefetch_upcoming()
            if constant(start) is None and self.depth > self.chunk and not self.streams:
                # Prefetches the accumulator of the block below, a row in each chunk.
                below = rows[-1] + 1 + _divide(chunk, self.chunk)[0]
                address = ctx.address(ctx.storage.buffers[start], (*outer, below, columns[0]))
                vectors.prefetch(address, len(columns) * self.step * start.element.size, level=1)
            with e.loop(chunk, chunk + self.chunk, unroll, hoist=True) as first:
                for k in (first + step for step in range(unroll)):
                    b_row = [self._right(outer, k, column) for column in columns]
                    for some, lines in zip(
                        _groups(rows, height), _groups(totals, height), strict=True
                    ):
                        self._multiply_add(
                            [self._left(outer, row, k) for row in some], b_row, lines
                        )
        result = ctx.storage.buffers[self.op.result]
        sums = self._arranged([[total.get() for total in line] for line in totals])
        for row, line in zip(rows, sums, strict=True):
            if adds_last:
                line = [x + y for x, y in zip(first_sums(row), line, strict=True)]
            for column, total in zip(columns, line, strict=True):
                ctx.write(result, (*outer, row, column), _resized(total, self.width))

    def _prefetch_upcoming(self) -> None:
        """One chunk's share of the lines of each upcoming tile."""
        e, chunks = self.e, self.steps // self.chunk
        done = self.chunks_done.get()
        self.chunks_done.set(done + 1)
        for upcoming in self.upcoming:
            rows, per_row = upcoming["starts"].type.count, _lines_in_row(upcoming)
            share = min(math.ceil(rows * per_row / chunks), _LONGEST_BURST)
            burst, together = min(share, per_row), math.gcd(max(share // per_row, 1), rows)
            bursts_per_row = math.ceil(per_row / burst)
            with e.when(done < rows * bursts_per_row // together):
                first, part = _divide(done * together, bursts_per_row)
                with e.loop(0, together, hoist=True) as row:
                    self._prefetch_lines(upcoming, first + row, part * burst, burst)

    def _prefetch_lines(self, upcoming: Operation, row: Reg, first: Reg, count: int) -> None:
        e, starts, index = self.e, upcoming["starts"], []
        for extent in reversed(starts.shape):
            row, position = _divide(row, extent)
            index.append(position)
        lanes, place = Lanes(self.ctx), Position(tuple(reversed(index)))
        offset, start = first * CACHE_LINE, lanes.get(starts, place)
        with e.when(offset < lanes.get(upcoming["ends"], place) * starts.pointee.size):
            vectors.prefetch(e.address(start, offset), count * CACHE_LINE)


def _groups(items: Sequence[_Item], size: int) -> list[Sequence[_Item]]:
    return [items[first : first + size] for first in range(0, len(items), size)]


def _lines_in_row(upcoming: Operation) -> int:
    return math.ceil(int(upcoming.attrs["width"]) * upcoming["starts"].pointee.size / CACHE_LINE)


def _resized(vector: Reg, lanes: int) -> Reg:
    """Its first lanes, repeated if there are too few."""
    if vector.lanes == lanes:
        return vector
    return vector.emitter.shuffle(vector, [lane % vector.lanes for lane in range(lanes)])


def _divide(number: Reg, divisor: int) -> tuple[Reg, Reg]:
    e = number.emitter
    return e.binary("udiv", number, divisor), e.binary("urem", number, divisor)


def _blocks(e: Emitter, size: int, block: int, needed: Reg) -> Iterator[tuple[Reg, int]]:
    """In a loop, the start and size of whole blocks; then of what is left. Up to `needed`."""
    whole = size - size % block
    if whole:
        with e.loop(0, e.min(needed, whole), block) as start:
            yield start, block
    if whole < size:
        with e.when(needed > whole):
            yield e.const(whole, "i64"), size - whole
