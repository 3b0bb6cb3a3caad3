"""Makes blocks persistent: a launch has only as many as the GPU holds, and each runs many programs.

With a producer warp, the loads of the next program then run beside the end of this one.
"""

from __future__ import annotations

from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Block, Function, Operation, Value
from tilery_compiler.ir.rewrite import builder_position, rewrite_block
from tilery_compiler.ir.types import I32, U32, Type
from tilery_compiler.targets.nvidia.ops import GRID

#: Larger clusters do not fill every multiprocessor, so some would have to wait for a whole run.
_MOST_BLOCKS = 2


def make_persistent(function: Function, blocks: int) -> None:
    """A print names its program by the block, so a kernel with one is left as it is."""
    if blocks > _MOST_BLOCKS or any(op.kind is ops.PRINT for op in function.body.walk()):
        return
    b, work = Builder(*builder_position(function)), Block(ops=function.body.ops)
    function.body.ops = []
    sizes = [b.emit(GRID, axis=axis) for axis in range(3)]
    width, height, depth = (b.cast(size, U32) for size in sizes)
    with b.inside(Block([number := Value(Type(U32))])) as body:
        row = b.apply(ops.QUOT, number, width)
        places = b.apply(ops.REM, number, width), b.apply(ops.REM, row, height)
        ids = [b.cast(each, I32) for each in (*places, b.apply(ops.QUOT, row, height))]

    def visit(op: Operation) -> list[Value] | None:
        answers = {ops.PROGRAM_ID: ids, ops.NUM_PROGRAMS: sizes}.get(op.kind)
        return [answers[op.attrs["axis"]]] if answers else None

    rewrite_block(work, b, visit, {})
    body.ops += work.ops
    first, step = (b.cast(b.emit(kind, axis=0), U32) for kind in (ops.PROGRAM_ID, ops.NUM_PROGRAMS))
    count = b.apply(ops.MUL, b.apply(ops.MUL, width, height), depth)
    b.op(ops.FOR, [first, count, step], [body], persistent=True)
