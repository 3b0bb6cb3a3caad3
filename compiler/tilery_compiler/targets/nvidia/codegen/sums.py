"""Sums of products, whose first steps are multiply-adds within a thread."""

from __future__ import annotations

from dataclasses import replace

from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Function, Op
from tilery_compiler.ir.rewrite import use_counts
from tilery_compiler.ir.types import F32, F64
from tilery_compiler.targets.nvidia.codegen.thread import Tile
from tilery_compiler.targets.nvidia.layout import Layout, axis_bits, combinations

#: Chains of 2^this terms. Longer ones would save little, wait for each step, and round worse.
_CHAIN_BITS = 3


def mark_sums_of_products(function: Function) -> None:
    """Gives them `fuses=true`. As in `passes/fuse.py`, a product with another use is left alone."""
    uses = use_counts(function)
    for op in function.body.walk():
        if op.kind is ops.REDUCE and ops.combining_op(op) is ops.ADD:
            (terms,), (addition,) = op.args, op.regions[0].ops
            if terms.op and terms.op.kind is ops.MUL and terms.element in (F32, F64):
                is_exact = terms.op.attrs.get("exact") or addition.attrs.get("exact")
                if uses[terms] == 1 and not is_exact:
                    op.attrs["fuses"] = True


def chained(op: Op, layout: Layout, x: Tile, y: Tile) -> tuple[Layout, Tile]:
    """Partial sums of `x * y`, and their layout, which lacks the registers that went into them."""
    along = axis_bits(layout.shape, op.attrs["axis"])
    bits = [bit for bit in layout.register if bit in along][:_CHAIN_BITS]
    rest = replace(layout, register=tuple(bit for bit in layout.register if bit not in bits))
    sums = {first: x[first] * y[first] for first in rest.places}
    for step in combinations(bits)[1:]:
        for first, total in sums.items():
            sums[first] = total.emitter.multiply_add(x[first | step], y[first | step], total)
    return rest, sums
