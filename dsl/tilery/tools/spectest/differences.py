"""Finite differences that say how far they can be trusted.

Kernels mostly compute in f32, and many have kinks, as `maximum(x, 0)` does. So each step gives
three slopes: central, from the left and from the right. They agree on a smooth function, and at a
kink one of them is right. A derivative is refuted only if two steps agree with each other and
neither leaves room for it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tilery.tools.reference import magnitude
from tilery_compiler.ir.types import Array

#: As multiples of the cube root of the precision, which balances rounding against curvature.
_STEPS = (4, 1 / 2, 1 / 8)
#: How many roundings a result is taken to have suffered.
_ROUNDINGS = 8


@dataclass(frozen=True)
class _Slope:
    central: float
    lowest: float
    highest: float
    #: What rounding alone may have added.
    noise: float

    def allows(self, value: float, tolerance: float) -> bool:
        slack = self.highest - self.lowest + self.noise + tolerance
        return self.lowest - slack <= value <= self.highest + slack

    def agrees_with(self, other: _Slope) -> bool:
        gap = abs(self.central - other.central)
        return gap <= abs(self.central) / 10 + self.noise + other.noise


class Differences:
    """Of `sum(weights * function())` by the elements of `x`, which `function` reads."""

    def __init__(
        self, function: Callable[[], Array], weights: Array, x: Array, precision: float
    ) -> None:
        self._function, self._weights, self._x, self._precision = function, weights, x, precision
        self._base = function()
        self._scale = magnitude(x) or 1.0
        self._typical = magnitude(weights) * magnitude(self._base)
        #: The size of derivative that the sizes of the values suggest. Outputs that are all 0 may
        #: be terms that cancel, so they count as of the input's size.
        self.natural = self._typical / self._scale or magnitude(weights)

    def refutation(self, index: tuple[int, ...], claimed: float, tolerance: float) -> float | None:
        """The derivative by one element, if it is clearly not the one that is claimed."""
        unit = max(abs(float(self._x[index])), self._scale) * self._precision ** (1 / 3)
        earlier = None
        for step in _STEPS:
            slope = self._slope(index, step * unit)
            if slope and slope.allows(claimed, tolerance):
                break
            if slope and earlier and slope.agrees_with(earlier):
                return earlier.central
            earlier = slope
        return None

    def _slope(self, index: tuple[int, ...], step: float) -> _Slope | None:
        """None if the step leaves the function's domain, or is lost in rounding."""
        moves = [self._moved(index, multiple * step) for multiple in (-2, -1, 1, 2)]
        offsets, rises, sizes = zip(*moves, strict=True)
        if len({0, *offsets}) < 5 or not all(map(math.isfinite, (*offsets, *rises))):
            return None

        def parabola(i: int, j: int) -> float:
            a, b = offsets[i], offsets[j]
            return float((rises[i] * b / a - rises[j] * a / b) / (b - a))

        slopes = parabola(1, 2), parabola(0, 1), parabola(2, 3)
        noise = _ROUNDINGS * self._precision * (max(sizes) + self._typical) / step
        return _Slope(slopes[0], min(slopes), max(slopes), noise)

    def _moved(self, index: tuple[int, ...], step: float) -> tuple[float, float, float]:
        """The step as it was rounded, the sum's rise, and the size of the terms that changed."""
        start = self._x[index].copy()
        with np.errstate(all="ignore"):
            self._x[index] = float(start) + step
            offset, values = float(self._x[index]) - float(start), self._function()
            self._x[index] = start
            changed = (values != self._base) & (defined := np.isfinite(self._base))
            if not (changed.any() or defined.all()):
                return offset, math.nan, 0  # The element may feed only results that are NaN.
            weights, values = self._weights[changed], values[changed]
            rise = np.sum(weights * (values - self._base[changed]))
            return offset, float(rise), float(np.hypot.reduce(weights * values, initial=0))
