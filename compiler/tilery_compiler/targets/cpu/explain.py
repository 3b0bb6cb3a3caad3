"""Tells users, by source line, where a kernel leaves the quick path, why, and what to try."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from tilery_compiler.analysis.access import AccessAnalysis
from tilery_compiler.analysis.simplify import Simplifier, made_by, unbroadcast
from tilery_compiler.diagnostics import Diagnostic, Span
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.core import Block, Function, Operation, Value
from tilery_compiler.ir.rewrite import clone, inputs
from tilery_compiler.targets.cpu.codegen.combine import combines_vectors
from tilery_compiler.targets.cpu.codegen.storage import Storage
from tilery_compiler.targets.cpu.layout import vector_axis
from tilery_compiler.targets.cpu.machine import Machine
from tilery_compiler.targets.cpu.ops import (
    CONTIGUOUS,
    EXTENT,
    HINTS,
    HISTOGRAM,
    INTERVAL,
    LIKELY_STEP,
    PRODUCT,
    STRIDED,
    merged_op,
    usual,
)
from tilery_compiler.targets.cpu.passes.retiling.segments import SHORTEST

_TURN_ARRAY = (
    "store the array with this index last, as a transposed copy; or, in an explicit kernel, "
    "put the tile's last axis on the array's contiguous one"
)
_WHOLE_ROWS = "let this index pick whole rows, and run the last axis straight along them"
_BOUNDS = "bound lanes with `<` and join bounds with `&`; for other conditions, use `where`"
_TILES = "take many at once: index with `arange` in an explicit kernel, or with an `axis`"
#: Up to this many results, a product is held up by copying its operands.
_SMALL_PRODUCT = 32 * 32
#: A matrix may have fewer rows than this, so such a product is judged by its columns alone.
_FEW_ROWS = 16


class _Finding(NamedTuple):
    code: str
    cause: str
    advice: str


def explain(function: Function, machine: Machine) -> str:
    notes = [note.render("note") for note in findings(function, machine)]
    quick = "Every access is contiguous, every mask is a loop bound, and every loop is vectorised."
    return "\n\n".join(filter(None, [*(notes or [quick]), reshaping(function, machine)])) + "\n"


def findings(function: Function, machine: Machine) -> list[Diagnostic]:
    function = clone(function)
    analysis = AccessAnalysis(Simplifier(function))
    everything = list(function.body.walk())
    found = [(op.span, each) for op in everything for each in _findings(op, analysis, machine)]
    # Larger tiles mend the short rows around a small product too.
    if any(each.code == "small-product" for _, each in found):
        found = [(span, each) for span, each in found if each.code != "short-rows"]
    distinct = dict.fromkeys([*_scalar_accesses(function.body, "each program"), *found])
    return [Diagnostic(code, cause, span, help=advice) for span, (code, cause, advice) in distinct]


def reshaping(function: Function, machine: Machine) -> str | None:
    """Why the tiles that run are not those that were written."""
    if merged := merged_op(function):
        most, axis = Storage(function, machine).merges, merged.attrs["axis"]
        if most > 1:
            return f"Up to {most} neighbouring programs along grid axis {axis} run as one."
    elif any(op.kind is EXTENT for op in function.body.walk()):
        return (
            f"Rows are cut where a `%` or `//` by {SHORTEST} or more jumps, which spares it any "
            "gather or division named above."
        )
    return None


def _scalar_accesses(block: Block, turn: str) -> Iterator[tuple[Span, _Finding]]:
    """The lines that reach memory in a loop, or in a kernel, that has no tile at all."""
    if all(value.type.count == 1 for op in block.walk() for value in op.results):
        finding = _Finding("scalar-loop", f"{turn} takes one element, and no vector", _TILES)
        accesses = (op for op in _outside_loops(block) if op.kind in (ops.LOAD, ops.STORE))
        yield from ((_whole_line(op.span), finding) for op in accesses)
    for loop in (op for op in _outside_loops(block) if op.kind in ops.LOOPS):
        yield from _scalar_accesses(loop.regions[0], "each trip")


def _whole_line(span: Span) -> Span:
    text = span.source.line(span.line) or ""
    return replace(span, column=len(text) - len(text.lstrip()) + 1, length=len(text.strip()))


def _outside_loops(block: Block) -> Iterator[Operation]:
    for op in block.ops:
        yield op
        if op.kind is ops.IF:
            yield from (inner for region in op.regions for inner in _outside_loops(region))


def _findings(op: Operation, analysis: AccessAnalysis, machine: Machine) -> Iterator[_Finding]:
    shape = op.args[0].shape if op.args else ()
    axis = vector_axis(shape)
    if op.kind in (ops.ATOMIC, ops.ATOMIC_CAS):
        yield from _atomic(op, axis)
    elif axis is None:
        return
    elif op.kind in (ops.LOAD, ops.STORE):
        yield from (scattered := list(_addresses(op, axis, analysis)))
        if not any(each.code in ("gather", "scatter") for each in scattered):
            yield from _mask(usual(op["mask"]))
        if shape[axis] < machine.lanes < op.args[0].type.count:
            cause = f"rows of {shape[axis]} leave vectors of {machine.lanes} part empty"
            yield _Finding("short-rows", cause, "put a longer axis last, in arrays and in tiles")
    elif op.kind is PRODUCT and _is_small(op.result):
        cause = f"a product of {' x '.join(map(str, op.result.shape))} spends much time on copies"
        yield _Finding("small-product", cause, "give `dot` tiles of 128 to 256 a side")
    elif op.kind is HISTOGRAM:
        cause = "lanes are counted into their bins one at a time"
        yield _Finding("scalar-loop", cause, "use long tiles, so that bins are added up seldom")
    elif op.kind in (ops.REDUCE, ops.SCAN) and not combines_vectors(op):
        cause = "a combine function with loops or tiles takes one lane at a time"
        yield _Finding("scalar-loop", cause, "write it with arithmetic and `where` alone")
    elif op.kind in (ops.QUOT, ops.REM) and op.result.element.bits == 64:
        cause = "64-bit integers are divided lane by lane where the quotients differ"
        advice = "cast both sides with `i32(...)` if they fit, or use two axes for a flat index"
        yield _Finding("scalar-loop", cause, advice)
    elif op.kind is ops.GATHER and vector_axis(unbroadcast(op["indices"]).shape) == axis:
        cause = "the lanes of a tile are picked one by one"
        yield _Finding("gather", cause, "use a slice if the indices are evenly spaced")


def _is_small(product: Value) -> bool:
    rows = product.shape[-2]
    return product.type.count // rows * max(rows, _FEW_ROWS) <= _SMALL_PRODUCT


def _atomic(op: Operation, axis: int | None) -> Iterator[_Finding]:
    if op.attrs["scope"] != "program" and axis is None:
        cause = "it locks its memory against the other threads"
        yield _Finding("atomic", cause, "do it less often: once a program, with larger tiles")
    elif op.attrs["scope"] != "program":
        cause = "each lane, or 16 contiguous bytes, locks its memory against the other threads"
        advice = (
            "combine within a program first, as `sum` and `histogram` do, and add the result once; "
            "or write partial results for a second step"
        )
        yield _Finding("atomic", cause, advice)
    elif axis is not None:
        cause = "lanes that may meet in one element are added one at a time"
        yield _Finding("scalar-loop", cause, "if they are sorted by place, sum over segments")


def _addresses(op: Operation, axis: int, analysis: AccessAnalysis) -> Iterator[_Finding]:
    code = "gather" if op.kind is ops.LOAD else "scatter"
    hint = made_by(usual(op.args[0]), CONTIGUOUS, STRIDED)
    # Loads take small steps with a shuffle, but stores only a step of -1.
    steps = hint is not None and (op.kind is ops.LOAD or abs(hint.attrs.get("step", 1)) == 1)
    if hint is not None and steps and constant(hint["guard"]) is True:
        return
    pointers = usual(op.args[0])
    while described := made_by(pointers, *HINTS):
        pointers = described["pointers"]
    stride = analysis.affine(pointers, axis).stride_along(axis)
    if stride is None:
        cause = "depend on loaded values" if _is_loaded(pointers) else "are not evenly spaced"
        yield _Finding(code, f"along axis {axis} the addresses {cause}", _WHOLE_ROWS)
    elif (step := constant(stride)) is None:
        likely = op.attrs.get(LIKELY_STEP)
        quick = f"only {likely} is shuffled" if likely else "only 1 is contiguous"
        cause = f"the stride along axis {axis} is not known; {quick}"
        yield _Finding(f"possible-{code}", cause, _TURN_ARRAY)
    elif step == 0 and op.kind is ops.LOAD:
        return
    elif not steps:
        cause = f"along axis {axis} the addresses are {step} elements apart"
        yield _Finding(code, cause, _TURN_ARRAY)
    elif hint is not None and hint.attrs.get("may_jump"):
        cause = "rows are contiguous unless an index wraps or is clamped"
        yield _Finding(f"possible-{code}", cause, "use a mask, or `else`, where either will do")


def _mask(mask: Value) -> Iterator[_Finding]:
    interval = made_by(mask, INTERVAL)
    rest = interval["within"] if interval else mask
    if constant(rest) is None:
        cause = "depends on loaded values" if _is_loaded(rest) else "is more than a range of lanes"
        yield _Finding("lane-mask", f"the mask {cause}, so it is applied to every vector", _BOUNDS)


def _is_loaded(tile: Value) -> bool:
    work, seen = [tile], {tile}
    for value in work:
        if value.shape and value.op is not None:
            if value.op.kind is ops.LOAD:
                return True
            work += (arg for arg in inputs(value.op) if arg not in seen)
            seen.update(work)
    return False
