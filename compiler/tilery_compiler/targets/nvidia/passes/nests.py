"""Flattens a nest of loops that only sums products, so that one pipeline runs through all of it.

A convolution's innermost loop has two or three trips, which would end before its pipeline is full.

    for i in range(m):                  i, j = 0, 0
        row = i * stride                for trip in range(m * n):
        for j in range(n):                  row = i * stride
            total += dot(...)               total += dot(...)
                                            i, j = (i + 1, 0) if j == n - 1 else (i, j + 1)
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial, reduce

from tilery_compiler.analysis.simplify import Simplifier, made_by
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.core import Block, Effect, Function, Operation, Value
from tilery_compiler.ir.rewrite import rewrite, use_counts
from tilery_compiler.ir.types import BOOL, I32, I64, DType, Type
from tilery_compiler.targets.nvidia.ops import CONVERT
from tilery_compiler.targets.nvidia.passes.builder import LayoutBuilder
from tilery_compiler.targets.nvidia.passes.pipeline import can_run_ahead


def flatten_nests(function: Function, warps: int) -> None:
    b, facts = LayoutBuilder(function, warps), Simplifier(function).facts
    loops = [op for op in function.body.walk() if op.kind is ops.FOR]
    around = {last: loop for loop in loops for last in loop.regions[0].ops[-1:]}
    found = (_nest_of(loop, around, use_counts(function)) for loop in filter(_sums_products, loops))
    nests = {nest[0]: nest for nest in found if nest[1:]}

    def visit(op: Operation) -> list[Value] | None:
        if op not in nests:
            return None
        lengths = (facts(loop["stop"]).high - facts(loop["start"]).low for loop in nests[op])
        # A count that overflows 64 bits is that of loops which would never end.
        return _flattened(b, nests[op], I32 if math.prod(lengths) <= I32.limits[1] else I64)

    rewrite(function, b, visit)


def _sums_products(loop: Operation) -> bool:
    """Whether it is pipelined, and carries nothing but the result of a dot."""
    (body,) = loop.regions
    is_straight = any(map(can_run_ahead, body.ops)) and not any(op.regions for op in body.ops)
    return is_straight and len(body.results) == 1 and bool(made_by(body.results[0], ops.DOT))


def _nest_of(
    innermost: Operation, around: Mapping[Operation, Operation], uses: Mapping[Value, int]
) -> list[Operation]:
    """The loops that hand the sum on, and add only indices. The outermost comes first."""
    nest = [innermost]
    while (outer := around.get(nest[0])) and _step(outer) > 0:
        (body,) = outer.regions
        varying = {*body.params, *(value for op in body.ops for value in op.results)}
        hands_on = (body.params[1:], body.results) == (nest[0].args[3:], nest[0].results)
        is_rectangular = all(varying.isdisjoint(loop.args[:3]) for loop in nest)
        is_perfect = hands_on and uses[body.params[1]] == 1 and all(map(_is_index, body.ops[:-1]))
        if not (is_rectangular and is_perfect):
            break
        nest.insert(0, outer)
    return nest


def _is_index(op: Operation) -> bool:
    """Whether it is cheap enough to be done again in each trip."""
    is_cheap = op.kind.effect is Effect.PURE and op.kind not in (CONVERT, ops.DOT, ops.GATHER)
    has_floats = any(isinstance(x.element, DType) and x.dtype.is_float for x in op.results)
    return is_cheap and not (has_floats or op.regions)


def _flattened(b: LayoutBuilder, nest: Sequence[Operation], dtype: DType) -> list[Value]:
    bodies = [loop.regions[0] for loop in nest]
    indices, (last,) = [body.params[0] for body in bodies], nest[-1].regions
    trips = [_trips(b, loop) for loop in nest]
    count = reduce(partial(b.apply, ops.MUL), (b.cast(each, dtype) for each in trips))
    ends = [_last_index(b, *each) for each in zip(nest, trips, strict=True)]
    flat = Block([Value(Type(dtype)), last.params[1], *indices], results=[*last.results])
    flat.ops = [*(op for body in bodies[:-1] for op in body.ops[:-1]), *last.ops]
    advances, following = b.const(True, BOOL), list[Value]()
    with b.inside(flat):
        for loop, index, end in reversed([*zip(nest, indices, ends, strict=True)]):
            later = b.apply(ops.SELECT, advances, b.apply(ops.ADD, index, loop["step"]), index)
            if loop is not nest[0]:
                advances = b.apply(ops.AND, advances, b.apply(ops.EQ, index, end))
                later = b.apply(ops.SELECT, advances, loop["start"], later)
            following.insert(0, later)
    flat.results += following
    firsts = [nest[0].args[3], *(loop["start"] for loop in nest)]
    attrs = {key: value for loop in nest for key, value in loop.attrs.items()}
    bounds = b.const(0, dtype), count, b.const(1, dtype)
    return b.op(ops.FOR, [*bounds, *firsts], [flat], **attrs)[:1]


def _step(loop: Operation) -> int:
    return int(constant(loop["step"]) or 0)


def _trips(b: LayoutBuilder, loop: Operation) -> Value:
    distance, step = b.distance(loop), _step(loop)
    has_rest = b.apply(ops.NE, b.apply(ops.REM, distance, step), 0)
    return b.apply(ops.ADD, b.apply(ops.QUOT, distance, step), b.cast(has_rest, distance.dtype))


def _last_index(b: LayoutBuilder, loop: Operation, trips: Value) -> Value:
    steps = b.cast(b.apply(ops.SUB, trips, 1), loop["start"].dtype)
    return b.apply(ops.ADD, loop["start"], b.apply(ops.MUL, steps, loop["step"]))
