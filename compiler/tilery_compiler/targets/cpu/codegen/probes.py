"""Tests a vector of indices, while running, for a pattern that the analysis could not prove.

An index such as `i % width` or `i // width` counts up or stands still in nearly every vector, and a
test for that costs far less than a gather or a division.
"""

from __future__ import annotations

from collections.abc import Callable

from tilery_compiler.analysis.simplify import made_by, unbroadcast
from tilery_compiler.ir import ops
from tilery_compiler.ir.axes import computed_along
from tilery_compiler.ir.core import Operation
from tilery_compiler.ir.types import I8, I16, I32, U8, U16
from tilery_compiler.llvm.elementwise import elementwise
from tilery_compiler.llvm.emitter import Reg
from tilery_compiler.targets.cpu.codegen.vectors import Addresses
from tilery_compiler.targets.cpu.layout import vector_axis

WITHIN_I32 = (I8, U8, I16, U16, I32)


def access(offset: Operation, base: Reg, counts: Reg, use: Callable[[Addresses], Reg]) -> Reg:
    """Calls `use` with the addresses of `offset`, from one base, in the simplest form they have."""
    e, lanes, size = base.emitter, counts.lanes, offset.result.pointee.size
    made = list(computed_along(offset.result, vector_axis(offset.result.shape) or 0))
    kinds, sources = {op.kind for op in made}, [arg for op in made for arg in op.args if arg.shape]
    is_loaded = any(made_by(arg, ops.LOAD) for arg in sources)
    casts = (op for op in made if op.kind is ops.CAST and op.result.element.kind != "float")
    scaled = [op for op in casts if op.args[0].element.kind == "float"]
    divides = not kinds.isdisjoint((ops.QUOT, ops.SHR))
    is_signed = offset.args[1].element.kind == "signed"
    widened = made_by(unbroadcast(offset["count"]), ops.CAST) if counts.bits == 64 else None
    is_narrow = (widened.args[0] if widened else offset["count"]).element in WITHIN_I32

    def gathered() -> Reg:
        indexed = base, counts.resized("i32" if is_narrow else "i64", signed=is_signed)
        # With two coordinates, lanes soon reach another row.
        creeps = len(scaled) == 1 or (divides and not scaled)
        pointers = elementwise(e, offset, [base, counts])
        return use(Addresses(pointers, lanes, size, 1, indexed, creeps and not is_loaded))

    # Indices from memory or from floats seldom count up, unless a remainder is added to them.
    if (is_loaded or scaled) and kinds.isdisjoint((ops.REM, ops.AND)):
        return gathered()
    first = e.lane(counts, 0)
    last = first + (lanes - 1)
    wraps = last < first if is_signed else last.below(first)
    counts_up = ~(e.any((counts - first).ne(e.vector(range(lanes), counts.element))) | wraps)

    def at(step: int) -> Callable[[], Reg]:
        return lambda: use(Addresses(elementwise(e, offset, [base, first]), lanes, size, step))

    def otherwise() -> Reg:
        return e.choose(e.any(counts.ne(first)), gathered, at(0)) if divides else gathered()

    return e.choose(counts_up, at(1), otherwise)


def divide(op: Operation, x: Reg, y: Reg) -> Reg:
    """`quot` or `rem` of a vector by a scalar: one division, if all lanes share their quotient."""
    e, first = x.emitter, x.emitter.lane(x, 0)
    quotient = e.binary("udiv", first, e.max(y, 1))
    rest = x - quotient * y
    differs = e.any(~rest.below(y) | (x < 0)) | (y <= 0)
    return e.choose(
        differs,
        lambda: elementwise(e, op, [x, y]),
        lambda: rest if op.kind is ops.REM else e.splat(quotient, x.lanes),
    )
