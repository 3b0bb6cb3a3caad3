"""Triton's `language.core`: the language's names, and the helpers that kernels borrow from it."""

from __future__ import annotations

from typing import Any

from tilery import language
from tilery.language.constants import constexpr, plain
from tilery.language.context import must_use_result
from tilery.language.dtypes import get_int_dtype
from tilery.language.records import aggregate
from tilery.language.shapes import item
from tilery.language.vendor import extern_elementwise

__all__ = ["builtin", "extern", "extern_elementwise", "get_int_dtype", "item", "must_use_result"]
__all__ += language.__all__

CONSTEXPR_0 = constexpr(0)
_aggregate = aggregate
_unwrap_if_constexpr = _constexpr_to_value = plain


def builtin(function: Any) -> Any:
    """Marks Python that runs as a kernel compiles, on tiles and on numbers as `constexpr`s."""
    function.__triton_builtin__ = True
    return function


extern = builtin


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(language, name)
