"""Arrays whose address, shape and strides are terms. The rules are those of `runtime.layout`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tilery.export.symbols import all_of, any_of, apply, equal, negated, where
from tilery_compiler.ir.types import DType


@dataclass(frozen=True, eq=False)
class Array:
    name: str
    dtype: DType
    address: Any
    shape: tuple[Any, ...]
    #: In elements.
    strides: tuple[Any, ...]
    is_output: bool

    def __repr__(self) -> str:
        return f"an array of {self.dtype}"

    @cached_property
    def is_empty(self) -> Any:
        return any_of(equal(size, 0) for size in self.shape)

    @cached_property
    def bounds(self) -> tuple[Any, Any]:
        """The addresses at which its bytes start and stop, unless it is empty."""
        reaches = [(size - 1) * stride for size, stride in self._axes]
        low, high = (sum(apply(end, reach, 0) for reach in reaches) for end in ("min", "max"))
        return self.address + low * self.dtype.size, self.address + (high + 1) * self.dtype.size

    @property
    def _axes(self) -> list[tuple[Any, Any]]:
        return list(zip(self.shape, self.strides, strict=True))

    @cached_property
    def _steps(self) -> list[Any]:
        """Its strides, with 0 for those that are never used, and so may be anything."""
        return [where(size <= 1, 0, stride) for size, stride in self._axes]

    def overlaps(self, other: Array) -> Any:
        """False if they lie apart, or interleave at one of their strides, as columns do."""
        (start, stop), (other_start, other_stop) = self.bounds, other.bounds
        steps = (n * array.dtype.size for array in (self, other) for n in array._steps)
        periods = (apply("max", apply("abs", step), 1) for step in steps)
        interleave = any_of(self._interleaves(other, period) for period in periods)
        is_either_empty = any_of([self.is_empty, other.is_empty])
        is_near = all_of([negated(is_either_empty), start < other_stop, other_start < stop])
        return all_of([is_near, negated(interleave)])

    def _interleaves(self, other: Array, period: Any) -> Any:
        """Whether their addresses have different remainders on division by `period`."""
        (start, stop), (other_start, other_stop) = self._within(period), other._within(period)
        gap = apply("%", other_start - start, period)
        return all_of([stop - start <= gap, gap + (other_stop - other_start) <= period])

    def _within(self, period: Any) -> tuple[Any, Any]:
        """Its bounds without the axes that step by whole periods."""
        rests = [where(apply("%", n * self.dtype.size, period), n, 0) for n in self._steps]
        return replace(self, strides=tuple(rests)).bounds

    def may_overlap_itself(self) -> Any:
        """Unless each stride steps over all that the smaller ones reach."""
        axes = [(size, apply("abs", stride)) for size, stride in self._axes]
        faults = []
        for place, (size, step) in enumerate(axes):
            others = axes[:place] + axes[place + 1 :]
            reach = sum(where(inner <= step, (count - 1) * inner, 0) for count, inner in others)
            faults.append(all_of([size > 1, step <= reach]))
        return all_of([negated(self.is_empty), any_of(faults)])

    def is_contiguous_from(self, axis: int) -> Any:
        pairs = zip(self._axes[axis:], packed_strides(self.shape)[axis:], strict=True)
        matches = (any_of([size <= 1, equal(stride, packed)]) for (size, stride), packed in pairs)
        return any_of([self.is_empty, all_of(matches)])

    def merged(self, count: int) -> tuple[Array, Any]:
        """With its first `count` axes seen as one, and whether one stride can walk them."""
        size, stride, walks = 1, 0, []
        for outer_size, outer_stride in reversed(self._axes[:count]):
            walks.append(any_of([outer_size <= 1, size <= 1, equal(outer_stride, size * stride)]))
            size, stride = size * outer_size, where(size <= 1, outer_stride, stride)
        shape, strides = (size, *self.shape[count:]), (stride, *self.strides[count:])
        return replace(self, shape=shape, strides=strides), any_of([self.is_empty, all_of(walks)])

    def broadcast(self, shape: Sequence[Any]) -> Array:
        """With axes of size 1 stretched. A stride that is never used gets the usual value."""
        strides = [
            where(size <= 1, int(axis == len(shape) - 1), where(equal(own, size), stride, 0))
            for axis, (size, (own, stride)) in enumerate(zip(shape, self._axes, strict=True))
        ]
        return replace(self, shape=tuple(shape), strides=tuple(strides))


def packed_strides(shape: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
