"""Finds loads that run a few elements beside each other, as a stencil's do."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from tilery_compiler.analysis.linear import Linear, LinearAnalysis
from tilery_compiler.analysis.simplify import made_by
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Block, Op
from tilery_compiler.targets.cpu.layout import CACHE_LINE
from tilery_compiler.targets.cpu.ops import CONTIGUOUS

#: With fewer loads, shuffles save nothing.
_FEWEST_TAPS = 4


class Window(NamedTuple):
    """Two loads between which another lies, and the distances from the first in elements."""

    first: Op
    last: Op
    span: int
    offset: int


def _alike(block: Block) -> Iterator[dict[Op, Linear]]:
    """Groups of contiguous loads of a block whose starts differ by constants, if none wraps."""
    linear, groups = (
        LinearAnalysis(splits_scalars=True),
        defaultdict[Hashable, dict[Op, Linear]](dict),
    )
    for op in block.ops:
        for region in op.regions:
            yield from _alike(region)
        if op.kind is ops.LOAD and (hint := made_by(op["pointers"], CONTIGUOUS)):
            start = linear(hint["starts"])
            groups[frozenset(start.terms.items())][op] = start
    yield from groups.values()


def followers(block: Block) -> set[Op]:
    """The loads that touch the same lines as an earlier one, and so need no prefetching."""
    found = set()
    for group in _alike(block):
        earlier: list[int] = []
        for op, start in group.items():
            if any(abs(start.constant - other) < CACHE_LINE for other in earlier):
                found.add(op)
            else:
                earlier.append(start.constant)
    return found


def windows(block: Block) -> dict[Op, Window]:
    """A whole line's worth of lanes at an odd address takes as long to load as three shuffles."""
    found = {}
    for group in _alike(block):
        like = next(iter(group)).result.type
        size, at = like.element.size, {op: start.constant for op, start in group.items()}
        exact = (op for op, x in group.items() if not (x.conditions or op.attrs.get("volatile")))
        rest = [op for op in exact if op.result.type == like and size >= 4 and at[op] % size == 0]
        while rest:
            low = min(at[op] for op in rest)
            run = sorted((op for op in rest if at[op] - low <= CACHE_LINE), key=at.__getitem__)
            rest = [op for op in rest if op not in run]
            span = (at[run[-1]] - low) // size
            for op in run if len({at[op] for op in run}) >= _FEWEST_TAPS else ():
                found[op] = Window(run[0], run[-1], span, (at[op] - low) // size)
    return found
