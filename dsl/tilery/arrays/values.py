"""Checks the arguments that are not arrays: scalars, sizes, types, constants and grids."""

from __future__ import annotations

import enum
import math
import operator
import reprlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from tilery.frontend.type_names import DTYPES_BY_NAME
from tilery.language import dtypes
from tilery.language.constants import constexpr
from tilery.language.limits import TILE_ELEMENTS
from tilery_compiler.backend import MAX_GRID, Grid
from tilery_compiler.diagnostics import CallError, Span
from tilery_compiler.ir.core import Number
from tilery_compiler.ir.types import BOOL, DTYPES, F32, I32, I64, U64, DType, float_info
from tilery_compiler.terms import Term

MAX_SIZE = 2**60


class OutOfRange(CallError, OverflowError):
    """Also the error that Triton raises for an integer beyond 64 bits."""


def shown(value: object) -> str:
    """A value as a message quotes it."""
    if type(value) is int and value.bit_length() > 128:
        return f"an integer of {value.bit_length()} bits"
    return reprlib.repr(value)


def _python_value(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    return value.value if isinstance(value, enum.Enum) else value


def identity(value: Any) -> Hashable:
    """Equal for values that compile alike: 1 is not 1.0 or True, nor 0.0 -0.0, and NaN is NaN."""
    cls = value.__class__
    if isinstance(value, float | np.floating):
        return cls, repr(value)
    if isinstance(value, tuple | list):
        return cls, *map(identity, value)
    if cls is constexpr:
        return cls, identity(value.value)
    if isinstance(value, dict):
        return cls, *map(identity, value.items())
    if cls.__hash__ is None:
        return cls, identity(vars(value)) if hasattr(value, "__dict__") else _Itself(value)
    try:
        hash(value)
    except TypeError:
        return _Itself(value)
    return cls, value


class _Itself:
    def __init__(self, value: object) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and self._value is other._value


def is_scalar(value: object) -> bool:
    return isinstance(_python_value(value), int | float)


def is_one(value: object) -> bool:
    return type(value) is int and value == 1


def divisor_of(value: object) -> int:
    """The divisor that code may be specialised on."""
    return 1 if type(value) is not int or value & 7 else 8 if value & 8 else 16


def natural_type(value: Any) -> DType:
    """The type that Triton gives a scalar argument."""
    number = _python_value(value)
    if isinstance(number, Term):
        return F32 if number.is_float else I64
    if isinstance(number, bool) or not isinstance(number, int):
        return BOOL if isinstance(number, bool) else F32
    return I32 if -(2**31) <= number < 2**31 else I64 if number < 2**63 else U64


def scalar_converter(
    name: str, dtype: DType, span: Span | None, *, overflows: bool = False
) -> Callable[[Any], Number]:
    """A function that gives a value as the number that a kernel gets, or refuses it.

    If it `overflows`, a float that is too large is rounded to the type, as in Triton. A term
    of the right kind stays as it is.
    """
    convert: Callable[[Any], Number]
    accepted: tuple[type[int | float], ...]
    if dtype.is_float:
        largest = float(float_info(dtype).max)
        low, high, accepted, convert = -largest, largest, (int, float), float
    else:
        low, high = dtype.limits
        accepted, convert = (int,), bool if dtype is BOOL else int

    def converted(value: Any) -> Any:
        number = value if isinstance(value, accepted) else _python_value(value)
        if not isinstance(number, accepted):
            if isinstance(number, Term) and (dtype.is_float or not number.is_float):
                return number
            needs = "a number" if dtype.is_float else "a bool" if dtype is BOOL else "an integer"
            message = f"`{name}` must be {needs} ({dtype}), but it is {shown(value)}"
            raise CallError("argument-kind", message, span)
        if low <= number <= high or (isinstance(number, float) and not math.isfinite(number)):
            return convert(number)
        if overflows and isinstance(number, float):
            with np.errstate(over="ignore"):
                return float(dtype.numpy.type(number))
        message = f"`{name}` is {shown(number)}, which {dtype} cannot hold"
        raise OutOfRange("argument-range", message, span, help=f"its range is {low} to {high}")

    return converted


def as_size(what: str, value: Any, span: Span | None, limit: int = MAX_SIZE) -> int:
    try:
        size = operator.index(value)
    except TypeError:
        hint = "divide with `//` or `cdiv`" if isinstance(value, float) else None
        message = f"{what} must be an integer, but it is {shown(value)}"
        raise CallError("bad-size", message, span, help=hint) from None
    if not 0 <= size <= limit:
        message = f"{what} must be from 0 to {limit:,}, but it is {shown(size)}"
        raise CallError("bad-size", message, span)
    return size


def as_tile_size(axis: str, value: Any, span: Span | None) -> int:
    if type(value) is not int or not 1 <= value <= TILE_ELEMENTS:
        message = (
            f"the tile of `{axis}` must be from 1 to {TILE_ELEMENTS:,}, but it is {shown(value)}"
        )
        hint = "divide with `//` or `cdiv`" if isinstance(value, float) else None
        hint = hint or f"try a power of two such as 64, or leave `{axis}` out to have it chosen"
        raise CallError("bad-size", message, span, help=hint)
    return value


def as_grid(extents: Any, spans: Sequence[Span] = ()) -> Grid:
    if not isinstance(extents, tuple | list) or not 1 <= len(extents) <= 3:
        message = f"a grid must be a tuple of one to three integers, but it is {shown(extents)}"
        raise CallError("bad-grid", message)
    grid = [1, 1, 1]
    for axis, extent in enumerate(extents):
        if type(extent) is not int or not 0 <= extent <= MAX_GRID:
            span = spans[axis] if spans else None
            extent = as_size(f"axis {axis} of the grid", extent, span, MAX_GRID)
        grid[axis] = extent
    x, y, z = grid
    if x * y * z > MAX_SIZE:
        raise CallError("bad-grid", f"the grid {(x, y, z)} has more than {MAX_SIZE:,} programs")
    return x, y, z


def dtype_of(value: Any) -> DType | None:
    """The element type that one of ours, NumPy's or PyTorch's stands for."""
    if isinstance(value, DType):
        return value
    if isinstance(value, dtypes.dtype):
        return DTYPES_BY_NAME.get(str(value._element))
    if isinstance(value, np.dtype):
        return DTYPES_BY_NAME.get(value.name)
    if isinstance(value, type) and issubclass(value, np.generic):
        return DTYPES_BY_NAME.get(value.__name__)
    is_torch = (type(value).__module__, type(value).__name__) == ("torch", "dtype")
    return DTYPES_BY_NAME.get(str(value).removeprefix("torch.")) if is_torch else None


def as_dtype(name: str, value: Any, span: Span | None) -> DType:
    dtype = DTYPES_BY_NAME.get(value) if isinstance(value, str) else dtype_of(value)
    if dtype is None:
        message = f"`{name}` must be an element type, but it is {shown(value)}"
        raise CallError("argument-kind", message, span, help=f"the types are {' '.join(DTYPES)}")
    return dtype


def check_kind(name: str, value: object, usual: object, span: Span | None) -> None:
    """Refuses a constant of another kind than its default, such as text for a flag."""
    kind, needs = _kind(value), _kind(usual)
    fits = kind == needs or None in (kind, needs)
    if isinstance(usual, int | float) and isinstance(value, int | float):
        fits = not isinstance(usual, bool) or value in (0, 1)
    if not fits:
        message = f"`{name}` must be {needs}, as its default is, but it is {shown(value)}"
        raise CallError("argument-kind", message, span)


def _kind(constant: object) -> str | None:
    """None for `none`, which goes with every kind."""
    kinds = {
        bool: "true or false",
        int: "a number",
        float: "a number",
        str: "text",
        tuple: "a tuple",
    }
    return "an element type" if dtype_of(constant) else kinds.get(type(constant))


def as_constant(name: str, value: Any, span: Span | None = None) -> object:
    """A compile-time value in the one form that the compiler knows, whose `repr` identifies it."""
    value = _python_value(value.value if isinstance(value, constexpr) else value)
    for plain in (bool, int, float, str):
        if isinstance(value, plain):
            return plain(value)
    if isinstance(value, tuple | list):
        return tuple(as_constant(name, item, span) for item in value)
    if value is None or (dtype := dtype_of(value)) is not None:
        return None if value is None else dtype
    message = f"`{name}` is {shown(value)}, which cannot be a compile-time value"
    hint = "pass a number, a bool, text, None, an element type, or a tuple of them"
    raise CallError("argument-kind", message, span, help=hint)
