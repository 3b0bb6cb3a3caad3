"""Tells each `dot` how many of its rows and columns are ever stored, so that it can skip the rest.

At the edge of a matrix, or with few rows in all, that is much of a tile.
"""

from __future__ import annotations

from functools import partial, reduce

from tilery_compiler.analysis.access import AccessAnalysis
from tilery_compiler.analysis.placement import Placement, Recomputer
from tilery_compiler.analysis.simplify import Simplifier
from tilery_compiler.cpu.flows import Flows
from tilery_compiler.cpu.ops import PRODUCT
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Function, Op, Value
from tilery_compiler.ir.rewrite import rewrite
from tilery_compiler.ir.types import I64


def trim_products(function: Function) -> None:
    b, placement, flows = Simplifier(function), Placement(function), Flows(function)
    analysis = AccessAnalysis(b)
    fates = {op: flows.fate(op.result) for op in function.body.walk() if op.kind is ops.DOT}

    def visit(op: Op) -> None:
        if op not in fates:
            return
        stores, loops = fates[op]
        # A mask must be the same now as when the store runs, which may be trips later.
        unknown = {v: None for loop in loops for v in _defined_in(loop)}
        masks = [Recomputer(b, placement, op, unknown)(store.args[1]) for store in stores]
        known, shape = [mask for mask in masks if mask is not None], op.result.shape
        for axis in (len(shape) - 2, len(shape) - 1):
            if known and len(known) == len(masks):
                reaches = (analysis.reach(mask, axis) for mask in known)
                op.args.append(reduce(partial(b.apply, ops.MAX), reaches))
            else:
                op.args.append(b.const(shape[axis], I64))
        op.kind, op.attrs = PRODUCT, {**op.attrs, "widths": ()}

    rewrite(function, b, visit)


def _defined_in(loop: Op) -> list[Value]:
    """What may differ from trip to trip, other than by being computed from these."""
    (body,) = loop.regions
    return [*body.params, *(v for op in body.walk() if op.effect for v in op.results)]
