"""Keeps one pointer in a thread for a whole tile of them, where their strides are known.

Left alone, LLVM carries a 64-bit pointer for each of a thread's rows round a loop. Made from the
first as it is needed, each takes one instruction and no register.
"""

from __future__ import annotations

from tilery_compiler.analysis.access import AccessAnalysis
from tilery_compiler.analysis.simplify import Simplifier, unbroadcast
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.core import Function, Operation, Value
from tilery_compiler.ir.rewrite import rewrite
from tilery_compiler.ir.types import I32
from tilery_compiler.targets.nvidia.layout import WARP_SIZE
from tilery_compiler.targets.nvidia.ops import MOST_VISIBLE_POINTERS, STRIDED


def stride_pointers(function: Function, warps: int) -> None:
    b = Simplifier(function)
    analysis = AccessAnalysis(b)

    def narrowed(stride: Value) -> Value:
        low, high = I32.limits
        fits = low <= b.facts(stride).low and b.facts(stride).high <= high
        return b.cast(stride, I32) if fits else stride

    def visit(op: Operation) -> None:
        if op.kind in ops.ACCESSES and (shape := op.args[0].shape):
            form = analysis.affine(op.args[0], None)
            base, is_plain = unbroadcast(form.base), None not in map(constant, form.strides)
            is_plain &= op.args[0].type.count <= MOST_VISIBLE_POINTERS * WARP_SIZE * warps
            if constant(form.guard) is True and not base.shape and not is_plain:
                op.args[0] = b.emit(STRIDED, base, *map(narrowed, form.strides), shape=shape)

    rewrite(function, b, visit)
