"""Finds the axes along which loops may stop at a `cpu.extent`.

A write whose mask requires `lane < extent` along an axis needs no later lane there. Nor do the
tiles that it is computed from, along the axes that run into that one, unless another use does.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

from tilery_compiler.analysis.linear import Index, Linear, LinearAnalysis, Part, conjuncts
from tilery_compiler.analysis.ranges import RangeAnalysis
from tilery_compiler.ir import ops
from tilery_compiler.ir.axes import operand_axes, trace_back
from tilery_compiler.ir.core import Function, Operation, Origins, Value
from tilery_compiler.ir.rewrite import inputs, use_counts
from tilery_compiler.ir.rules import in_step
from tilery_compiler.targets.cpu.ops import EXTENT, IN_STEP, INTERIOR, INTERVAL, PRODUCT

#: Axes, each with the result of a `cpu.extent` from which on its lanes are not needed.
Cuts: TypeAlias = frozenset[tuple[int, Value]]
_WHOLE: Cuts = frozenset()


class ExtentAnalysis:
    def __init__(self, function: Function) -> None:
        self._ops = list(function.body.walk())
        self._extents = [op for op in self._ops if op.kind is EXTENT]
        self._cuts: dict[Operation | Value, Cuts] = {}
        self._work: list[tuple[Value, Cuts]] = []
        if self._extents:
            self._linear = LinearAnalysis(RangeAnalysis(function), splits_scalars=True)
            self._start(function)
            self._spread()

    def __call__(self, subject: Operation | Value) -> Cuts:
        """Of a tile, or of the lanes that an op takes from its first operand."""
        return self._cuts.get(subject, _WHOLE)

    def _start(self, function: Function) -> None:
        uses = use_counts(function)
        for op in (op for op in self._ops if op.kind not in ops.CONTROL_FLOW):
            if op.kind in ops.WRITERS:
                self._need_operands(op, frozenset(self._masked(op)))
            elif not any(result.shape and uses[result] for result in op.results):
                self._need_operands(op, _WHOLE)

    def _spread(self) -> None:
        joins = {v: (op, *join) for op in self._ops for join in ops.joins(op) for v in join[1]}
        while self._work:
            value, cuts = self._work.pop()
            if not value.shape or (value in self._cuts and self._cuts[value] <= cuts):
                continue
            cuts = self._narrow(value, cuts)
            if value in joins:
                owner, sources, defined = joins[value]
                # An extent within a loop is another one in the next trip.
                outer = frozenset(cut for cut in cuts if cut[1].op not in {*owner.walk()})
                self._work += ((each, outer) for each in (*sources, *defined))
            elif value.op is not None:
                self._need_operands(value.op, cuts)

    def _narrow(self, subject: Operation | Value, cuts: Cuts) -> Cuts:
        self._cuts[subject] = self._cuts.get(subject, cuts) & cuts
        return self._cuts[subject]

    def _need_operands(self, op: Operation, cuts: Cuts) -> None:
        if op.kind in ops.WRITERS:
            cuts = self._narrow(op, cuts)
        origins = [(found, extent) for axis, extent in cuts if (found := _origins(op, axis))]
        for place, arg in enumerate(op.args):
            pairs = ((axes[place], extent) for axes, extent in origins if place < len(axes))
            own = frozenset(
                (a, extent) for a, extent in pairs if a is not None and arg.shape[a] > 1
            )
            self._work.append((arg, own if place else self._narrow(op, own)))
        self._work += ((value, _WHOLE) for value in inputs(op)[len(op.args) :])

    def _masked(self, write: Operation) -> Iterator[tuple[int, Value]]:
        mask, _ = trace_back(write["mask"], INTERIOR, INTERVAL)
        excesses = [*map(self._linear.excess, conjuncts(mask))]
        for extent in self._extents:
            for axis, size in enumerate(mask.shape):
                beyond = Linear.of(Index(axis, size)).plus(Linear.of(Part(extent.result)), -1)
                if size == extent.attrs["size"] > 1 and beyond.shifted(1) in excesses:
                    yield axis, extent.result


def _origins(op: Operation, axis: int) -> Origins | None:
    if op.kind is not PRODUCT:
        return in_step(op)[axis] if op.kind in IN_STEP else operand_axes(op, axis)
    # It stops early along its columns only.
    along = axis - 1 if op.attrs.get("transposed") else axis
    return [None, along, axis] if axis == len(op.result.shape) - 1 else None
