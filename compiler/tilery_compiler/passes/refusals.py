"""Refuses the ops that a target cannot run."""

from __future__ import annotations

from tilery_compiler.diagnostics import CompileError
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Function


def refuse_breakpoints(function: Function) -> None:
    """Compiled code has no frames to stop in."""
    for op in function.body.walk():
        if op.kind is ops.BREAKPOINT:
            hint = 'set TILERY_TARGET=interpreter, or use `with tilery.target("interpreter"):`'
            message = "`breakpoint()` works only under the interpreter"
            raise CompileError("breakpoint", message, op.span, help=hint)


def refuse_assembly(function: Function) -> None:
    for op in function.body.walk():
        if op.kind in ops.ASSEMBLY:
            message = "a kernel cannot hold assembly on this target: PTX runs on NVIDIA's alone"
            hint = "use `cuda` or `sim:sm_90`, or write it with the functions of `libdevice`"
            raise CompileError("unsupported", message, op.span, help=hint)
