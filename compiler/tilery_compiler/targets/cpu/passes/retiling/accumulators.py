"""Reduces a loop's terms as they come, where it would pile them up in a tile and reduce that.

    for ... (total = zeros) {             for ... (total = 0) {
        total += terms             ->         total += sum(terms)
    }                                     }
    sum(total)

A GPU holds such a tile in registers, but here every trip would read and write it in memory. Either
way a term goes through one sum over the trips and one over the lanes, so the error bound stays.
"""

from __future__ import annotations

from tilery_compiler.analysis.simplify import made_by
from tilery_compiler.ir import ops
from tilery_compiler.ir.axes import computed_along
from tilery_compiler.ir.builder import Builder, constant
from tilery_compiler.ir.core import Function, Operation, Value
from tilery_compiler.ir.rewrite import builder_position, rewrite, use_counts
from tilery_compiler.targets.cpu.layout import vector_axis

#: On shorter rows, folding a vector in every trip costs more than the tile does.
_LEAST_ROW = 128


def reduce_early(function: Function, *, gathered_lanes: int = _LEAST_ROW) -> None:
    """Short rows too, if they gather more than `gathered_lanes`: they can then skip idle ones."""
    b, uses = Builder(*builder_position(function)), use_counts(function)
    reductions = {op.args[0]: op for op in function.body.walk() if _may_move(op)}
    totals: dict[Operation, list[Value]] = {}

    def visit(op: Operation) -> list[Value] | None:
        if op.kind not in ops.LOOPS:
            return totals.get(op)
        results = list(op.results)
        for first, param, following, result in ops.carried(op):
            reduction, update = reductions.get(result), following.op
            if reduction is None or update is None or param not in update.args:
                continue
            is_private = uses[param] == uses[following] == uses[result] == 1
            if not (is_private and _accumulates(update, first, reduction)):
                continue
            (terms,) = (arg for arg in update.args if arg is not param)
            if _pays(terms, reduction.attrs["axis"], gathered_lanes):
                totals[reduction] = [_carry_total(b, op, first, terms, update, reduction)]
        b.append(op)
        return results

    if reductions:
        rewrite(function, b, visit)


def _may_move(op: Operation) -> bool:
    if op.kind is not ops.REDUCE or ops.combining_op(op) not in (ops.ADD, ops.MIN, ops.MAX):
        return False
    return not op.args[0].dtype.is_narrow_float


def _pays(terms: Value, axis: int, gathered_lanes: int) -> bool:
    if axis != vector_axis(terms.shape) or terms.shape[axis] >= _LEAST_ROW:
        return True
    gathers = any(_loads(load["pointers"]) for load in _loads(terms))
    return gathers and terms.shape[axis] > gathered_lanes


def _loads(tile: Value) -> list[Operation]:
    """The loads along its rows from which elementwise ops make it."""
    if (axis := vector_axis(tile.shape)) is None:
        return []
    values = [tile, *(arg for op in computed_along(tile, axis) for arg in op.args)]
    return [load for value in values if (load := made_by(value, ops.LOAD))]


def _accumulates(update: Operation, first: Value, reduction: Operation) -> bool:
    """Whether the loop combines as `reduction` does, from a number that it would leave as it is."""
    if update.kind is not ops.combining_op(reduction) or update.attrs.get("exact"):
        return False
    return constant(first) == 0 if update.kind is ops.ADD else constant(first) is not None


def _carry_total(
    b: Builder, loop: Operation, first: Value, terms: Value, update: Operation, reduction: Operation
) -> Value:
    (body,), like, start = loop.regions, reduction.result, constant(first)
    assert start is not None
    loop.args.append(b.const(start, like.dtype, like.shape))
    body.params.append(Value(like.type))
    inner = Builder(body, update.span)
    # Beside the update, since what follows it may overwrite the memory that the terms come from.
    place = body.ops.index(update)
    later, body.ops = body.ops[place:], body.ops[:place]
    combiner = inner.combiner(update.kind, like.dtype)
    (part,) = inner.op(ops.REDUCE, [terms], [combiner], **reduction.attrs)
    body.results.append(inner.emit(update.kind, body.params[-1], part))
    body.ops += later
    loop.results = [*loop.results, Value(like.type, loop)]
    return loop.results[-1]
