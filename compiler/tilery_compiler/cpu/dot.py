"""The matrix product of kept tiles, a block of registers at a time.

Keeping the operands is the packing: it brings them into the cache, widened and with padded rows.
A panel of B then stays in the first-level cache while the rows of A pass by it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from tilery_compiler.cpu.frame import Frame
from tilery_compiler.cpu.layout import Buffer, round_up, vector_width
from tilery_compiler.cpu.nest import loops_over
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.core import Op
from tilery_compiler.llvm.emitter import Emitter, Reg, Variable
from tilery_compiler.llvm.types import literal

#: More rows than this only use up address registers.
_MOST_ROWS = 12


def emit_dot(frame: Frame, op: Op) -> None:
    e, (*batch, rows, columns) = frame.e, op.result.shape
    native = frame.machine.lanes * 4 // op.result.element.size
    width = vector_width((columns,), native)
    vectors = round_up(columns, width or 1) // (width or 1)
    block_rows, block_vectors = frame.machine.dot_block
    if vectors < block_vectors:
        block_rows = min(block_rows * block_vectors // vectors, _MOST_ROWS)
    with e.section(), loops_over(e, batch) as outer:
        for vector, across in _blocks(e, vectors, block_vectors):
            for row, down in _blocks(e, rows, block_rows):
                row_places = [row + i for i in range(down)]
                column_places = [(vector + j) * (width or 1) for j in range(across)]
                _multiply_block(frame, op, outer, row_places, column_places, width)


def _blocks(e: Emitter, size: int, block: int) -> Iterator[tuple[Reg, int]]:
    """Inside a loop, the start and size of whole blocks; then those of what is left."""
    whole = size - size % block
    if whole:
        with e.loop(0, whole, block) as start:
            yield start, block
    if whole < size:
        yield e.const(whole, "i64"), size - whole


def _multiply_block(
    frame: Frame, op: Op, outer: tuple[Reg, ...], rows: list[Reg], columns: list[Reg], width: int
) -> None:
    e, buffers, zero = frame.e, frame.plan.buffers, frame.e.const(0, "i64")
    a, b, result = (buffers[value] for value in (*op.args[:2], op.result))

    def read(buffer: Buffer, row: Reg, column: Reg, lanes: int) -> Reg:
        return frame.read(buffer, (*outer, row, column), lanes, movable=False)

    def first(row: Reg, column: Reg) -> Reg:
        number = constant(op.args[2])
        if number is None:
            return read(buffers[op.args[2]], row, column, width)
        return e.splat(literal(e, number, op.result.dtype), width)

    totals = [[Variable(e, first(row, column)) for column in columns] for row in rows]
    depth = a.type.shape[-1]
    unroll = math.gcd(depth, 4 if len(rows) * len(columns) <= 12 else 2)
    with e.loop(zero, depth, unroll, hoist=True) as start:
        sums = [[total.get() for total in line] for line in totals]
        for k in (start + step for step in range(unroll)):
            b_row = [read(b, k, column, width) for column in columns]
            for row, line in zip(rows, sums, strict=True):
                a_lane = read(a, row, k, 0)
                line[:] = [e.multiply_add(a_lane, *pair) for pair in zip(b_row, line, strict=True)]
        for variables, line in zip(totals, sums, strict=True):
            for total, value in zip(variables, line, strict=True):
                total.set(value)
    for row, variables in zip(rows, totals, strict=True):
        for column, total in zip(columns, variables, strict=True):
            frame.write(result, (*outer, row, column), total.get())
