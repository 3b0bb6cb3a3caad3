"""What Python's `print` and `breakpoint` mean in a kernel of either language."""

from __future__ import annotations

import json
from pathlib import PurePath
from typing import Any

from tilery import language
from tilery.frontend.lowering.state import Lowering
from tilery.frontend.nodes import text_at
from tilery.language.context import builder, builtin, current
from tilery.language.places import ArrayParameter
from tilery.language.values import is_runtime, leaves, tensor
from tilery_compiler.ir import ops


@builtin
def print(*values: Any, hex: Any = False) -> None:
    """Compile-time values label the run-time ones after them, and each label starts a line."""
    span = builder().span
    lines: list[tuple[list[str], list[tensor]]] = []
    if not values or not isinstance(values[0], str):
        lines.append(([f"{PurePath(span.source.name).name}:{span.line}: {text_at(span)}:"], []))
    for value in values:
        if is_runtime(value):
            lines[-1][1].extend(leaf for leaf in leaves(value) if isinstance(leaf, tensor))
        elif lines and not lines[-1][1]:
            lines[-1][0].append(str(value))
        else:
            lines.append(([str(value)], []))
    for words, tiles in lines:
        language.device_print(" ".join(words), *tiles, hex=hex)


@builtin
def breakpoint() -> None:
    """Shows the variables of the kernel or helper in which it stands."""
    low = current()
    assert isinstance(low, Lowering)
    tiles, constants = {}, {}
    for name, value in low.frame.variables.items():
        if isinstance(value, ArrayParameter | tensor):
            tiles[name] = (value.base if isinstance(value, ArrayParameter) else value).handle
        elif name.isidentifier() and not is_runtime(value):
            constants[name] = value if isinstance(value, int | float | None) else str(value)
    attrs = {"names": " ".join(tiles), "constants": json.dumps(constants)}
    builder().op(ops.BREAKPOINT, list(tiles.values()), (), **attrs)
