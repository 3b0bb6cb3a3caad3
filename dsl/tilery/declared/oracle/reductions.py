"""Reductions, a block at a time, and scans, which are kept whole."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tilery.declared import graph as g
from tilery.declared.oracle.combining import Combining, State, combining_of
from tilery.declared.oracle.scopes import LookupTable, NodeScope, Pairs, PairScope
from tilery_compiler.ir.types import I64, Array


def reduced(scope: NodeScope, node: g.Reduce) -> Array:
    if node.kind in ("argmax", "argmin"):
        return _first_extreme(scope, node)
    combining = combining_of(scope, node)
    return combining.result(_total(scope, combining, node.ranges, node.axes))


def _total(
    scope: NodeScope, combining: Combining, ranges: Sequence[g.Range], axes: g.Axes
) -> State:
    """`axes` are those that are bound already, and that the terms may use."""
    if not ranges:
        return combining.term(scope)
    pairs = Pairs(scope, ranges[0])
    shape = (pairs.offsets.size,) + (1,) * len(scope.shape)
    totals = [np.full(shape, x) for x in combining.empty]
    for block in pairs.blocks(axes):
        terms = _rows(block, _total(block, combining, ranges[1:], axes | {pairs.axis}))
        firsts = np.flatnonzero(np.diff(block.parents, prepend=-1))
        met = block.parents[firsts] if pairs.ragged else slice(None)
        later = combining.totals(terms, block.parents, firsts)
        for item, rows in enumerate(combining.combined([x[met] for x in totals], later)):
            if totals[item].shape[1:] != rows.shape[1:]:
                totals[item] = np.broadcast_to(totals[item], (shape[0], *rows.shape[1:])).copy()
            totals[item][met] = rows
    return [pairs.by_parent(x) for x in totals]


def _rows(block: PairScope, state: State) -> State:
    """With a row for each pair, even if all are the same."""
    return list(np.broadcast_arrays(block.value(block.pairs.axis), *state)[1:])


def _first_extreme(scope: NodeScope, node: g.Reduce) -> Array:
    (operand,), ranges, guard = node.operands, node.ranges, node.guard
    extreme = g.Reduce("max" if node.kind == "argmax" else "min", (operand,), ranges, guard)
    is_extreme = g.all_of([guard, g.apply("==", operand, extreme)])
    found, first = (
        scope.value(g.Reduce("min", node.binds, ranges, each)) for each in (is_extreme, guard)
    )
    none = I64.limits[1]
    return np.where(found != none, found, np.where(first != none, first, -1))


def scanned(scope: NodeScope, node: g.Scan) -> Array:
    unindexed = g.replace_part(node, index=g.ZERO)
    home = scope.home(unindexed.axes)
    return home.kept(unindexed, lambda: _prefixes(home, node)).at(scope, [node.index])


def _prefixes(scope: NodeScope, node: g.Scan) -> LookupTable:
    pairs, combining = Pairs(scope, node.range), combining_of(scope, node)
    if not pairs.count:
        return LookupTable(scope, [], np.zeros((), node.dtype.numpy))
    block, order = (
        PairScope(pairs, 0, pairs.count),
        slice(None, None, -1 if node.is_reversed else 1),
    )
    terms = [x[order] for x in _rows(block, combining.term(block))]
    prefixes = combining.prefixes(terms, block.parents[order])
    return LookupTable(scope, [(0, pairs.offsets)], combining.result(prefixes)[order])
