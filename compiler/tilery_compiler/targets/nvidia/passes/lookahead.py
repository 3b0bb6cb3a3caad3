"""Finds the loads that may be made some trips ahead of their loop, and marks them `ahead=true`.

They are those that feed a dot, or any in a loop that names its own stages. Nothing in the loop may
disturb them, and their addresses must not need its products. `pipeline.py` moves them, once tiles
have layouts.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from tilery_compiler.analysis.memory import MemoryAnalysis
from tilery_compiler.graphs import reachable
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.core import Effect, Function, Operation, Value

#: Keeps the distance of some trips within any index that has 32 bits.
_LONGEST_STEP = 2**24
#: More would hide no more latency.
_MOST_STAGES = 16


@dataclass(frozen=True)
class LoopSlice:
    """The part of a loop that computes some values, in this trip and all later ones."""

    ops: list[Operation]
    #: The first value, the parameter and the next value of what it needs carried.
    carried: list[tuple[Value, Value, Value]]


def slice_for(loop: Operation, values: Iterable[Value]) -> LoopSlice:
    (body,) = loop.regions
    inside, nexts = set(body.ops), {each[1]: each[2] for each in ops.carried(loop)}

    def sources(value: Value) -> list[Value]:
        if value in nexts:
            return [nexts[value]]
        return value.op.args if value.op and value.op in inside else []

    needed = reachable(values, sources)
    return LoopSlice(
        [op for op in body.ops if not needed.isdisjoint(op.results)],
        [each[:3] for each in ops.carried(loop) if each[1] in needed],
    )


def reads_zeros_outside(load: Operation) -> bool:
    """That is all that asynchronous copies can fill in."""
    other = constant(load["other"])
    return other == 0 and math.copysign(1, other) > 0 and not load.attrs.get("volatile")


def mark_pipelined_loads(function: Function, stages: int) -> None:
    """Also gives every loop its `stages`, if its author did not."""
    memory = MemoryAnalysis(function)
    for loop in function.body.walk():
        if loop.kind is not ops.FOR or not _is_regular(loop):
            continue
        work = loop.regions[0].ops if "stages" in loop.attrs else _feeding_dots(loop)
        loop.attrs["stages"] = min(loop.attrs.get("stages", stages), _MOST_STAGES)
        for load in (op for op in work if op.kind is ops.LOAD and loop.attrs["stages"] > 1):
            needed = slice_for(loop, load.args[:2]).ops
            movable = (_may_run_early(op, loop, memory) for op in (load, *needed))
            if load.result.shape and reads_zeros_outside(load) and all(movable):
                load.attrs["ahead"] = True


def _is_regular(loop: Operation) -> bool:
    inner = (op for op in loop.regions[0].walk() if op.kind in ops.LOOPS)
    is_innermost = not any(each.kind is ops.DOT for op in inner for each in op.walk())
    step = constant(loop["step"]) or 0
    return is_innermost and 0 < step <= _LONGEST_STEP and loop["step"].dtype.bits >= 32


def _feeding_dots(loop: Operation) -> list[Operation]:
    (body,), feeding = loop.regions, set[Value]()
    for op in reversed(list(body.walk())):
        is_lanewise = op.kind.elementwise or op.kind in (ops.PERMUTE, ops.RESHAPE)
        if op.kind is ops.DOT:
            feeding.update(op.args[:2])
        elif is_lanewise and op.result in feeding:
            feeding.update(op.args)
    return [op for op in body.ops if op.kind is ops.LOAD and op.result in feeding]


def _may_run_early(op: Operation, loop: Operation, memory: MemoryAnalysis) -> bool:
    if op.kind is not ops.LOAD:
        return op.kind.effect is Effect.PURE and not op.regions and op.kind not in _TOO_COSTLY
    return not op.attrs.get("volatile") and not any(
        memory.may_alias(other.args[0], op.args[0])
        if other.attrs.get("order") == "relaxed"
        else memory.disturbs(other, op.args[0])
        for other in loop.walk()
    )


_TOO_COSTLY = (ops.DOT, ops.GATHER)
