"""Rebuilds every op through the simplifier, with arguments of known value as constants."""

from __future__ import annotations

from tilery_compiler.analysis.simplify import Simplifier
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.core import Function, Operation, Value
from tilery_compiler.ir.rewrite import rewrite, substitute


def fold(function: Function) -> None:
    b = Simplifier(function)
    pending, function.body.ops = function.body.ops, []
    known = {
        param: b.const(promise.low, param.dtype)
        for param, promise in function.promises.items()
        if promise.low is not None and promise.low == promise.high
    }
    function.body.ops += pending

    def visit(op: Operation) -> list[Value] | None:
        if op.kind is ops.ASSERT and constant(op.args[0]) is True:
            return []
        if op.kind is ops.LOAD and constant(op["mask"]) is False:
            return [op["other"]]
        if op.kind is ops.STORE and constant(op["mask"]) is False:
            return []
        if op.kind in ops.LOOPS:
            return _without_unchanged(op, b)
        if op.kind is ops.IF:
            then, otherwise = (region.results for region in op.regions)
            choices = zip(then, otherwise, b.append(op), strict=True)
            return [yes if yes is no else result for yes, no, result in choices]
        return None

    rewrite(function, b, visit, known)


def _without_unchanged(loop: Operation, b: Simplifier) -> list[Value]:
    """What a loop hands on as it came is its first value throughout."""
    same = {
        value: first
        for first, param, following, result in ops.carried(loop)
        if following is param or following is first
        for value in (param, result)
    }
    if same:
        substitute(loop.regions[0], same)
    return [same.get(result, result) for result in b.append(loop)]
