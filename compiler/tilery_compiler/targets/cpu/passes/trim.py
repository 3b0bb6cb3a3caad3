"""Tells each `dot` how much of it matters, so that it can skip the rest.

That is the rows and columns that are ever stored, and the depth up to which an operand is not
padding. At the edge of a matrix, or with few rows in all, much of a tile does not matter.
"""

from __future__ import annotations

import math
from functools import partial, reduce

from tilery_compiler.analysis.access import AccessAnalysis
from tilery_compiler.analysis.loads import load_behind
from tilery_compiler.analysis.placement import Placement, Recomputer
from tilery_compiler.analysis.simplify import Simplifier
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Function, Operation, Value
from tilery_compiler.ir.rewrite import rewrite, use_counts
from tilery_compiler.ir.types import I64, Shape, long_axes
from tilery_compiler.targets.cpu.flows import Flows
from tilery_compiler.targets.cpu.ops import PRODUCT
from tilery_compiler.targets.cpu.passes.hints import may_jump
from tilery_compiler.targets.cpu.passes.unwrapping import unwrapped

_ROWS, _COLUMNS = -2, -1


def trim_products(function: Function) -> None:
    trimmer = _Trimmer(function)
    rewrite(function, trimmer.b, trimmer.visit)


class _Trimmer:
    def __init__(self, function: Function) -> None:
        self.b, self._placement = Simplifier(function), Placement(function)
        self._analysis, flows, uses = AccessAnalysis(self.b), Flows(function), use_counts(function)
        self._destinations = {
            op: flows.destinations(op.result, reshaped=True)
            for op in function.body.walk()
            if op.kind is ops.DOT
        }
        #: Loads whose `% N` or clamp would gather the very lanes that their dot does not need.
        self._wrapping: dict[Operation, tuple[Operation, int, int]] = {}
        for dot in self._destinations:
            for operand, side in zip(dot.args, (_ROWS, _COLUMNS), strict=False):
                if (found := load_behind(operand)) and found.is_only_moved:
                    load, axis = found.load, found.axes[side]
                    is_private = all(uses[op.result] == 1 for op in (*found.path, load))
                    if is_private and may_jump(load["pointers"], axis):
                        self._wrapping[load] = dot, side, axis

    def visit(self, op: Operation) -> None:
        b = self.b
        if op in self._wrapping and not op.attrs.get("volatile"):
            dot, side, axis = self._wrapping[op]
            places = b.cast(b.lane_index(op.result.shape, axis), I64)
            needed = self._stored(dot, side, at=op)
            op["pointers"] = unwrapped(b, op["pointers"], axis, needed)
            op["mask"] = b.apply(ops.AND, op["mask"], b.apply(ops.LT, places, needed))
        elif op in self._destinations:
            rows, columns = (self._stored(op, side, at=op) for side in (_ROWS, _COLUMNS))
            op.kind, op.args = PRODUCT, [*op.args, rows, columns, self._depth(op)]

    def _stored(self, dot: Operation, side: int, at: Operation) -> Value:
        (stores, loops), shape = self._destinations[dot], dot.result.shape
        # A mask must be the same now as when the store runs, which may be trips later.
        unknown = {v: None for loop in loops for v in _defined_in(loop)}
        masks = [Recomputer(self.b, self._placement, at, unknown)(s["mask"]) for s in stores]
        known = [mask for mask in masks if mask is not None]
        if not known or len(known) < len(masks):
            return self.b.const(shape[side], I64)
        reaches = (self._reach(mask, shape, len(shape) + side) for mask in known)
        return reduce(partial(self.b.apply, ops.MAX), reaches)

    def _reach(self, mask: Value, shape: Shape, axis: int) -> Value:
        """Along an axis of `shape`. Where the mask has several in its place, the first tells."""
        if mask.shape == shape:
            return self._analysis.reach(mask, axis)
        for own in long_axes(mask.shape):
            rest, left = divmod(shape[axis], mask.shape[own])
            if math.prod(mask.shape[:own]) == math.prod(shape[:axis]) and not left:
                return self.b.apply(ops.MUL, self._analysis.reach(mask, own), rest)
        return self.b.const(shape[axis], I64)

    def _depth(self, dot: Operation) -> Value:
        """Both operands must be zeros from there on, since 0 times an infinity is not 0."""
        reaches = []
        for operand, side in zip(dot.args, (_COLUMNS, _ROWS), strict=False):
            if not (found := load_behind(operand)) or not found.is_zero_where_masked:
                return self.b.const(dot["a"].shape[-1], I64)
            reaches.append(self._analysis.reach(found.load["mask"], found.axes[side]))
        return self.b.apply(ops.MAX, *reaches)


def _defined_in(loop: Operation) -> list[Value]:
    """What may differ from trip to trip, other than by being computed from these."""
    (body,) = loop.regions
    return [*body.params, *(v for op in body.walk() if op.effect for v in op.results)]
