"""Makes one unsigned comparison of each scalar `0 <= i and i < n`."""

from __future__ import annotations

from tilery_compiler.analysis.simplify import Simplifier, made_by
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.core import Function, Op, Value
from tilery_compiler.ir.rewrite import rewrite
from tilery_compiler.ir.types import I64, U64


def merge_range_tests(function: Function) -> None:
    b = Simplifier(function)

    def visit(op: Op) -> list[Value] | None:
        if op.kind is not ops.AND or op.result.shape:
            return None
        low, high = made_by(op.args[0], ops.LE), made_by(op.args[1], ops.LT)
        if not (low and high and constant(low.args[0]) == 0 and low.args[1] is high.args[0]):
            return None
        if high.args[0].element is not I64 or b.facts(high.args[1]).low < 0:
            return None
        return [b.apply(ops.LT, *(b.bitcast(x, U64) for x in high.args))]

    rewrite(function, b, visit)
