"""`cvt`. Its type modifiers name the result first."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tilery_compiler.ir import numerics
from tilery_compiler.ir.numerics import bits_of
from tilery_compiler.ir.types import F64, Array
from tilery_compiler.targets.nvidia.simulator.faults import BadPtx
from tilery_compiler.targets.nvidia.simulator.forms import INTEGER, Run, form, lanewise
from tilery_compiler.targets.nvidia.simulator.instructions.rounding import (
    IR_TYPES,
    canonical,
    float_facts,
    flushed,
    rounded,
    saturated,
)
from tilery_compiler.targets.nvidia.simulator.operands import Operands, interleave
from tilery_compiler.targets.nvidia.simulator.syntax import TYPES

_INTEGER = f"{INTEGER}|s8|u8"
_FLOAT = "f16|bf16|f32|f64"
_TO_WHOLE: dict[str, Callable[[Array], Array]] = {
    "rni": np.rint,
    "rzi": np.trunc,
    "rmi": np.floor,
    "rpi": np.ceil,
}


def _is_float(type: str) -> bool:
    return type[0] not in "su"


@form(f"cvt rn|rz|rm|rp|{'|'.join(_TO_WHOLE)}? ftz? sat? {_INTEGER}|{_FLOAT} {_INTEGER}|{_FLOAT}")
def _convert(operands: Operands, mode: str, ftz: str, sat: str, result: str, source: str) -> Run:
    dtype = TYPES[result].element
    if not _is_float(result):
        needs = set(_TO_WHOLE) if _is_float(source) else {""}
    elif source == result:
        needs = {"", *_TO_WHOLE}
    elif _is_float(source) and TYPES[source].size < TYPES[result].size:
        needs = {""}
    else:
        needs = {"rn"} if source in ("s64", "u64") else {"rn", "rz", "rm", "rp"}
        needs |= {""} if {source, result} == {"f16", "bf16"} else set()
    if mode not in needs:
        raise BadPtx(f"`cvt` from {source} to {result} is not simulated with this rounding")

    def convert(x: Array) -> Array:
        if not _is_float(source) and not _is_float(result):
            return (_clamped(x, dtype) if sat else x).astype(dtype)
        if ftz and source == "f32":
            x = flushed(x)
        if mode in _TO_WHOLE:
            x = _TO_WHOLE[mode](x)
        if not _is_float(result):
            return _to_integer(x, dtype)
        y = rounded(x, dtype, "" if mode in _TO_WHOLE else mode)
        if ftz and result == "f32":
            y = flushed(y)
        return saturated(y) if sat else y if source == "bf16" else canonical(y)

    return lanewise(operands, convert, result, source, wider=True)


def _clamped(x: Array, dtype: np.dtype[Any]) -> Array:
    (low, high), (own_low, own_high) = IR_TYPES[dtype].limits, IR_TYPES[x.dtype].limits
    return np.asarray(np.clip(x, max(low, own_low), min(high, own_high)))


def _to_integer(x: Array, dtype: np.dtype[Any]) -> Array:
    """Saturates. NaN gives 0, but only the top bit where either type has 64 bits."""
    whole = numerics.cast(x.astype(np.float64), F64, IR_TYPES[dtype])
    if 8 not in (x.itemsize, dtype.itemsize):
        return whole
    return np.where(x != x, 1 << 8 * dtype.itemsize - 1, bits_of(whole))


def _narrowed(x: Array, type: str, mode: str, relu: str, satfinite: str) -> Array:
    dtype = TYPES[type].element
    if satfinite:
        largest = x.dtype.type(float_facts(dtype).max)
        x = np.clip(x, -largest, largest)
    if relu:
        x = np.where(x <= 0, x.dtype.type(0), x)
    return canonical(rounded(x, dtype, mode))


@form("cvt rn|rz relu? satfinite? f16x2|bf16x2 f32")
def _pack(operands: Operands, mode: str, relu: str, satfinite: str, result: str) -> Run:
    def pack(upper: Array, lower: Array) -> Array:
        return _narrowed(interleave([lower, upper]), result, mode, relu, satfinite)

    return lanewise(operands, pack, result, "f32", "f32")


@form("cvt rn|rz relu? satfinite? f16|bf16 f32")
def _narrow(operands: Operands, mode: str, relu: str, satfinite: str, result: str) -> Run:
    return lanewise(operands, lambda x: _narrowed(x, result, mode, relu, satfinite), result, "f32")


@form("cvt rn satfinite relu? e4m3x2|e5m2x2 f32|f16x2", since="sm_89")
def _pack_bytes(operands: Operands, relu: str, result: str, source: str) -> Run:
    if source == "f32":
        return _pack(operands, "rn", relu, "satfinite", result)
    return lanewise(
        operands, lambda x: _narrowed(x, result, "rn", relu, "satfinite"), result, source
    )


@form("cvt rn f16x2 e4m3x2|e5m2x2", since="sm_89")
def _unpack_bytes(operands: Operands, source: str) -> Run:
    return lanewise(operands, lambda x: canonical(x.astype(np.float16)), "f16x2", source)


@form("cvt rna|rn|rz tf32 f32")
def _to_tf32(operands: Operands, mode: str) -> Run:
    def convert(x: Array) -> Array:
        bits = bits_of(x)
        bias = {"rna": 0x1000, "rn": 0xFFF + (bits >> 13 & 1), "rz": 0}[mode]
        return np.where(x != x, 0x7FFF_E000, (bits + bias) >> 13 << 13)

    return lanewise(operands, convert, "b32", "f32")
