"""Elementwise ops: the shared lowering, except where the GPU has a quicker way."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Op, OpDef
from tilery_compiler.ir.types import BF16, F16, F32
from tilery_compiler.llvm.elementwise import elementwise
from tilery_compiler.llvm.emitter import Emitter, Reg


def lanewise(e: Emitter, op: Op, lanes: Sequence[Sequence[Reg]]) -> list[Reg]:
    """The result for the operands of each lane."""
    if op.kind in _APPROXIMATIONS and op.result.dtype is F32 and not op.attrs.get("exact"):
        return [_APPROXIMATIONS[op.kind](*args) for args in lanes]
    width = min(len(lanes), _vector_width(op))
    if width == 1:
        return [elementwise(e, op, args) for args in lanes]
    results = []
    for first in range(0, len(lanes), width):
        vectors = [e.gather(part) for part in zip(*lanes[first : first + width], strict=True)]
        vector = elementwise(e, op, vectors)
        results += [e.lane(vector, lane) for lane in range(width)]
    return results


def _vector_width(op: Op) -> int:
    if op.kind in (ops.SIN, ops.COS):
        return 8  # they share one copy of the long code for huge angles
    # One instruction converts, or computes, both halves of a register.
    return 2 if op.result.element in (F16, BF16) and op.kind is not ops.SELECT else 1


def _instruction(name: str) -> Callable[..., Reg]:
    def emit(*args: Reg) -> Reg:
        names = ", ".join(f"${place}" for place in range(len(args) + 1))
        call = f'asm "{name}.f32 {names};", "=f{",f" * len(args)}"({", ".join(map(str, args))})'
        return args[0].emitter.pure(
            f"call float {call} memory(none) nounwind willreturn", "float", 0, *args
        )

    return emit


#: docs/nvidia.md gives their errors.
_APPROXIMATIONS: dict[OpDef, Callable[..., Reg]] = {
    ops.DIV: _instruction("div.full"),
    ops.SQRT: _instruction("sqrt.approx"),
    ops.RSQRT: _instruction("rsqrt.approx"),
    ops.EXP: lambda x: _instruction("ex2.approx")(x * math.log2(math.e)),
    ops.EXP2: _instruction("ex2.approx.ftz"),
}
