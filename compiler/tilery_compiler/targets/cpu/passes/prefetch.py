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
from tilery_compiler.ir.core import Block, Function, Op, Value
from tilery_compiler.ir.rewrite import rewrite
from tilery_compiler.ir.types import BOOL, I64
from tilery_compiler.targets.cpu.layout import vector_axis
from tilery_compiler.targets.cpu.ops import CONTIGUOUS, PREFETCHING, PRODUCT, RUN, merged_op

#: More would push what is in use out of the second-level cache.
_MOST_BYTES = 256 * 1024
_MOST_STREAMS = 4
_SCAN_COST = 10


def prefetch(function: Function) -> None:
    b, placement = Simplifier(function), Placement(function)
    blocks = [function.body, *(region for op in function.body.walk() for region in op.regions)]
    duties = {host: accesses for block in blocks for host, accesses in _assign(block).items()}
    program_ids = [op for op in function.body.walk() if op.kind is ops.PROGRAM_ID]
    if merged_op(function):
        program_ids = []  # Merged programs walk long rows, which the loops look ahead in.

    def visit(host: Op) -> None:
        if host not in duties:
            return
        ahead, found = _Lookahead(b, placement, host, program_ids), []
        for access in duties[host]:
            starts = _starts(access)
            assert starts is not None
            if access.kind is ops.STORE:
                upcoming = ahead.now(starts)
            elif ahead.never_changes(starts):
                continue
            else:
                upcoming = ahead.next_time(starts, placement.loops(host))
            if upcoming is not None:
                found.append((access, upcoming))
        if host.kind is PRODUCT:
            for access, upcoming in found:
                _give_to_product(b, host, access, upcoming, ahead)
        elif found:
            host.args[0] = b.emit(PREFETCHING, host.args[0], *(rows for _, rows in found))

    rewrite(function, b, visit)


def _starts(op: Op) -> Value | None:
    hint = made_by(op.args[0], CONTIGUOUS) if op.kind in (ops.LOAD, ops.STORE) else None
    if hint is None or op["pointers"].type.count * op["pointers"].pointee.size > _MOST_BYTES:
        return None
    return hint["starts"]


def _assign(block: Block) -> dict[Op, list[Op]]:
    """The accesses for which each op prefetches."""
    accesses = [op for op in block.ops if _starts(op) is not None]
    duties: dict[Op, list[Op]] = {}
    products = [op for op in block.ops if op.kind is PRODUCT]
    combiners = [op for op in block.ops if op.kind in (ops.REDUCE, ops.SCAN)]
    for number, access in enumerate(accesses):
        if products:
            host = products[number % len(products)]
        elif hosts := [op for op in combiners if op.args[0].shape == access.args[0].shape]:
            host = max(reversed(hosts), key=_combining_cost)
        else:
            continue
        duties[host] = [*duties.get(host, []), access][:_MOST_STREAMS]
    return duties


def _combining_cost(op: Op) -> int:
    return _cost(op.args[0]) + (_SCAN_COST if op.kind is ops.SCAN else 0)


def _cost(value: Value, depth: int = 6) -> int:
    op = value.op
    if op is None or not op.kind.elementwise or depth == 0:
        return 0
    return op.kind.cost + sum(_cost(arg, depth - 1) for arg in op.args)


def _give_to_product(b: Builder, host: Op, access: Op, starts: Value, ahead: _Lookahead) -> None:
    shape, run = access.args[0].shape, made_by(access["mask"], RUN)
    width = shape[vector_axis(shape) or 0]
    # Rows are likely to be as long next time. Prefetching where nothing is mapped is slow.
    ends = ahead.now(run["high"]) if run else None
    host.args += [starts, b.const(width, I64, starts.shape) if ends is None else ends]
    host.attrs["widths"] += (width,)


class _Lookahead:
    """Guesses values. A wrong guess costs only time."""

    def __init__(self, b: Builder, placement: Placement, at: Op, program_ids: Sequence[Op]) -> None:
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

    def next_time(self, value: Value, loops: Sequence[Op]) -> Value | None:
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
