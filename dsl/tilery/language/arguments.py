"""Checks the compile-time arguments of built-ins. `what` names the argument in a message."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, TypeVar

from tilery.language import dtypes
from tilery.language.context import current, error
from tilery.language.values import describe, tensor
from tilery_compiler.diagnostics import did_you_mean
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.types import DType, Element, Shape

Choice = TypeVar("Choice")


def known(value: Any, what: str) -> Any:
    """A compile-time value, or the number that a variable was plainly set to."""
    if not isinstance(value, tensor):
        return value
    if value.shape or (number := constant(value.handle)) is None:
        hint = (
            "mark the parameters, sizes and variables that it comes from with `const`, "
            "as in `const BLOCK` or `x: f32[const N]`"
            if current().in_tile_source
            else "annotate the parameters and variables that it comes from with `tl.constexpr`"
        )
        message = f"{what} must be known at compile time, but is {describe(value)}"
        raise error("not-constant", message, hint)
    return number


def integer(value: object, what: str) -> int:
    if not isinstance(number := known(value, what), int):
        raise error("bad-type", f"{what} must be an integer, not {describe(value)}")
    return int(number)


def flag(value: object, what: str) -> bool:
    return value is not None and bool(integer(value, what))


def integers(values: object, what: str) -> tuple[int, ...]:
    """A sequence of integers. A single one stands for a sequence of one."""
    return tuple(integer(v, what) for v in (values if isinstance(values, tuple) else (values,)))


def spread(values: tuple[Any, ...], by_keyword: Any, what: str) -> Any:
    """The items of `f(x, 1, 2)`, which may also be written `f(x, (1, 2))`, or by keyword."""
    if by_keyword is None:
        return values[0] if len(values) == 1 and isinstance(values[0], tuple) else values
    if values:
        raise error("bad-call", f"{what} is given twice")
    return by_keyword


def shape(sizes: object) -> Shape:
    checked = integers(sizes, "a tile's size")
    if any(size < 1 for size in checked):
        message = f"a tile needs at least one lane on each axis, but its shape is {list(checked)}"
        raise error("bad-shape", message)
    return checked


def axis(value: object, rank: int) -> int:
    """An axis counted from 0. Negative ones count from the end."""
    place = integer(value, "the axis")
    if not -rank <= place < rank:
        holder = f"a tile of rank {rank}" if rank else "a scalar"
        hint = f"its axes are 0 to {rank - 1}" if rank > 1 else None
        raise error("bad-axis", f"{holder} has no axis {place}", hint)
    return place % rank


def element(value: object) -> Element:
    if not isinstance(value, dtypes.dtype):
        hint = "a tile's type is `x.dtype`" if isinstance(value, tensor) else None
        raise error("bad-type", f"expected a type, not {describe(value)}", hint)
    if getattr(value._element, "pointee", value._element) in dtypes.FOREIGN:
        hint = "the 8-bit floats that every target has are `float8e4nv` and `float8e5`"
        raise error("unsupported", f"no value can have the type {value}", hint)
    return value._element


def number_type(value: object) -> DType:
    if not isinstance(found := element(value), DType):
        raise error("bad-type", f"expected a type of numbers, not {found}")
    return found


def choice(value: Any, allowed: Collection[Choice], what: str) -> Choice:
    for candidate in allowed:
        if candidate == known(value, what):
            return candidate
    words = [candidate for candidate in allowed if isinstance(candidate, str) and candidate]
    hint = did_you_mean(str(value), words) or f"it may be {', '.join(map(repr, allowed))}"
    raise error("bad-argument", f"{what} cannot be {describe(value)}", hint)


def text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise error("bad-type", f"{what} must be a string, not {describe(value)}")
    return value
