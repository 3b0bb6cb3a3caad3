"""Turns a small `if` over scalars into selects.

The analyses then see through it, and a combine function with branches runs on whole vectors.
"""

from __future__ import annotations

from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Function, Operation, Value
from tilery_compiler.ir.rewrite import builder_position, rewrite
from tilery_compiler.passes.hoist import is_speculable

_CHEAP = 48


def speculate_branches(function: Function) -> None:
    b = Builder(*builder_position(function))

    def visit(op: Operation) -> list[Value] | None:
        if op.kind is not ops.IF or not is_speculable(op):
            return None
        then, otherwise = op.regions
        inner = then.ops + otherwise.ops
        values = [value for each in (op, *inner) for value in (*each.args, *each.results)]
        if any(value.shape for value in values) or any(each.regions for each in inner):
            return None
        if sum(each.kind.cost for each in inner) > _CHEAP:
            return None
        b.block.ops += inner
        pairs = zip(then.results, otherwise.results, strict=True)
        return [b.emit(ops.SELECT, op.args[0], yes, no) for yes, no in pairs]

    rewrite(function, b, visit)
