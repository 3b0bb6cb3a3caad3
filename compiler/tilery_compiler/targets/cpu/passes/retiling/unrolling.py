"""Unrolls a short last axis, such as 3 channels, so that vectors run along the long one before it.

    pixel = load(p + 3 * x[:, None] + iota(3))    ->    red = load(p + 3 * x)
                                                        green = load(p + 3 * x + 1) ...

Each tile with an axis of that size becomes one tile for each place, without that axis.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial, reduce

from tilery_compiler.analysis.simplify import Simplifier, made_by
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Block, Function, Operation, Value
from tilery_compiler.ir.rewrite import builder_position
from tilery_compiler.ir.types import I32, Shape, Type, long_axes
from tilery_compiler.passes.dead import remove_dead
from tilery_compiler.targets.cpu.ops import INTERLEAVED, LIKELY_STEP, LONGEST_UNROLLED
from tilery_compiler.targets.cpu.passes.hints import Contiguity
from tilery_compiler.targets.cpu.passes.retiling.resizing import Unsuitable, operands, require

#: Shorter rows than this gain little, and more ops than that take long to compile.
_LEAST_ROW, _MOST_OPS = 16, 4000


def unroll_short_rows(function: Function) -> None:
    results = [result for op in function.body.walk() for result in op.results]
    lengths = ([1, 1, *(x.shape[axis] for axis in long_axes(x.shape))] for x in results)
    sizes = {
        last for *_, before, last in lengths if last <= LONGEST_UNROLLED and before >= _LEAST_ROW
    }
    for size in sorted(sizes):
        with suppress(Unsuitable):
            require(size * len(results) <= _MOST_OPS)
            function.body.ops = _Unroller(function, size).copy_ops(function.body.ops)
            remove_dead(function)


def _without(shape: Shape, axis: int | None) -> Shape:
    return tuple(size for other, size in enumerate(shape) if other != axis)


def _splits(flat: Shape, split: Shape, size: int) -> bool:
    is_long = split[-1:] == (size,) and len(split) > 1 and split[-2] > 1
    return is_long and flat == (*split[:-2], split[-2] * size)


class _Unroller:
    """Makes new ops, and leaves the old ones as they are."""

    def __init__(self, function: Function, size: int) -> None:
        self._b, self._size = Builder(*builder_position(function)), size
        self._contiguous_axis = Contiguity(Simplifier(function))
        self._parts: dict[Value, list[Value]] = {param: [param] for param in function.params}

    def _axis(self, shape: Shape) -> int | None:
        require(shape.count(self._size) <= 1)
        return shape.index(self._size) if self._size in shape else None

    def _count(self, value: Value) -> int:
        return 1 if self._axis(value.shape) is None else self._size

    def _narrow(self, shape: Shape) -> Shape:
        return _without(shape, self._axis(shape))

    def _all_parts(self, values: Sequence[Value]) -> list[Value]:
        return [part for value in values for part in self._parts[value]]

    def _define(self, values: Sequence[Value], parts: Sequence[Value]) -> None:
        rest = iter(parts)
        for value in values:
            self._parts[value] = [next(rest) for _ in range(self._count(value))]

    def copy_ops(self, old: Sequence[Operation]) -> list[Operation]:
        with self._b.inside(Block()) as block:
            for op in old:
                self._b.span = op.span
                self._define(op.results, self._copy(op))
        return block.ops

    def _region(self, region: Block) -> Block:
        types = [Type(x.element, self._narrow(x.shape)) for x in region.params]
        counts = map(self._count, region.params)
        params = [Value(each) for each, n in zip(types, counts, strict=True) for _ in range(n)]
        self._define(region.params, params)
        span, block = self._b.span, Block(params, self.copy_ops(region.ops))
        block.results, self._b.span = self._all_parts(region.results), span
        return block

    def _copy(self, op: Operation) -> list[Value]:
        b, has_parts = self._b, any(self._count(x) > 1 for x in (*op.args, *op.results))
        if op.kind in ops.CONTROL_FLOW or not has_parts:
            regions = [*map(self._region, op.regions)]
            return b.op(op.kind, self._all_parts(op.args), regions, **op.attrs)
        if op.kind is ops.IOTA:
            return [b.const(place, I32) for place in range(self._size)]
        if op.kind in (ops.REDUCE, ops.SLICE) and op.attrs["axis"] == self._axis(op.args[0].shape):
            return [self._reshaped(self._along(op), op.result.shape)]
        if op.kind is ops.RESHAPE and (parts := self._regrouped(op)):
            return parts
        axis = self._axis((*op.results, *op.args)[0].shape)
        require(axis is not None and op.kind is not ops.DOT)
        uses, attrs = operands(op, axis), {n: x for n, x in op.attrs.items() if n != "widths"}
        require(all(self._axis(arg.shape) in (None, origin) for arg, origin in uses))
        require(op.kind is not ops.GATHER or attrs["axis"] != axis)
        if op.kind is ops.BROADCAST:
            uses = [(op.args[0], axis)]
        if "shape" in attrs:
            attrs["shape"] = self._narrow(attrs["shape"])
        if "axis" in attrs:
            attrs["axis"] -= attrs["axis"] > (uses[0][1] or 0)
        if op.kind is ops.PERMUTE:
            gone = attrs["order"][axis]
            attrs["order"] = tuple(n - (n > gone) for n in attrs["order"] if n != gone)
        if op.kind in (ops.LOAD, ops.STORE) and self._contiguous_axis(op.args[0]) == axis:
            attrs[LIKELY_STEP] = self._size
        copies = []
        for place in range(self._size):
            args = [self._part(arg, origin, place) for arg, origin in uses]
            if op.kind is ops.RESHAPE or (op.kind is ops.BROADCAST and not attrs["shape"]):
                copies.append([self._reshaped(args[0], attrs["shape"])])
            else:
                copies.append(b.op(op.kind, args, [*map(self._region, op.regions)], **attrs))
        return [part for parts in zip(*copies, strict=True) for part in parts]

    def _regrouped(self, reshape: Operation) -> list[Value] | None:
        """For one that splits the short axis off the last, or joins pairs with the one before."""
        b, size, (source,), shape = self._b, self._size, reshape.args, reshape.result.shape
        if _splits(source.shape, shape, size) and self._count(source) == 1:
            (flat,) = self._parts[source]
            if size == 2 and (pairs := made_by(flat, INTERLEAVED)):
                return pairs.args
            lanes = {"axis": len(flat.shape) - 1, "step": size, "size": shape[-2]}
            return [b.emit(ops.SLICE, flat, start=place, **lanes) for place in range(size)]
        if size == 2 and _splits(shape, source.shape, size) and self._count(reshape.result) == 1:
            return [b.emit(INTERLEAVED, *self._parts[source])]
        return None

    def _part(self, value: Value, axis: int | None, place: int) -> Value:
        """At a place along `axis`, which may have size 1 and be about to be stretched."""
        parts = self._parts[value]
        if len(parts) > 1:
            return parts[place]
        return self._reshaped(parts[0], _without(value.shape, axis))

    def _reshaped(self, value: Value, shape: Shape) -> Value:
        """Where two reshapes cancel, the loops on both sides of them can be fused."""
        inner = made_by(value, ops.RESHAPE)
        return self._b.reshape(inner.args[0] if inner else value, shape)

    def _along(self, op: Operation) -> Value:
        """An op that takes one place of the short axis, or combines them all."""
        parts = self._parts[op.args[0]]
        if op.kind is ops.SLICE:
            require(op.attrs["size"] == 1)
            return parts[op.attrs["start"]]  # type: ignore[no-any-return]
        if (kind := ops.combining_op(op)) is None:
            raise Unsuitable
        return reduce(partial(self._b.emit, kind, **op.regions[0].ops[0].attrs), parts)
