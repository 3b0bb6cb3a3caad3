"""Joins a short last axis, such as 3 channels, with the one before it, if they lie so in memory.

    load(p + 3 * iota(256)[:, None] + iota(3))    ->    load(p + 3 * (i // 3) + i % 3)

for `i = iota(768)`. The hints come from the two axes, so only a row's edges ever divide. Where a
kernel treats the places differently, unrolling.py takes them apart instead.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from tilery_compiler.analysis.access import varies
from tilery_compiler.analysis.simplify import Simplifier, unbroadcast
from tilery_compiler.ir import ops
from tilery_compiler.ir.axes import axis_origins
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.core import Function, Operation, Value
from tilery_compiler.ir.rewrite import clone, rewrite
from tilery_compiler.ir.types import Shape, Type
from tilery_compiler.passes.dead import remove_dead
from tilery_compiler.targets.cpu.layout import row_shape
from tilery_compiler.targets.cpu.ops import CONTIGUOUS, INTERVAL, LONGEST_UNROLLED
from tilery_compiler.targets.cpu.passes.hints import AccessDescriber, constant_factor, may_jump
from tilery_compiler.targets.cpu.passes.retiling.resizing import Unsuitable, require

_LEAST_ROW = 16


def flatten_short_rows(function: Function) -> None:
    stores = (op for op in function.body.walk() if op.kind is ops.STORE and op["pointers"].shape)
    ends = {op["pointers"].shape[-2:] for op in stores}
    with suppress(Unsuitable):
        require(len(ends) == 1)
        *_, length, places = 0, *ends.pop()
        require(1 < places <= LONGEST_UNROLLED and length >= _LEAST_ROW)
        b = Simplifier(flat := clone(function))
        rewrite(flat, b, _Flattener(b, length, places).visit)
        remove_dead(flat)
        function.body, function.promises = flat.body, flat.promises


class _Flattener(AccessDescriber):
    """Puts a flat copy beside each op that has either axis. Only the copies are stored."""

    def __init__(self, b: Simplifier, length: int, places: int) -> None:
        super().__init__(b, finds_interiors=True)
        self._length, self._places = length, places
        self._copies: dict[Value, Value] = {}

    def _shape(self, shape: Shape) -> Shape:
        both, joined = (self._length, self._places), self._length * self._places
        if sum(size in both for size in shape) < 2:
            return tuple(joined if size in both else size for size in shape)
        require(shape[-2:] == both and not {*shape[:-2]} & {*both})
        return (*shape[:-2], joined, 1)

    def _changes(self, value: Value) -> bool:
        return self._shape(value.shape) != value.shape

    def _axis(self, shape: Shape) -> int:
        require(shape[-2:] == (self._length, self._places))
        return len(shape) - 2

    def _final(self, tile: Value) -> Value:
        if self._changes(tile) and tile not in self._copies:
            copy = self._copy(tile.op) if tile.op else Value(self._type(tile))
            self._copies[tile] = copy
        return self._copies.get(tile, tile)

    def _type(self, tile: Value) -> Type:
        return Type(tile.element, self._shape(tile.shape))

    def visit(self, op: Operation) -> list[Value] | None:
        inner = (value for region in op.regions for value in region.results)
        if not any(map(self._changes, (*op.args, *op.results, *inner))):
            return None
        if op.kind is ops.STORE:
            return self._b.op(ops.STORE, self._operands(op), **op.attrs)
        if op.kind is ops.FOR:
            results = op.results
            self._carry_copies(op)
            self._b.append(op)
            return results
        require(len(op.results) == 1 and self._changes(op.result))
        self._b.block.ops.append(op)
        self._final(op.result)
        return op.results

    def _carry_copies(self, loop: Operation) -> None:
        (body,) = loop.regions
        for first, param, following, result in [*ops.carried(loop)]:
            if self._changes(param):
                loop.args.append(self._final(first))
                body.params.append(self._final(param))
                body.results.append(self._final(following))
                self._copies[result] = Value(self._type(result), loop)
                loop.results = [*loop.results, self._copies[result]]

    def _operands(self, op: Operation) -> list[Value]:
        if op.kind in (ops.LOAD, ops.STORE):
            require(not op.attrs.get("volatile"))
            pointers, mask, lanes = op.args
            return [*self._with_hints(pointers, mask, self._places), self._final(lanes)]
        if op.kind is ops.SELECT and op.result.shape[-2:] == (self._length, self._places):
            condition = self._with_bounds(op.args[0], even_if_uniform=False)
            return [condition, *map(self._final, op.args[1:])]
        return [*map(self._final, op.args)]

    def _copy(self, op: Operation) -> Value:
        b, shape = self._b, self._shape(op.result.shape)
        if op.kind is ops.IOTA:
            kind = ops.QUOT if op.attrs["size"] == self._length else ops.REM
            return b.apply(kind, b.iota(shape[0]), self._places)
        if op.kind is ops.RESHAPE and axis_origins(op) is not None:
            return b.reshape(self._final(op.args[0]), shape)
        if op.kind is ops.BROADCAST:
            source = self._final(op.args[0])
            if op.args[0].shape[-2:] == (1, self._places) and shape[-1] == 1:
                source = b.reshape(source, (*source.shape[:-2], *shape[-2:]))
            return b.broadcast(source, shape)
        require(op.kind is ops.LOAD or (op.kind.elementwise and not op.kind.effect))
        attrs = {name: value for name, value in op.attrs.items() if name != "widths"}
        return b.emit(op.kind, *self._operands(op), **attrs)

    def _for_rows(self, like: Value, *parts: Value) -> list[Value]:
        require(not any(varies(part, len(like.shape) - 1) for part in parts))
        shape = row_shape(self._shape(like.shape))
        return [self._b.broadcast(unbroadcast(part), shape) for part in parts]

    def _with_starts(self, pointers: Value, likely_step: int = 1) -> Value:
        b, axis = self._b, self._axis(pointers.shape)
        form = self._analysis.affine(pointers, axis)
        along, across = form.stride_along(axis), form.stride_along(axis + 1)
        if along is None or across is None or may_jump(pointers, axis):
            raise Unsuitable
        require(constant(across) == 1 and constant(along) in (None, self._places))
        require(constant_factor(along) == 1)
        guard = b.apply(ops.AND, form.guard, b.apply(ops.EQ, along, self._places))
        first_place = replace(form, strides=(*form.strides[:-1], b.const(0, across.dtype)))
        starts = self._analysis.line_starts(first_place, pointers.shape, axis)
        return b.emit(CONTIGUOUS, self._final(pointers), *self._for_rows(pointers, guard, starts))

    def _with_interval(self, mask: Value, *, even_if_uniform: bool) -> Value:
        b, axis = self._b, self._axis(mask.shape)
        if constant(mask) is not None or not (even_if_uniform or varies(mask, axis)):
            return self._final(mask)
        bounds = self._analysis.bounds(mask, axis)
        if bounds.rest is mask:
            return self._final(mask)
        low, high = (b.apply(ops.MUL, end, self._places) for end in (bounds.low, bounds.high))
        rows = self._for_rows(mask, bounds.guard, low, high)
        within = self._final(b.broadcast(bounds.rest, mask.shape))
        return b.emit(INTERVAL, self._final(mask), *rows, within)
