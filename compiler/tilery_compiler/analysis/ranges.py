"""The range and divisibility of integers, and the alignment of pointers, over all lanes.

Integers wrap. A result that may wrap keeps only its factors of two, and those narrow its range
again: `program_id(0) * 64` is at most 2**31 - 64, so adding `iota(64)` cannot wrap.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple

from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Function, OpDef, Operation, Promise, Value
from tilery_compiler.ir.rules import BITS
from tilery_compiler.ir.types import BOOL, U64, DType, Element

#: How far one question follows definitions. Answers are kept, so passes rarely get near it.
_DEPTH = 100


class IntegerFacts(NamedTuple):
    low: int
    high: int
    #: Divides every lane; 0 for the constant 0.
    multiple: int = 1

    @property
    def constant(self) -> int | None:
        return self.low if self.low == self.high else None

    def union(self, other: IntegerFacts) -> IntegerFacts:
        multiple = math.gcd(self.multiple, other.multiple)
        return IntegerFacts(min(self.low, other.low), max(self.high, other.high), multiple)


class RangeAnalysis:
    def __init__(
        self, function: Function, given: Mapping[Value, IntegerFacts] | None = None
    ) -> None:
        self._promises = function.promises
        self._loops = {
            param: op
            for op in function.body.walk()
            if op.kind in ops.LOOPS
            for param in op.regions[0].params
        }
        self._known = dict(given or {})
        self._depth = 0

    def __call__(self, value: Value) -> IntegerFacts:
        """Facts about a value that is not a float. A bool is 0 or 1."""
        if value not in self._known:
            # A value that a loop carries depends on itself, so this stands in while it is derived.
            self._known[value] = _anything(value.element)
            if self._depth < _DEPTH:
                self._depth += 1
                if (facts := self._derive(value)) is not None:
                    self._known[value] = _wrapped(facts, value.element)
                self._depth -= 1
        return self._known[value]

    def stop_of(self, value: Value) -> Value | None:
        """For the index of a loop that counts up, the bound that it stays below."""
        loop = self._loops.get(value)
        is_index = loop and loop.kind is ops.FOR and value is loop.regions[0].params[0]
        return loop.args[1] if loop and is_index and self(loop.args[2]).low > 0 else None

    def _derive(self, value: Value) -> IntegerFacts | None:
        op = value.op
        if op is None:
            if value in self._loops:
                return self._loop_parameter(self._loops[value], value)
            return _promised(self._promises.get(value, Promise()), value.element)
        if op.kind is ops.CONST:
            return _exactly(int(op.attrs["value"]))
        if op.kind.bounds:
            return IntegerFacts(*op.kind.bounds(op))
        if op.kind in _REARRANGING:
            return self(op.args[0])
        if op.kind is ops.SELECT:
            return self(op.args[1]).union(self(op.args[2]))
        if op.kind is ops.IF:
            then, otherwise = (region.results[op.results.index(value)] for region in op.regions)
            return self(then).union(self(otherwise))
        if op.kind is ops.OFFSET:
            step = self(op.args[1]).multiple * value.pointee.size
            return IntegerFacts(*U64.limits, math.gcd(self(op.args[0]).multiple, step))
        if op.kind in _TRANSFER and op.args[0].element.kind in BITS:
            return _TRANSFER[op.kind](value.dtype, *map(self, op.args))
        return None

    def _loop_parameter(self, loop: Operation, value: Value) -> IntegerFacts | None:
        if loop.kind is ops.FOR and value is loop.regions[0].params[0]:
            start, stop, step = map(self, loop.args[:3])
            low = start.low if step.low >= 0 else min(start.low, stop.low + 1)
            high = start.high if step.high <= 0 else max(start.high, stop.high - 1)
            return IntegerFacts(low, high, math.gcd(start.multiple, step.multiple))
        for first, param, following, _ in ops.carried(loop):
            update = following.op
            if param is value and update and update.kind in (ops.ADD, ops.SUB, ops.OFFSET):
                size = value.pointee.size if update.kind is ops.OFFSET else 1
                if update.args[0] is value:
                    multiple = math.gcd(self(first).multiple, self(update.args[1]).multiple * size)
                    return _anything(value.element)._replace(multiple=multiple & -multiple)
        return None


@cache
def _anything(element: Element) -> IntegerFacts:
    return IntegerFacts(*(element if isinstance(element, DType) else U64).limits)


def _exactly(number: int) -> IntegerFacts:
    return IntegerFacts(number, number, abs(number))


def _promised(promise: Promise, element: Element) -> IntegerFacts:
    low, high, _ = _anything(element)
    return IntegerFacts(
        low if promise.low is None else promise.low,
        high if promise.high is None else promise.high,
        promise.multiple_of,
    )


def _wrapped(exact: IntegerFacts, element: Element) -> IntegerFacts:
    """Facts about the exact result, after it is wrapped into the type."""
    low, high, multiple = exact
    limits = _anything(element)
    if low < limits.low or high > limits.high:
        low, high, multiple = limits.low, limits.high, multiple & -multiple
    if multiple == 0:
        return _exactly(0)
    low, high = low + -low % multiple, high - high % multiple
    # An empty range belongs to code that never runs, where anything may be claimed.
    if low > high:
        return limits
    return _exactly(low) if low == high else IntegerFacts(low, high, multiple)


def _add(_: DType, x: IntegerFacts, y: IntegerFacts) -> IntegerFacts:
    return IntegerFacts(x.low + y.low, x.high + y.high, math.gcd(x.multiple, y.multiple))


def _negate(_: DType, x: IntegerFacts) -> IntegerFacts:
    return IntegerFacts(-x.high, -x.low, x.multiple)


def _multiply(_: DType, x: IntegerFacts, y: IntegerFacts) -> IntegerFacts:
    corners = [a * b for a in (x.low, x.high) for b in (y.low, y.high)]
    return IntegerFacts(min(corners), max(corners), x.multiple * y.multiple)


def _quotient(_: DType, x: IntegerFacts, y: IntegerFacts) -> IntegerFacts | None:
    if y.low < 0:
        return None
    if x.low < 0 or y.low == 0:
        return IntegerFacts(min(x.low, 0), max(x.high, 0))
    divides = y.constant is not None and x.multiple % y.low == 0
    return IntegerFacts(x.low // y.high, x.high // y.low, x.multiple // y.low if divides else 1)


def _remainder(_: DType, x: IntegerFacts, y: IntegerFacts) -> IntegerFacts:
    low, high = min(x.low, 0), max(x.high, 0)
    if y.low > 0:
        low, high = max(low, 1 - y.high), min(high, y.high - 1)
    return IntegerFacts(low, high, math.gcd(x.multiple, y.multiple))


def _shift_left(dtype: DType, x: IntegerFacts, count: IntegerFacts) -> IntegerFacts | None:
    if count.constant is None or not 0 <= count.low < dtype.bits:
        return None
    return _multiply(dtype, x, _exactly(1 << count.low))


def _shift_right(dtype: DType, x: IntegerFacts, count: IntegerFacts) -> IntegerFacts:
    if count.constant is None or not 0 <= count.low < dtype.bits:
        return IntegerFacts(min(x.low, 0), max(x.high, 0))
    return IntegerFacts(x.low >> count.low, x.high >> count.low)


def _and(dtype: DType, x: IntegerFacts, y: IntegerFacts) -> IntegerFacts:
    twos = max(x.multiple & -x.multiple, y.multiple & -y.multiple)
    highs = [facts.high for facts in (x, y) if facts.low >= 0]
    return IntegerFacts(0, min(highs), twos) if highs else IntegerFacts(*dtype.limits, twos)


def _or(_: DType, x: IntegerFacts, y: IntegerFacts) -> IntegerFacts | None:
    if min(x.low, y.low) < 0:
        return None
    return IntegerFacts(0, (1 << max(x.high, y.high).bit_length()) - 1)


def _truth(always: bool, never: bool) -> IntegerFacts:
    return _exactly(1) if always else _exactly(0) if never else IntegerFacts(0, 1)


def _unequal(_: DType, x: IntegerFacts, y: IntegerFacts) -> IntegerFacts:
    return _truth(x.high < y.low or y.high < x.low, x.low == x.high == y.low == y.high)


def _equal(dtype: DType, x: IntegerFacts, y: IntegerFacts) -> IntegerFacts:
    low, high, _ = _unequal(dtype, x, y)
    return IntegerFacts(1 - high, 1 - low)


_REARRANGING = (ops.BROADCAST, ops.RESHAPE, ops.PERMUTE, ops.SLICE)

_TRANSFER: dict[OpDef, Callable[..., IntegerFacts | None]] = {
    ops.ADD: _add,
    ops.SUB: lambda dtype, x, y: _add(dtype, x, _negate(dtype, y)),
    ops.NEG: _negate,
    ops.MUL: _multiply,
    ops.QUOT: _quotient,
    ops.REM: _remainder,
    ops.SHL: _shift_left,
    ops.SHR: _shift_right,
    ops.AND: _and,
    ops.OR: _or,
    ops.XOR: _or,
    ops.MIN: lambda _, x, y: x.union(y)._replace(high=min(x.high, y.high)),
    ops.MAX: lambda _, x, y: x.union(y)._replace(low=max(x.low, y.low)),
    ops.CAST: lambda dtype, x: _unequal(dtype, x, _exactly(0)) if dtype is BOOL else x,
    ops.LT: lambda _, x, y: _truth(x.high < y.low, x.low >= y.high),
    ops.LE: lambda _, x, y: _truth(x.high <= y.low, x.low > y.high),
    ops.EQ: _equal,
    ops.NE: _unequal,
}
