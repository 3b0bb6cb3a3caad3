"""The one way in which passes change a function, and the questions that they ask of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tilery_compiler.diagnostics import Source, Span
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Block, Function, Operation, Value

#: Given an op, gives the values that replace its results, or None to keep it.
Visitor: TypeAlias = Callable[[Operation], Sequence[Value] | None]


def builder_position(function: Function) -> tuple[Block, Span]:
    """Where a builder for `rewrite` starts."""
    ops = function.body.ops
    return function.body, ops[0].span if ops else Span(Source(function.name), 1, 1)


def rewrite(
    function: Function, b: Builder, visit: Visitor, replaced: dict[Value, Value] | None = None
) -> None:
    """Visits every op in program order, regions before their owner, and changes them in place.

    During a visit the op's operands are already replaced, and `b` stands where the op stood.
    """
    rewrite_block(function.body, b, visit, {} if replaced is None else replaced)


def rewrite_block(block: Block, b: Builder, visit: Visitor, replaced: dict[Value, Value]) -> None:
    pending, block.ops = block.ops, []
    with b.inside(block):
        for op in pending:
            op.args = [replaced.get(arg, arg) for arg in op.args]
            for region in op.regions:
                rewrite_block(region, b, visit, replaced)
            b.span, old = op.span, op.results
            new = visit(op)
            for before, after in zip(old, b.append(op) if new is None else new, strict=True):
                if before is not after:
                    replaced[before] = after
                    after.name = after.name or before.name
    block.results = [replaced.get(result, result) for result in block.results]


def substitute(block: Block, replaced: dict[Value, Value]) -> None:
    """Replaces the uses of values throughout a block."""
    for op in block.ops:
        op.args = [replaced.get(arg, arg) for arg in op.args]
        for region in op.regions:
            substitute(region, replaced)
    block.results = [replaced.get(result, result) for result in block.results]


def copy_block(block: Block, copies: dict[Value, Value]) -> Block:
    """Uses the `copies` of values that have one, and adds those of the values that it defines."""

    def define(values: Sequence[Value], op: Operation | None) -> list[Value]:
        copies.update((value, Value(value.type, op, value.name)) for value in values)
        return [copies[value] for value in values]

    new = Block(define(block.params, None))
    for op in block.ops:
        args = [copies.get(arg, arg) for arg in op.args]
        regions = [copy_block(region, copies) for region in op.regions]
        new.ops.append(Operation(op.kind, args, dict(op.attrs), op.span, regions))
        new.ops[-1].results = define(op.results, new.ops[-1])
    new.results = [copies.get(result, result) for result in block.results]
    return new


def clone(function: Function) -> Function:
    copies: dict[Value, Value] = {}
    body = copy_block(function.body, copies)
    promises = {copies[param]: promise for param, promise in function.promises.items()}
    return Function(function.name, body, promises, function.dialect)


def use_counts(function: Function) -> Counter[Value]:
    counts: Counter[Value] = Counter()
    for op in function.body.walk():
        counts.update(op.args)
        for region in op.regions:
            counts.update(region.results)
    return counts


def inputs(op: Operation) -> list[Value]:
    """The values from outside `op` that it or its regions use."""
    if not op.regions:
        return op.args
    defined: set[Value] = set()
    used: list[Value] = []
    for inner in op.walk():
        defined.update(inner.results)
        used += inner.args
        for region in inner.regions:
            defined.update(region.params)
            used += region.results
    return [value for value in used if value not in defined]
