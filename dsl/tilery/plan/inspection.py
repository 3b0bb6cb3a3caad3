"""Tells a back end that checks accesses which arrays its pointers stand for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tilery.arrays.layout import Layout
from tilery_compiler.checking.arrays import ArrayMemory
from tilery_compiler.ir.types import Array


class Inspected(NamedTuple):
    """A pointer argument of a launch."""

    place: int
    slot: int
    layout: Layout
    #: An output or scratch that has no values until a kernel writes them.
    is_blank: bool


def attach_layouts(
    arguments: list[Any], arrays: Sequence[Inspected], written: dict[int, Array]
) -> None:
    """`written` has, by slot, the elements of blank arrays that a call has written so far."""
    for place, slot, layout, is_blank in arrays:
        if is_blank and slot not in written:
            start, stop = layout.extent
            written[slot] = np.zeros((stop - start) // layout.dtype.size, bool)
        known = written[slot] if is_blank else None
        arguments[place] = ArrayMemory.of(
            arguments[place], layout.dtype, layout.shape, layout.strides, known
        )
