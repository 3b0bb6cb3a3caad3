"""Finds loads that run a few elements beside an earlier one, as a stencil's do."""

from __future__ import annotations

from tilery_compiler.analysis.linear import LinearAnalysis, Term
from tilery_compiler.analysis.simplify import made_by
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Block, Op
from tilery_compiler.targets.cpu.layout import CACHE_LINE
from tilery_compiler.targets.cpu.ops import CONTIGUOUS


def followers(block: Block) -> set[Op]:
    """The loads that touch the same lines as an earlier one, and so need no prefetching.

    This overlooks wrapping, since a wrong guess costs only time.
    """
    found, linear = set(), LinearAnalysis(splits_scalars=True)
    distances: dict[frozenset[tuple[Term, int]], list[int]] = {}
    for op in block.ops:
        for region in op.regions:
            found |= followers(region)
        if op.kind is ops.LOAD and (hint := made_by(op["pointers"], CONTIGUOUS)):
            start = linear(hint["starts"])
            earlier = distances.setdefault(frozenset(start.terms.items()), [])
            if any(abs(start.constant - other) < CACHE_LINE for other in earlier):
                found.add(op)
            else:
                earlier.append(start.constant)
    return found
