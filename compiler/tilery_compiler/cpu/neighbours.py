"""Finds loads that run a few elements beside an earlier one, as a stencil's do."""

from __future__ import annotations

from collections import Counter

from tilery_compiler.analysis.simplify import made_by
from tilery_compiler.cpu.layout import CACHE_LINE
from tilery_compiler.cpu.ops import CONTIGUOUS
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.core import Block, Op, Value

_DEPTH = 12


def followers(block: Block) -> set[Op]:
    """The loads that touch the same lines as an earlier one, and so need no prefetching.

    This overlooks wrapping, since a wrong guess costs only time.
    """
    found, distances = set(), dict[frozenset[tuple[Value | None, int]], list[int]]()
    for op in block.ops:
        for region in op.regions:
            found |= followers(region)
        if op.kind is ops.LOAD and (hint := made_by(op.args[0], CONTIGUOUS)):
            terms = Counter[Value | None]()
            _add_terms(hint["starts"], 1, terms, _DEPTH)
            distance = terms.pop(None, 0) * op.result.element.size
            earlier = distances.setdefault(frozenset(terms.items()), [])
            if any(abs(distance - other) < CACHE_LINE for other in earlier):
                found.add(op)
            else:
                earlier.append(distance)
    return found


def _add_terms(value: Value, sign: int, terms: Counter[Value | None], depth: int) -> None:
    """Writes `value` as a sum. None stands for the number 1."""
    op = made_by(value, ops.ADD, ops.SUB, ops.OFFSET, ops.CAST, ops.BROADCAST) if depth else None
    if isinstance(number := constant(value), int):
        terms[None] += sign * number
    elif op is None:
        terms[value] += sign
    else:
        for place, arg in enumerate(op.args):
            _add_terms(arg, -sign if op.kind is ops.SUB and place else sign, terms, depth - 1)
