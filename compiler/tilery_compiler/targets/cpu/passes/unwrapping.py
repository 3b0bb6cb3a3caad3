"""Makes rows contiguous that wrap, or are clamped, only in lanes that are masked off.

In the last tile of a matrix, `cols % N` jumps back where the columns end, and every step of every
row would have to test for the jump. One test for the tile shows that the first `count` lanes just
count up, and then the others may as well go on counting.
"""

from __future__ import annotations

from tilery_compiler.analysis.access import AccessAnalysis
from tilery_compiler.analysis.simplify import Simplifier
from tilery_compiler.ir import ops
from tilery_compiler.ir.axes import axis_origins
from tilery_compiler.ir.core import Value
from tilery_compiler.ir.types import BOOL, I64, long_axes
from tilery_compiler.targets.cpu.passes.hints import JUMPING, counts_up, may_jump


def unwrapped(b: Simplifier, pointers: Value, axis: int, count: Value) -> Value:
    """Equal to `pointers` in the first `count` lanes along `axis`."""
    analysis, done = AccessAnalysis(b), dict[tuple[Value, int], Value]()
    if not counts_up(analysis, pointers, axis):
        return pointers

    def rebuilt(value: Value, along: int) -> Value:
        if (value, along) in done or (op := value.op) is None or not may_jump(value, along):
            return done.get((value, along), value)
        if op.kind in JUMPING:
            new = _counting_on(b, analysis, value, along, count)
        else:
            origins = axis_origins(op)
            inner = along if origins is None else origins[along]
            assert inner is not None
            new = b.emit(op.kind, *(rebuilt(arg, inner) for arg in op.args), **op.attrs)
        return done.setdefault((value, along), new)

    return rebuilt(pointers, axis)


def _counting_on(
    b: Simplifier, analysis: AccessAnalysis, index: Value, axis: int, count: Value
) -> Value:
    if index.element.kind not in ("signed", "unsigned") or long_axes(index.shape) != [axis]:
        return index
    form = analysis.affine(index, axis)
    if (stride := form.stride_along(axis)) is None:
        return index
    places = b.lane_index(index.shape, axis)
    line = b.apply(ops.ADD, form.base, b.apply(ops.MUL, b.cast(places, index.dtype), stride))
    is_idle = b.apply(ops.LE, count, b.cast(places, I64))
    suits = b.apply(ops.OR, is_idle, b.apply(ops.EQ, index, line))
    lanes = b.reshape(suits, (index.shape[axis],))
    (all_suit,) = b.op(ops.REDUCE, [lanes], regions=[b.combiner(ops.AND, BOOL)], axis=0)
    return b.apply(ops.SELECT, all_suit, line, index)
