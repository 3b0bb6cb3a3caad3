"""Inputs on which faults show, and how far results on them may differ.

A padding of 0 hides among values of both signs, and nothing overflows among values near 1. But a
spec's tolerances are meant for its usual inputs, so on these only a plain difference counts.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tilery.frontend.type_names import DTYPES_BY_NAME
from tilery.plan.samples import Sample
from tilery.specfile.model import Spec
from tilery.tools.reference import USUAL_RTOL, compare, fault_of, magnitude, relative_tolerance
from tilery.tools.spectest.calls import Arrays
from tilery_compiler.ir.types import BOOL, F32, Array, DType, float_info

#: Gives outputs for inputs; none if it cannot tell.
Oracle: TypeAlias = Callable[[Arrays], Arrays]

RANGES_HINT = "if the op is not meant for such values, state its own under `test.ranges`"
#: Takes some standard normal values past where `exp` overflows in f32, and a square does in f16.
LARGEST_FACTOR = 128
#: A plain difference is so many times the tolerance, and so many times what rounding may do.
_SLACK = 8
#: How often the inputs are nudged, to see what that is.
_NUDGES = 4
_HEADROOM = 16


@dataclass(frozen=True)
class Change:
    """Of the random inputs. One that has a range stays within it."""

    #: For messages.
    text: str = ""
    #: -1 or 1 to move all values to that side: of 0, or of their range.
    side: int = 0
    factor: float = 1

    def of(self, sample: Sample, name: str, array: Array) -> Array:
        dtype = dtype_of(array)
        if self is DRAWN or dtype is BOOL or not array.size:
            return array
        if (ends := sample.range_of(name, dtype)) is None:
            x = array.astype(np.float64)
            moved = self.side * (1 + np.abs(x)) if self.side else x * self.factor
            largest = float(float_info(dtype).max)
            return np.asarray(moved.clip(-largest, largest), array.dtype)
        if not self.side:
            return array
        end = ends[self.side > 0]
        if dtype.is_float:
            return np.asarray(end + (array.astype(np.float64) - end) / 4, array.dtype)
        # Python's integers, since the distance to an end may not fit the array's type.
        return np.asarray(end - self.side * (abs(array.astype(object) - end) // 4), array.dtype)


def scaled(factor: float) -> Change:
    return Change(f", on inputs {factor:.3g} times as large", factor=factor)


DRAWN, LARGE = Change(), scaled(LARGEST_FACTOR)
SHIFTS = (Change(", on inputs shifted down", -1), Change(", on inputs shifted up", 1))


def dtype_of(array: Array) -> DType:
    return DTYPES_BY_NAME[array.dtype.name]


def departure(
    spec: Spec,
    sample: Sample,
    name: str,
    inputs: Arrays,
    results: Arrays,
    expected: Arrays,
    oracle: Oracle,
) -> str | None:
    """How an output differs from what `oracle` gave, by more than rounding can explain."""
    actual, wanted, dtype = results[name], expected[name], dtype_of(results[name])
    if not compare(spec, sample.scope, actual, wanted).fault or actual.shape != wanted.shape:
        return None
    got, exact = actual.astype(np.float64), wanted.astype(np.float64)
    with np.errstate(all="ignore"):
        errors, allowed = np.abs(got - exact), np.zeros(exact.shape)
        if dtype.is_float:
            # Near the limit of their type, a right kernel's terms may overflow before they cancel.
            if np.any(np.abs(exact) > float(float_info(dtype).max) / _HEADROOM):
                return None
            usual = (USUAL_RTOL.get(dtype_of(x), 0) for x in (actual, *inputs.values()))
            rtol = max(relative_tolerance(spec, sample.scope, dtype), USUAL_RTOL[F32], *usual)
            allowed += rtol * (np.abs(exact) + magnitude(exact)) + float(float_info(dtype).tiny)
        wrong = np.isfinite(exact) & ~(errors <= _SLACK * allowed)
        rng = np.random.default_rng(0)
        for _ in range(_NUDGES):
            if not wrong.any() or name not in (other := oracle(_nudged(inputs, rng))):
                return None
            moves = np.abs(other[name].astype(np.float64) - exact)
            noise = np.maximum(moves, magnitude(moves) if dtype.is_float else 0)
            wrong &= np.isfinite(moves) & ~(errors <= _SLACK * (allowed + noise))
    return fault_of(wrong, actual, wanted)


def _nudged(inputs: Arrays, rng: np.random.Generator) -> Arrays:
    """Each float moves by about a unit in its last place, or in that of an f32."""

    def nudged(array: Array) -> Array:
        if not (dtype := dtype_of(array)).is_float:
            return array
        unit = max(float(float_info(each).eps) for each in (dtype, F32))
        factors = 1 + unit * rng.uniform(-2, 2, array.shape)
        return np.asarray(array.astype(np.float64) * factors, array.dtype)

    return {name: nudged(array) for name, array in inputs.items()}
