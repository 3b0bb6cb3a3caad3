"""Rounds each side of each tile up to a power of two, which is all that layouts can describe.

The added lanes hold anything. So they are masked off in accesses, neutral in reductions and
products, and out of a gather's reach. The result is ordinary IR, with the same meaning.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce

from tilery_compiler.analysis.loads import load_behind
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Block, Function, Operation, Value
from tilery_compiler.ir.rewrite import builder_position, rewrite
from tilery_compiler.ir.types import BOOL, I32, I64, Shape, Type


def padded(shape: Shape) -> Shape:
    return tuple(1 << (size - 1).bit_length() for size in shape)


def pad(function: Function) -> None:
    everything = list(function.body.walk())
    before = {op: [value.shape for value in (*op.args, *op.results)] for op in everything}
    for op in everything:
        for value in (*op.results, *(param for region in op.regions for param in region.params)):
            value.type = Type(value.element, padded(value.shape))
        if op.kind is ops.IOTA:
            (op.attrs["size"],) = op.result.shape
        elif "shape" in op.attrs:
            op.attrs["shape"] = op.result.shape
    b = Builder(*builder_position(function))

    def visit(op: Operation) -> list[Value] | None:
        if op.kind not in _REPAIRS or all(shape == padded(shape) for shape in before[op]):
            return None
        return _REPAIRS[op.kind](b, op, before[op])

    rewrite(function, b, visit)


def _inside(b: Builder, shape: Shape, axes: Sequence[int]) -> Value:
    """True where a padded tile has lanes of the `shape` that it had, as far as `axes` go."""
    whole = padded(shape)
    tests = (b.apply(ops.LT, b.lane_index(whole, axis), shape[axis]) for axis in axes)
    return b.broadcast(reduce(partial(b.apply, ops.AND), tests), whole)


def _access(b: Builder, op: Operation, shapes: list[Shape]) -> None:
    op["mask"] = b.emit(ops.AND, op["mask"], _inside(b, shapes[0], range(len(shapes[0]))))


def _dot(b: Builder, op: Operation, shapes: list[Shape]) -> None:
    for place, axis in enumerate((len(shapes[0]) - 1, len(shapes[0]) - 2)):
        if not (found := load_behind(op.args[place])) or not found.is_zero_where_masked:
            inside = _inside(b, shapes[place], [axis])
            op.args[place] = b.apply(ops.SELECT, inside, op.args[place], 0)


def _gather(b: Builder, op: Operation, shapes: list[Shape]) -> None:
    index = op["indices"] if op["indices"].dtype is I32 else b.cast(op["indices"], I64)
    inside = b.apply(ops.LT, index, shapes[0][op.attrs["axis"]])
    op["indices"] = b.apply(ops.SELECT, inside, index, -1)


def _print(b: Builder, op: Operation, shapes: list[Shape]) -> None:
    op.attrs["sizes"] = tuple(size for shape in shapes for size in shape)


def _reshape(b: Builder, op: Operation, shapes: list[Shape]) -> list[Value] | None:
    old, new = shapes
    if _runs(old) == _runs(new):
        return None
    (tile,), whole = op.args, op.result.shape
    terms = (
        b.apply(ops.MUL, b.lane_index(whole, axis), math.prod(new[axis + 1 :]))
        for axis in range(len(new))
    )
    place, index = reduce(partial(b.apply, ops.ADD), terms), b.const(0, I32)
    for axis, size in enumerate(old):
        along = b.apply(ops.REM, b.apply(ops.QUOT, place, math.prod(old[axis + 1 :])), size)
        index = b.apply(ops.ADD, index, b.apply(ops.MUL, along, math.prod(tile.shape[axis + 1 :])))
    lines = (b.reshape(each, (each.type.count,)) for each in (tile, index))
    return [b.reshape(b.emit(ops.GATHER, *lines, axis=0), whole)]


def _runs(shape: Shape) -> list[int]:
    """The sides, with each that needs no padding merged into the one before it."""
    runs = [1]
    for size in shape:
        if size & (size - 1):
            runs.append(size)
        else:
            runs[-1] *= size
    return runs


def _combine(b: Builder, op: Operation, shapes: list[Shape]) -> list[Value] | None:
    (region,), shape, axis = op.regions, shapes[0], op.attrs["axis"]
    # On lanes that hold anything, a loop might never end.
    may_hang = any(inner.kind in ops.LOOPS for inner in region.walk())
    if not may_hang and (op.kind is ops.SCAN or shape[axis] == padded(shape)[axis]):
        return None
    inside = _inside(b, shape, range(len(shape)) if may_hang else [axis])
    if (kind := ops.combining_op(op)) and kind.identity:
        op.args[0] = b.apply(ops.SELECT, inside, op.args[0], kind.identity(op.args[0].dtype))
        return None
    return b.op(op.kind, [*op.args, inside], [_skipping(b, region)], axis=axis)[:-1]


def _skipping(b: Builder, region: Block) -> Block:
    """A combiner whose last operand says whether the others hold anything."""
    count, has_x, has_y = len(region.results), Value(Type(BOOL)), Value(Type(BOOL))
    x, y = region.params[:count], region.params[count:]
    with b.inside(Block()) as either:
        either.results = [b.emit(ops.SELECT, has_x, *pair) for pair in zip(x, y, strict=True)]
    with b.inside(Block([*x, has_x, *y, has_y])) as outer:
        both = Block([], region.ops, region.results)
        results = b.op(ops.IF, [b.emit(ops.AND, has_x, has_y)], [both, either])
        outer.results = [*results, b.emit(ops.OR, has_x, has_y)]
    return outer


_REPAIRS = {
    **dict.fromkeys(ops.ACCESSES, _access),
    ops.DOT: _dot,
    ops.GATHER: _gather,
    ops.PRINT: _print,
    ops.RESHAPE: _reshape,
    ops.REDUCE: _combine,
    ops.SCAN: _combine,
}
