"""Folds an addition into the product that feeds it.

A product with another use is left alone, so that every use sees it rounded in the same way.
"""

from __future__ import annotations

from collections.abc import Callable

from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder, constant
from tilery_compiler.ir.core import Block, Function, OpDef, Operation, Value
from tilery_compiler.ir.rewrite import builder_position, rewrite, use_counts
from tilery_compiler.ir.types import F32, F64


def accumulate_in_dot(function: Function) -> None:
    """`total + dot(a, b, 0)` becomes `dot(a, b, total)`."""

    def fuse(b: Builder, op: Operation, dot: Operation, other: Value) -> Value | None:
        if op.kind is not ops.ADD or constant(dot["accumulator"]) != 0:
            return None
        return b.emit(ops.DOT, *dot.args[:2], other, **dot.attrs)

    _fuse_sums(function, ops.DOT, fuse)


def fuse_multiply_add(function: Function) -> None:
    """`x * y + z` becomes `fma(x, y, z)`. For machines that have the instruction."""

    def fuse(b: Builder, op: Operation, product: Operation, other: Value) -> Value | None:
        if other.element not in (F32, F64) or op.attrs.get("exact") or product.attrs.get("exact"):
            return None
        x, y = product.args
        if op.kind is ops.SUB and other is op.args[0]:
            x = b.emit(ops.NEG, x)
        elif op.kind is ops.SUB:
            other = b.emit(ops.NEG, other)
        return b.emit(ops.FMA, x, y, other)

    _fuse_sums(function, ops.MUL, fuse)


def _fuse_sums(
    function: Function,
    kind: OpDef,
    fuse: Callable[[Builder, Operation, Operation, Value], Value | None],
) -> None:
    b, uses = Builder(*builder_position(function)), use_counts(function)
    # A product in an outer block would move into a loop or a branch.
    products: dict[Operation | None, Block] = {}

    def visit(op: Operation) -> list[Value] | None:
        if op.kind is kind:
            products[op] = b.block
        elif op.kind in (ops.ADD, ops.SUB):
            for term, other in (op.args[::-1], op.args):
                is_alone = products.get(term.op) is b.block and uses[term] == 1
                if term.op and is_alone and (fused := fuse(b, op, term.op, other)):
                    return [fused]
        return None

    rewrite(function, b, visit)
