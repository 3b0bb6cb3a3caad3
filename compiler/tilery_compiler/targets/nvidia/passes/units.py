"""Chooses the unit that does each `dot`, among those that products.py describes."""

from __future__ import annotations

import math

from tilery_compiler.analysis.loads import load_behind
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Function, Operation, Value
from tilery_compiler.targets.nvidia import swizzle
from tilery_compiler.targets.nvidia.chip import Chip
from tilery_compiler.targets.nvidia.products import MMA_COLUMNS, fits_tensor_cores

#: A warpgroup takes this many rows at once, and is given no fewer columns unless it has them all.
_GROUP_SIDE = 64
_GROUP_WARPS = 4


def choose_units(function: Function, chip: Chip, warps: int) -> None:
    """Gives each dot its `unit`, and as `paired` the 8-bit operands that `ldmatrix` transposes."""
    for op in function.body.walk():
        if op.kind is ops.DOT:
            _choose_unit(op, chip, warps)


def _choose_unit(op: Operation, chip: Chip, warps: int) -> None:
    if not fits_tensor_cores(op):
        op.attrs["unit"] = "fma"
        return
    shape, size = op.result.shape, op.args[0].dtype.size
    across = [s for s in (0, 1) if _contiguous_axis(op.args[s]) == len(shape) - 2 + s]
    parts = math.prod(shape[:-1]) // _GROUP_SIDE * max(1, shape[-1] // _GROUP_SIDE)
    fills_groups = shape[-2] >= _GROUP_SIDE and shape[-1] >= MMA_COLUMNS
    fills_groups = fills_groups and parts >= warps // _GROUP_WARPS > 0
    # Warpgroups transpose only 16-bit elements.
    if chip.has_warpgroups and fills_groups and (size == 2 or not across):
        op.attrs["unit"] = "wgmma"
        return
    op.attrs["unit"] = "mma"
    if size == 1:
        op.attrs["paired"] = tuple(s for s in across if shape[s - 2] >= swizzle.VECTOR_BYTES)


def _contiguous_axis(tile: Value) -> int | None:
    """That of the load from which a tile comes."""
    found = load_behind(tile)
    if found is None or "axis" not in found.load.attrs:
        return None
    return found.axes.index(found.load.attrs["axis"])
