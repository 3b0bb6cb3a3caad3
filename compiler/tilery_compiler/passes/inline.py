"""Replaces an op by its region where that runs exactly once, and drops loops that never run."""

from __future__ import annotations

from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder, constant
from tilery_compiler.ir.core import Block, Function, Operation, Value
from tilery_compiler.ir.rewrite import builder_position, rewrite, substitute


def inline(function: Function) -> None:
    b = Builder(*builder_position(function))

    def splice(region: Block, *args: Value) -> list[Value]:
        if args:
            substitute(region, dict(zip(region.params, args, strict=True)))
        b.block.ops += region.ops
        return region.results

    def visit(op: Operation) -> list[Value] | None:
        if op.kind is ops.CALL:
            return splice(op.regions[0])
        if op.kind is ops.IF and (taken := constant(op.args[0])) is not None:
            return splice(op.regions[0 if taken else 1])
        if op.kind is ops.WHILE and constant(op.args[0]) is False:
            return op.rest
        if op.kind is ops.FOR and (trips := _first_indices(op)) is not None and len(trips) < 2:
            return splice(op.regions[0], op["start"], *op.rest) if trips else op.rest
        return None

    rewrite(function, b, visit)


def _first_indices(loop: Operation) -> range | None:
    start, stop, step = (constant(arg) for arg in loop.args[:3])
    if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int):
        return range(start, stop, step)[:2] if step else range(0)
    return None
