"""Replaces ops by others, for back ends that would rather not have a case for them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeAlias

from tilery_compiler.analysis.simplify import Simplifier
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Function, OpDef, Operation, Value
from tilery_compiler.ir.rewrite import rewrite
from tilery_compiler.ir.types import BOOL, integer_type

#: Gives the values that replace an op's results, or None to keep it.
Expansion: TypeAlias = Callable[[Operation, Simplifier], list[Value] | None]


def expand(function: Function, expansions: Mapping[OpDef, Expansion]) -> None:
    b = Simplifier(function)
    rewrite(function, b, lambda op: expansions[op.kind](op, b) if op.kind in expansions else None)


def concat_by_gather(op: Operation, b: Builder) -> list[Value]:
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


def slice_by_gather(op: Operation, b: Builder) -> list[Value]:
    axis, shape = op.attrs["axis"], op.result.shape
    steps = b.apply(ops.MUL, b.lane_index(shape, axis), op.attrs["step"])
    index = b.broadcast(b.apply(ops.ADD, steps, op.attrs["start"]), shape)
    return [b.emit(ops.GATHER, op.args[0], index, axis=axis)]


def slice_by_selection(op: Operation, b: Builder) -> list[Value] | None:
    """For every other lane, a half or the like: all else is zeroed, and the pieces are merged.

    Lanes that are already side by side in a GPU's thread then stay where they are.
    """
    (tile,), axis, lanes = op.args, op.attrs["axis"], ops.slice_lanes(op)
    (before, (length, *after)), size = (tile.shape[:axis], tile.shape[axis:]), len(lanes)
    count = length // size
    if count * size != length or count not in (2, 4) or length & (length - 1):
        return None
    if lanes.step == count:
        shape, along, piece = (*before, size, count, *after), axis + 1, lanes.start
    elif lanes.step == 1 and lanes.start % size == 0:
        shape, along, piece = (*before, count, size, *after), axis, lanes.start // size
    else:
        return None
    dtype = BOOL if tile.element is BOOL else integer_type(tile.element.bits, signed=False)
    is_taken = b.apply(ops.EQ, b.lane_index(shape, along), piece)
    bits = b.apply(ops.SELECT, is_taken, b.reshape(b.bitcast(tile, dtype), shape), 0)
    (merged,) = b.op(ops.REDUCE, [bits], [b.combiner(ops.OR, dtype)], axis=along)
    return [b.bitcast(merged, tile.element)]


def nothing_to_combine(op: Operation, b: Builder) -> list[Value] | None:
    if op.args[0].shape[op.attrs["axis"]] > 1:
        return None
    return [b.reshape(arg, result.shape) for arg, result in zip(op.args, op.results, strict=True)]
