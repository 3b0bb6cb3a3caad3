"""Finds, with no reference, a result that is lost to an overflow on the way to it.

An infinity or a NaN from large inputs may be right: `exp(x)` overflows, and `sqrt(9 - x)` has no
value. So the factor is found at which the first one appears. It is a fault if a step overflows just
there, while the results just below it are nowhere near their type's limit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import numpy as np

from tilery.frontend.signature import Parameter
from tilery.tools.reference import first_index
from tilery.tools.spectest.calls import Arrays
from tilery.tools.spectest.values import LARGEST_FACTOR, RANGES_HINT, dtype_of, scaled
from tilery_compiler.diagnostics import KernelError
from tilery_compiler.ir.types import float_info

#: Below this factor, a product of thousands of inputs overflows in one order and not in another.
_LEAST_FACTOR = 4
_HALVINGS = 14


def counting_overflows(run: Callable[[], Arrays]) -> tuple[Arrays, int]:
    """With how many of NumPy's steps overflowed, the interpreter's among them."""
    overflows: list[str] = []
    with np.errstate(over="call", call=lambda kind, _: overflows.append(kind)):
        return run(), len(overflows)


class _Run:
    def __init__(self, at_scale: Callable[[float], Arrays], factor: float) -> None:
        self.outputs, self.overflows = counting_overflows(lambda: at_scale(factor))
        self.factor, self.lost = factor, _first_not_finite(self.outputs)

    @property
    def is_moderate(self) -> bool:
        floats = (x for x in self.outputs.values() if dtype_of(x).is_float)
        return all(
            np.all(np.abs(x.astype(np.float64)) <= math.sqrt(float_info(dtype_of(x)).max))
            for x in floats
        )


def needless_overflow(
    at_scale: Callable[[float], Arrays], outputs: Arrays, arrays: Mapping[str, Parameter]
) -> None:
    """Raises for one. `outputs` are those at the largest factor."""
    if not _first_not_finite(outputs) or not (above := _Run(at_scale, LARGEST_FACTOR)).overflows:
        return
    below = _Run(at_scale, _LEAST_FACTOR)
    for _ in range(_HALVINGS):
        if not below.is_moderate:
            return
        middle = _Run(at_scale, math.sqrt(below.factor * above.factor))
        below, above = (below, middle) if middle.lost else (middle, above)
    if above.lost and below.is_moderate and above.overflows > below.overflows:
        name, index = above.lost
        was, now = below.outputs[name][index], above.outputs[name][index]
        where = scaled(above.factor).text.removeprefix(",")
        message = f"`{name}{list(index)}` jumps from {was!s} to {now!s}{where}: a step overflows"
        hint = f"subtract the peak before `exp`, or compute in a wider type; {RANGES_HINT}"
        raise KernelError("overflow", message, arrays[name].span, help=hint)


def _first_not_finite(outputs: Arrays) -> tuple[str, tuple[int, ...]] | None:
    for name, array in outputs.items():
        if (lost := ~np.isfinite(array.astype(np.float64))).any():
            return name, first_index(lost)
    return None
