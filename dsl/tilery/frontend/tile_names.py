"""The names that every `.tile` file sees."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Mapping
from functools import cache
from types import SimpleNamespace

from tilery import language
from tilery.frontend.type_names import DTYPES_BY_NAME
from tilery.language import arguments, constant_arithmetic
from tilery.language.context import builtin

_LIBDEVICE = "tilery.language.extra.libdevice"


@builtin
def next_power_of_2(n: object) -> int:
    return constant_arithmetic.next_power_of_2(arguments.integer(n, "the argument"))


def _libdevice() -> dict[str, object]:
    package = _LIBDEVICE.rpartition(".")[0]
    if not (importlib.util.find_spec(package) and importlib.util.find_spec(_LIBDEVICE)):
        return {}
    module = importlib.import_module(_LIBDEVICE)
    return {name: getattr(module, name) for name in module.__all__}


@cache
def tile_names() -> Mapping[str, object]:
    exported = {name: getattr(language, name) for name in language.__all__}
    libdevice = _libdevice()
    return {
        **libdevice,
        **{name: value for name, value in exported.items() if hasattr(value, "is_builtin")},
        **DTYPES_BY_NAME,
        # The way to those of its functions whose names are taken.
        "libdevice": SimpleNamespace(**libdevice),
        "PropagateNan": SimpleNamespace(**language.PropagateNan.__members__),
        "None": None,
        "len": len,
        "next_power_of_2": next_power_of_2,
        "pointer_type": language.pointer_type,
        "print": language.device_print,
    }
