"""Whether two arrays share memory, as a condition that needs no search when it is tested."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from tilery.arrays.layout import Layout
from tilery_compiler.terms import all_of, any_of, most, negated, where


class Placed(NamedTuple):
    """An array whose address, sizes and strides are terms."""

    address: Any
    layout: Layout

    @property
    def bounds(self) -> tuple[Any, Any]:
        """The addresses at which its bytes start and stop."""
        start, stop = self.layout.extent
        return self.address + start, self.address + stop

    def overlaps(self, other: Placed) -> Any:
        """False if they lie apart, or interleave at one of their strides, as columns do."""
        (start, stop), (other_start, other_stop) = self.bounds, other.bounds
        steps = (n * array.layout.dtype.size for array in (self, other) for n in array._steps)
        interleave = any_of(self._interleaves(other, most(abs(step), 1)) for step in steps)
        is_either_empty = any_of([self.layout.is_empty, other.layout.is_empty])
        is_near = all_of([negated(is_either_empty), start < other_stop, other_start < stop])
        return all_of([is_near, negated(interleave)])

    @property
    def _steps(self) -> list[Any]:
        """Its strides, with 0 for those that are never used, and so may be anything."""
        return [where(size <= 1, 0, stride) for size, stride in self.layout.axes]

    def _interleaves(self, other: Placed, period: Any) -> Any:
        """Whether their addresses have different remainders on division by `period`."""
        (start, stop), (other_start, other_stop) = self._within(period), other._within(period)
        gap = (other_start - start) % period
        return all_of([stop - start <= gap, gap + (other_stop - other_start) <= period])

    def _within(self, period: Any) -> tuple[Any, Any]:
        """Its bounds without the axes that step by whole periods."""
        rests = [where(n * self.layout.dtype.size % period, n, 0) for n in self._steps]
        return Placed(self.address, replace(self.layout, strides=tuple(rests))).bounds
