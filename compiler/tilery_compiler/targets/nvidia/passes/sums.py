"""Finds sums of products, whose first steps can be multiply-adds within a thread."""

from __future__ import annotations

from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Function
from tilery_compiler.ir.rewrite import use_counts
from tilery_compiler.ir.types import F32, F64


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
