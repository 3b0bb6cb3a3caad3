"""Marks the stores of outputs that are too large to stay in the cache.

An ordinary store first reads its line from memory, only to overwrite it. One that goes past the
caches saves that, but is a loss if the output could have stayed. So each program estimates the
whole output from its own share, while it runs.
"""

from __future__ import annotations

from tilery_compiler.analysis.access import AccessAnalysis
from tilery_compiler.analysis.memory import MemoryAnalysis
from tilery_compiler.analysis.placement import Placement
from tilery_compiler.analysis.simplify import Simplifier, made_by
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Effect, Function, Operation, Value
from tilery_compiler.ir.rewrite import rewrite
from tilery_compiler.ir.types import F32, long_axes
from tilery_compiler.targets.cpu.layout import vector_axis
from tilery_compiler.targets.cpu.ops import CONTIGUOUS, INTERVAL, PRODUCT, STREAMED, merged_op

#: Keeping to whole lines costs masked steps at both ends of a row, each with all the loads.
_ROW_BYTES_FOR_A_LOAD = 1024
#: While these compute, prefetching hides the reads of the output's lines just as well.
_COMPUTING = (ops.REDUCE, ops.SCAN, PRODUCT)


def stream_large_outputs(function: Function, least_bytes: int | None) -> None:
    everything = list(function.body.walk())
    if least_bytes is None or any(
        op.kind.effect is Effect.ORDERED or op.kind in _COMPUTING for op in everything
    ):
        return
    b, memory, placement = Simplifier(function), MemoryAnalysis(function), Placement(function)
    analysis, loaded = AccessAnalysis(b), [op.args[0] for op in everything if op.kind is ops.LOAD]
    least_row_bytes, merged = _ROW_BYTES_FOR_A_LOAD * max(len(loaded), 1), merged_op(function)

    def visit(op: Operation) -> None:
        if op.kind is not ops.STORE or not made_by(op.args[0], CONTIGUOUS):
            return
        pointers, mask, value = op.args
        shape, size = value.shape, value.element.size
        if shape[vector_axis(shape) or 0] * size < least_row_bytes:
            return
        loops = placement.loops(op)
        if any(loop.kind is ops.WHILE for loop in loops):
            return
        if any(memory.may_alias(pointers, other) for other in loaded):
            return
        interval = made_by(mask, INTERVAL)
        factors = [
            analysis.reach(interval["mask"] if interval else mask, axis)
            for axis in long_axes(shape)
        ]
        # Tiles are often half padding, and merged ones much more.
        is_long = b.apply(ops.LE, least_row_bytes // 2 // size, factors[-1])
        factors += (b.emit(ops.NUM_PROGRAMS, axis=axis) for axis in range(3))
        factors += (_trips(b, loop) for loop in loops)
        total = b.const(size, F32)
        for factor in factors:
            total = b.apply(ops.MUL, total, b.cast(factor, F32))
        if merged:
            total = b.apply(ops.DIV, total, b.cast(merged.result, F32))
        is_large = b.apply(ops.LE, least_bytes, total)
        op["values"] = b.emit(STREAMED, value, b.apply(ops.AND, is_large, is_long))

    rewrite(function, b, visit)


def _trips(b: Simplifier, loop: Operation) -> Value:
    start, stop, step = (b.cast(bound, F32) for bound in loop.args[:3])
    return b.emit(ops.CEIL, b.apply(ops.DIV, b.apply(ops.SUB, stop, start), step))
