"""Gives products of small integers their narrowest operands, for the machine's dot instructions.

The code generator packs those operands itself, so the casts and the transposition go too.
"""

from __future__ import annotations

from tilery_compiler.analysis.simplify import Simplifier, made_by
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Function, Operation, Value
from tilery_compiler.ir.rewrite import rewrite
from tilery_compiler.ir.types import I32, DType, Type
from tilery_compiler.targets.cpu.dot_instructions import LEAST_DEPTH, NARROW_TYPES, choose
from tilery_compiler.targets.cpu.machine import Machine
from tilery_compiler.targets.cpu.ops import PRODUCT


def narrow_integer_products(function: Function, machine: Machine) -> None:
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
    if op.result.element is not I32 or depth < LEAST_DEPTH or columns == 1:
        return None
    left, right = (_narrowest(tile, b) for tile in op.args[:2])
    if left and right and choose(machine, Type(left, op["a"].shape), right):
        return left, right
    return None


def _narrowest(tile: Value, b: Simplifier) -> DType | None:
    low, high, _ = b.facts(tile)
    fitting = [dtype for dtype in NARROW_TYPES if dtype.limits[0] <= low <= high <= dtype.limits[1]]
    return next(iter(fitting), None)


def _before_widening(tile: Value) -> Value:
    """The same numbers, before any cast that changes none of them."""
    while (cast := made_by(tile, ops.CAST)) and (source := cast.args[0]).dtype.is_integer:
        (low, high), (least, greatest) = source.dtype.limits, tile.dtype.limits
        if low < least or high > greatest:
            break
        tile = source
    return tile
