"""Where an array's elements lie, relative to its first."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import pairwise

from tilery_compiler.ir.types import DType, Shape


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
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def extent(self) -> tuple[int, int]:
        """Where its bytes start and stop, counted from its address."""
        if self.is_empty:
            return 0, 0
        reaches = [(size - 1) * stride for size, stride in self._steps()]
        low, high = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
        return low * self.dtype.size, (high + 1) * self.dtype.size

    @property
    def may_overlap_itself(self) -> bool:
        """False for whatever slicing and transposing can make of an ordinary array."""
        reach = 0
        for size, stride in sorted(self._steps(), key=lambda step: abs(step[1])):
            if abs(stride) <= reach:
                return True
            reach += (size - 1) * abs(stride)
        return False

    def is_contiguous_from(self, axis: int) -> bool:
        packed = Layout.contiguous(self.dtype, self.shape)
        return self._steps(axis) == packed._steps(axis)

    def merged(self, start: int, stop: int) -> Layout | None:
        """With the axes from `start` up to `stop` seen as one, if one stride can walk them."""
        steps = self._steps(start, stop)
        if any(outer != size * inner for (_, outer), (size, inner) in pairwise(steps)):
            return None
        return replace(
            self,
            shape=(*self.shape[:start], math.prod(self.shape[start:stop]), *self.shape[stop:]),
            strides=(*self.strides[:start], steps[-1][1] if steps else 0, *self.strides[stop:]),
        )

    def broadcast(self, shape: Shape) -> Layout:
        """With axes of size 1 stretched to `shape`.

        A stride that is never stepped along becomes 1 on the last axis and 0 on others, as is
        usual for larger arrays, so that no other variant of a kernel is needed.
        """
        strides = []
        for axis, size in enumerate(shape):
            if size <= 1 or self.is_empty:
                strides.append(int(axis == len(shape) - 1))
            else:
                strides.append(self.strides[axis] if self.shape[axis] == size else 0)
        return replace(self, shape=shape, strides=tuple(strides))

    def _steps(self, start: int = 0, stop: int | None = None) -> list[tuple[int, int]]:
        """The size and stride of the axes along which there is somewhere to go."""
        axes = zip(self.shape[start:stop], self.strides[start:stop], strict=True)
        return [] if self.is_empty else [(size, stride) for size, stride in axes if size > 1]
