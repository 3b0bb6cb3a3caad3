"""Turns the hints of a kernel's author into what they were written for: wide accesses.

A load or a store that only hints show to be aligned gets `widths`, the lanes that may move together
along each axis. The hints then go, so they hide nothing from other passes, and a false one cannot
change a result on a target that does not read `widths`.
"""

from __future__ import annotations

import math

from tilery_compiler.analysis.alignment import AlignmentAnalysis, Group
from tilery_compiler.analysis.ranges import IntegerFacts, RangeAnalysis
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Function, Operation, Value
from tilery_compiler.ir.rewrite import builder_position, rewrite
from tilery_compiler.ir.types import Pointer

#: The widest access that any target aligns.
_MOST_BYTES = 16


def has_hints(function: Function) -> bool:
    return any(op.kind is ops.HINT for op in function.body.walk())


def apply_hints(function: Function) -> None:
    accesses = [op for op in function.body.walk() if op.kind in (ops.LOAD, ops.STORE)]
    trusting = _TrustingRanges(function).alignment
    claimed = {op: _widths(trusting, op) for op in accesses}
    b = Builder(*builder_position(function))
    rewrite(function, b, lambda op: op.args if op.kind is ops.HINT else None)
    proving = AlignmentAnalysis(RangeAnalysis(function))
    for op, widths in claimed.items():
        if any(x > y for x, y in zip(widths, _widths(proving, op), strict=True)):
            op.attrs["widths"] = widths


def _widths(alignment: AlignmentAnalysis, access: Operation) -> tuple[int, ...]:
    pointers, mask = access.args[:2]
    axes = range(len(pointers.shape))
    return tuple(alignment.width(pointers, mask, axis, _MOST_BYTES) for axis in axes)


def _unit(value: Value) -> int:
    """The step between neighbours that are contiguous."""
    return value.pointee.size if isinstance(value.element, Pointer) else 1


class _TrustingRanges(RangeAnalysis):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.alignment = _TrustingAlignment(self)

    def _derive(self, value: Value) -> IntegerFacts | None:
        if value.op is None or value.op.kind is not ops.HINT:
            return super()._derive(value)
        facts = self(value.op.args[0])
        # `multiple` speaks of the first lane of each run, so of every lane only if there are none.
        for axis, size in enumerate(value.shape):
            pair = self.alignment.group(value, axis, 2) if size % 2 == 0 else None
            if size > 1 and (size % 2 or (pair and pair.step)):
                return facts
        return facts._replace(multiple=math.lcm(facts.multiple, min(value.op.attrs["multiple"])))


class _TrustingAlignment(AlignmentAnalysis):
    def _derive(self, op: Operation, value: Value, axis: int, width: int) -> Group | None:
        if op.kind is not ops.HINT:
            return super()._derive(op, value, axis, width)
        multiple, contiguous, constant = (op.attrs[claim][axis] for claim in ops.CLAIMS)
        unit, group = _unit(value), self.group(op.args[0], axis, width)
        if group is None and (contiguous % width == 0 or constant % width == 0):
            group = Group(unit, unit) if contiguous % width == 0 else self._uniform(op["x"])
        if group is None or group.step not in (0, unit):
            return group
        return Group(
            group.step, max(group.multiple, math.gcd(multiple & -multiple, group.step * width))
        )
