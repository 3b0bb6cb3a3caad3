"""Tests whether an interval takes in a whole row, without computing its clamped ends.

For `high = min(max(n - start, 0), 64)` that is `n - start >= 64`. In a short step the clamps would
cost more than the vectors do.
"""

from __future__ import annotations

from tilery_compiler.ir import ops
from tilery_compiler.ir.axes import axis_origins
from tilery_compiler.ir.core import Operation, Value
from tilery_compiler.llvm.emitter import Reg
from tilery_compiler.targets.cpu.codegen.lanes import Lanes, Position, operand_place
from tilery_compiler.targets.cpu.ops import INTERVAL

_DEEPEST = 12


def holds_throughout(lanes: Lanes, hint: Operation, row: Position, size: int) -> Reg:
    guard = lanes.get(hint["guard"], row)
    if hint.kind is not INTERVAL:
        return guard
    low = _passes(lanes, hint["low"], row, 0, _DEEPEST, is_upward=False)
    return guard & low & _passes(lanes, hint["high"], row, size, _DEEPEST, is_upward=True)


def _passes(
    lanes: Lanes, value: Value, row: Position, limit: int, depth: int, *, is_upward: bool
) -> Reg:
    """Whether an i64 is at least `limit`, or else at most."""

    def of(arg: Value, at: Position = row) -> Reg:
        return _passes(lanes, arg, at, limit, depth - 1, is_upward=is_upward)

    e, op = lanes.e, value.op
    if op and depth and (not value.shape or lanes.ctx.storage.is_lazy(value)):
        if op.kind in (ops.MIN, ops.MAX):
            x, y = map(of, op.args)
            return x & y if (op.kind is ops.MIN) == is_upward else x | y
        if op.kind is ops.SELECT:
            condition, (yes, no) = lanes.get(op.args[0], row), map(of, op.args[1:])
            return condition & yes if no.number == 0 else e.select(condition, yes, no)
        if axis_origins(op) is not None:
            return of(op.args[0], operand_place(op, row, e.const(0, "i64")))
    number = lanes.get(value, row)
    return number >= limit if is_upward else number <= limit
