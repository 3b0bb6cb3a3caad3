"""Words what the lowerings of a file's kernels saw: the type, shape and axes of each part."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilery.frontend.definitions import Definition
from tilery.frontend.lowering.observing import Observation
from tilery.frontend.nodes import span_of
from tilery.frontend.tile_file import TileKernel
from tilery.language import dtypes
from tilery.language.places import ArrayParameter
from tilery.language.values import Aggregate, tensor, type_text
from tilery.specfile.origins import real_path

#: Of the types that one part has in a helper's calls, or in the trips of an unrolled loop.
_MOST_TYPES = 4


class Fact(NamedTuple):
    line: int
    column: int
    length: int
    #: Each as it follows the part's text: `: f32[64]`, or ` = 64` for a compile-time value.
    types: list[str]
    #: The kernel, types and constants for which they hold.
    setting: str


def facts_of(observed: Sequence[Observation], path: str) -> list[Fact]:
    """The lowering that got furthest speaks first, and others for what it did not reach."""
    facts: dict[tuple[int, int, int], Fact] = {}
    names = {function.span.source.name for each in observed for function in _functions(each)}
    own = {name for name in names if real_path(name) == real_path(path)}
    furthest = sorted(observed, key=lambda each: (not each.is_complete, _unfinished(each)))
    for observation in furthest:
        setting = _setting(observation)
        for node, value in _with_definitions(observation, own):
            span = span_of(node)
            key = span.line, span.column, span.length
            fact = facts.get(key) or Fact(*key, [], setting)
            is_wanted = fact.setting is setting and len(fact.types) < _MOST_TYPES
            if is_wanted and (text := _suffix(value, observation)) and text not in fact.types:
                facts[key] = fact._replace(types=[*fact.types, text])
    return list(facts.values())


def _unfinished(observation: Observation) -> int:
    return 0 if observation.is_complete else -len(observation.values)


def _functions(observation: Observation) -> set[Definition]:
    return {function for function, _, _ in observation.values}


def _with_definitions(
    observation: Observation, files: set[str]
) -> Iterator[tuple[ast.AST, object]]:
    """A parameter, an axis, a loop's index or a local array takes the value of its next use."""
    seen = {node for _, node, _ in observation.values}
    waiting: dict[Definition, dict[str, list[ast.AST]]] = {}
    for function in _functions(observation):
        if function.span.source.name in files:
            waiting[function] = {}
            for name, place in _bindings(function.node):
                if place not in seen:
                    waiting[function].setdefault(name, []).append(place)
    for function, node, value in observation.values:
        if function in waiting:
            yield node, value
            places = waiting[function].get(node.id, ()) if isinstance(node, ast.Name) else ()
            above = [place for place in places if span_of(place).line <= span_of(node).line]
            if above:
                yield max(above, key=lambda place: span_of(place).line), value


def _bindings(function: ast.FunctionDef) -> Iterator[tuple[str, ast.AST]]:
    for node in ast.walk(function):
        match node:
            case ast.arg(name) | ast.Name(name, ast.Store()):
                yield name, node
            case ast.Subscript(ast.Name(name) as array, _, ast.Store()):
                yield name, array


def _setting(observation: Observation) -> str:
    kernel, values = observation.kernel, observation.arguments.items()
    known = [
        f"{name} = {_text(value, observation)}"
        for name, value in values
        if not isinstance(value, tensor | Aggregate)
    ]
    return f"in {kernel.name}" + (f", with {', '.join(known)}" if known else "")


def _suffix(value: object, observation: Observation) -> str | None:
    if isinstance(value, tensor | ArrayParameter | tuple):
        is_known = isinstance(value, tuple) and all(isinstance(x, int | float) for x in value)
        return f"{' =' if is_known else ':'} {_text(value, observation)}"
    if value is None or isinstance(value, int | float | str | dtypes.dtype):
        return f" = {_text(value, observation)}"
    return None


def _text(value: object, observation: Observation) -> str:
    match value:
        case tensor():
            axes = observation.axes_of(value.handle)
            return f"{value} along {', '.join(axes)}" if axes else str(value)
        case ArrayParameter():
            assert isinstance(observation.kernel, TileKernel)
            parameter = observation.kernel.signature.by_name.get(value.name)
            is_local = value.access == "local" or parameter is None
            sizes = ":" * len(value.shape) if is_local or not parameter else parameter.shape
            return f"{'local ' * is_local}{value.dtype._element}[{', '.join(map(str, sizes))}]"
        case tuple() if len(value) <= 8:
            return f"({', '.join(_text(x, observation) for x in value)}{',' * (len(value) == 1)})"
        case dtypes.dtype():
            return str(value._element)
        case bool() | None:
            return str(value).lower()
    return type_text(value)
