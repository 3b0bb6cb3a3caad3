"""The symbols of the built-in names. Signatures and texts come from the functions themselves."""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from typing import Any

from tilery.declared.lowering import combining, functions
from tilery.frontend.expressions import FUNCTION_NAMES
from tilery.frontend.tile_names import tile_names
from tilery.frontend.type_names import DTYPES_BY_NAME
from tilery.language.values import tensor, tensor_attributes
from tilery.lsp.symbols import Symbol
from tilery_compiler.ir.types import DType

#: Those of `.tile` files that are Python's own, and those of specs: their parameters, and a text.
_PLAIN = {
    "breakpoint": ("", "Stops in the debugger, when the interpreter runs the kernel."),
    "len": ("items", "The length of a tuple."),
    "print": ("*values", "Prints a line for each program while the kernel runs."),
    "next_power_of_2": ("n", "The least power of 2 that is at least `n`."),
    "flatten": ("array, axis", "The array, with its axes from `axis` on merged into one."),
    "stride": ("array, axis", "The elements between neighbours along an axis."),
    "max": ("a, b, *more", "The greatest."),
    "min": ("a, b, *more", "The least."),
    "cdiv": ("x, divisor", "The quotient, rounded up."),
    "where": ("condition, x, y", "`x` if the condition holds, and otherwise `y`."),
}
#: What the functions that run along axes do in a declared kernel.
_ALONG_AXES = {
    "all": "Whether every value is true along an axis, or a list of them.",
    "any": "Whether a value is true along an axis, or a list of them.",
    "argmax": "The first index of the greatest value along an axis; -1 if it has no index.",
    "argmin": "The first index of the least value along an axis; -1 if it has no index.",
    "associative_scan": "Each value combined by a helper with all before it along an axis.",
    "cumprod": "The running product along an axis.",
    "cumsum": "The running sum along an axis.",
    "logsumexp": "`log(sum(exp(input)))` along an axis, or a list of them, without overflow.",
    "max": "The greatest value along an axis, or a list of them, skipping NaN.",
    "mean": "The mean along an axis, or a list of them.",
    "min": "The least value along an axis, or a list of them, skipping NaN.",
    "prod": "The product along an axis, or a list of them.",
    "reduce": "Combines the values with a helper along an axis, or a list of them.",
    "reduce_or": "The bitwise or along an axis, or a list of them.",
    "softmax": "The softmax along an axis, or a list of them, which it keeps.",
    "sum": "The sum along an axis, or a list of them.",
    "xor_sum": "The bitwise exclusive or along an axis, or a list of them.",
}
_ATTRIBUTES = {
    "T": "The tile with its last two axes swapped.",
    "dtype": "The type of an element.",
    "numel": "The number of lanes.",
    "shape": "The size of each axis.",
    "strides": "For each axis, the elements between neighbours along it.",
}


@cache
def builtins(*, is_declared: bool) -> list[Symbol]:
    """Only those that such a kernel can use."""
    names = {**tile_names(), **(combining.FUNCTIONS if is_declared else {})}
    return [each for name, value in names.items() for each in _symbol(name, value, is_declared)]


def members(owner: str, *, is_declared: bool) -> list[Symbol] | None:
    """Of `libdevice` and the like. None for any other name."""
    if not isinstance(space := tile_names().get(owner), SimpleNamespace):
        return None
    return [s for name, value in vars(space).items() for s in _symbol(name, value, is_declared)]


def array_attributes(*, is_declared: bool) -> list[Symbol]:
    names = ("shape", "dtype", *["strides"] * (not is_declared))
    return [Symbol(name, "Property", doc=_ATTRIBUTES[name]) for name in names]


@cache
def methods(*, is_declared: bool) -> list[Symbol]:
    """Those of a value, and its attributes."""
    names = {name: getattr(tensor, name) for name in tensor_attributes()}
    found = [Symbol(n, "Property", doc=_ATTRIBUTES[n]) for n in names if n in _ATTRIBUTES]
    for name, value in (names | (combining.FUNCTIONS if is_declared else {})).items():
        for each in _symbol(name, value, is_declared) if callable(value) else ():
            found.append(_function(name, each.parameters[1:], each.doc))
    return found


def types() -> list[Symbol]:
    return [_type(name, dtype) for name, dtype in DTYPES_BY_NAME.items()]


@cache
def formula_functions(*more: str) -> list[Symbol]:
    """Those of specs and signatures."""
    kernels = {symbol.name: symbol for symbol in builtins(is_declared=False)}
    return [_plain(name) if name in _PLAIN else kernels[name] for name in (*FUNCTION_NAMES, *more)]


def _symbol(name: str, value: Any, is_declared: bool) -> Iterator[Symbol]:
    if isinstance(value, DType):
        yield _type(name, value)
    elif not callable(value):
        yield Symbol(name, "Module" if isinstance(value, SimpleNamespace) else "Constant")
    elif is_declared and name != "len" and not hasattr(functions.stand_in(value), "is_builtin"):
        return
    elif value in combining.FUNCTIONS.values():
        yield replace(_inspected(name, value), doc=_ALONG_AXES.get(name, _doc(value)))
    elif name in _PLAIN and not (hasattr(value, "is_builtin") and _doc(value)):
        yield _plain(name)
    else:
        yield _inspected(name, value)


def _type(name: str, dtype: DType) -> Symbol:
    kinds = {"signed": "A signed integer", "unsigned": "An unsigned integer", "float": "A float"}
    doc = f"{kinds[dtype.kind]} of {dtype.bits} bits." if dtype.kind in kinds else "True or false."
    return Symbol(name, "TypeParameter", f"{name}(value)", f"{doc} A call casts.", None, ["value"])


def _plain(name: str) -> Symbol:
    parameters, doc = _PLAIN[name]
    return _function(name, parameters.split(", ") if parameters else [], doc)


def _inspected(name: str, function: Callable[..., Any]) -> Symbol:
    parameters = inspect.signature(function).parameters.values()
    return _function(name, list(map(_parameter, parameters)), _doc(function))


def _function(name: str, parameters: Any, doc: str) -> Symbol:
    return Symbol(name, "Function", f"{name}({', '.join(parameters)})", doc, None, parameters)


def _doc(function: object) -> str:
    # A function that was made with `partial` has that class's text.
    is_own = function.__doc__ not in (None, functools.partial.__doc__)
    return inspect.cleandoc(function.__doc__ or "") if is_own else ""


def _parameter(parameter: inspect.Parameter) -> str:
    match default := parameter.default:
        case parameter.empty:
            return "*" * (parameter.kind is parameter.VAR_POSITIONAL) + parameter.name
        case enum.Enum():
            text = f"{type(default).__name__}.{default.name}"
        case bool() | None:
            text = str(default).lower()
        case _:
            text = repr(default).replace("'", '"')
    return f"{parameter.name}={text}"
