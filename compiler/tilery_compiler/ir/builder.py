"""Appends well-typed ops to a block.

b = Builder(function.body, span)
offsets = b.apply(ops.MUL, b.iota(64), 2)
with b.inside(Block()) as then:
    ...
b.op(ops.IF, [condition], regions=[then, Block()])
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tilery_compiler.diagnostics import Span
from tilery_compiler.ir import numerics, ops
from tilery_compiler.ir.core import Block, InvalidIR, Number, OpDef, Operation, Value
from tilery_compiler.ir.rules import check_form
from tilery_compiler.ir.types import BOOL, DType, Element, Shape, Type


def result_types(op: Operation) -> Sequence[Type]:
    try:
        check_form(op)
        return op.kind.infer(op)
    except InvalidIR as error:
        operands = ", ".join(str(arg.type) for arg in op.args)
        raise InvalidIR(f"`{op.kind}` of ({operands}): {error}") from None


def constant(value: Value) -> Number | None:
    """The number in every lane of `value`, if it is a constant."""
    op = value.op
    while op is not None and op.kind is ops.BROADCAST:
        op = op.args[0].op
    return op.attrs["value"] if op is not None and op.kind is ops.CONST else None


def folded(op: Operation, numbers: Sequence[Number]) -> Number:
    """What an elementwise op that has `evaluate` gives for one lane of each operand."""
    if op.kind is ops.CAST and op.args[0].dtype.is_float and op.result.dtype.is_float:
        return numerics.rounded(numbers[0], op.result.dtype)
    assert op.kind.evaluate
    arrays = [np.array([n], arg.dtype.numpy) for n, arg in zip(numbers, op.args, strict=True)]
    with np.errstate(all="ignore"):
        number: Number = op.kind.evaluate(op, arrays).item()
    return number


def common_shape(*shapes: Shape) -> Shape:
    """The shape to which NumPy's rules broadcast `shapes`. Raises ValueError if there is none."""
    distinct = set(shapes) - {()}
    return np.broadcast_shapes(*distinct) if len(distinct) > 1 else next(iter(distinct), ())


class Builder:
    """New ops go to the end of `block`, with the position `span`."""

    def __init__(self, block: Block, span: Span) -> None:
        self.block = block
        self.span = span

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        outer, self.block = self.block, block
        try:
            yield block
        finally:
            self.block = outer

    def op(
        self, kind: OpDef, args: Sequence[Value] = (), regions: Sequence[Block] = (), **attrs: Any
    ) -> list[Value]:
        """Adds an op with any number of results."""
        op = Operation(kind, list(args), attrs, self.span, list(regions))
        op.results = [Value(type_, op) for type_ in result_types(op)]
        return self.append(op)

    def append(self, op: Operation) -> list[Value]:
        """Adds a finished op, and gives the values that stand for its results."""
        self.block.ops.append(op)
        return op.results

    def emit(self, kind: OpDef, *args: Value, **attrs: Any) -> Value:
        """Adds an op with one result."""
        (result,) = self.op(kind, args, **attrs)
        return result

    def apply(self, kind: OpDef, *args: Value | Number, **attrs: Any) -> Value:
        """Adds an elementwise op, broadcasting its operands. Numbers take the last value's type."""
        given = [arg for arg in args if isinstance(arg, Value)]
        shape = common_shape(*(value.shape for value in given))
        values = [a if isinstance(a, Value) else self.const(a, given[-1].dtype) for a in args]
        return self.emit(kind, *(self.broadcast(value, shape) for value in values), **attrs)

    def const(self, number: Number, dtype: DType, shape: Shape = ()) -> Value:
        """`number` in every lane. A float type rounds it and an integer type wraps it."""
        if dtype.is_float:
            number = numerics.rounded(float(number), dtype)
        else:
            number = bool(number) if dtype is BOOL else dtype.wrap(int(number))
        return self.broadcast(self.emit(ops.CONST, type=dtype, value=number), shape)

    def iota(self, size: int) -> Value:
        return self.emit(ops.IOTA, size=size)

    def lane_index(self, shape: Shape, axis: int) -> Value:
        """Each lane's place along `axis`, as i32, with size 1 on the other axes of `shape`."""
        along = tuple(size if other == axis else 1 for other, size in enumerate(shape))
        return self.reshape(self.iota(shape[axis]), along)

    def cast(self, value: Value, to: DType) -> Value:
        return value if value.element is to else self.emit(ops.CAST, value, to=to)

    def bitcast(self, value: Value, to: Element) -> Value:
        return value if value.element == to else self.emit(ops.BITCAST, value, to=to)

    def reshape(self, value: Value, shape: Shape) -> Value:
        return value if value.shape == shape else self.emit(ops.RESHAPE, value, shape=shape)

    def permute(self, value: Value, order: Sequence[int]) -> Value:
        unchanged = list(order) == list(range(len(value.shape)))
        return value if unchanged else self.emit(ops.PERMUTE, value, order=tuple(order))

    def broadcast(self, value: Value, shape: Shape) -> Value:
        """Stretches `value` to `shape`, adding leading axes as NumPy does."""
        if value.shape:
            value = self.reshape(value, (1,) * (len(shape) - len(value.shape)) + value.shape)
        return value if value.shape == shape else self.emit(ops.BROADCAST, value, shape=shape)

    def combiner(self, kind: OpDef, dtype: DType) -> Block:
        """The region of a `reduce` or `scan` that applies one binary op."""
        with self.inside(Block([Value(Type(dtype)), Value(Type(dtype))])) as region:
            region.results = [self.emit(kind, *region.params)]
        return region
