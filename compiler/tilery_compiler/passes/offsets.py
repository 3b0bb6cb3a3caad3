"""Carries one scalar through control flow in place of a tile that only moves as a whole.

    for ... (pointers = first) {          for ... (distance = 0) {
        load(pointers)             ->         load(first + distance)
        pointers += step                      distance += step
    }                                     }

The access analysis then sees `first`, and no back end keeps a tile of addresses.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from tilery_compiler.analysis.simplify import made_by, unbroadcast
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Block, Function, OpDef, Operation, Value
from tilery_compiler.ir.rewrite import builder_position, rewrite, substitute
from tilery_compiler.ir.types import I64, DType, Pointer, Type

#: `add` or `sub`, and a scalar.
Move: TypeAlias = tuple[OpDef, Value]


def carry_offsets(function: Function) -> None:
    b = Builder(*builder_position(function))

    def visit(op: Operation) -> list[Value] | None:
        if op.kind not in (ops.IF, *ops.LOOPS):
            return None
        results = list(op.results)
        moved = _through_branch(op, b) if op.kind is ops.IF else _through_loop(op, b)
        b.append(op)
        return [_move(b, *moved[result]) if result in moved else result for result in results]

    rewrite(function, b, visit)


def _through_loop(loop: Operation, b: Builder) -> dict[Value, tuple[Value, Value]]:
    """Gives, for each result that it has made needless, a tile and how far that has moved."""
    (body,), moved = loop.regions, {}
    for first, param, following, result in ops.carried(loop):
        origin, steps = _unwind(following)
        if origin is not param or not steps:
            continue
        distance = Value(Type(_distance_type(param)))
        loop.args.append(b.const(0, distance.dtype))
        with b.inside(Block()) as start:
            substitute(body, {param: _move(b, first, distance)})
        body.ops[:0] = start.ops
        body.params.append(distance)
        moved[result] = first, _yield_sum(b, loop, [body], [distance], [steps])
    return moved


def _through_branch(branch: Operation, b: Builder) -> dict[Value, tuple[Value, Value]]:
    moved = {}
    for place, result in enumerate(list(branch.results)):
        (origin, then), (other, otherwise) = (_unwind(r.results[place]) for r in branch.regions)
        if origin is other and (then or otherwise):
            zeros = [b.const(0, _distance_type(result))] * 2
            moved[result] = origin, _yield_sum(b, branch, branch.regions, zeros, [then, otherwise])
    return moved


def _unwind(tile: Value) -> tuple[Value, list[Move]]:
    """The tile from which `tile` has moved as a whole, and by which steps."""
    steps: list[Move] = []
    while tile.shape and tile.element.kind != "float":
        op = made_by(tile, ops.OFFSET, ops.ADD, ops.SUB)
        if op is None:
            break
        swap = op.kind is ops.ADD and not unbroadcast(op.args[0]).shape
        source, step = op.args[::-1] if swap else op.args
        if unbroadcast(step).shape:
            break
        steps.append((ops.SUB if op.kind is ops.SUB else ops.ADD, unbroadcast(step)))
        tile = source
    return tile, steps


def _yield_sum(
    b: Builder,
    op: Operation,
    regions: Sequence[Block],
    starts: Sequence[Value],
    steps: Sequence[list[Move]],
) -> Value:
    """Adds a result to `op`, for which each region gives its start moved by its steps."""
    for region, total, moves in zip(regions, starts, steps, strict=True):
        with b.inside(region):
            for kind, step in moves:
                total = b.emit(kind, total, b.cast(step, total.dtype))
        region.results.append(total)
    op.results = [*op.results, Value(starts[0].type, op)]
    return op.results[-1]


def _distance_type(tile: Value) -> DType:
    return I64 if isinstance(tile.element, Pointer) else tile.element


def _move(b: Builder, tile: Value, distance: Value) -> Value:
    return b.apply(ops.OFFSET if isinstance(tile.element, Pointer) else ops.ADD, tile, distance)
