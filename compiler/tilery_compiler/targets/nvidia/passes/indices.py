"""Does in 32 bits what the ranges allow, since a GPU takes two instructions or more for 64.

A mask such as `start + iota < n` becomes `iota < n - start`, which leaves the wide work to scalars.
"""

from __future__ import annotations

from collections.abc import Iterator

from tilery_compiler.analysis.linear import LinearAnalysis, build, is_uniform
from tilery_compiler.analysis.simplify import Simplifier
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder, constant
from tilery_compiler.ir.core import Block, Function, Operation, Value
from tilery_compiler.ir.rewrite import rewrite, substitute
from tilery_compiler.ir.types import I32, I64, U32, Type
from tilery_compiler.targets.nvidia.ops import MUL_WIDE
from tilery_compiler.targets.nvidia.passes.lookahead import slice_for

#: Sums of a few numbers below these cannot wrap, in 32 bits and in 64.
_SMALL, _LARGE = 2**28, 2**61


def narrow_indices(function: Function) -> None:
    b = Simplifier(function)
    linear, ahead = LinearAnalysis(b.facts), set(_computed_ahead(function))

    def visit(op: Operation) -> list[Value] | None:
        if op.kind in (ops.QUOT, ops.REM) and op.result.dtype in (I32, I64):
            return _divide(b, op)
        if op.kind in (ops.LT, ops.LE) and op.args[0].element is I64:
            return _compare(b, op, linear)
        if op in ahead and op.kind is ops.MUL and op.result.type == Type(I64):
            return _multiply(b, op)
        if op.kind is ops.FOR and op.args[0].dtype is I64:
            _count(b, op)
        return None

    rewrite(function, b, visit)


def _computed_ahead(function: Function) -> Iterator[Operation]:
    """The addresses of pipelined loads. LLVM makes other products of a counter into sums."""
    for loop in (op for op in function.body.walk() if op.kind is ops.FOR):
        loads = (op for op in loop.regions[0].ops if op.kind is ops.LOAD and op.attrs.get("ahead"))
        yield from slice_for(loop, (load.args[0] for load in loads)).ops


def _multiply(b: Simplifier, op: Operation) -> list[Value] | None:
    if not all(constant(arg) is None and _within(b, arg, *I32.limits) for arg in op.args):
        return None
    return [b.emit(MUL_WIDE, *(b.cast(arg, I32) for arg in op.args))]


def _within(b: Simplifier, value: Value, low: int, high: int) -> bool:
    return low <= b.facts(value).low and b.facts(value).high <= high


def _divide(b: Simplifier, op: Operation) -> list[Value] | None:
    if not all(_within(b, arg, *U32.limits) for arg in op.args):
        return None
    return [b.cast(b.emit(op.kind, *(b.cast(arg, U32) for arg in op.args)), op.result.dtype)]


def _compare(b: Simplifier, op: Operation, linear: LinearAnalysis) -> list[Value] | None:
    left, right = (_split(b, arg, linear) if arg.shape else None for arg in op.args)
    if left and right:
        gap = b.apply(ops.SUB, right[0], left[0])
        if not _within(b, gap, *I32.limits) or not _within(b, right[1], 0, 0):
            gap = b.apply(ops.MIN, b.apply(ops.MAX, gap, -4 * _SMALL), 4 * _SMALL)
        return [b.apply(op.kind, left[1], b.apply(ops.ADD, right[1], b.cast(gap, I32)))]
    if all(_within(b, arg, *I32.limits) for arg in op.args):
        return [b.emit(op.kind, *(b.cast(arg, I32) for arg in op.args))]
    return None


def _split(b: Simplifier, value: Value, linear: LinearAnalysis) -> tuple[Value, Value] | None:
    """A scalar and a small tile of `i32`, whose sum is `value` without wrapping."""
    form = linear(value)
    lanes = form.only(lambda term: not is_uniform(term))
    is_small = max(map(abs, lanes.bounds(b.facts))) <= _SMALL
    if is_small and not form.conditions and _within(b, value, -_LARGE, _LARGE):
        tile = b.broadcast(build(b, lanes, I32, value.shape), value.shape)
        return build(b, form.only(is_uniform), I64, ()), tile
    return (b.const(0, I64), b.cast(value, I32)) if _within(b, value, -_SMALL, _SMALL) else None


def _count(b: Simplifier, loop: Operation) -> None:
    if all(_within(b, bound, *I32.limits) for bound in loop.args[:3]):
        (body,), index, first = loop.regions, Value(Type(I32)), Block()
        loop.args[:3] = [b.cast(bound, I32) for bound in loop.args[:3]]
        substitute(body, {body.params[0]: Builder(first, loop.span).cast(index, I64)})
        body.params[0], body.ops[:0] = index, first.ops
