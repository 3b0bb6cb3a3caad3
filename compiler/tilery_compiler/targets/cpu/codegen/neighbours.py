"""Finds accesses that run a few elements beside each other, as a stencil's or a pixel's do."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from tilery_compiler.analysis.linear import Linear, LinearAnalysis, is_uniform
from tilery_compiler.analysis.simplify import made_by
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.core import Block, OpDef, Operation
from tilery_compiler.targets.cpu.layout import CACHE_LINE
from tilery_compiler.targets.cpu.ops import CONTIGUOUS, INTERVAL, LIKELY_STEP, STRIDED, usual

#: With fewer loads, shuffles save nothing.
_FEWEST_TAPS = 4


class Window(NamedTuple):
    """Two loads between which another lies, and the distances from the first in elements."""

    first: Operation
    last: Operation
    span: int
    offset: int


def _alike(block: Block, kind: OpDef, *hints: OpDef) -> Iterator[dict[Operation, Linear]]:
    """Groups of a block's accesses with one step and starts a constant apart, if none wraps."""
    linear = LinearAnalysis(splits_scalars=True)
    groups = defaultdict[Hashable, dict[Operation, Linear]](dict)
    for op in block.ops:
        for region in op.regions:
            yield from _alike(region, kind, *hints)
        if op.kind is kind and (hint := made_by(usual(op["pointers"]), *hints)):
            start = linear(hint["starts"])
            groups[hint.attrs.get("step"), frozenset(start.terms.items())][op] = start
    yield from groups.values()


def followers(block: Block) -> set[Operation]:
    """The loads that touch the same lines as an earlier one, and so need no prefetching."""
    found = set()
    for group in _alike(block, ops.LOAD, CONTIGUOUS, STRIDED):
        earlier: list[int] = []
        for op, start in group.items():
            if any(abs(start.constant - other) < CACHE_LINE for other in earlier):
                found.add(op)
            else:
                earlier.append(start.constant)
    return found


def windows(block: Block) -> dict[Operation, Window]:
    """A whole line's worth of lanes at an odd address takes as long to load as three shuffles."""
    found = {}
    for group in _alike(block, ops.LOAD, CONTIGUOUS):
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


def interleaved(block: Block) -> dict[Operation, tuple[Operation, ...]]:
    """Strided stores that fill each other's gaps. Each has all, by their addresses."""
    found: dict[Operation, tuple[Operation, ...]] = {}
    for group in _alike(block, ops.STORE, STRIDED):
        first, conditions = next((op, start.conditions) for op, start in group.items())
        like = usual(first["pointers"])
        assert like.op is not None
        step, size = like.op.attrs["step"], like.pointee.size
        at = {
            start.constant: op
            for op, start in group.items()
            if op["pointers"].type == like.type and start.conditions == conditions
            if _is_interval(op) and _keeps_to_its_gaps(start, step * size)
        }
        for low in sorted(at) if step > 1 else ():
            if all(low + n * size in at for n in range(step)):
                members = tuple(at.pop(low + n * size) for n in range(step))
                if all(map(_has_its_step, members)) or _were_one_store(members, [*group]):
                    found |= dict.fromkeys(members, members)
    return found


def _is_interval(access: Operation) -> bool:
    """Whether the lanes that it takes are an interval of each row."""
    hint, interval = made_by(access["pointers"], STRIDED), made_by(access["mask"], INTERVAL)
    is_whole = constant(interval["within"] if interval else access["mask"]) is True
    return is_whole and hint is not None


def _keeps_to_its_gaps(start: Linear, period: int) -> bool:
    """Whether rows start whole periods apart, so that one's lanes miss the gaps of all others."""
    return all(n % period == 0 for term, n in start.terms.items() if not is_uniform(term))


def _has_its_step(access: Operation) -> bool:
    hint = made_by(access["pointers"], STRIDED)
    return hint is not None and constant(hint["guard"]) is True


def _were_one_store(members: Sequence[Operation], stores: Sequence[Operation]) -> bool:
    """Before unrolling. Their order is then free, even if another stride makes them overlap."""
    first, count = stores.index(members[0]), len(members)
    are_unrolled = all(op.attrs.get(LIKELY_STEP) == count for op in stores)
    return are_unrolled and first % count == 0 and [*members] == stores[first : first + count]
