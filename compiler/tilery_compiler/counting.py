"""Counts the arithmetic and the accesses of a launch, by running its IR with counters added.

Trips and masks may depend on data, so they are counted and not derived. Each program carries its
counts through its loops, and adds them to a table as it ends.

Padding is no work. Masks show which share of each axis of an access is in use, and that share
follows the axis into what is computed from the access.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple, TypeAlias

import numpy as np

from tilery_compiler.analysis.memory import MemoryAnalysis
from tilery_compiler.backend import Argument, BoundedPointer, Executable, Grid
from tilery_compiler.diagnostics import Span
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder, constant
from tilery_compiler.ir.core import Block, Function, Operation, Promise, Value
from tilery_compiler.ir.rewrite import builder_position, clone
from tilery_compiler.ir.types import BOOL, F64, I32, I64, Pointer, Type, long_axes
from tilery_compiler.passes import CLEAN_UP
from tilery_compiler.passes.runner import run_passes

_NO_ARITHMETIC = (ops.SELECT, ops.CAST, ops.BITCAST, ops.OFFSET)

#: A block, for how often it ran. A mask, for its lanes that were on, or for the places along one
#: of its axes at which any was.
_Counted: TypeAlias = tuple[Block, Value | None, int | None]
#: For each axis of a value, the share that holds data. None where no access tells.
_Shares: TypeAlias = Sequence[float | None]


class Traffic(NamedTuple):
    """In bytes."""

    read: int = 0
    written: int = 0


@dataclass
class Work:
    """What a launch did."""

    #: On floats, and on integers that were loaded. A multiply-add is two.
    operations: Counter[Span] = field(default_factory=Counter)
    #: How many of those were on `f64`.
    double_operations: int = 0
    #: Bytes loaded and stored, with every repetition.
    accessed: Counter[Span] = field(default_factory=Counter)
    #: The same, but no more for each array than it holds: what a perfect cache would leave.
    traffic: Traffic = field(default_factory=Traffic)
    #: The share of the launch that its longest program takes, by the costs of the ops.
    longest_program: float = 0.0


class CountedKernel:
    """`function` is the optimised kernel with counters, to be compiled and passed to `launch`."""

    def __init__(self, optimized: Function) -> None:
        self._plain = clone(optimized)
        self._places: dict[_Counted, int] = {}
        self.function = run_passes(self._with_counters(), CLEAN_UP)

    def launch(self, code: Executable, grid: Grid, arguments: Sequence[Argument]) -> Work:
        table = np.zeros(len(self._places) + 2, np.int64)
        start = table.ctypes.data
        code.launch(grid, [*arguments, BoundedPointer(start, start, start + table.nbytes)])
        *counts, total_cost, longest_cost = map(int, table)
        work = _Tally(self._plain, dict(zip(self._places, counts, strict=True)), arguments).work
        work.longest_program = longest_cost / max(total_cost, 1)
        return work

    def _with_counters(self) -> Function:
        function = clone(self._plain)
        b = Builder(*builder_position(function))
        counts = _count(b, function.body, self._plain.body)
        self._places = {counted: place for place, counted in enumerate(counts)}
        table = Value(Type(Pointer(I64)), name="counts")
        function.params.append(table)
        function.promises[table] = Promise(distinct=True)
        runs = ((block, count) for (block, mask, _), count in counts.items() if mask is None)
        costs = (b.apply(ops.MUL, count, _cost(block)) for block, count in runs)
        cost = reduce(lambda x, y: b.apply(ops.ADD, x, y), costs)
        updates = [*(("add", count) for count in counts.values()), ("add", cost), ("max", cost)]
        for place, (update, value) in enumerate(updates):
            operands = b.emit(ops.OFFSET, table, b.const(place, I64)), b.const(True, BOOL), value
            b.emit(ops.ATOMIC, *operands, update=update, order="relaxed", scope="gpu")
        return function


def _count(b: Builder, block: Block, plain: Block) -> dict[_Counted, Value]:
    """Makes `block`, a copy of `plain`, count one run of itself."""
    pending, block.ops = block.ops, []
    with b.inside(block):
        counts: dict[_Counted, Value] = {(plain, None, None): b.const(1, I64)}
        for op, original in zip(pending, plain.ops, strict=True):
            if op.kind in ops.CONTROL_FLOW:
                counts |= _count_regions(b, op, original)
            b.append(op)
            if op.kind in ops.ACCESSES and constant(op["mask"]) is not True:
                mask, axes = op["mask"], long_axes(op["mask"].shape)
                for axis in (None, *axes) if len(axes) > 1 else (None,):
                    if (counted := (plain, original["mask"], axis)) not in counts:
                        counts[counted] = _lanes_on(b, mask, axis)
    return counts


def _count_regions(b: Builder, op: Operation, plain: Operation) -> dict[_Counted, Value]:
    """Gives control flow one more result for each count within it."""
    zero, counts = b.const(0, I64), {}
    for region, original in zip(op.regions, plain.regions, strict=True):
        for counted, count in _count(b, region, original).items():
            if op.kind in ops.LOOPS:
                op.args.append(zero)
                region.params.append(so_far := Value(Type(I64)))
                with b.inside(region):
                    count = b.apply(ops.ADD, so_far, count)
            for each in op.regions:
                each.results.append(count if each is region else zero)
            op.results.append(Value(Type(I64), op))
            counts[counted] = op.results[-1]
    return counts


def _lanes_on(b: Builder, mask: Value, along: int | None) -> Value:
    lanes = b.cast(mask, I32)
    others = [axis for axis in range(len(mask.shape)) if axis != along]
    for axis in reversed(others):
        combiner = b.combiner(ops.ADD if along is None else ops.MAX, I32)
        (lanes,) = b.op(ops.REDUCE, [lanes], [combiner], axis=axis)
    if along is not None:
        (lanes,) = b.op(ops.REDUCE, [lanes], [b.combiner(ops.ADD, I32)], axis=0)
    return b.cast(lanes, I64)


def _cost(block: Block) -> int:
    """Roughly, of one run without its branches and loops."""
    cost = 1
    for op in (op for op in block.ops if op.kind not in ops.CONTROL_FLOW):
        lanes = max((value.type.count for value in (*op.args, *op.results)), default=1)
        cost += op.kind.cost * lanes * (op.args[0].shape[-1] if op.kind is ops.DOT else 1)
    return cost


class _Tally:
    """Turns the counts of a launch into its `work`."""

    def __init__(
        self, function: Function, counts: dict[_Counted, int], arguments: Sequence[Argument]
    ) -> None:
        self._counts, self._memory, self.work = counts, MemoryAnalysis(function), Work()
        #: Of the values that were loaded, or computed from such.
        self._shares: dict[Value, _Shares] = {}
        self._read, self._written = Counter[Value | None](), Counter[Value | None]()
        self._block(function.body)
        sizes: dict[Value | None, int] = {
            param: argument.stop - argument.start
            for param, argument in zip(function.params, arguments, strict=True)
            if isinstance(argument, BoundedPointer)
        }
        self.work.traffic = Traffic(
            *(
                sum(min(count, sizes.get(param, count)) for param, count in moved.items())
                for moved in (self._read, self._written)
            )
        )

    def _block(self, block: Block) -> None:
        runs = self._counts[block, None, None]
        for op in block.ops if runs else ():
            if op.kind in ops.CONTROL_FLOW:
                self._control_flow(op)
            elif op.kind in ops.ACCESSES:
                self._access(op, block, runs)
            else:
                self._follow(op)
                self._arithmetic(op, runs)

    def _control_flow(self, op: Operation) -> None:
        def join() -> None:
            for sources, defined in ops.joins(op):
                if known := [self._shares[value] for value in sources if value in self._shares]:
                    shares = [*map(_widest, zip(*known, strict=True))]
                    self._shares.update(dict.fromkeys(defined, shares))

        join()
        for region in op.regions:
            self._block(region)
        join()

    def _access(self, op: Operation, block: Block, runs: int) -> None:
        mask, pointers = op["mask"], op["pointers"]
        lanes = self._counts.get((block, mask, None), runs * mask.type.count)
        size, origins = lanes * pointers.pointee.size, self._memory.origins(pointers)
        for moved, does in ((self._read, op.results), (self._written, op.kind in ops.WRITERS)):
            if does:
                self.work.accessed[op.span] += size
                moved.update(dict.fromkeys(origins, size // len(origins)))
        if op.kind is ops.ATOMIC:
            self.work.operations[op.span] += lanes
        if op.results:
            # Along its only long axis, a mask has as many places in use as it has lanes on.
            places = (self._counts.get((block, mask, n), lanes) for n in range(len(mask.shape)))
            self._shares[op.result] = [
                min(count / (runs * size), 1) if size > 1 else None
                for count, size in zip(places, mask.shape, strict=True)
            ]

    def _follow(self, op: Operation) -> None:
        if not any(arg in self._shares for arg in op.args):
            return
        for result in op.results:
            origins = op.kind.axes(op) if op.kind.axes else [None] * len(result.shape)
            self._shares[result] = [
                _widest([self._share(*pair) for pair in zip(op.args, each or (), strict=False)])
                for each in origins
            ]

    def _share(self, value: Value, axis: int | None) -> float | None:
        return None if axis is None or value not in self._shares else self._shares[value][axis]

    def _lanes(self, value: Value) -> float:
        shares = (share for share in self._shares.get(value, ()) if share is not None)
        return value.type.count * math.prod(shares)

    def _arithmetic(self, op: Operation, runs: int) -> None:
        if op.kind is ops.DOT:
            a, b = op.args[:2]
            shares = (share for share in (self._share(a, -1), self._share(b, -2)) if share)
            count = 2 * self._lanes(op.result) * a.shape[-1] * min(shares, default=1)
        elif op.kind in (ops.REDUCE, ops.SCAN):
            count = self._lanes(op.args[0]) * sum(map(_operations, op.regions[0].walk()))
        else:
            count = _operations(op) and _operations(op) * self._lanes(op.result)
        if count and (op.args[0].element.kind == "float" or op.results[0] in self._shares):
            self.work.operations[op.span] += (total := round(count * runs))
            self.work.double_operations += total if op.args[0].element is F64 else 0


def _operations(op: Operation) -> int:
    """On each lane."""
    if not op.kind.elementwise or op.kind in _NO_ARITHMETIC or op.args[0].element is BOOL:
        return 0
    return 2 if op.kind is ops.FMA else 1


def _widest(shares: Sequence[float | None]) -> float | None:
    return max((share for share in shares if share is not None), default=None)
