"""How the axes of a rearranged tile relate to those of its operand."""

from __future__ import annotations

from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Op
from tilery_compiler.ir.types import Shape


def long_axes(shape: Shape) -> list[int]:
    """The axes with more than one lane."""
    return [axis for axis, size in enumerate(shape) if size > 1]


def axis_origins(op: Op) -> list[int | None] | None:
    """For each axis of the result, the operand's axis that runs along it, if any.

    None unless `op` only stretches, reorders, adds or drops whole axes.
    """
    if op.kind not in (ops.BROADCAST, ops.PERMUTE, ops.RESHAPE):
        return None
    old, new = op.args[0].shape, op.result.shape
    if op.kind is ops.PERMUTE:
        return [axis if old[axis] > 1 else None for axis in op.attrs["order"]]
    if op.kind is ops.BROADCAST:
        return [axis if old and old[axis] > 1 else None for axis in range(len(new))]
    if [old[axis] for axis in long_axes(old)] != [new[axis] for axis in long_axes(new)]:
        return None
    remaining = iter(long_axes(old))
    return [next(remaining) if size > 1 else None for size in new]
