"""Counts lanes into bins, where a kernel compares each lane with each bin and sums the matches.

That is what `histogram` is made of, a few bins at a time, and how kernels count tokens by expert.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from tilery_compiler.analysis.linear import Index, Linear, LinearAnalysis
from tilery_compiler.analysis.simplify import Simplifier, made_by, unbroadcast
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Block, Function, Operation, Value
from tilery_compiler.ir.rewrite import rewrite
from tilery_compiler.ir.types import BOOL, I32, I64
from tilery_compiler.targets.cpu.ops import HISTOGRAM

#: Comparing whole vectors with fewer bins is quicker than counting lane by lane.
_LEAST_BINS = 12
_MOST_BINS = 2**20
#: Bins start at 0, and all are cleared, so at least one in this many must be asked for.
_SPARSEST = 16


class _Counted(NamedTuple):
    """What is counted. Both are tiles with one long axis, or scalars."""

    values: Value
    mask: Value | None


def count_into_bins(function: Function) -> None:
    b, replaced = Simplifier(function), dict[Value, Value]()
    linear = LinearAnalysis(b.facts)
    found = {op: match for op in function.body.walk() if (match := _match(op, linear))}
    bins, asked = Counter[_Counted](), Counter[_Counted]()
    for lanes, labels in found.values():
        bins[lanes] = max(bins[lanes], labels.stop)
        asked[lanes] += len(labels)
    histograms: dict[tuple[Block, _Counted], Value] = {}

    def histogram(lanes: _Counted) -> Value:
        values = b.cast(replaced.get(lanes.values, lanes.values), I64)
        if lanes.mask:
            values = b.apply(ops.SELECT, replaced.get(lanes.mask, lanes.mask), values, -1)
        return b.emit(HISTOGRAM, b.reshape(values, (values.type.count,)), size=bins[lanes])

    def pays(lanes: _Counted) -> bool:
        most = min(asked[lanes] * _SPARSEST, _MOST_BINS)
        return asked[lanes] >= _LEAST_BINS and bins[lanes] <= most

    def visit(op: Operation) -> list[Value] | None:
        if op not in found or not pays(found[op][0]):
            return None
        lanes, labels = found[op]
        if (b.block, lanes) not in histograms:
            histograms[b.block, lanes] = histogram(lanes)
        part = {"start": labels.start, "step": 1, "size": len(labels)}
        return [
            b.cast(b.emit(ops.SLICE, histograms[b.block, lanes], axis=0, **part), op.result.dtype)
        ]

    if found:
        rewrite(function, b, visit, replaced)


def _match(op: Operation, linear: LinearAnalysis) -> tuple[_Counted, range] | None:
    """For `sum(int(values == labels & mask))` along the axis of the values."""
    if op.kind is not ops.REDUCE or ops.combining_op(op) is not ops.ADD:
        return None
    (terms,), axis = op.args, op.attrs["axis"]
    cast = made_by(terms, ops.CAST)
    if not (cast and cast.args[0].element is BOOL and terms.dtype in (I32, I64)):
        return None
    if len(terms.shape) != 2 or terms.shape[axis] == 1:
        return None
    line = tuple(size if other == axis else 1 for other, size in enumerate(terms.shape))
    both = made_by(cast.args[0], ops.AND)
    for matches, mask in (both.args, both.args[::-1]) if both else [(cast.args[0], None)]:
        test, mask = made_by(matches, ops.EQ), mask and unbroadcast(mask)
        if test is None or (mask and mask.shape not in ((), line)):
            continue
        for values, labels in (map(unbroadcast, args) for args in (test.args, test.args[::-1])):
            counted = _labels(labels, linear) if labels.shape != line else None
            if counted and values.shape == line and len(counted) == op.result.type.count:
                return _Counted(values, mask), counted
    return None


def _labels(labels: Value, linear: LinearAnalysis) -> range | None:
    """The numbers in a tile that counts up from a constant that is not negative."""
    form, count = linear(labels), labels.type.count
    lanes = [Linear.of(Index(axis, count)).terms for axis in range(len(labels.shape))]
    if labels.element not in (I32, I64) or form.conditions or form.terms not in lanes:
        return None
    return range(form.constant, form.constant + count) if form.constant >= 0 else None
