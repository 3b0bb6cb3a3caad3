"""Looking names and attributes up, and binding names."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import MethodType, SimpleNamespace
from typing import Any

from tilery.frontend.definitions import Definition
from tilery.frontend.lowering import hints
from tilery.frontend.lowering.merging import is_integer_scalar
from tilery.frontend.lowering.precision import variable
from tilery.frontend.lowering.state import Frame, Lowering, Variables
from tilery.frontend.nodes import walk_own
from tilery.frontend.tile_file import TileConstant
from tilery.language import dtypes
from tilery.language.constants import like_tuple, plain
from tilery.language.places import ArrayParameter
from tilery.language.records import Record
from tilery.language.values import (
    Aggregate,
    Table,
    describe,
    is_number,
    is_runtime,
    tensor,
    tensor_attributes,
    type_of,
)
from tilery_compiler.diagnostics import CompileError, did_you_mean

_OURS = (tensor, Aggregate, dtypes.dtype)
#: What need not be watched for changes between launches.
_UNCHANGING = (*_OURS, tuple, str, Table)
_READING_A_DICT = ("get", "items", "keys", "values")


@dataclass(eq=False)
class Closure(Definition):
    """A function or a lambda within a Python kernel. It sees the variables of its `frame`."""

    function: ast.FunctionDef
    frame: Frame
    computed_defaults: Mapping[str, object]
    language = "python"

    @property
    def node(self) -> ast.FunctionDef:
        return self.function

    def lookup(self, name: str) -> object:
        return self.frame.variables[name]

    def visible_names(self) -> Iterable[str]:
        return [*self.frame.variables, *self.frame.definition.visible_names()]

    def defaults(self) -> Mapping[str, object]:
        return self.computed_defaults


def lookup(low: Lowering, node: ast.Name) -> Any:
    name, frame = node.id, low.frame
    while name not in frame.variables and isinstance(frame.definition, Closure):
        frame = frame.definition.frame
    if name in frame.variables:
        return frame.variables[name]
    try:
        value = low.read_from_python(frame.definition, name, partial(frame.definition.lookup, name))
    except KeyError:
        if name in low.extra_builtins:
            return low.extra_builtins[name]
        raise _unknown_name(low, node) from None
    if name in low.frame.vanished and not callable(value):
        raise _unknown_name(low, node)
    if not isinstance(value, TileConstant):
        return value
    if value not in low.file_constants:
        if any(frame.definition is value for frame in low.frames):
            raise low.error_at(node, "bad-constant", f"`{name}` is defined in a circle")
        with low.at(node):
            low.file_constants[value] = require_constant(low, name, low.call(value, [], {}))
    return low.file_constants[value]


def _unknown_name(low: Lowering, node: ast.Name) -> CompileError:
    name, frame = node.id, low.frame
    if name in frame.vanished:
        message = f"`{name}` has no value here: {frame.vanished[name]}"
        return low.error_at(node, "unknown-name", message, "set a variable for it beforehand")
    if low.in_tile_source:
        hint = hints.for_unknown_name(low, node)
    else:
        visible = [*frame.variables, *frame.definition.visible_names()]
        hint = did_you_mean(name, filter(str.isidentifier, visible))
    return low.error_at(node, "unknown-name", f"unknown name `{name}`", hint)


def attribute(low: Lowering, owner: Any, name: str) -> Any:
    with low.running_python(f"`.{name}`"):
        if _may_use(low, owner, name) and hasattr(owner, name):
            if isinstance(owner, Aggregate):
                return plain(owner._attribute(name))
            if isinstance(owner, _UNCHANGING) or type(owner) is dict:
                return plain(getattr(owner, name))
            return low.read_from_python(owner, name, partial(getattr, owner, name))
    if isinstance(owner, tensor) and name in low.extra_builtins:
        return MethodType(low.extra_builtins[name], owner)
    # Lowering holds as plain values what Triton wraps as a `constexpr` or its own `tuple`.
    if name == "value" and not is_runtime(owner):
        return owner
    if name == "values" and isinstance(owner, tuple):
        return owner
    if name == "type" and not (low.in_tile_source or isinstance(owner, Aggregate)):
        return type_of(owner)
    if is_number(owner) and name in tensor_attributes():
        return attribute(low, variable(low, owner), name)
    subject = getattr(owner, "__name__", None)
    message = f"{f'`{subject}`' if subject else describe(owner)} has no attribute `{name}`"
    known = (other for other in dir(owner) if other[0] != "_" and _may_use(low, owner, other))
    hint = did_you_mean(name, known)
    if low.in_tile_source and isinstance(owner, tensor | ArrayParameter):
        hint = hints.for_unknown_attribute(low, owner, name) or hint
    if isinstance(owner, tuple | dict) and (hasattr(list, name) or hasattr(dict, name)):
        hint = "nothing changes in place: write `items += (item,)` or `table[key] = item`"
    raise low.error("unknown-attribute", message, hint)


def _may_use(low: Lowering, owner: object, name: str) -> bool:
    if type(owner) in (dict, Table):
        return name in _READING_A_DICT
    if isinstance(owner, _OURS) or (low.in_tile_source and isinstance(owner, SimpleNamespace)):
        return isinstance(owner, Record) or (not name.startswith("_") and name in owner.__dir__())
    # So a `.tile` file can reach no other Python object.
    return not low.in_tile_source


def require_constant(low: Lowering, name: str, value: object) -> Any:
    if is_runtime(value):
        hint = "a constant is computed from literals and other constants; a variable needs no mark"
        raise low.error("not-constant", f"the constant `{name}` cannot be {describe(value)}", hint)
    return value


def assign(low: Lowering, node: ast.Name, value: Any, *, keep_constant: bool = False) -> None:
    """Sets a variable. A number becomes a run-time scalar, unless it is to `keep_constant`."""
    name, frame = node.id, low.frame
    old = frame.variables.get(name)
    require_no_axis(low, node)
    if name in frame.announced:
        frame.announced.remove(name)
    elif not keep_constant:
        if low.in_tile_source and name in frame.constants and name in frame.variables:
            hint = "give the new value another name"
            raise low.error_at(node, "bad-assignment", f"`{name}` is a constant", hint)
        frame.constants.discard(name)
        value = _as_variable(low, value)
    is_written = isinstance(old, ArrayParameter) and old.name == name and old.access != "in"
    if is_written and not isinstance(value, ArrayParameter):
        assert isinstance(old, ArrayParameter)
        hint = f"to store, assign to its elements, as in {low.elements_of(old)}"
        raise low.error_at(node, "bad-assignment", f"`{name}` is an array that is written", hint)
    if isinstance(value, tensor):
        value.handle.name = value.handle.name or name
        if isinstance(old, tensor) and old._widens and all(map(is_integer_scalar, (old, value))):
            value = tensor(value.handle, widens=True)
    frame.variables[name] = low.seen(node, value)


def require_no_axis(low: Lowering, node: ast.Name) -> None:
    if node.id in low.frame.axes and node.id in low.frame.variables:
        message = f"`{node.id}` is an axis, so it cannot be assigned to"
        hint = (
            "an axis takes all its indices at once, and needs no loop; "
            "give any other value another name"
        )
        raise low.error_at(node, "bad-assignment", message, hint)
    low.frame.axes.pop(node.id, None)


def _as_variable(low: Lowering, value: Any) -> Any:
    if isinstance(value, tuple):
        return like_tuple(value, [_as_variable(low, item) for item in value])
    return variable(low, value) if is_number(value) else value


def unpack(low: Lowering, targets: Sequence[ast.expr], value: Any) -> list[tuple[ast.expr, Any]]:
    """Each target of `a, b, *c = value`, with its part."""
    stars = [place for place, target in enumerate(targets) if isinstance(target, ast.Starred)]
    if isinstance(value, tuple) and stars and len(value) >= len(targets) - 1:
        start, stop = stars[0], len(value) - (len(targets) - stars[0] - 1)
        value = (*value[:start], value[start:stop], *value[stop:])
    if not isinstance(value, tuple) or len(value) != len(targets):
        message = f"cannot unpack {describe(value)} into {len(targets)} names"
        raise low.error("bad-unpacking", message)
    bare = (target.value if isinstance(target, ast.Starred) else target for target in targets)
    return list(zip(bare, value, strict=True))


def bind(low: Lowering, target: ast.expr, value: Any) -> None:
    """Sets the names of an unrolled loop or a comprehension. Numbers stay compile-time values."""
    if isinstance(target, ast.Name):
        assign(low, target, value, keep_constant=True)
    elif isinstance(target, ast.Tuple | ast.List):
        for part in unpack(low, target.elts, value):
            bind(low, *part)
    else:
        raise low.error_at(target, "unsupported", "a loop's index must be a name")


def has_parts(value: object) -> bool:
    """Whether it is a tile that `v[0] = ...` changes. For pointers, that looks like a store."""
    return type(value) is tensor and bool(value.shape) and value._element.kind != "pointer"


def assigned_in(nodes: Iterable[ast.AST], variables: Variables) -> list[str]:
    """The variables that some statements may set, in the order of their first mention."""
    found: dict[str, None] = {}
    for node in (part for root in nodes for part in walk_own(root)):
        match node:
            case ast.Name(name, ast.Store()) | ast.FunctionDef(name):
                found[name] = None
            case ast.Subscript(ast.Name(name), _, ast.Store()):
                value = variables.get(name)
                is_local = name not in variables or getattr(value, "access", None) == "local"
                if is_local or isinstance(value, tuple | Table) or has_parts(value):
                    found[name] = None
    return list(found)
