"""Imports a function that a spec names, as `module:function` or `file.py:function`."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from tilery.specfile.origins import beside
from tilery_compiler.diagnostics import Span


def function_named(name: str, span: Span) -> Callable[..., Any]:
    """`span` is in the spec. Raises whatever the imported code does."""
    place, _, path = name.rpartition(":")
    found: Any = _import(place, Path(span.source.name).parent)
    for attribute in path.split("."):
        found = getattr(found, attribute)
    function: Callable[..., Any] = found
    return function


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter] | None:
    """None for one that does not tell, as many that are written in C."""
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return None


def _import(place: str, folder: Path) -> ModuleType:
    """As in a script, imports also look in the folder of the file, or else of the spec."""
    path = beside(folder, place)
    sys.path.append(searched := str(path.absolute().parent))
    try:
        return _run_file(path) if place.endswith(".py") else importlib.import_module(place)
    finally:
        del sys.path[max(n for n, entry in enumerate(sys.path) if entry == searched)]


def _run_file(path: Path) -> ModuleType:
    found = importlib.util.spec_from_file_location(f"_tilery_reference_{path.stem}", path)
    assert found and found.loader
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module
