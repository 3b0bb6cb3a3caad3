"""Gives products their narrowest operands, for the machine's dot instructions.

The code generator packs those operands itself, so the casts and the transposition go too.
"""

from __future__ import annotations

from tilery_compiler.analysis.simplify import Simplifier, made_by
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Function, Operation, Value
from tilery_compiler.ir.rewrite import rewrite
from tilery_compiler.ir.types import BF16, F32, I32, DType, Type
from tilery_compiler.targets.cpu.dot_instructions import LEAST_DEPTH, NARROW_INTEGERS, choose
from tilery_compiler.targets.cpu.machine import Machine
from tilery_compiler.targets.cpu.ops import PRODUCT

#: With fewer rows or columns, widening floats costs less than packing them.
_LEAST_SIDE = 16


def narrow_operands(function: Function, machine: Machine) -> None:
    b = Simplifier(function)

    def visit(op: Operation) -> None:
        if op.kind is PRODUCT and (types := narrow_types(op, b, machine)):
            left, right = map(_before_widening, op.args[:2])
            *batch, rows, columns = range(len(right.shape))
            turn = made_by(right, ops.PERMUTE)
            if turn and turn.attrs["order"] == (*batch, columns, rows):
                right, op.attrs["transposed"] = _before_widening(turn.args[0]), True
            op.args[:2] = b.cast(left, types[0]), b.cast(right, types[1])

    rewrite(function, b, visit)


def narrow_types(op: Operation, b: Simplifier, machine: Machine) -> tuple[DType, DType] | None:
    """The types that hold a product's operands, if the machine has an instruction for them."""
    depth, columns = op["b"].shape[-2:]
    if op.result.element not in (I32, F32) or depth < LEAST_DEPTH or columns == 1:
        return None
    # Whatever filled half a word could be a NaN.
    if op.result.element is F32 and (depth % 2 or min(op.result.shape[-2:]) < _LEAST_SIDE):
        return None
    left, right = (_narrowest(tile, b) for tile in op.args[:2])
    if left and right and choose(machine, Type(left, op["a"].shape), right):
        return left, right
    return None


def _narrowest(tile: Value, b: Simplifier) -> DType | None:
    if tile.dtype.is_float:
        return BF16 if _before_widening(tile).element is BF16 else None
    low, high, _ = b.facts(tile)
    fitting = [
        dtype for dtype in NARROW_INTEGERS if dtype.limits[0] <= low <= high <= dtype.limits[1]
    ]
    return next(iter(fitting), None)


def _before_widening(tile: Value) -> Value:
    """The same numbers, before any cast that changes none of them."""
    if tile.dtype.is_float:
        cast = made_by(tile, ops.CAST) if tile.element is F32 else None
        return cast["x"] if cast and cast["x"].element is BF16 else tile
    while (cast := made_by(tile, ops.CAST)) and (source := cast.args[0]).dtype.is_integer:
        (low, high), (least, greatest) = source.dtype.limits, tile.dtype.limits
        if low < least or high > greatest:
            break
        tile = source
    return tile
