"""Stops in Python's debugger, in a frame that stands at the kernel's own source line."""

from __future__ import annotations

import json
import linecache
import sys
from collections.abc import Mapping, Sequence

import numpy as np

from tilery_compiler.backend import BoundedPointer, Grid
from tilery_compiler.checking.arrays import ArrayMemory
from tilery_compiler.host_memory import array_at
from tilery_compiler.ir.core import Operation, Value
from tilery_compiler.ir.types import Array

#: The most elements that the summary shows of a variable. The debugger shows them all.
_SHOWN = 8


def stop(
    op: Operation, args: Sequence[Array], program: Grid, memories: Mapping[Value, BoundedPointer]
) -> None:
    variables = json.loads(op.attrs["constants"])
    for name, value, array in zip(op.attrs["names"].split(), op.args, args, strict=True):
        memory = memories.get(value)
        if isinstance(memory, ArrayMemory):
            array = array_at(memory.address, memory.dtype, memory.shape, memory.strides)
        variables[name] = array.copy()
    source, line = op.span.source, op.span.line
    lines = [f"program {program} stopped at {op.span}", f"{line} | {source.line(line) or ''}"]
    lines += (f"  {name} = {_summary(value)}" for name, value in variables.items())
    sys.stdout.write("\n".join(lines) + "\n")

    if source.text and not linecache.getlines(source.name):
        linecache.cache[source.name] = (0, None, source.text.splitlines(True), source.name)
    code = compile("\n" * (line - 1) + "breakpoint()", source.name, "exec")
    exec(code.replace(co_name="kernel"), {"np": np, "program": program, **variables})


def _summary(value: object) -> str:
    if not isinstance(value, np.ndarray):
        return repr(value)
    first = ", ".join(map(str, value.flat[:_SHOWN])) + ", ..." * (value.size > _SHOWN)
    return f"{first}  ({value.dtype}{list(value.shape) or ''})"
