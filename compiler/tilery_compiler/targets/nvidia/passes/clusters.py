"""Splits a program among the blocks of a cluster, as `num_ctas` asks.

Each store is cut along one axis, and a block works out only its own *part* of whatever leads to it:
for a product cut into rows, its rows of A and all of B. Blocks pass no lanes to one another. Where
an op needs a whole axis, each block computes all of it.

A program that looks at an atomic's result, reads volatile memory, prints or runs assembly with
effects must not do so once for each block. It is left to the first block alone.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import TypeAlias

from tilery_compiler.ir import ops
from tilery_compiler.ir.axes import operand_axes
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Block, Function, Operation, Origins, Value
from tilery_compiler.ir.rewrite import builder_position, rewrite, use_counts
from tilery_compiler.ir.rules import with_size
from tilery_compiler.ir.types import Shape, Type
from tilery_compiler.targets.nvidia.ops import RANK

#: The axis along which a tile is cut, or None for all of it.
Cut: TypeAlias = int | None

#: An axis of this length is as good to cut as any longer one, and the first such axis is taken.
_LONG_ENOUGH = 128


def split_across_cluster(function: Function, count: int) -> None:
    b, uses, work = Builder(*builder_position(function)), use_counts(function), function.body.ops
    can_split = not any(
        op.kind in (ops.PRINT, ops.ORDERED_ASM)
        or op.attrs.get("volatile")
        or (op.kind in ops.WRITERS and op.attrs.get("order", "relaxed") != "relaxed")
        or (op.kind in ops.WRITERS and any(uses[result] for result in op.results))
        for op in function.body.walk()
    )
    function.body.ops = []
    # The mask tells the range analysis what it does not know of a back end's ops.
    rank = b.apply(ops.AND, b.emit(RANK, shares=can_split), count - 1)
    if can_split:
        function.body.ops += work
        for op in function.body.walk():
            if op.attrs.get("scope") in ("cta", "program"):
                op.attrs["is_clustered"] = True
        _Parts(function, b, rank, count).rewrite()
    else:
        b.op(ops.IF, [b.apply(ops.EQ, rank, 0)], [Block(ops=work), Block()])


@dataclass(eq=False)
class _Bundle:
    """Values that an op with regions makes. It is not repeated, so they have one cut for all."""

    op: Operation
    values: list[Value]
    #: Among the results of a loop or a branch, from the end.
    place: int = 0


class _Parts:
    def __init__(self, function: Function, b: Builder, rank: Value, count: int) -> None:
        self._function, self._b, self._rank, self._count = function, b, rank, count
        everything = list(function.body.walk())
        self._bundles = {op: _bundles(op) for op in everything if op.regions}
        self._bundle_of = {
            value: each
            for found in self._bundles.values()
            for each in found
            for value in each.values
        }
        self._wanted: defaultdict[Value | _Bundle, dict[Cut, None]] = defaultdict(dict)
        #: The cuts of an op's operands, for each part of its result that is made by itself.
        self._recipes: defaultdict[Operation, dict[int, Origins]] = defaultdict(dict)
        self._parts: dict[tuple[Value, Cut], Value] = {}
        self._writers = {
            op: self._best_cut(op.args[0].shape) for op in everything if op.kind in ops.WRITERS
        }
        self._wholes = {value: value.shape for value in self._bundle_of}
        for op in everything:
            for arg in op.args if op.kind in ops.WRITERS else ():
                self._want(arg, self._writers[op])
            # Scalars decide the control flow, so every block needs them all.
            for scalar in (result for result in op.results if not result.shape):
                self._want(scalar, None)

    # What is wanted, from the stores backward

    def _best_cut(self, shape: Shape) -> Cut:
        axes = (axis for axis, size in enumerate(shape) if size >= self._count)
        return max(axes, key=lambda axis: min(shape[axis], _LONG_ENOUGH), default=None)

    def _want(self, value: Value, cut: Cut) -> None:
        work = [(value, cut)]
        while work:
            value, cut = work.pop()
            bundle = self._bundle_of.get(value)
            if cut in (wanted := self._wanted[bundle or value]):
                continue
            wanted[cut] = None
            if bundle:
                own = _source_cut(bundle.op, self._cut_of(bundle))
                work += (
                    (values[place], own) for values, place in _sources(bundle.op, bundle.place)
                )
            elif value.op:
                cuts = operand_axes(value.op, cut)
                if cut is not None and cuts is not None:
                    self._recipes[value.op][cut] = cuts
                work += [(value, None)] if cuts is None else zip(value.op.args, cuts, strict=True)

    def _cut_of(self, bundle: _Bundle) -> Cut:
        first, *others = self._wanted[bundle] or [None]
        needs_all = bundle.op.kind is ops.SCAN and first == bundle.op.attrs["axis"]
        return None if others or needs_all else first

    # Rewriting

    def rewrite(self) -> None:
        """Parts are added beside the whole, which is left for dead-code removal."""
        for value, bundle in self._bundle_of.items():
            cut = self._cut_of(bundle)
            self._parts[value, cut] = value
            value.type = Type(value.element, self._shape(value, cut))
        rewrite(self._function, self._b, self._visit)

    def _shape(self, value: Value, cut: Cut) -> Shape:
        whole = self._wholes.get(value, value.shape)
        return whole if cut is None else with_size(whole, cut, whole[cut] // self._count)

    def _visit(self, op: Operation) -> list[Value] | None:
        b = self._b
        for bundle in self._bundles.get(op, ()):
            for values, place in _sources(op, bundle.place):
                with b.inside(next((r for r in op.regions if r.results is values), b.block)):
                    values[place] = self._part(values[place], _source_cut(op, self._cut_of(bundle)))
        if op.kind in ops.WRITERS:
            cut = self._writers[op]
            args = [self._part(arg, cut) for arg in op.args]
            if cut is None:
                args[1] = b.apply(ops.AND, args[1], b.apply(ops.EQ, self._rank, 0))
            b.op(op.kind, args, **op.attrs)
            return op.results
        for axis, cuts in self._recipes[op].items():
            self._parts[op.result, axis] = self._make(op, axis, cuts)
        return None

    def _make(self, op: Operation, cut: int, cuts: Origins) -> Value:
        shape = self._shape(op.result, cut)
        if op.kind is ops.IOTA:
            return self._places(shape, 0)
        attrs = op.attrs | ({"shape": shape} if "shape" in op.attrs else {})
        return self._b.emit(op.kind, *map(self._part, op.args, cuts), **attrs)

    def _places(self, shape: Shape, axis: int) -> Value:
        """Where the lanes of a part lie in the whole."""
        b = self._b
        return b.apply(
            ops.ADD, b.lane_index(shape, axis), b.apply(ops.MUL, self._rank, shape[axis])
        )

    def _part(self, value: Value, cut: Cut) -> Value:
        if cut is None or (value, cut) in self._parts:
            return self._parts.get((value, cut), value)
        b, shape = self._b, self._shape(value, cut)
        return b.emit(ops.GATHER, value, b.broadcast(self._places(shape, cut), shape), axis=cut)


def _bundles(op: Operation) -> list[_Bundle]:
    if op.kind in (ops.REDUCE, ops.SCAN):
        return [_Bundle(op, op.results)]
    lists = [op.results, op.regions[0].params] if op.kind in ops.LOOPS else [op.results]
    return [_Bundle(op, [each[p] for each in lists], p) for p in range(-len(op.results), 0)]


def _sources(op: Operation, place: int) -> list[tuple[list[Value], int]]:
    """What a bundle is made from, as places in the op's own lists."""
    if op.kind in (ops.REDUCE, ops.SCAN):
        return [(op.args, each) for each in range(len(op.args))]
    lists = [region.results for region in op.regions] + [op.args] * (op.kind in ops.LOOPS)
    return [(each, place) for each in lists]


def _source_cut(op: Operation, cut: Cut) -> Cut:
    origins = operand_axes(op, cut) if op.kind is ops.REDUCE else None
    return origins[0] if origins else cut
