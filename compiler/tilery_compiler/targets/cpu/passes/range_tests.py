"""Makes one unsigned comparison of `0 <= i and i < n`, in 32 bits if `i` was widened."""

from __future__ import annotations

from tilery_compiler.analysis.access import range_test
from tilery_compiler.analysis.simplify import Simplifier, made_by
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Function, Operation, Value
from tilery_compiler.ir.rewrite import rewrite
from tilery_compiler.ir.types import I32, U32, U64


def merge_range_tests(function: Function) -> None:
    b = Simplifier(function)

    def visit(op: Operation) -> list[Value] | None:
        if (found := range_test(op)) is None or b.facts(found[1]).low < 0:
            return None
        index, size = found
        if not index.shape:
            return [b.apply(ops.LT, b.bitcast(index, U64), b.bitcast(size, U64))]
        if size.shape or not ((cast := made_by(index, ops.CAST)) and cast.args[0].element is I32):
            return None
        limit = b.cast(b.apply(ops.MIN, size, 2**31), U32)
        return [b.apply(ops.LT, b.bitcast(cast.args[0], U32), limit)]

    rewrite(function, b, visit)
