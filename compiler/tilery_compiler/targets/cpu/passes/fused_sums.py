"""Marks the sums of products, masked or not, in which a multiply-add can take each term.

A product with another use is left alone, so that every use sees it rounded in the same way.
"""

from __future__ import annotations

from tilery_compiler.analysis.simplify import made_by
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Function
from tilery_compiler.ir.rewrite import use_counts
from tilery_compiler.ir.types import F32, F64
from tilery_compiler.targets.cpu.ops import FUSED


def fuse_sums_of_products(function: Function) -> None:
    uses = use_counts(function)
    for op in function.body.walk():
        if op.kind is ops.REDUCE and ops.combining_op(op) is ops.ADD:
            (terms,) = op.args
            select = made_by(terms, ops.SELECT)
            product = made_by(select.args[1] if select else terms, ops.MUL)
            is_alone = product and uses[terms] == uses[product.result] == 1
            if (
                product
                and is_alone
                and terms.element in (F32, F64)
                and "exact" not in product.attrs
            ):
                op.attrs[FUSED] = True
