"""Replaces ops by others, for back ends that would rather not have a case for them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeAlias

from tilery_compiler.analysis.simplify import Simplifier
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Function, Op, OpDef, Value
from tilery_compiler.ir.rewrite import rewrite

#: Gives the values that replace an op's results, or None to keep it.
Expansion: TypeAlias = Callable[[Op, Builder], list[Value] | None]


def expand(function: Function, expansions: Mapping[OpDef, Expansion]) -> None:
    b = Simplifier(function)
    rewrite(function, b, lambda op: expansions[op.kind](op, b) if op.kind in expansions else None)


def concat_by_gather(op: Op, b: Builder) -> list[Value]:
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


def slice_by_gather(op: Op, b: Builder) -> list[Value]:
    axis, shape = op.attrs["axis"], op.result.shape
    steps = b.apply(ops.MUL, b.lane_index(shape, axis), op.attrs["step"])
    index = b.broadcast(b.apply(ops.ADD, steps, op.attrs["start"]), shape)
    return [b.emit(ops.GATHER, op.args[0], index, axis=axis)]


def nothing_to_combine(op: Op, b: Builder) -> list[Value] | None:
    if op.args[0].shape[op.attrs["axis"]] > 1:
        return None
    return [b.reshape(arg, result.shape) for arg, result in zip(op.args, op.results, strict=True)]
