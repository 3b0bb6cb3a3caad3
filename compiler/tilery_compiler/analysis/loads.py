"""Follows a tile back to the load from which its lanes come."""

from __future__ import annotations

from typing import NamedTuple

from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.core import Operation, Value


class Loaded(NamedTuple):
    load: Operation
    #: The elementwise ops and permutations between the tile and the load, last first.
    path: list[Operation]
    #: For each axis of the tile, that of the load.
    axes: list[int]

    @property
    def is_only_moved(self) -> bool:
        """Whether no op on the way does more than to cast or to permute."""
        return all(op.kind in (ops.CAST, ops.PERMUTE) for op in self.path)

    @property
    def is_zero_where_masked(self) -> bool:
        return self.is_only_moved and constant(self.load["other"]) == 0


def load_behind(tile: Value) -> Loaded | None:
    """Of an op's operands it follows the first, or what a `select` gives where it holds."""
    path, axes = [], list(range(len(tile.shape)))
    while (op := tile.op) is not None and (op.kind.elementwise or op.kind is ops.PERMUTE):
        if op.kind is ops.PERMUTE:
            axes = [op.attrs["order"][axis] for axis in axes]
        path.append(op)
        tile = op.args[op.kind is ops.SELECT]
    return Loaded(op, path, axes) if op and op.kind is ops.LOAD else None
