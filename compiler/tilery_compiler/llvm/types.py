"""How elements are held in LLVM.

Narrow floats travel as their bits, since LLVM would call a library for `half` and `bfloat`.
"""

from __future__ import annotations

import numpy as np

from tilery_compiler.ir.core import Number
from tilery_compiler.ir.numerics import bits_of, rounded
from tilery_compiler.ir.types import BF16, BOOL, F32, F64, DType, Element, Pointer
from tilery_compiler.llvm.emitter import Emitter, Reg


def register_type(element: Element) -> str:
    if isinstance(element, Pointer):
        return "ptr"
    return "float" if element is F32 else "double" if element is F64 else f"i{element.bits}"


def memory_type(element: Element) -> str:
    return "i8" if element is BOOL else register_type(element)


def to_memory(value: Reg) -> Reg:
    return value.to("zext", "i8") if value.element == "i1" else value


def from_memory(value: Reg, element: Element) -> Reg:
    return value.ne(0) if element is BOOL else value


def encoding(number: Number, dtype: DType) -> int:
    """The bits of a number in a type."""
    if dtype is BF16:
        return encoding(rounded(float(number), BF16), F32) >> 16
    return int(bits_of(np.array(number, dtype.numpy)))


def literal(e: Emitter, number: Number, dtype: DType) -> Reg:
    held = encoding(number, dtype) if dtype.is_narrow_float else number
    return e.const(held, register_type(dtype))
