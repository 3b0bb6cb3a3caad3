"""Computes the indices of arrays in i64, where narrower signed arithmetic could wrap.

`x[i * stride]` then reads what it says. The narrow values stay for their other uses, so a stored
product still wraps; only comparisons follow the index, since they guard it. Arithmetic that is
meant to wrap is left alone: unsigned types, and the hashes under `^`, `&`, `abs` and `%`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from tilery_compiler.analysis.ranges import IntegerFacts, RangeAnalysis
from tilery_compiler.graphs import reachable
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder, constant
from tilery_compiler.ir.core import Function, Operation, Value
from tilery_compiler.ir.rewrite import builder_position, rewrite
from tilery_compiler.ir.types import I64, Type

_OVERFLOWING = (ops.ADD, ops.SUB, ops.MUL, ops.NEG, ops.SHL)
_ARITHMETIC = (*_OVERFLOWING, ops.QUOT, ops.REM, ops.SHR, ops.OR, ops.MIN, ops.MAX, ops.SELECT)
_MOVING = (ops.BROADCAST, ops.RESHAPE, ops.PERMUTE, ops.SLICE, ops.CONCAT, ops.HINT)
_COMPARISONS = (ops.LT, ops.LE, ops.EQ, ops.NE)


def widen_indices(function: Function) -> None:
    every = list(function.body.walk())
    indices = [index for op in every if _indexes_parameter(op) for index in op.rest]
    if not indices:
        return
    sources = _sources(every)
    users = defaultdict(list)
    for value, operands in sources.items():
        for operand in operands:
            users[operand].append(value)

    def before(values: Iterable[Value]) -> set[Value]:
        return reachable(values, lambda value: sources.get(value, ()))

    def after(values: Iterable[Value]) -> set[Value]:
        return reachable(values, lambda value: filter(sources.__contains__, users[value]))

    # A remainder of a loaded value is taken for a hash, which is meant to wrap.
    keys = after(op.result for op in every if op.kind in ops.READERS)
    for op in every:
        if op.kind is ops.REM and op.args[0] in keys:
            sources.pop(op.result, None)
    ranges = _Ranges(function)
    wrapping = {value for value in sources if _may_wrap(value, ranges)}
    related = after(before(indices) & wrapping)
    guards = {op for op in every if op.kind in _COMPARISONS and related.intersection(op.args)}
    needed = before([*indices, *(arg for op in guards for arg in op.args)])
    _Widener(function, needed & after(wrapping), guards).run()


def _indexes_parameter(op: Operation) -> bool:
    """Block pointers and descriptors keep Triton's meaning."""
    return op.kind in ops.INDEXED and "role" in ops.declaration_of(op).attrs


def _sources(every: list[Operation]) -> dict[Value, list[Value]]:
    """For each signed integer that can be computed again in i64, those that it is computed from."""
    sources: dict[Value, list[Value]] = {}
    for op in every:
        if op.kind in ops.LOOPS:
            for first, param, following, result in ops.carried(op):
                sources[param], sources[result] = [first, following], [param]
            if op.kind is ops.FOR:
                sources[op.regions[0].params[0]] = op.args[:3]
        elif op.kind in (ops.IF, ops.CALL):
            for place, result in enumerate(op.results):
                sources[result] = [region.results[place] for region in op.regions]
        elif _is_arithmetic(op):
            sources[op.result] = [arg for arg in op.args if arg.element.kind == "signed"]
    return {value: each for value, each in sources.items() if value.element.kind == "signed"}


def _is_arithmetic(op: Operation) -> bool:
    if op.kind is ops.CAST:
        source = op.args[0].element
        return source.kind == "signed" and source.bits <= op.result.element.bits
    if op.kind is ops.AND:  # `& ~3` rounds down.
        return any((constant(arg) or 0) < 0 for arg in op.args)
    return op.kind in _ARITHMETIC or op.kind in _MOVING


class _Ranges(RangeAnalysis):
    """Sees into helpers, and takes no promise: one may be changed after lowering."""

    def __init__(self, function: Function) -> None:
        super().__init__(Function(function.name, function.body))

    def __call__(self, value: Value) -> IntegerFacts:
        while (op := value.op) is not None and op.kind is ops.CALL:
            value = op.regions[0].results[op.results.index(value)]
        return super().__call__(value)


def _may_wrap(value: Value, ranges: _Ranges) -> bool:
    if (op := value.op) is None or op.kind not in _OVERFLOWING or value.dtype is I64:
        return False
    exact = Value(Type(I64, value.shape), op)
    (least, greatest), (low, high, _) = value.dtype.limits, ranges(exact)
    return low < least or high > greatest


class _Widener:
    """Gives each `inexact` value a twin in i64, which indices and `guards` then use."""

    def __init__(self, function: Function, inexact: set[Value], guards: set[Operation]) -> None:
        self._function, self._inexact, self._guards = function, inexact, guards
        self._b = Builder(*builder_position(function))
        self._twins: dict[Value, Value] = {}

    def run(self) -> None:
        for op in self._function.body.walk():
            for param in (param for region in op.regions for param in region.params):
                if param in self._inexact:
                    self._twins[param] = Value(Type(I64, param.shape), name=param.name)
        rewrite(self._function, self._b, self._visit)

    def _exact(self, value: Value) -> Value:
        if value.element.kind != "signed":
            return value
        return self._twins.get(value) or self._b.cast(value, I64)

    def _visit(self, op: Operation) -> list[Value]:
        count = len(op.results)
        if _indexes_parameter(op):
            op.args[len(op.kind.places) :] = [self._twins.get(index, index) for index in op.rest]
        elif op in self._guards:
            op.args = [self._exact(arg) for arg in op.args]
        elif op.kind in ops.LOOPS:
            self._carry(op)
        elif op.regions:
            for place, result in enumerate(list(op.results)):
                if result in self._inexact:
                    self._add_result(op, result, [region.results[place] for region in op.regions])
        elif self._inexact.intersection(op.results):
            args = [self._exact(arg) for arg in op.args]
            is_cast = op.kind is ops.CAST
            self._twins[op.result] = (
                args[0] if is_cast else self._b.emit(op.kind, *args, **op.attrs)
            )
        return self._b.append(op)[:count]

    def _add_result(self, op: Operation, result: Value, yielded: list[Value]) -> None:
        for region, value in zip(op.regions, yielded, strict=True):
            with self._b.inside(region):
                region.results.append(self._exact(value))
        self._twins[result] = Value(Type(I64, result.shape), op, result.name)
        op.results = [*op.results, self._twins[result]]

    def _carry(self, loop: Operation) -> None:
        (body,) = loop.regions
        for first, param, following, result in ops.carried(loop):
            if param in self._inexact:
                loop.args.append(self._exact(first))
                body.params.append(self._twins[param])
                self._add_result(loop, result, [following])
        if loop.kind is ops.FOR and (index := body.params[0]) in self._inexact:
            loop.args[:3] = map(self._exact, loop.args[:3])
            body.params[0] = self._twins[index]
            index.op = Operation(
                ops.CAST, [body.params[0]], {"to": index.dtype}, loop.span, [], [index]
            )
            body.ops.insert(0, index.op)
