"""Unrolls a loop of a few trips that only adds to tiles, such as one over a filter's taps.

Each trip would read and write the tiles in scratch. Unrolled, they stay in registers.
"""

from __future__ import annotations

from tilery_compiler.analysis.simplify import Simplifier
from tilery_compiler.ir import ops
from tilery_compiler.ir.axes import axis_origins
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.core import Function, Operation, Value
from tilery_compiler.ir.rewrite import copy_block, rewrite, rewrite_block
from tilery_compiler.passes import CLEAN_UP
from tilery_compiler.targets.cpu.layout import is_small

#: More rows than this run out of address registers.
_MOST_LOADS = 9
_MOST_OPS = 600


def unroll_short_loops(function: Function, lanes: int) -> None:
    b = Simplifier(function)

    def visit(loop: Operation) -> list[Value] | None:
        if loop.kind is not ops.FOR or not (indices := _indices(loop, lanes)):
            return None
        (body,), carried = loop.regions, loop.rest
        for index in indices:
            trip = copy_block(body, {})
            given = dict(
                zip(trip.params, [b.const(index, loop["start"].dtype), *carried], strict=True)
            )
            rewrite_block(trip, b, lambda _: None, given)
            b.block.ops += trip.ops
            carried = trip.results
        return carried

    if any(op.kind is ops.FOR and _indices(op, lanes) for op in function.body.walk()):
        rewrite(function, b, visit)
        for run in CLEAN_UP:
            run(function)


def _indices(loop: Operation, lanes: int) -> range | None:
    """Those of its trips, if unrolling pays."""
    start, stop, step = (constant(arg) for arg in loop.args[:3])
    if not (isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and step):
        return None
    (body,), indices = loop.regions, range(start, stop, step)
    trips = len(indices[: _MOST_LOADS + 1])
    loads = sum(op.kind is ops.LOAD and bool(op.result.shape) for op in body.ops)
    is_short = 0 < trips * loads <= _MOST_LOADS and trips * len(body.ops) <= _MOST_OPS
    is_in_scratch = any(x.type.count > 1 and not is_small(x.shape, lanes) for x in loop.results)
    return indices if is_short and is_in_scratch and all(map(_fuses, body.ops)) else None


def _fuses(op: Operation) -> bool:
    is_source = op.kind in (ops.CONST, ops.IOTA, ops.LOAD)
    return is_source or op.kind.elementwise or axis_origins(op) is not None
