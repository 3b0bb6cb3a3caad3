"""Keeps padding that nobody named out of results.

A lane is *absent* if a read without `else` went into it, and all reads that did were outside their
arrays or masked off. Only the reads that vary in the direction in question count: along the axis
that is reduced, from trip to trip, or from program to program. Arithmetic and stores see 0 there.

Nothing is refused. `presence` finds the absent lanes. `combinations`, `accumulators` and `accesses`
mask them, unless `harmless` proves that they change nothing.
"""

from __future__ import annotations

from tilery.frontend.padding import accesses, accumulators, combinations
from tilery.frontend.padding.masker import Masker
from tilery.language.context import PaddingNotes
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Function, Operation


def mask_padding(function: Function, notes: PaddingNotes) -> None:
    if not notes.unnamed:
        return
    masker, sorts = Masker(function, notes), {sort.entry: sort for sort in notes.sorts}
    # Indices come first, since their masks tell which lanes later reads have.
    for op in masker.graph.ops:
        if op.kind in (*ops.READERS, *ops.WRITERS):
            accesses.mask_indices(masker, op)
    accumulations, writes = accumulators.accumulations(masker), accesses.Writes(masker)
    for op in _inner_first(function.body.ops):
        updates = accumulations[op]
        if op in sorts:
            combinations.mask_sort(masker, sorts[op])
        elif op.kind is ops.DOT:
            combinations.mask_product(masker, op)
        elif op.kind in ops.WRITERS:
            writes.mask(op)
        elif op.kind in (ops.REDUCE, ops.SCAN) and op not in notes.internal:
            combinations.mask_combination(masker, op)
        elif op.kind.commutative:
            combinations.mask_tree(masker, op)
        for old, new, trip in updates:
            accumulators.mask_accumulation(masker, old, new, trip)


def _inner_first(block: list[Operation]) -> list[Operation]:
    inner = ([*_inner_first([x for each in op.regions for x in each.ops]), op] for op in block)
    return [op for group in inner for op in group]
