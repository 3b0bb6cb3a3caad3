"""Conditions on the lanes of a tile, as formulas over bools of the IR. They cost no op until used.

A literal is a scalar, or has the tile's rank and size 1 on the axes along which it does not vary.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple, TypeAlias

from tilery.frontend.padding.axes import Axes
from tilery.frontend.padding.graph import DataFlow, addresses_of, axis_groups, memoized, yielded
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Block, Effect, Operation, Value
from tilery_compiler.ir.rewrite import builder_position
from tilery_compiler.ir.rules import with_size
from tilery_compiler.ir.types import BOOL, Shape
from tilery_compiler.passes.arrays import bounds_tests


class Literal(NamedTuple):
    value: Value
    is_true: bool = True


@dataclass(frozen=True, eq=False)
class Junction:
    is_all: bool
    parts: tuple[Condition, ...]
    depth: int


Condition: TypeAlias = bool | Literal | Junction
#: A formula that is nested more deeply becomes a literal.
_DEPTH = 8


def parts_of(condition: Condition, is_all: bool = True) -> tuple[Condition, ...]:
    if isinstance(condition, Junction) and condition.is_all is is_all:
        return condition.parts
    return () if condition is is_all else (condition,)


def _junction(is_all: bool, conditions: Iterable[Condition]) -> Condition:
    parts = tuple(dict.fromkeys(p for c in dict.fromkeys(conditions) for p in parts_of(c, is_all)))
    if any(isinstance(part, bool) for part in parts):
        return not is_all
    if len(parts) < 2:
        return parts[0] if parts else is_all
    return Junction(is_all, parts, 1 + max(getattr(part, "depth", 0) for part in parts))


def every(*conditions: Condition) -> Condition:
    return _junction(True, conditions)


def some(*conditions: Condition) -> Condition:
    return _junction(False, conditions)


def negated(condition: Condition) -> Condition:
    if isinstance(condition, Junction):
        return _junction(not condition.is_all, map(negated, condition.parts))
    if isinstance(condition, Literal):
        return Literal(condition.value, not condition.is_true)
    return not condition


def mapped(condition: Condition, change: Callable[[Literal], Condition]) -> Condition:
    if isinstance(condition, Junction):
        parts = tuple(mapped(part, change) for part in condition.parts)
        return condition if parts == condition.parts else _junction(condition.is_all, parts)
    return change(condition) if isinstance(condition, Literal) else condition


def literals(condition: Condition) -> list[Value]:
    if isinstance(condition, Junction):
        return [value for part in condition.parts for value in literals(part)]
    return [condition.value] if isinstance(condition, Literal) else []


class Conditions:
    """Reads conditions from the IR, and writes them. `draft` makes ops that stand nowhere yet."""

    def __init__(self, graph: DataFlow, axes: Axes) -> None:
        self._graph, self.axes = graph, axes
        self.draft = Builder(Block(), builder_position(graph.function)[1])
        #: For values that a loop is to carry if they are used, what makes it do so.
        self.promised: dict[Value, Callable[[], None]] = {}

    @memoized
    def of(self, value: Value) -> Condition:
        match op := value.op:
            case Operation(ops.CONST):
                return bool(op.attrs["value"])
            case Operation(ops.AND | ops.OR):
                return self.bounded(_junction(op.kind is ops.AND, map(self.of, op.args)))
            case Operation(ops.NOT):
                return negated(self.of(op.args[0]))
            case Operation(ops.BROADCAST | ops.RESHAPE | ops.PERMUTE):
                return self.moved(self.of(op.args[0]), op)
            case Operation(ops.CALL):
                return self.of(*yielded(value))
            case Operation(ops.ADDRESS):
                return self.live(op)
        return Literal(value)

    def live(self, access: Operation) -> Condition:
        """Where its lanes are on."""
        return self.bounded(every(self._inside(access), self.of(access["mask"])))

    @memoized
    def _inside(self, access: Operation) -> Condition:
        if access.kind not in ops.INDEXED:
            return True
        b, shape, start = self.draft, access["mask"].shape, len(self.draft.block.ops)
        inside = every(*(self.of(b.broadcast(test, shape)) for test in bounds_tests(b, access)))
        self._graph.drafted_for.update(dict.fromkeys(b.block.ops[start:], access))
        return inside

    @memoized
    def addresses(self, access: Operation) -> list[Value]:
        """Its pointers or indices, with a lane for each of its own."""
        return [self.draft.broadcast(x, access["mask"].shape) for x in addresses_of(access)]

    def bounded(self, condition: Condition) -> Condition:
        is_large = isinstance(condition, Junction) and condition.depth > _DEPTH
        return Literal(self.value(condition)) if is_large else condition

    def moved(self, condition: Condition, op: Operation) -> Condition:
        """For the result of an op that rearranges the lanes of one tile."""
        if op.kind is ops.GATHER:
            return mapped(condition, lambda x: self._gathered(x, op))
        return mapped(condition, lambda x: Literal(self._moved(x.value, op), x.is_true))

    @memoized
    def _gathered(self, literal: Literal, op: Operation) -> Literal:
        (tile, index), axis, b = op.args, op.attrs["axis"], self.draft
        if not self.axes.runs_along(literal.value, axis):
            return literal
        shape = tile.shape
        if index.op and index.op.kind is ops.BROADCAST and not index.op.args[0].shape:
            shape = with_size(literal.value.shape, axis, tile.shape[axis])
            index = b.broadcast(index.op.args[0], with_size(shape, axis, index.shape[axis]))
        return Literal(b.emit(ops.GATHER, self.value(literal, shape), index, axis=axis))

    @memoized
    def _moved(self, value: Value, op: Operation) -> Value:
        b, old, new = self.draft, op.args[0].shape, op.result.shape
        if not value.shape:
            return value
        own = self.axes.of(value)
        if op.kind is ops.BROADCAST:
            # A single lane that is stretched is as a scalar.
            kept = [[] if a in own and old[a] < new[a] else [a] for a in range(len(new))]
            return self.axes.notes.reshape(b, value, value.shape, kept)
        if op.kind is ops.PERMUTE:
            return b.permute(value, op.attrs["order"])
        if op.kind is ops.SLICE:
            is_cut = value.shape[op.attrs["axis"]] > 1
            return b.emit(ops.SLICE, value, **op.attrs) if is_cut else value
        before, after, origins = [1] * len(old), [1] * len(new), self.axes.sources(op)
        for sources, targets in axis_groups(old, new):
            if any(axis in own for target in targets for axis in origins[target]):
                for shape, sizes, axes in ((before, old, sources), (after, new, targets)):
                    for axis in axes:
                        shape[axis] = sizes[axis]
        return self.axes.notes.reshape(b, b.broadcast(value, tuple(before)), tuple(after), origins)

    def anywhere(
        self, condition: Condition, axis: int, is_exact: Callable[[Value], bool]
    ) -> Condition:
        """True at least where some lane along `axis` is. Unless `is_exact`, one is taken to be."""

        def any_lane(literal: Literal) -> Condition:
            if not self.axes.runs_along(literal.value, axis):
                return literal
            if not is_exact(literal.value):
                return True
            b, lanes = self.draft, self.value(literal)
            (found,) = b.op(ops.REDUCE, [lanes], [b.combiner(ops.OR, BOOL)], axis=axis)
            sources = [[a - (a > axis)] * (a != axis) for a in range(len(lanes.shape))]
            shape = with_size(lanes.shape, axis, 1)
            return Literal(self.axes.notes.reshape(b, found, shape, sources))

        return mapped(condition, any_lane)

    def without_axis(self, condition: Condition, axis: int) -> Condition:
        def squeezed(literal: Literal) -> Literal:
            kept = [other for other in range(len(literal.value.shape)) if other != axis]
            shape, sources = tuple(literal.value.shape[a] for a in kept), [[a] for a in kept]
            value = self.axes.notes.reshape(self.draft, literal.value, shape, sources)
            return Literal(value, literal.is_true)

        return mapped(condition, squeezed)

    def in_first_lane(self, condition: Condition, axis: int) -> Condition:
        """Without that axis. It is computed from scalars if it can be, so no tile is stored."""
        return mapped(condition, lambda x: Literal(self._first(x.value, axis), x.is_true))

    @memoized
    def _first(self, value: Value, axis: int) -> Value:
        if not value.shape:
            return value
        b, shape = self.draft, value.shape[:axis] + value.shape[axis + 1 :]
        match op := value.op:
            case Operation(ops.IOTA):
                return b.const(0, value.dtype)
            case Operation(ops.CONST):
                return b.const(op.attrs["value"], value.dtype, shape)
            case Operation(ops.BROADCAST, [x]):
                return b.broadcast(self._first(x, axis), shape)
            case Operation(ops.RESHAPE, [x]) if value.shape[axis] > 1:
                for sources, targets in axis_groups(x.shape, value.shape):
                    if len(sources) == 1 and targets == [axis]:
                        return b.reshape(self._first(x, sources[0]), shape)
            case Operation(kind, args) if kind.elementwise:
                return b.emit(kind, *(self._first(x, axis) for x in args), **op.attrs)
        if value.shape[axis] > 1:
            value = b.emit(ops.SLICE, value, axis=axis, start=0, step=1, size=1)
        return b.reshape(value, shape)

    def value(self, condition: Condition, shape: Shape | None = None) -> Value:
        """A draft of its value, which `place` makes usable."""
        b = self.draft
        if isinstance(condition, Junction):
            kind = ops.AND if condition.is_all else ops.OR
            value = reduce(lambda x, y: b.apply(kind, x, y), map(self.value, condition.parts))
        elif isinstance(condition, Literal):
            value = condition.value if condition.is_true else b.emit(ops.NOT, condition.value)
        else:
            value = b.const(condition, BOOL)
        return value if shape is None else b.broadcast(value, shape)

    def place(self, value: Value, block: Block, before: Operation | None) -> Value:
        """`value` as `before` can use it, or else the end of `block`."""
        graph = self._graph
        b = Builder(Block(), (before or graph.owners[block]).span)
        placed = _Placer(graph, self, block, before, b).placed(value)
        at = block.ops.index(before) if before else len(block.ops)
        block.ops[at:at] = b.block.ops
        graph.note(block, b.block.ops)
        return placed


class _Placer:
    """Brings values within sight of a place: it computes them again, or has regions yield them."""

    def __init__(
        self,
        graph: DataFlow,
        conditions: Conditions,
        block: Block,
        before: Operation | None,
        b: Builder,
    ) -> None:
        self._graph, self._b, self._visible = graph, b, {block}
        self._promised, self._axes = conditions.promised, conditions.axes
        #: A carried value may owe its padding to a read that comes later in the trip.
        self._later = set(block.ops[block.ops.index(before) :] if before else ())
        while owner := graph.owners.get(block):
            self._visible.add(block := graph.blocks[owner])
            self._later.update(block.ops[block.ops.index(owner) :])

    def placed(self, value: Value) -> Value:
        copies: dict[Value, Value] = {}
        pending = [value]
        while pending:
            top = pending[-1]
            needs = None if top in copies else self._operands(top)
            if missing := [each for each in needs or () if each not in copies]:
                pending += missing
            elif pending.pop() not in copies:
                args = [copies[each] for each in needs or ()]
                copies[top] = self._yielded(top) if needs is None else self._copy(top, args)
        return copies[value]

    def _operands(self, value: Value) -> list[Value] | None:
        """None if it is not to be computed again."""
        op, block = value.op, self._graph.blocks.get(value)
        if op is None or (block in self._visible and op not in self._later):
            return None
        if op.kind is ops.CALL:
            return yielded(value)
        is_plain = op.kind.effect is Effect.PURE and not op.regions
        return op.args if is_plain or block is None else None

    def _copy(self, value: Value, args: list[Value]) -> Value:
        op, b = value.op, self._b
        assert op is not None
        if op.kind is ops.CALL:
            return args[0]
        if op.kind is ops.RESHAPE:
            return self._axes.notes.reshape(b, args[0], value.shape, self._axes.sources(op))
        regions = [b.combiner(each.ops[0].kind, value.dtype) for each in op.regions]
        return b.op(op.kind, args, regions, **op.attrs)[0]

    def _yielded(self, value: Value) -> Value:
        graph = self._graph
        if value in self._promised:
            self._promised[value]()
        while (block := graph.blocks[value]) not in self._visible:
            owner = graph.owners[block]
            for region in owner.regions:
                b, count = Builder(region, owner.span), len(region.ops)
                given = value if region is block else b.const(0, value.dtype, value.shape)
                region.results.append(given)
                graph.note(region, region.ops[count:])
            owner.results = [*owner.results, value := Value(value.type, owner)]
            graph.blocks[value] = graph.blocks[owner]
        return value
