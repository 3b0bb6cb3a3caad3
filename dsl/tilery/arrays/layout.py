"""Where an array's elements lie, relative to its first.

In an export, sizes and strides are terms, and so then is each answer about them.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from tilery_compiler.host_memory import array_at
from tilery_compiler.ir.types import Array, DType, Shape
from tilery_compiler.terms import all_of, any_of, equal, negated, where


@dataclass(frozen=True)
class Layout:
    dtype: DType
    shape: Shape
    #: In elements.
    strides: tuple[int, ...]
    writable: bool = True
    #: Aligned and in this machine's byte order. If not, `strides` is only good for finding overlap.
    native: bool = True
    #: Its address is a multiple of 16, as that of a new array is.
    aligned: bool = True

    @classmethod
    def contiguous(cls, dtype: DType, shape: Shape) -> Layout:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(dtype, shape, strides)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def axes(self) -> list[tuple[Any, Any]]:
        """The size and the stride of each."""
        return list(zip(self.shape, self.strides, strict=True))

    @property
    def is_empty(self) -> Any:
        return 0 in self.shape or equal(math.prod(self.shape), 0)

    @property
    def extent(self) -> tuple[int, int]:
        """Where its bytes start and stop, counted from its address."""
        low = high = 0
        for size, stride in self.axes:
            reach = (size - 1) * stride
            low, high = low + where(reach < 0, reach, 0), high + where(reach < 0, 0, reach)
        is_empty, element = self.is_empty, self.dtype.size
        return where(is_empty, 0, low * element), where(is_empty, 0, (high + 1) * element)

    @property
    def may_overlap_itself(self) -> Any:
        """False if each stride steps over all that the smaller ones reach.

        That holds for whatever slicing and transposing can make of an ordinary array.
        """
        axes, overlaps = [(size, abs(stride)) for size, stride in self.axes], []
        for place, (size, step) in enumerate(axes):
            reach = 0
            for count, other in axes[:place] + axes[place + 1 :]:
                reach += where(other <= step, (count - 1) * other, 0)
            overlaps.append(where(size > 1, step <= reach, False))
        return all_of([negated(self.is_empty), any_of(overlaps)])

    def is_contiguous_from(self, axis: int) -> Any:
        packed, matches = 1, []
        for size, stride in reversed(self.axes[axis:]):
            matches.append(where(size <= 1, True, equal(stride, packed)))
            packed *= size
        return any_of([self.is_empty, all_of(matches)])

    def merged(self, stop: int, start: int = 0) -> tuple[Layout, Any]:
        """With its axes from `start` to `stop` seen as one, and whether a stride can walk them."""
        if stop - start == 1:
            return self, True
        size, stride, walks = 1, 0, []
        for outer_size, outer_stride in reversed(self.axes[start:stop]):
            walks.append(any_of([outer_size <= 1, size <= 1, equal(outer_stride, size * stride)]))
            size, stride = size * outer_size, where(size <= 1, outer_stride, stride)
        shape = (*self.shape[:start], size, *self.shape[stop:])
        strides = (*self.strides[:start], stride, *self.strides[stop:])
        return self._with_axes(shape, strides), any_of([all_of(walks), self.is_empty])

    def at(self, address: int) -> Array:
        """The memory there as a NumPy array, which does not keep it alive."""
        array = array_at(address, self.dtype, self.shape, self.strides)
        array.flags.writeable = self.writable
        return array

    def broadcast(self, shape: Shape) -> Layout:
        """With axes of size 1 stretched to `shape`.

        A stride that is never stepped along becomes 1 on the last axis and 0 on others, as is
        usual for larger arrays, so that no other variant of a kernel is needed.
        """
        strides, is_empty = [], self.is_empty
        for axis, (size, (own, stride)) in enumerate(zip(shape, self.axes, strict=True)):
            usual, stepped = int(axis == len(shape) - 1), where(equal(own, size), stride, 0)
            strides.append(where(where(size <= 1, True, is_empty), usual, stepped))
        return self._with_axes(shape, tuple(strides))

    def _with_axes(self, shape: Shape, strides: tuple[int, ...]) -> Layout:
        if shape == self.shape and strides == self.strides:
            return self
        return Layout(self.dtype, shape, strides, self.writable, self.native, self.aligned)
