"""A permutation that changes the vector axis, in square blocks that are turned in registers."""

from __future__ import annotations

from tilery_compiler.ir.core import Operation
from tilery_compiler.llvm.emitter import Reg
from tilery_compiler.llvm.types import memory_type, to_memory
from tilery_compiler.targets.cpu.codegen import vectors
from tilery_compiler.targets.cpu.codegen.context import CpuContext, count_steps
from tilery_compiler.targets.cpu.codegen.nest import loops_over
from tilery_compiler.targets.cpu.layout import vector_axis, vector_width


def emit_transpose(ctx: CpuContext, op: Operation) -> None:
    e, order, shape = ctx.e, op.attrs["order"], op.result.shape
    source, target = (ctx.storage.buffers[value] for value in (op.args[0], op.result))
    # In the result's axes: the source's vectors run down, and the result's run across.
    down, across = order.index(vector_axis(source.type.shape)), vector_axis(shape)
    assert across is not None
    lanes = ctx.machine.lanes * 4 // max(4, op.result.element.size)
    side = min(vector_width(tile.type.shape, lanes) for tile in (source, target))
    steps = [side if axis in (down, across) else 1 for axis in range(len(shape))]
    counts = [*map(count_steps, ctx.counts(op.result), steps)]
    # The loops follow the source, whose rows may be borrowed and so still lie in memory.
    origins = [order.index(axis) for axis in range(len(order))]
    with loops_over(e, [counts[axis] for axis in origins]) as block:
        corner = [block[origin] * step for origin, step in zip(order, steps, strict=True)]

        def in_source(index: list[Reg]) -> Reg:
            return ctx.address(source, [index[axis] for axis in origins])

        def line(axis: int, distance: int) -> list[Reg]:
            """A line of the block, or the tile's last one in place of those past its edge."""
            place = corner[axis] + distance
            place = e.min(place, shape[axis] - 1) if shape[axis] % side else place
            return [*corner[:axis], place, *corner[axis + 1 :]]

        lines = []
        for distance in range(side):
            index = line(across, distance)
            lines.append(e.load(in_source(index), memory_type(op.result.element), side))
            if source.table is not None:
                index[across] = e.min(index[across] + side, shape[across] - 1)
                vectors.prefetch(in_source(index), 1, level=1)
        turned = turn(lines)
        # Backward, so that the true last line is written after those that stand in for it.
        for distance in reversed(range(side)):
            e.store(ctx.address(target, line(down, distance)), to_memory(turned[distance]))


def turn(rows: list[Reg]) -> list[Reg]:
    """Swaps the off-diagonal quarters of the block, then of each quarter, and so on."""
    e, side, rows = rows[0].emitter, len(rows), list(rows)
    for half in (side >> level for level in range(1, side.bit_length())):
        upper = [side + lane - half if lane & half else lane for lane in range(side)]
        lower = [side + lane if lane & half else lane + half for lane in range(side)]
        for top in (row for row in range(side) if not row & half):
            x, y = rows[top], rows[top + half]
            rows[top], rows[top + half] = e.shuffle(x, upper, y), e.shuffle(x, lower, y)
    return rows
