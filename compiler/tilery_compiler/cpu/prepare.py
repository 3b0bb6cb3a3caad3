"""The passes that bring optimised IR into the form that the CPU's code generator takes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tilery_compiler.analysis.simplify import Simplifier, unbroadcast
from tilery_compiler.cpu.hints import describe_accesses
from tilery_compiler.cpu.machine import Machine
from tilery_compiler.cpu.prefetch import prefetch
from tilery_compiler.cpu.trim import trim_products
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Function, Op, OpDef, Value
from tilery_compiler.ir.rewrite import rewrite
from tilery_compiler.ir.types import F32, F64
from tilery_compiler.passes import CLEAN_UP, run_passes
from tilery_compiler.passes.dead import remove_dead
from tilery_compiler.passes.fuse import fuse_multiply_add


def prepare(function: Function, machine: Machine) -> Function:
    fusion = [fuse_multiply_add] if machine.features.fma else []
    passes = [expand, *fusion, trim_products, describe_accesses, remove_dead, prefetch, *CLEAN_UP]
    return run_passes(function, passes)


def expand(function: Function) -> None:
    """Replaces some ops by others that are quicker here, or that spare the generator a case."""
    b = Simplifier(function)
    rewrite(function, b, lambda op: _EXPANSIONS[op.kind](op, b) if op.kind in _EXPANSIONS else None)


def _multiply_by_reciprocal(op: Op, b: Builder) -> list[Value] | None:
    tile, divisor = op.args[0], unbroadcast(op.args[1])
    if (
        divisor.shape
        or tile.type.count < 4
        or tile.dtype not in (F32, F64)
        or op.attrs.get("exact")
    ):
        return None
    # The reciprocal of a divisor at either end of the range would overflow or lose digits.
    tiny, size = float(np.finfo(tile.dtype.numpy).tiny), b.emit(ops.ABS, divisor)
    scale = b.const(1, tile.dtype)
    scale = b.apply(ops.SELECT, b.apply(ops.LT, size, tiny), 2.0**60, scale)
    scale = b.apply(ops.SELECT, b.apply(ops.LT, 1 / tiny, size), 0.25, scale)
    reciprocal = b.apply(ops.DIV, 1, b.apply(ops.MUL, divisor, scale))
    return [b.apply(ops.MUL, b.apply(ops.MUL, tile, reciprocal), scale)]


def _widen_dot_operands(op: Op, b: Builder) -> None:
    op.args[:2] = [b.cast(arg, op.result.dtype) for arg in op.args[:2]]


def _concat_by_gather(op: Op, b: Builder) -> list[Value]:
    (first, second), axis, shape = op.args, op.attrs["axis"], op.result.shape
    places = b.lane_index(shape, axis)

    def stretched(tile: Value, start: int) -> Value:
        if tile.shape[axis] == 1:
            return tile
        index = b.broadcast(b.apply(ops.SUB, places, start), shape)
        return b.emit(ops.GATHER, tile, index, axis=axis)

    is_first = b.apply(ops.LT, places, first.shape[axis])
    return [
        b.apply(ops.SELECT, is_first, stretched(first, 0), stretched(second, first.shape[axis]))
    ]


def _nothing_to_combine(op: Op, b: Builder) -> list[Value] | None:
    if op.args[0].shape[op.attrs["axis"]] > 1:
        return None
    return [b.reshape(arg, result.shape) for arg, result in zip(op.args, op.results, strict=True)]


_EXPANSIONS: dict[OpDef, Callable[[Op, Builder], list[Value] | None]] = {
    ops.DIV: _multiply_by_reciprocal,
    ops.DOT: _widen_dot_operands,
    ops.CONCAT: _concat_by_gather,
    ops.REDUCE: _nothing_to_combine,
    ops.SCAN: _nothing_to_combine,
}
