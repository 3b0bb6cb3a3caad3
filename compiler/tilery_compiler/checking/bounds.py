"""Puts a bounds check before each access of optimised IR.

Where the access analysis knows that the active lanes of each row are evenly spaced, only the ends
of the rows are checked. Only if that fails, or nothing is known, is every lane checked; so the
quick test may be too strict, but never too lenient.

The kernel gains parameters: `bounds_arguments` for each of its pointers, then a table in which a
program that fails leaves a `Fault` before it asserts.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from itertools import count
from typing import NamedTuple

from tilery_compiler.analysis.access import AccessAnalysis
from tilery_compiler.analysis.memory import MemoryAnalysis
from tilery_compiler.analysis.simplify import Simplifier
from tilery_compiler.checking.arrays import Footprint
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.core import Block, Function, OpDef, Operation, Promise, Value
from tilery_compiler.ir.rewrite import rewrite
from tilery_compiler.ir.types import BOOL, I32, I64, U64, Pointer, Shape, Type, long_axes
from tilery_compiler.passes import CLEAN_UP
from tilery_compiler.passes.runner import run_passes

#: Starts the message of a check's `assert`. The rest is a `CheckedAccess`, as JSON.
MARK = "\x1bbounds "
#: Sites share these rows of the table, by their number. The first to fail keeps its row.
FAULT_ROWS = 64

#: How many nested patterns of gaps are checked, as many as `x[:, :m, :n]` has.
_LEVELS = 2
_NO_GAP = (2**62, 2**62)
#: With a longer step, a row could wrap around the address space between two good ends.
_LONGEST_STEP = 2**32


class CheckedAccess(NamedTuple):
    """One access in the kernel."""

    #: From 1.
    number: int
    kind: str
    shape: Shape
    #: The bytes of a lane.
    size: int
    #: The places, among the parameters, of those from which the pointer may derive.
    origins: dict[str, int]


class Fault(NamedTuple):
    """A row of the table, of `i64`."""

    site: int
    x: int
    y: int
    z: int
    #: In row-major order.
    lane: int
    #: In bytes from the site's first origin. A back end may move the arrays, so it is no address.
    offset: int


def bounds_arguments(area: Footprint) -> list[int]:
    gaps = (*area.gaps, *[_NO_GAP] * _LEVELS)[:_LEVELS]
    return [area.start % 2**64, area.size, *(number for gap in gaps for number in gap)]


def check_bounds(function: Function) -> Function:
    return run_passes(function, [_add_checks, *CLEAN_UP])


def _add_checks(function: Function) -> None:
    checker = _BoundsChecker(function)
    rewrite(function, checker.b, checker.visit)


class _Stretches(NamedTuple):
    """Tiles of evenly spaced addresses, from `first` to `last`. All are `u64` bytes."""

    first: Value
    last: Value
    step: Value
    #: Those that count, and those of them whose description can be trusted.
    active: Value
    sure: Value
    shape: Shape


class _BoundsChecker:
    def __init__(self, function: Function) -> None:
        self._origins = MemoryAnalysis(function).origins
        self._places = {
            param: place
            for place, param in enumerate(function.params)
            if isinstance(param.element, Pointer)
        }
        width = len(bounds_arguments(Footprint(0, 0)))
        self._bounds = {param: [Value(Type(U64)) for _ in range(width)] for param in self._places}
        self._faults = Value(Type(Pointer(I64)), name="faults")
        function.params.extend(value for values in self._bounds.values() for value in values)
        function.params.append(self._faults)
        function.promises[self._faults] = Promise(distinct=True)
        self.b = Simplifier(function)
        self._analysis = AccessAnalysis(self.b)
        self._numbers = count(1)

    def visit(self, op: Operation) -> None:
        if op.kind not in ops.ACCESSES:
            return
        b, (pointers, mask, *_) = self.b, op.args
        origins = self._origins(pointers)
        # A pointer made from an integer may lead to an array that is no argument.
        if None in origins:
            return
        params = [param for param in self._places if param in origins]
        first_outside = partial(self._first_outside, params, pointers.pointee.size)
        rows = self._rows(pointers, mask)
        in_doubt = b.const(True, BOOL)
        if rows is not None:
            in_doubt = b.apply(ops.LT, first_outside(rows), math.prod(rows.shape))
        with self._when(in_doubt):
            addresses, sure = b.bitcast(pointers, U64), b.const(True, BOOL)
            lanes = _Stretches(addresses, addresses, b.const(0, U64), mask, sure, pointers.shape)
            lane = first_outside(lanes)
            with self._when(b.apply(ops.LT, lane, pointers.type.count)):
                self._fail(op, params, lane)

    def _rows(self, pointers: Value, mask: Value) -> _Stretches | None:
        b, shape = self.b, pointers.shape
        forms = {axis: self._analysis.affine(pointers, axis) for axis in long_axes(shape)}
        even = [axis for axis, form in forms.items() if form.stride_along(axis) is not None]
        if not even:
            return None
        axis = max(even, key=lambda axis: (constant(forms[axis].strides[axis]) == 1, shape[axis]))
        form, run = forms[axis], self._analysis.bounds(mask, axis)
        starts, stride = self._analysis.line_starts(form, shape, axis), form.strides[axis]
        first, last = (
            b.bitcast(b.apply(ops.OFFSET, starts, b.apply(ops.MUL, place, stride)), U64)
            for place in (run.low, b.apply(ops.SUB, run.high, 1))
        )
        length = b.cast(b.emit(ops.ABS, stride), U64)
        step = b.apply(ops.MUL, length, pointers.pointee.size)
        active = b.apply(ops.OR, b.apply(ops.LT, run.low, run.high), b.emit(ops.NOT, run.guard))
        sure = self._all(ops.AND, [form.guard, run.guard, b.apply(ops.LE, length, _LONGEST_STEP)])
        return _Stretches(first, last, step, active, sure, (*shape[:axis], 1, *shape[axis + 1 :]))

    def _first_outside(self, params: Sequence[Value], size: int, stretches: _Stretches) -> Value:
        """The number of the first active stretch that no argument holds, or else their count."""
        b, shape = self.b, stretches.shape

        def search(levels: int) -> Value:
            held = self._all(ops.OR, [self._holds(p, size, stretches, levels) for p in params])
            good = b.apply(ops.AND, held, stretches.sure)
            bad = b.apply(ops.AND, stretches.active, b.emit(ops.NOT, good))
            none = b.const(math.prod(shape), I32)
            return self._fold(ops.MIN, b.apply(ops.SELECT, bad, self._numbering(shape), none))

        # Testing for the gaps of a strided array takes divisions, which dense arrays skip.
        gaps = [b.apply(ops.NE, self._bounds[param][2], _NO_GAP[0]) for param in params]
        regions = [self._region(partial(search, levels)) for levels in (_LEVELS, 0)]
        return b.op(ops.IF, [self._all(ops.OR, gaps)], regions)[0]

    def _holds(self, param: Value, size: int, stretches: _Stretches, levels: int) -> Value:
        b, (start, total, *gaps) = self.b, self._bounds[param]
        origin = b.apply(ops.ADD, b.bitcast(param, U64), start)
        ends = [b.apply(ops.SUB, end, origin) for end in {stretches.first: 0, stretches.last: 0}]

        def within(length: Value) -> list[Value]:
            limit = b.apply(ops.SUB, b.apply(ops.MAX, length, size - 1), size - 1)
            return [b.apply(ops.LT, end, limit) for end in ends]

        tests = within(total)
        for pitch, filled in zip(gaps[: 2 * levels : 2], gaps[1::2], strict=False):
            turns = [b.apply(ops.QUOT, end, pitch) for end in ends]
            if len(ends) > 1:
                # The ends vouch for the lanes between them if all share a row, or all a column.
                in_step = b.apply(ops.EQ, b.apply(ops.REM, stretches.step, pitch), 0)
                tests.append(b.apply(ops.OR, b.apply(ops.EQ, *turns), in_step))
            whole = [b.apply(ops.MUL, turn, pitch) for turn in turns]
            ends = [b.apply(ops.SUB, *pair) for pair in zip(ends, whole, strict=True)]
            tests += within(filled)
        return self._all(ops.AND, tests)

    def _fail(self, op: Operation, params: Sequence[Value], lane: Value) -> None:
        b, pointers = self.b, op.args[0]
        origins = {p.name or f"argument {self._places[p]}": self._places[p] for p in params}
        site = CheckedAccess(
            next(self._numbers), op.kind.name, pointers.shape, pointers.pointee.size, origins
        )
        is_lane = b.apply(ops.EQ, self._numbering(pointers.shape), lane)
        address = self._fold(ops.OR, b.apply(ops.SELECT, is_lane, b.bitcast(pointers, U64), 0))
        offset = b.apply(ops.SUB, address, b.bitcast(params[0], U64))
        program = [b.emit(ops.PROGRAM_ID, axis=axis) for axis in range(3)]

        row = site.number % FAULT_ROWS * len(Fault._fields)
        head, *cells = (
            b.emit(ops.OFFSET, self._faults, b.const(row + place, I64))
            for place in range(len(Fault._fields))
        )
        swap = b.const(True, BOOL), b.const(0, I64), b.const(site.number, I64)
        earlier = b.emit(ops.ATOMIC_CAS, head, *swap, order="relaxed", scope="gpu")
        for cell, value in zip(cells, (*program, lane, offset), strict=True):
            b.op(ops.STORE, [cell, b.apply(ops.EQ, earlier, 0), b.cast(value, I64)])
        b.op(ops.ASSERT, [b.const(False, BOOL)], message=MARK + json.dumps(site))

    # Building blocks

    def _all(self, kind: OpDef, values: Sequence[Value]) -> Value:
        return reduce(partial(self.b.apply, kind), values)

    def _numbering(self, shape: Shape) -> Value:
        b = self.b
        places = [
            b.apply(ops.MUL, b.lane_index(shape, axis), math.prod(shape[axis + 1 :]))
            for axis in long_axes(shape)
        ]
        return self._all(ops.ADD, [*places, b.const(0, I32)])

    def _fold(self, kind: OpDef, tile: Value) -> Value:
        b = self.b
        tile = b.reshape(tile, tuple(size for size in tile.shape if size > 1))
        while tile.shape:
            region = b.combiner(kind, tile.dtype)
            (tile,) = b.op(ops.REDUCE, [tile], [region], axis=len(tile.shape) - 1)
        return tile

    def _region(self, build: Callable[[], Value]) -> Block:
        with self.b.inside(Block()) as block:
            block.results = [build()]
        return block

    @contextmanager
    def _when(self, condition: Value) -> Iterator[None]:
        if constant(condition) is True:
            yield
            return
        with self.b.inside(Block()) as then:
            yield
        self.b.op(ops.IF, [condition], [then, Block()])
