"""Triton's `language.core`: the language's names, and the helpers that kernels borrow from there."""

from __future__ import annotations

from typing import Any

from tilery import language
from tilery.language.constants import plain as _unwrap_if_constexpr
from tilery.language.context import builtin
from tilery.language.dtypes import get_int_dtype
from tilery.language.shapes import item

_constexpr_to_value = _unwrap_if_constexpr
__all__ = [*language.__all__, "builtin", "get_int_dtype", "item"]


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(language, name)
