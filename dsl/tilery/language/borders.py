"""The index that a read with `border=` takes in place of one outside its array."""

from __future__ import annotations

from tilery.language import arguments
from tilery.language.math import maximum, minimum
from tilery.language.semantic import convert
from tilery.language.values import Operand, tensor
from tilery_compiler.ir.types import I64


def mode_of(border: object) -> str | None:
    if border is None:
        return None
    return arguments.choice(border, ("clamp", "wrap", "mirror"), "`border`")


def inside(mode: str, index: tensor, size: Operand) -> tensor:
    """Each form ends in a step by which `frontend.padding` knows that no lane is outside."""
    index, size = convert(index, I64), convert(size, I64)
    if mode == "wrap":
        wrapped: tensor = (index % size + size) % size
        return wrapped
    if mode == "mirror":
        period = maximum(2 * size - 2, 1)
        distance = maximum(index, -index) % period
        index = minimum(distance, period - distance)
    return maximum(minimum(index, size - 1), 0)
