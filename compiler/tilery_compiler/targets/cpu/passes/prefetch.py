"""Overlaps memory with arithmetic, which a program that works in phases would take in turns.

In each block, the op that computes most is given the rows that will be needed next: those that the
block loads on its next run, in the next trip of its loop or else in the next program, and those
that it is about to store.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilery_compiler.analysis.placement import Placement, Recomputer
from tilery_compiler.analysis.simplify import Simplifier, made_by
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Block, Function, Operation, Value
from tilery_compiler.ir.rewrite import rewrite
from tilery_compiler.ir.types import BOOL, I64
from tilery_compiler.targets.cpu.layout import CACHE_LINE, vector_axis
from tilery_compiler.targets.cpu.ops import (
    CONTIGUOUS,
    INTERVAL,
    PREFETCHING,
    PRODUCT,
    UPCOMING,
    merged_op,
)

_MOST_STREAMS = 4
_SCAN_COST = 10


def prefetch(function: Function, most_bytes: int) -> None:
    """A tile above `most_bytes` is left alone: it would push what is in use out of the cache."""
    b, placement = Simplifier(function), Placement(function)
    blocks = [function.body, *(region for op in function.body.walk() for region in op.regions)]
    assigned = {op: found for block in blocks for op, found in _assign(block, most_bytes).items()}
    program_ids = [op for op in function.body.walk() if op.kind is ops.PROGRAM_ID]
    if merged_op(function):
        program_ids = []  # Merged programs walk long rows, which the loops look ahead in.

    def visit(worker: Operation) -> None:
        if worker not in assigned:
            return
        ahead, found = _Lookahead(b, placement, worker, program_ids), []
        for access in assigned[worker]:
            hint = access["pointers"].op
            assert hint is not None
            starts = hint["starts"]
            if access.kind is ops.STORE:
                upcoming = ahead.now(starts)
            elif ahead.never_changes(starts):
                continue
            else:
                upcoming = ahead.next_time(starts, placement.loops(worker))
            if upcoming is not None:
                found.append((access, upcoming))
        if worker.kind is PRODUCT:
            for access, upcoming in found:
                _give_to_product(b, worker, access, upcoming, ahead)
        elif found:
            worker.args[0] = b.emit(PREFETCHING, worker.args[0], *(rows for _, rows in found))

    rewrite(function, b, visit)


def _assign(block: Block, most_bytes: int) -> dict[Operation, list[Operation]]:
    """The accesses for which each op prefetches."""
    accesses = [
        op
        for op in block.ops
        if op.kind in (ops.LOAD, ops.STORE) and made_by(op["pointers"], CONTIGUOUS)
        if op["pointers"].type.count * op["pointers"].pointee.size <= most_bytes
        if 2 * _row_bytes(op["pointers"]) >= CACHE_LINE
    ]
    assigned: dict[Operation, list[Operation]] = {}
    products = [op for op in block.ops if op.kind is PRODUCT]
    combiners = [op for op in block.ops if op.kind in (ops.REDUCE, ops.SCAN)]
    for number, access in enumerate(accesses):
        if products:
            worker = products[number % len(products)]
        elif alike := [op for op in combiners if op.args[0].shape == access.args[0].shape]:
            worker = max(reversed(alike), key=_combining_cost)
        else:
            continue
        assigned[worker] = [*assigned.get(worker, []), access][:_MOST_STREAMS]
    return assigned


def _row_bytes(pointers: Value) -> int:
    return pointers.shape[vector_axis(pointers.shape) or 0] * pointers.pointee.size


def _combining_cost(op: Operation) -> int:
    return _cost(op.args[0]) + (_SCAN_COST if op.kind is ops.SCAN else 0)


def _cost(value: Value, depth: int = 6) -> int:
    op = value.op
    if op is None or not op.kind.elementwise or depth == 0:
        return 0
    return op.kind.cost + sum(_cost(arg, depth - 1) for arg in op.args)


def _give_to_product(
    b: Builder, worker: Operation, access: Operation, starts: Value, ahead: _Lookahead
) -> None:
    shape, interval = access.args[0].shape, made_by(access["mask"], INTERVAL)
    width = shape[vector_axis(shape) or 0]
    # Rows are likely to be as long next time. Prefetching where nothing is mapped is slow.
    ends = ahead.now(interval["high"]) if interval else None
    ends = b.const(width, I64, starts.shape) if ends is None else ends
    worker.args.append(b.emit(UPCOMING, starts, ends, width=width))


class _Lookahead:
    """Guesses values. A wrong guess costs only time."""

    def __init__(
        self, b: Builder, placement: Placement, at: Operation, program_ids: Sequence[Operation]
    ) -> None:
        self._b, self._placement, self._at, self._program_ids = b, placement, at, program_ids
        self.now = self._with({})

    def _with(self, changed: dict[Value, Value | None]) -> Recomputer:
        return Recomputer(self._b, self._placement, self._at, changed)

    def never_changes(self, value: Value) -> bool:
        """Whether it is the same in every trip of every program."""
        bodies = (body for loop in self._placement.loops(self._at) for body in loop.regions)
        changing = [param for body in bodies for param in body.params]
        changing += (op.result for op in self._program_ids)
        return self._with(dict.fromkeys(changing))(value) is not None

    def next_time(self, value: Value, loops: Sequence[Operation]) -> Value | None:
        """`value` at the next run of the innermost of `loops`, or in the next program."""
        b = self._b
        if not loops:
            return self._with(self._next_program())(value)
        loop, (body,) = loops[0], loops[0].regions
        if loop.kind is not ops.FOR:
            return None
        start, stop, step = loop.args[:3]
        index = b.apply(ops.ADD, body.params[0], step)
        following = [index, *map(self.now, body.results)]
        later = self._with(dict(zip(body.params, following, strict=True)))(value)
        first = self._with(dict(zip(body.params, (start, *loop.rest), strict=True)))(value)
        afresh = None if first is None else self.next_time(first, loops[1:])
        if later is None or afresh is None:
            return later
        return b.apply(ops.SELECT, b.apply(ops.LT, index, stop), later, afresh)

    def _next_program(self) -> dict[Value, Value | None]:
        b, places = self._b, []
        carries = b.const(True, BOOL)
        for axis in range(3):
            place = b.emit(ops.PROGRAM_ID, axis=axis)
            place = b.apply(ops.ADD, place, b.cast(carries, place.dtype))
            carries = b.apply(ops.EQ, place, b.emit(ops.NUM_PROGRAMS, axis=axis))
            places.append(b.apply(ops.SELECT, carries, 0, place))
        return {op.result: places[op.attrs["axis"]] for op in self._program_ids}
