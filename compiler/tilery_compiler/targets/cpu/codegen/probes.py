"""Tests a vector of indices, while running, for a pattern that the analysis could not prove.

An index such as `i % width` or `i // width` counts up or stands still in nearly every vector, and a
test for that costs far less than a gather or a division.
"""

from __future__ import annotations

from collections.abc import Callable

from tilery_compiler.analysis.simplify import made_by
from tilery_compiler.ir import ops
from tilery_compiler.ir.axes import computed_along
from tilery_compiler.ir.core import Op
from tilery_compiler.llvm.elementwise import elementwise
from tilery_compiler.llvm.emitter import Reg
from tilery_compiler.targets.cpu.codegen.vectors import Addresses
from tilery_compiler.targets.cpu.layout import vector_axis

#: In bytes, an offset of fewer narrow elements than this still fits in i32.
_NEAR = 2**29


def access(offset: Op, base: Reg, counts: Reg, use: Callable[[Addresses], Reg]) -> Reg:
    """Calls `use` with the addresses of `offset`, from one base, in the simplest form they have."""
    e, lanes, size = base.emitter, counts.lanes, offset.result.pointee.size
    if _is_looked_up(offset):
        return _looked_up(offset, base, counts, use)
    first = e.lane(counts, 0)
    last = first + (lanes - 1)
    wraps = last < first if offset.args[1].element.kind == "signed" else last.below(first)
    counts_up = ~(e.any((counts - first).ne(e.vector(range(lanes), counts.element))) | wraps)

    def at(count: Reg, step: int = 1) -> Callable[[], Reg]:
        return lambda: use(Addresses(elementwise(e, offset, [base, count]), lanes, size, step))

    def otherwise() -> Reg:
        if not _divides(offset):
            return at(counts)()
        return e.choose(e.any(counts.ne(first)), at(counts), at(first, 0))

    return e.choose(counts_up, at(first), otherwise)


def _looked_up(offset: Op, base: Reg, counts: Reg, use: Callable[[Addresses], Reg]) -> Reg:
    e, lanes, size = base.emitter, counts.lanes, offset.result.pointee.size

    def wide() -> Reg:
        return use(Addresses(elementwise(e, offset, [base, counts]), lanes, size))

    def narrow() -> Reg:
        short = counts.to("trunc", "i32")
        return use(Addresses(e.address(base, short, size), lanes, size, narrow=(base, short)))

    if size >= 4 or counts.bits < 64:
        return wide()
    return e.choose(e.any(~counts.below(_NEAR)), wide, narrow, rarely=True)


def _is_looked_up(offset: Op) -> bool:
    """Indices from memory or from floats seldom count up, unless a remainder is added to them."""
    made = list(computed_along(offset.result, vector_axis(offset.result.shape) or 0))
    sources = (arg for op in made for arg in op.args if arg.shape)
    is_data = any(made_by(arg, ops.LOAD) or arg.element.kind == "float" for arg in sources)
    return is_data and not any(op.kind in (ops.REM, ops.AND) for op in made)


def _divides(offset: Op) -> bool:
    made = computed_along(offset.result, vector_axis(offset.result.shape) or 0)
    return any(op.kind in (ops.QUOT, ops.SHR) for op in made)


def divide(op: Op, x: Reg, y: Reg) -> Reg:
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
