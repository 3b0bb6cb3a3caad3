"""Which bytes belong to an argument, and how a report names one of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from tilery_compiler.backend import BoundedPointer, Grid
from tilery_compiler.diagnostics import KernelError, Span
from tilery_compiler.ir.types import Array, DType, Shape


class ArrayMemory(BoundedPointer):
    """A `BoundedPointer` that also tells which array was passed, so that checks can be exact."""

    dtype: DType
    shape: Shape
    #: In elements.
    strides: tuple[int, ...]
    #: For an output that starts without values: which elements of its footprint have been written.
    #: The launches of one call share it.
    written: Array | None

    @classmethod
    def of(
        cls,
        memory: BoundedPointer,
        dtype: DType,
        shape: Shape,
        strides: tuple[int, ...],
        written: Array | None = None,
    ) -> ArrayMemory:
        self = cls(*memory)
        self.dtype, self.shape, self.strides, self.written = dtype, shape, strides, written
        return self


@dataclass(frozen=True)
class Footprint:
    """`size` bytes from `start`, which counts from the argument's address, less any gaps."""

    start: int
    size: int
    #: Pairs, outermost first: of every `pitch` bytes, only the first `filled` count.
    gaps: tuple[tuple[int, int], ...] = ()

    def holds(self, offsets: Array, size: int) -> Array:
        """Whether the `size` bytes at each offset from the argument's address are all inside."""
        places = offsets - self.start
        inside: Array = (places >= 0) & (places <= self.size - size)
        for pitch, filled in self.gaps:
            places = places % pitch
            inside &= places <= filled - size
        return inside


def footprint(memory: BoundedPointer) -> Footprint:
    if isinstance(memory, ArrayMemory):
        return _footprint(memory.shape, memory.strides, memory.dtype.size)
    return Footprint(memory.start - memory.address, memory.stop - memory.start)


@lru_cache(1024)
def _footprint(shape: Shape, strides: tuple[int, ...], itemsize: int) -> Footprint:
    if 0 in shape:
        return Footprint(0, 0)
    axes = [(step * itemsize, size) for step, size in zip(strides, shape, strict=True) if size > 1]
    gaps: list[tuple[int, int]] = []
    reach = period = itemsize
    for step, size in sorted((abs(step), size) for step, size in axes if step):
        if step < reach:
            gaps = []  # Windows that overlap may fill each other's gaps.
        elif step != period:
            gaps.insert(0, (step, reach))
        overlaps, reach = step < reach, reach + (size - 1) * step
        period = reach if overlaps else size * step
    return Footprint(sum(min(step, 0) * (size - 1) for step, size in axes), reach, tuple(gaps))


def offsets_from(memory: BoundedPointer, addresses: Array) -> Array:
    """Signed distances in bytes from an argument's address."""
    return np.asarray(addresses - np.uint64(memory.address)).view(np.int64)


def element_name(name: str, memory: BoundedPointer, address: int, size: int) -> str:
    """Such as "`y[2, 5]`", or without a shape to go by, "element 21 of `y`"."""
    offset = address - memory.address
    if isinstance(memory, ArrayMemory):
        left, index = (offset - footprint(memory).start) // memory.dtype.size, [*memory.shape]
        for axis in sorted(range(len(index)), key=lambda axis: -abs(memory.strides[axis])):
            step, last = memory.strides[axis], memory.shape[axis] - 1
            count = min(left // abs(step), last) if step else 0
            left -= count * abs(step)
            index[axis] = last - count if step < 0 else count
        if left == 0 and offset >= footprint(memory).start and 0 not in memory.shape:
            return f"`{name}{index}`"
    return f"element {offset // size} of `{name}`"


def access_name(kind: str, program: Grid, lane: Sequence[int]) -> str:
    """The subject of a report. `lane` is empty for a scalar."""
    return f"`{kind}` in program {program}" + (f", lane {list(lane)}," if lane else "")


def out_of_bounds(
    access: str, span: Span | None, address: int, size: int, memories: Mapping[str, BoundedPointer]
) -> KernelError:
    """For `size` bytes at `address`, which should lie in one of the `memories`."""
    name, memory = min(memories.items(), key=lambda item: abs(address - item[1].address))
    offset, area = (address - memory.address + 2**63) % 2**64 - 2**63, footprint(memory)
    hint = "check the offsets, and mask off the lanes that lie outside the array"
    if area.size == 0:
        extent = "which is empty"
    elif isinstance(memory, ArrayMemory) and 0 <= offset - area.start <= area.size - size:
        extent = f"in a gap of that view: shape {[*memory.shape]}, strides {[*memory.strides]}"
        hint = "step by the array's own strides, and mask each axis by its size"
    else:
        first, last = area.start // size, (area.start + area.size - 1) // size
        extent = f"which spans elements {first} to {last}"
    message = f"{access} reaches element {offset // size} of `{name}`, {extent}"
    return KernelError("out-of-bounds", message, span, help=hint)
