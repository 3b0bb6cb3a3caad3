"""The names that every `.tile` file sees."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cache
from types import SimpleNamespace

from tilery import language
from tilery.frontend.type_names import DTYPES_BY_NAME
from tilery.language import arguments, constant_arithmetic, hints
from tilery.language.context import builtin


@builtin
def next_power_of_2(n: object) -> int:
    return constant_arithmetic.next_power_of_2(arguments.integer(n, "the argument"))


#: Names that are far more often a misspelt index than a Bessel function.
_ONLY_PREFIXED = ("j0", "j1", "jn", "y0", "y1", "yn")
_ONLY_IN_PYTHON = ("aggregate_replace", "inline_asm_elementwise")
_EXPORTS = {n: getattr(language, n) for n in language.__all__ if n not in _ONLY_IN_PYTHON}
_CORE: dict[str, object] = {
    **{name: value for name, value in _EXPORTS.items() if hasattr(value, "is_builtin")},
    **DTYPES_BY_NAME,
    "PropagateNan": SimpleNamespace(**language.PropagateNan.__members__),
    "len": len,
    "next_power_of_2": next_power_of_2,
    "pi": math.pi,
    "pointer_type": language.pointer_type,
    "prefetch": hints.prefetch,
    "print": print,
    "breakpoint": breakpoint,
}


def tile_name(name: str) -> object:
    """Raises KeyError. Most kernels need only core names, and so never import `libdevice`."""
    return _CORE[name] if name in _CORE else tile_names()[name]


@cache
def tile_names() -> Mapping[str, object]:
    from tilery.language.extra import libdevice

    functions = {name: getattr(libdevice, name) for name in libdevice.__all__}
    bare = {name: function for name, function in functions.items() if name not in _ONLY_PREFIXED}
    # `libdevice.NAME` reaches those whose names are taken.
    return {**bare, **_CORE, "libdevice": SimpleNamespace(**functions)}


def name_of_builtin(function: object) -> str:
    """How a `.tile` file spells it."""
    if name := next((name for name, value in _CORE.items() if value is function), None):
        return name
    names = tile_names()
    prefixed = {f"libdevice.{name}": value for name, value in vars(names["libdevice"]).items()}
    # Of several names for one function, its own is the first choice.
    found = [name for name, value in {**names, **prefixed}.items() if value is function]
    return min(found, key=lambda name: name != getattr(function, "__name__", ""))
