"""Floating-point arithmetic.

IEEE forms are exact to the bit. An `.approx` form gives the nearest value to the true one, which
is within its documented error but need not be the chip's.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from tilery_compiler.ir import numerics
from tilery_compiler.ir.numerics import bits_of
from tilery_compiler.ir.types import Array
from tilery_compiler.targets.nvidia.simulator.forms import Run, form, lanewise
from tilery_compiler.targets.nvidia.simulator.instructions.rounding import (
    canonical,
    flushed,
    multiply_add,
    rounded,
    saturated,
)
from tilery_compiler.targets.nvidia.simulator.operands import Operands

_HALF, _BRAIN = "f16|f16x2", "bf16|bf16x2"
_FLOAT = f"f32|f64|{_HALF}|{_BRAIN}"
_Function = Callable[..., Array]

#: Each with its number of operands.
_NEAREST: dict[str, tuple[_Function, int]] = {
    "add": (np.add, 2),
    "sub": (np.subtract, 2),
    "mul": (np.multiply, 2),
    "div": (np.divide, 2),
    "fma": (multiply_add, 3),
    "mad": (multiply_add, 3),
    "rcp": (np.reciprocal, 1),
    "sqrt": (np.sqrt, 1),
}
_APPROXIMATE: dict[str, _Function] = {
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}


def _arithmetic(
    operands: Operands, function: _Function, count: int, type: str, ftz: str, sat: str = ""
) -> Run:
    def plain(*values: Array) -> Array:
        return canonical(function(*values))

    def modified(*values: Array) -> Array:
        result = flushed(function(*map(flushed, values))) if ftz else function(*values)
        return saturated(result) if sat else canonical(result)

    return lanewise(operands, modified if ftz or sat else plain, type, *[type] * count)


@form(f"add|sub|mul rn? ftz? sat? f32|f64|{_HALF}")
@form(f"add|sub|mul rn? ftz? sat? {_BRAIN}", since="sm_90")
def _basic(operands: Operands, name: str, _rn: str, ftz: str, sat: str, type: str) -> Run:
    return _arithmetic(operands, *_NEAREST[name], type, ftz, sat)


@form(f"fma|mad rn ftz? sat? {_FLOAT}")
@form("div|rcp|sqrt rn ftz? sat? f32|f64")
def _nearest(operands: Operands, name: str, ftz: str, sat: str, type: str) -> Run:
    return _arithmetic(operands, *_NEAREST[name], type, ftz, sat)


def _wide(name: str, mode: str, *values: Array) -> Array:
    """An f64 that lies on the same side of every f32 as the exact result does."""
    if name in ("mul", "div", "rcp", "sqrt"):
        return _NEAREST[name][0](*(value.astype(np.float64) for value in values))
    a, c = values[0], -values[-1] if name == "sub" else values[-1]
    b = values[1] if len(values) == 3 else np.ones_like(a)
    if mode == "rm":  # Downwards, terms that cancel give -0.
        return -numerics.fused_multiply_add(-a, b, -c)
    return numerics.fused_multiply_add(a, b, c)


@form("add|sub|mul|fma|mad|div|rcp|sqrt rz|rm|rp ftz? sat? f32")
def _directed(operands: Operands, name: str, mode: str, ftz: str, sat: str) -> Run:
    def compute(*values: Array) -> Array:
        return rounded(_wide(name, mode, *values), values[0].dtype, mode)

    return _arithmetic(operands, compute, _NEAREST[name][1], "f32", ftz, sat)


@form("div approx|full ftz? f32")
def _quick_division(operands: Operands, kind: str, ftz: str) -> Run:
    def by_reciprocal(a: Array, b: Array) -> Array:
        return np.asarray(a * flushed(1 / b))

    return _arithmetic(operands, by_reciprocal if kind == "approx" else np.divide, 2, "f32", ftz)


@form(f"{'|'.join(_APPROXIMATE)} approx ftz? f32|f64|{_HALF}")
@form(f"ex2|tanh approx ftz? {_BRAIN}", since="sm_90")
def _approximate(operands: Operands, name: str, ftz: str, type: str) -> Run:
    def compute(x: Array) -> Array:
        if type == "f64" and ftz:  # These forms see and give only the upper 32 bits.
            upper = np.uint64(0xFFFF_FFFF << 32)
            result = _APPROXIMATE[name]((bits_of(x) & upper).view(np.float64))
            return np.asarray(bits_of(result) & upper).view(np.float64)
        return _APPROXIMATE[name](x.astype(np.float64)).astype(x.dtype)

    return _arithmetic(operands, compute, 1, type, ftz)


@form(f"neg|abs ftz? {_FLOAT}")
def _sign(operands: Operands, name: str, ftz: str, type: str) -> Run:
    return _arithmetic(operands, np.negative if name == "neg" else np.abs, 1, type, ftz)


@form("copysign f32|f64")
def _copy_sign(operands: Operands, type: str) -> Run:
    return lanewise(
        operands, lambda sign, magnitude: np.copysign(magnitude, sign), type, type, type
    )


def extreme(name: str, keeps_nan: bool, a: Array, b: Array) -> Array:
    """`min` or `max`, for which -0 is below +0."""
    if name == "min":
        chosen, if_equal = numerics.minimum(a, b), bits_of(a) | bits_of(b)
    else:
        chosen, if_equal = numerics.maximum(a, b), bits_of(a) & bits_of(b)
    chosen = np.where(a == b, if_equal.view(a.dtype), chosen)
    return np.where((a != a) | (b != b), a + b, chosen) if keeps_nan else chosen


@form(f"min|max ftz? NaN? {_FLOAT}")
def _min_max(operands: Operands, name: str, ftz: str, nan: str, type: str) -> Run:
    return _arithmetic(operands, partial(extreme, name, bool(nan)), 2, type, ftz)


_TESTS: dict[str, _Function] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda x: x == x,
    "notanumber": np.isnan,
    "normal": lambda x: np.isfinite(x) & (flushed(x) == x),
    "subnormal": lambda x: np.isfinite(x) & (flushed(x) != x),
}


@form(f"testp {'|'.join(_TESTS)} f32|f64")
def _test(operands: Operands, name: str, type: str) -> Run:
    return lanewise(operands, _TESTS[name], "pred", type)
