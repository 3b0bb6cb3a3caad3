"""Runs a program in strips of a few rows each, where its tiles are too tall for a CPU."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial, reduce

from tilery_compiler.analysis.access import AccessAnalysis
from tilery_compiler.analysis.linear import conjuncts
from tilery_compiler.analysis.simplify import Simplifier, made_by
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.core import Block, Function, Operation, Value
from tilery_compiler.ir.types import I32, long_axes
from tilery_compiler.passes.dead import remove_dead
from tilery_compiler.targets.cpu.layout import vector_axis
from tilery_compiler.targets.cpu.passes.hints import Contiguity
from tilery_compiler.targets.cpu.passes.retiling.resizing import LaneAxes, Unsuitable, require
from tilery_compiler.targets.cpu.passes.retiling.strips import StripMiner, split_off_indexing


def narrow_products(function: Function) -> None:
    """Takes only as many rows as a mask such as `rows < 1` leaves, up to the last that is stored.

    Triton's `dot` needs at least 16 rows, so a product of one row comes with 15 of padding. Without
    them it also reads its other operand in place.
    """
    with suppress(Unsuitable):
        require(any(op.kind is ops.DOT for op in function.body.walk()))
        axes, (indexing, _) = LaneAxes(function, _rows), split_off_indexing(function)
        limits = [_limit(op["mask"], len(op["mask"].shape) - 2) for op in axes.writes]
        tests = [limit for limit in limits if limit and limit[0] in indexing]
        require(len(tests) == len(limits))
        most = max(int(constant(test.args[1]) or 0) for test, _ in tests)
        require(0 < most <= axes.lanes // 2)
        size = next(n for n in range(most, axes.lanes + 1) if axes.lanes % n == 0)

        def stop(b: Simplifier) -> Value:
            reaches = (AccessAnalysis(b).reach(test.result, axis) for test, axis in tests)
            return b.cast(reduce(partial(b.apply, ops.MAX), reaches), I32)

        _strip_mine(function, axes, size, stop)


def narrow_row_loops(function: Function, most_streams: int) -> None:
    """Lets a loop along many rows, as in a matrix times a vector, finish a few before the next.

    More than `most_streams` rows, each a little further in every trip, outrun the prefetcher.
    """
    with suppress(Unsuitable):
        loops = [op for op in function.body.walk() if op.kind is ops.FOR]
        looped = {op for loop in loops for op in loop.walk()}
        loads = {
            op for op in looped if op.kind is ops.LOAD and len(long_axes(op.result.shape)) == 2
        }
        require(loads and not any(op.kind is ops.DOT for op in looped))
        axes = LaneAxes(function, lambda pointers: vector_axis(pointers.shape))
        require(axes.lanes > most_streams and axes.lanes % most_streams == 0)
        contiguous_axis = Contiguity(Simplifier(function))
        require(all(axes.ways[op] != [None] for op in loads))
        require(all(contiguous_axis(op.args[0]) not in (None, *axes.ways[op]) for op in loads))
        require(all(len(long_axes(op.args[0].shape)) == 1 for op in axes.writes))
        _strip_mine(function, axes, most_streams, lambda b: b.const(axes.lanes, I32))


def _strip_mine(
    function: Function, axes: LaneAxes, size: int, stop: Callable[[Simplifier], Value]
) -> None:
    b, (indexing, rest) = Simplifier(function), split_off_indexing(function)
    strips = StripMiner(function, b, axes, size, indexing)
    function.body.ops = list(indexing)
    with b.inside(Block([strips.done])) as body:
        strips.copy([*indexing, *rest])
    b.op(ops.FOR, [b.const(0, I32), stop(b), b.const(size, I32)], [body])
    remove_dead(function)


def _rows(pointers: Value) -> int | None:
    return len(pointers.shape) - 2 if len(pointers.shape) > 1 else None


def _limit(mask: Value, axis: int) -> tuple[Operation, int] | None:
    """A comparison with a constant that `mask` needs to hold, and its axis for that of `mask`."""
    for term in conjuncts(mask):
        test, along = made_by(term.value, ops.LT), term.along(axis)
        if test and isinstance(constant(test["y"]), int) and along is not None:
            return test, along
    return None
