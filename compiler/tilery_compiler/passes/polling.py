"""A loop that only another program can end must be kept, and must read memory on every trip."""

from __future__ import annotations

from tilery_compiler.analysis.spin_loops import spin_loops
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Function


def make_polls_volatile(function: Function) -> None:
    for loop in spin_loops(function).values():
        for value in () if loop.carried else loop.polled:
            if value.op is not None and value.op.kind is ops.LOAD:
                value.op.attrs["volatile"] = True
