"""Strip mining: runs a program's lanes a few at a time, along an axis where none needs another."""

from __future__ import annotations

from tilery_compiler.analysis.access import AccessAnalysis
from tilery_compiler.analysis.memory import MemoryAnalysis
from tilery_compiler.analysis.placement import Placement
from tilery_compiler.analysis.simplify import Simplifier
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder, constant
from tilery_compiler.ir.core import Block, Effect, Function, Operation, Value
from tilery_compiler.ir.types import I32, Type
from tilery_compiler.targets.cpu.passes.retiling.resizing import LaneAxes, Resizer, require


def split_off_indexing(function: Function) -> tuple[list[Operation], list[Operation]]:
    """The ops that need only the parameters and the program's place, and the others."""
    known, indexing, rest = set(function.params), list[Operation](), list[Operation]()
    for op in function.body.ops:
        if op.kind.effect is Effect.PURE and not op.regions and known.issuperset(op.args):
            known.update(op.results)
            indexing.append(op)
        else:
            rest.append(op)
    return indexing, rest


class StripMiner(Resizer):
    """Its copies are the body of a loop that follows `indexing`, and start `done` lanes on."""

    def __init__(
        self, function: Function, b: Builder, axes: LaneAxes, size: int, indexing: list[Operation]
    ) -> None:
        _require_independent_lanes(function, axes)
        super().__init__(function, b, axes, size)
        self.done, self._indexing = Value(Type(I32)), set(indexing)

    def copy_op(self, op: Operation, axis: int | None) -> None:
        if axis is None and op in self._indexing:
            self.new[op.result, None] = op.result
            return
        super().copy_op(op, axis)
        if axis is not None and op.kind is ops.IOTA:
            self.new[op.result, axis] = self.b.apply(ops.ADD, self.new[op.result, axis], self.done)


def _require_independent_lanes(function: Function, axes: LaneAxes) -> None:
    """One strip's writes come before the next one's accesses, which must not see them.

    A write in a loop also meets itself: a later trip must overwrite an earlier one.
    """
    memory, placement = MemoryAnalysis(function), Placement(function)
    for write in axes.writes:
        pointers = write.args[0]
        for other in (op for op in axes.ops if op.kind in ops.ACCESSES):
            is_another = other is not write or placement.loops(write)
            if is_another and memory.may_alias(pointers, other.args[0]):
                require(other.args[0] is pointers and axes.ways[other] == axes.ways[write])
                require(not placement.loops(pointers) and _counts_up(function, pointers))


def _counts_up(function: Function, pointers: Value) -> bool:
    """Whether they are one contiguous row, without any guess about a `%` or a clamp."""
    b = Simplifier(function)
    with b.inside(Block()):
        stride = AccessAnalysis(b).affine(pointers, None).stride_along(0)
    return len(pointers.shape) == 1 and stride is not None and constant(stride) == 1
