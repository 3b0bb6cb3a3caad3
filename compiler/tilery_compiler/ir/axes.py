"""Follows the axes of a tile back to its operands, by the rules in the ops' records."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from tilery_compiler.ir import ops
from tilery_compiler.ir.core import OpDef, Operation, Origins, Value

_MOST_STEPS = 48


def operand_axes(op: Operation, axis: int | None) -> Origins | None:
    """The `Origins` of an axis, if its lanes stay apart. Along no axis, all is needed whole."""
    if axis is None:
        return [None] * len(op.args)
    return op.kind.axes(op)[axis] if op.kind.axes else None


def axis_origins(op: Operation) -> list[int | None] | None:
    """For each axis of the result, the operand's axis that runs along it, if any.

    None unless `op` only stretches, reorders, adds or drops whole axes.
    """
    if op.kind not in (ops.BROADCAST, ops.PERMUTE, ops.RESHAPE) or op.kind.axes is None:
        return None
    axes = op.kind.axes(op)
    return None if None in axes else [origins[0] for origins in axes if origins]


def trace_back(tile: Value, *kinds: OpDef) -> tuple[Value, list[Operation]]:
    """Where a tile's lanes come from, and the ops of these kinds on the way, last first."""
    path = []
    while (op := tile.op) is not None and op.kind in kinds:
        path.append(op)
        tile = op.args[0]
    return tile, path


def computed_along(tile: Value, axis: int) -> Iterator[Operation]:
    """The nearest elementwise ops that go into a tile, and whose lanes differ along `axis`."""
    found = [(tile, axis)]
    for value, along in islice(found, _MOST_STEPS):
        if (op := value.op) and (op.kind.elementwise or axis_origins(op)):
            if op.kind.elementwise:
                yield op
            for arg, origin in zip(op.args, operand_axes(op, along) or (), strict=False):
                if origin is not None and arg.shape[origin] > 1 and (arg, origin) not in found:
                    found.append((arg, origin))
