"""Only NVIDIA's targets can run a user's PTX."""

from __future__ import annotations

from tilery_compiler.diagnostics import CompileError
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Function


def refuse_assembly(function: Function) -> None:
    for op in function.body.walk():
        if op.kind in ops.ASSEMBLY:
            message = "a kernel cannot hold assembly on this target: PTX runs on NVIDIA's alone"
            hint = "use `cuda` or `sim:sm_90`, or write it with the functions of `libdevice`"
            raise CompileError("unsupported", message, op.span, help=hint)
