"""Tells users, by source line, where a kernel leaves the quick path and why."""

from __future__ import annotations

from collections.abc import Iterator

from tilery_compiler.analysis.access import AccessAnalysis
from tilery_compiler.analysis.simplify import Simplifier, made_by, unbroadcast
from tilery_compiler.diagnostics import Diagnostic
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.core import Function, Op, Value
from tilery_compiler.ir.rewrite import clone, inputs
from tilery_compiler.targets.cpu.codegen.combine import combines_vectors
from tilery_compiler.targets.cpu.codegen.storage import Storage
from tilery_compiler.targets.cpu.layout import vector_axis
from tilery_compiler.targets.cpu.machine import Machine
from tilery_compiler.targets.cpu.ops import (
    CONTIGUOUS,
    EXTENT,
    HISTOGRAM,
    INTERVAL,
    STRIDED,
    merged_op,
)
from tilery_compiler.targets.cpu.passes.retiling.segments import SHORTEST


def explain(function: Function, machine: Machine) -> str:
    function = clone(function)
    analysis = AccessAnalysis(Simplifier(function))
    notes = dict.fromkeys(
        Diagnostic(code, message, op.span).render("note")
        for op in list(function.body.walk())
        for code, message in _findings(op, analysis, machine)
    )
    quick = "Every access is contiguous, every mask is a loop bound, and every loop is vectorised."
    return "\n\n".join([*(notes or [quick]), *_reshaping(function, machine)]) + "\n"


def _reshaping(function: Function, machine: Machine) -> Iterator[str]:
    """Why the tiles that run are not those that were written."""
    if merged := merged_op(function):
        most, axis = Storage(function, machine).merges, merged.attrs["axis"]
        if most > 1:
            yield f"Up to {most} neighbouring programs along grid axis {axis} run as one."
    elif any(op.kind is EXTENT for op in function.body.walk()):
        yield (
            f"Rows are cut where a `%` or `//` by {SHORTEST} or more jumps, which spares it any "
            "gather or division named above."
        )


def _findings(op: Op, analysis: AccessAnalysis, machine: Machine) -> Iterator[tuple[str, str]]:
    shape = op.args[0].shape if op.args else ()
    if (axis := vector_axis(shape)) is None:
        return
    if op.kind in (ops.LOAD, ops.STORE):
        yield from _addresses(op, axis, analysis)
        yield from _mask(op["mask"])
        if shape[axis] < machine.lanes < op.args[0].type.count:
            yield "short-rows", f"rows of {shape[axis]} leave vectors of {machine.lanes} part empty"
    elif op.kind in (ops.ATOMIC, ops.ATOMIC_CAS):
        yield "scalar-loop", "atomics take one lane at a time, or 16 contiguous bytes"
    elif op.kind is HISTOGRAM:
        yield "scalar-loop", "lanes are counted into their bins one at a time"
    elif op.kind in (ops.REDUCE, ops.SCAN) and not combines_vectors(op):
        yield "scalar-loop", "a combine function with loops or tiles takes one lane at a time"
    elif op.kind in (ops.QUOT, ops.REM) and op.result.element.bits == 64:
        yield "scalar-loop", "64-bit integers are divided lane by lane where the quotients differ"
    elif op.kind is ops.GATHER and vector_axis(unbroadcast(op["indices"]).shape) == axis:
        yield "gather", "the lanes of a tile are picked one by one"


def _addresses(op: Op, axis: int, analysis: AccessAnalysis) -> Iterator[tuple[str, str]]:
    code = "gather" if op.kind is ops.LOAD else "scatter"
    hint = made_by(op.args[0], CONTIGUOUS, STRIDED)
    # Loads take small steps with a shuffle, but stores only a step of -1.
    steps = hint is not None and (op.kind is ops.LOAD or abs(hint.attrs.get("step", 1)) == 1)
    if hint is not None and steps and constant(hint["guard"]) is True:
        return
    pointers = hint["pointers"] if hint else op.args[0]
    stride = analysis.affine(pointers, axis).stride_along(axis)
    if stride is None:
        cause = "depend on loaded values" if _is_loaded(pointers) else "are not evenly spaced"
        yield code, f"along axis {axis} the addresses {cause}"
    elif (step := constant(stride)) is None:
        yield f"possible-{code}", f"the stride along axis {axis} is not known; only 1 is contiguous"
    elif not steps:
        yield code, f"along axis {axis} the addresses are {step} elements apart"
    elif hint is not None and hint.attrs.get("may_jump"):
        yield f"possible-{code}", "rows are contiguous unless an index wraps or is clamped"


def _mask(mask: Value) -> Iterator[tuple[str, str]]:
    interval = made_by(mask, INTERVAL)
    rest = interval["within"] if interval else mask
    if constant(rest) is None:
        cause = "depends on loaded values" if _is_loaded(rest) else "is more than a range of lanes"
        yield "lane-mask", f"the mask {cause}, so it is applied to every vector"


def _is_loaded(tile: Value) -> bool:
    work, seen = [tile], {tile}
    for value in work:
        if value.shape and value.op is not None:
            if value.op.kind is ops.LOAD:
                return True
            work += (arg for arg in inputs(value.op) if arg not in seen)
            seen.update(work)
    return False
