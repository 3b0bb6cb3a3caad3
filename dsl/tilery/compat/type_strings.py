"""Triton's spelling of types, as in a signature: `fp32`, `*i8`, `tensordesc<fp16[64, 32]>`."""

from __future__ import annotations

import re
from typing import Any

from tilery.arrays.values import as_dtype, as_size
from tilery.frontend.specialization import Descriptor, Runtime, runtime_leaves
from tilery.frontend.type_names import DTYPES_BY_NAME
from tilery.language.dtypes import dtype_of
from tilery_compiler.ir.core import Promise
from tilery_compiler.ir.types import BOOL, DTYPES, I64, DType, Pointer

_TYPES = {**DTYPES_BY_NAME, "i1": BOOL, "u1": BOOL}
_TYPES |= {dtype_of(dtype).name: dtype for dtype in DTYPES.values()}


def spelling(entry: object) -> object:
    """That of one entry of a specialisation."""
    match entry:
        case Runtime(Pointer(pointee)):
            return f"*{spelling(Runtime(pointee))}"
        case Runtime(DType() as dtype):
            return dtype_of(dtype).name if dtype.is_float else str(dtype).replace("bool", "u1")
        case Descriptor(pointer, block_shape=block):
            return f"tensordesc<{str(spelling(pointer))[1:]}{list(block)}>"
        case tuple() if any(runtime_leaves(entry)):
            return tuple(map(spelling, entry))
    return "constexpr"


#: How a signature writes the type of each name.
type_canonicalisation_dict = {name: str(spelling(Runtime(t))) for name, t in DTYPES_BY_NAME.items()}


def parse_dtype(name: str, written: Any) -> DType:
    """The type of the scalar `name`, or of what the pointer `name` points at."""
    if isinstance(written, str):
        written = _TYPES.get(written.removeprefix("*").removeprefix("k"), written)
    return as_dtype(name, getattr(written, "element_ty", written), None)


def parse_entry(name: str, written: Any, divisor: object) -> Runtime | Descriptor:
    """The reverse of `spelling`, for one run-time value."""
    if found := re.fullmatch(r"tensordesc<(\w+)\[([\d, ]+)\]>", str(written)):
        block = tuple(map(int, re.findall(r"\d+", found[2])))
        return _descriptor(parse_dtype(name, found[1]), block)
    dtype, is_pointer = parse_dtype(name, written), str(written).startswith(("*", "pointer"))
    multiple = as_size("a divisibility", divisor, None) if is_pointer or dtype.is_integer else 1
    return Runtime(Pointer(dtype) if is_pointer else dtype, Promise(max(multiple, 1)))


def _descriptor(dtype: DType, block: tuple[int, ...]) -> Descriptor:
    """One that keeps the rules of TMA, as Triton requires."""
    size, stride = (Runtime(I64, Promise(step, 0, 2**31 - 1)) for step in (1, 16 // dtype.size))
    strides = (*[stride] * (len(block) - 1), Runtime(I64, Promise(low=1, high=1)))
    return Descriptor(Runtime(Pointer(dtype), Promise(16)), (size,) * len(block), strides, block)
