"""The types of IR values: an element (a number or a pointer) and a shape, `()` for a scalar."""

from __future__ import annotations

import importlib
import math
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np
import numpy.typing as npt

Shape: TypeAlias = tuple[int, ...]
Array: TypeAlias = npt.NDArray[Any]
Kind: TypeAlias = Literal["bool", "signed", "unsigned", "float"]


def numpy_dtype(name: str) -> np.dtype[Any]:
    """ml_dtypes takes longer to import than all else together, so it waits until it is needed."""
    if str(name).startswith(("bfloat", "float8")):
        importlib.import_module("ml_dtypes")
    return np.dtype(name)


def float_info(dtype: DType) -> Any:
    """As `np.finfo`, for any float."""
    home = np if dtype.numpy_name in ("float16", "float32", "float64") else None
    return (home or importlib.import_module("ml_dtypes")).finfo(dtype.numpy)


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """A kind of number. Each exists once, so they compare by identity."""

    name: str
    kind: Kind
    #: Its name in NumPy or in ml_dtypes, and in PyTorch.
    numpy_name: str

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name.upper()

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return numpy_dtype(self.numpy_name)

    @cached_property
    def size(self) -> int:
        """Bytes in memory."""
        bits = re.search(r"\d+", self.name)
        return max(1, int(bits[0]) // 8) if bits else self.numpy.itemsize

    @cached_property
    def bits(self) -> int:
        return 1 if self.kind == "bool" else 8 * self.size

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @property
    def is_narrow_float(self) -> bool:
        """Whether arithmetic is done in f32 and rounded back."""
        return self.is_float and self.bits < 32

    @cached_property
    def limits(self) -> tuple[int, int]:
        """The lowest and highest value of an integer or a bool."""
        assert not self.is_float
        low = -(1 << (self.bits - 1)) if self.kind == "signed" else 0
        return low, low + (1 << self.bits) - 1

    def wrap(self, number: int) -> int:
        """The value of this integer type that has the same low bits as `number`."""
        low = self.limits[0]
        return (number - low) % (1 << self.bits) + low


BOOL = DType("bool", "bool", "bool")
I8 = DType("i8", "signed", "int8")
I16 = DType("i16", "signed", "int16")
I32 = DType("i32", "signed", "int32")
I64 = DType("i64", "signed", "int64")
U8 = DType("u8", "unsigned", "uint8")
U16 = DType("u16", "unsigned", "uint16")
U32 = DType("u32", "unsigned", "uint32")
U64 = DType("u64", "unsigned", "uint64")
F8E4M3 = DType("f8e4m3", "float", "float8_e4m3fn")
F8E5M2 = DType("f8e5m2", "float", "float8_e5m2")
F16 = DType("f16", "float", "float16")
BF16 = DType("bf16", "float", "bfloat16")
F32 = DType("f32", "float", "float32")
F64 = DType("f64", "float", "float64")

DTYPES = {
    dtype.name: dtype
    for dtype in (BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F8E4M3, F8E5M2, F16, BF16, F32, F64)
}


def integer_type(bits: int, *, signed: bool) -> DType:
    return DTYPES[f"{'i' if signed else 'u'}{bits}"]


@dataclass(frozen=True, repr=False)
class Pointer:
    """The 64-bit address of a `pointee`."""

    pointee: DType

    kind = "pointer"
    numpy = U64.numpy
    size = 8
    bits = 64

    def __repr__(self) -> str:
        return f"*{self.pointee}"


@dataclass(frozen=True, repr=False)
class StridedArray(Pointer):
    """A pointer that knows the sizes and strides of `rank` axes. Only indexed accesses take one."""

    rank: int

    def __repr__(self) -> str:
        return f"{self.pointee}[{', '.join('?' * self.rank)}]"


Element: TypeAlias = DType | Pointer


@dataclass(frozen=True, repr=False, slots=True)
class Type:
    element: Element
    shape: Shape = ()

    def __repr__(self) -> str:
        return f"{self.element}{list(self.shape) if self.shape else ''}"

    @property
    def count(self) -> int:
        """The number of lanes."""
        return math.prod(self.shape)


def long_axes(shape: Shape) -> list[int]:
    """The axes with more than one lane."""
    return [axis for axis, size in enumerate(shape) if size > 1]
