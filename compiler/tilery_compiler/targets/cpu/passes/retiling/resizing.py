"""Copies a kernel with another number of lanes along an axis on which no lane needs another.

That axis runs through the kernel's writes, and from there back through what they are computed from.
It is called *wide*. Lanes that are not *live* touch no memory, and the loops skip them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from tilery_compiler.ir import ops
from tilery_compiler.ir.axes import operand_axes
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Block, Effect, Function, Operation, Value
from tilery_compiler.ir.rules import with_size
from tilery_compiler.ir.types import I32, Shape, Type
from tilery_compiler.targets.cpu.ops import EXTENT

#: A value, and its wide axis, if any. One value may be needed in several ways.
Use: TypeAlias = tuple[Value, int | None]


class Unsuitable(Exception):
    """The kernel must stay as it is."""


def require(condition: object) -> None:
    if not condition:
        raise Unsuitable


class LaneAxes:
    """Follows the axis that `choose` gives for the pointers of each write."""

    def __init__(self, function: Function, choose: Callable[[Value], int | None]) -> None:
        self.ops = list(function.body.walk())
        self.writes = [op for op in self.ops if op.kind.effect > Effect.READ]
        # Programs may wait for each other in a `while`, and an assertion names its program.
        require(
            self.writes and all(op.kind in ops.WRITERS and op.args[0].shape for op in self.writes)
        )
        require(not any(op.kind is ops.WHILE or op.attrs.get("volatile") for op in self.ops))
        #: The wide axes with which each op, and each value that control flow hands on, is needed.
        self.ways: defaultdict[Operation | Value, list[int | None]] = defaultdict(list)
        roots = [(op, choose(op.args[0])) for op in self.writes]
        self.lanes, *others = {0 if axis is None else op.args[0].shape[axis] for op, axis in roots}
        require(self.lanes and not others)
        self._follow(roots)
        require(all(len(self.ways[op]) == 1 for op in self.writes))

    def wide(self) -> Iterator[tuple[Operation, int]]:
        return ((op, axis) for op in self.ops for axis in self.ways[op] if axis is not None)

    def _follow(self, writes: Sequence[tuple[Operation, int | None]]) -> None:
        joins = (join for op in self.ops for join in ops.joins(op))
        partners = {v: (*defined, *sources) for sources, defined in joins for v in defined}
        work: list[tuple[Operation | Value, int | None]] = [*writes]
        for op in (op for op in self.ops if op.kind in ops.CONTROL_FLOW):
            work += ((arg, None) for arg in deciding(op))
        while work:
            item, axis = work.pop()
            if isinstance(item, Value) and item not in partners:
                work += [(item.op, axis)] if item.op else []
            elif axis not in self.ways[item]:
                self.ways[item].append(axis)
                if isinstance(item, Value):
                    require(len(self.ways[item]) == 1)
                    work += ((value, axis) for value in partners[item])
                else:
                    work += operands(item, axis)
                    work += ((value, None) for region in item.regions for value in region.results)


def deciding(op: Operation) -> list[Value]:
    """The condition of a branch, or the bounds of a loop."""
    return op.args[: 1 if op.kind is ops.IF else 3]


def operands(op: Operation, axis: int | None) -> list[Use]:
    """How the operands are needed, for a result that is wide along `axis`."""
    if (origins := operand_axes(op, axis)) is None:
        raise Unsuitable
    return list(zip(op.args, origins, strict=True))


class Resizer:
    """Copies ops to where `b` stands, with `size` lanes along their wide axes."""

    def __init__(self, function: Function, b: Builder, axes: LaneAxes, size: int) -> None:
        self.b, self._axes, self._size = b, axes, size
        self.new: dict[Use, Value] = {(param, None): param for param in function.params}
        self._live: Value | None = None

    def limit(self, live: Value) -> None:
        """Makes only so many lanes live. This must come before any wide access is copied."""
        self._live = self.b.cast(self.b.emit(EXTENT, live, size=self._size), I32)

    def _shape(self, shape: Shape, axis: int | None) -> Shape:
        return shape if axis is None else with_size(shape, axis, self._size)

    def _way(self, value: Value) -> Use:
        return value, next(iter(self._axes.ways[value]), None)

    def copy(self, old: Sequence[Operation]) -> None:
        for op in old:
            self.b.span = op.span
            if op.kind in ops.CONTROL_FLOW:
                self._copy_control(op)
            for axis in self._axes.ways[op]:
                self.copy_op(op, axis)

    def copy_op(self, op: Operation, axis: int | None) -> None:
        b, attrs = self.b, dict(op.attrs)
        args = [self.new[use] for use in operands(op, axis)]
        if axis is not None and op.kind in ops.ACCESSES and self._live is not None:
            places = b.lane_index(args[0].shape, axis)
            args[1] = b.apply(ops.AND, args[1], b.apply(ops.LT, places, self._live))
        elif axis is not None and op.kind is ops.IOTA:
            attrs["size"] = self._size
        elif "shape" in attrs:
            attrs["shape"] = self._shape(attrs["shape"], axis)
        regions = [self._region(region, [None] * len(region.results)) for region in op.regions]
        results = b.op(op.kind, args, regions, **attrs)
        self._define([(result, axis) for result in op.results], results)

    def _copy_control(self, op: Operation) -> None:
        ways = [self._way(result) for result in op.results]
        axes = [axis for _, axis in ways]
        uses = zip(op.args, [None] * len(deciding(op)) + axes, strict=False)
        args = [self.new[use] for use in uses]
        regions = [self._region(region, axes) for region in op.regions]
        self._define(ways, self.b.op(op.kind, args, regions, **op.attrs))

    def _region(self, region: Block, axes: Sequence[int | None]) -> Block:
        ways = [self._way(param) for param in region.params]
        params = [Value(Type(v.element, self._shape(v.shape, axis))) for v, axis in ways]
        self._define(ways, params)
        span = self.b.span
        with self.b.inside(Block(params)) as block:
            self.copy(region.ops)
        block.results = [self.new[use] for use in zip(region.results, axes, strict=True)]
        self.b.span = span
        return block

    def _define(self, uses: Sequence[Use], values: Sequence[Value]) -> None:
        for use, value in zip(uses, values, strict=True):
            self.new[use], value.name = value, value.name or use[0].name
