"""Lowers arrays to the pointers and masks that one would write by hand, as Triton's users do.

`read x, mask, padding, rows, cols` becomes a `load` with

    pointers = base + rows * stride0 + cols * stride1
    mask = (0 <= rows) & (rows < size0) & (0 <= cols) & (cols < size1) & mask

What the array knows stays in that form, for the analyses that Python kernels need anyway. Pointers
are computed in i64, so their linear form has no condition. Each pair of tests stays together, as
`range_test` finds it, and so needs no guard. Sizes and strides keep their promises.
"""

from __future__ import annotations

from functools import partial, reduce

from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder, constant
from tilery_compiler.ir.core import Block, Function, Operation, Value
from tilery_compiler.ir.rewrite import builder_position, clone, rewrite
from tilery_compiler.ir.types import I64

_DECLARATIONS = (ops.ARRAY, ops.GRID)


def lower_arrays(function: Function) -> None:
    b = Builder(*builder_position(function))

    def visit(op: Operation) -> list[Value] | None:
        if op.kind not in ops.INDEXED:
            return None
        lanes = [_pointers(b, op), _live_lanes(b, op)]
        if op.kind is ops.ADDRESS:
            return lanes
        attrs = {name: value for name, value in op.attrs.items() if name != "unchecked"}
        return b.op(ops.LOAD if op.kind is ops.READ else ops.STORE, [*lanes, op.args[2]], **attrs)

    if _has_arrays(function):
        rewrite(function, b, visit)
        _drop_declarations(function.body)


def with_pointers(function: Function) -> Function:
    """`function` as `lower_arrays` would leave it. It stays as it is."""
    if _has_arrays(function):
        lower_arrays(function := clone(function))
    return function


def bounds_tests(b: Builder, access: Operation) -> list[Value]:
    """For each checked axis of an indexed access, which lanes are inside."""
    tests, (sizes, _) = [], ops.sizes_and_strides(ops.declaration_of(access))
    for axis, (index, size) in enumerate(zip(access.rest, sizes, strict=True)):
        if axis not in access.attrs.get("unchecked", ()):
            wide = b.cast(index, I64)
            ends = b.apply(ops.LE, 0, wide), b.apply(ops.LT, wide, b.cast(size, I64))
            tests.append(b.apply(ops.AND, *ends))
    return tests


def _live_lanes(b: Builder, access: Operation) -> Value:
    tests, mask = bounds_tests(b, access), access["mask"]
    if not (tests and constant(mask)):
        tests.append(mask)
    return b.broadcast(reduce(partial(b.apply, ops.AND), tests), mask.shape)


def _pointers(b: Builder, access: Operation) -> Value:
    array = ops.declaration_of(access)
    pointers, (_, strides) = array["base"], ops.sizes_and_strides(array)
    for index, stride in zip(access.rest, strides, strict=True):
        offsets = b.apply(ops.MUL, b.cast(index, I64), b.cast(stride, I64))
        pointers = b.apply(ops.OFFSET, pointers, offsets)
    return b.broadcast(pointers, access["mask"].shape)


def _has_arrays(function: Function) -> bool:
    return any(op.kind in _DECLARATIONS for op in function.body.walk())


def _drop_declarations(block: Block) -> None:
    block.ops = [op for op in block.ops if op.kind not in _DECLARATIONS]
    for op in block.ops:
        for region in op.regions:
            _drop_declarations(region)
