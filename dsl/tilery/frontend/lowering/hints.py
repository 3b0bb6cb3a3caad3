"""What to write in place of a name or an attribute that a `.tile` file does not have."""

from __future__ import annotations

import ast

from tilery.frontend import habits
from tilery.frontend.lowering.state import Lowering
from tilery.frontend.tile_names import tile_names
from tilery.language.places import ArrayParameter
from tilery.language.values import tensor

_LITERALS = ("true", "false", "none", "inf", "nan")


def for_unknown_name(low: Lowering, node: ast.Name) -> str | None:
    name, frame = node.id, low.frame
    if name in habits.MODULES:
        return _without_prefix(low, node)
    if hint := habits.equivalent(name, is_declared=low.is_declared):
        return hint
    built_in = [*tile_names(), *low.extra_builtins, *_LITERALS]
    visible = (*frame.variables, *frame.definition.visible_names())
    own = [each for each in visible if each.isidentifier() and each not in tile_names()]
    size = _size_indexed_by(low, node) if low.takes_axes else None
    # By spelling alone, an index `n` would be taken for its size `N`.
    guess = habits.misspelt(name, [each for each in own if each != size], built_in)
    if size is None:
        return guess
    declare = f"to run along this axis, declare it first: `axis {name} < {size}`"
    return f"{guess} Or, {declare}" if guess else declare


def for_unknown_attribute(low: Lowering, owner: tensor | ArrayParameter, name: str) -> str | None:
    """None if it looks misspelt."""
    spelling = habits.equivalent(name, is_declared=low.is_declared)
    if isinstance(owner, tensor):
        return spelling or (
            f"it is a function: write `{name}(v)`" if _is_built_in(low, name) else None
        )
    if name in ("size", "numel"):
        return f"its sizes go by their names: {', '.join(f'`{size}`' for size in owner.size_names)}"
    if name == "stride":
        return f"an array is indexed without strides, as in {low.elements_of(owner)}"
    if name in ("T", "t", "transpose", "permute"):
        return "index the array itself, with the indices in its own order"
    if spelling or _is_built_in(low, name):
        return f"functions take values: read its elements first, as in {low.elements_of(owner)}"
    return None


def _is_built_in(low: Lowering, name: str) -> bool:
    return name in tile_names() or name in low.extra_builtins


def _without_prefix(low: Lowering, module: ast.Name) -> str:
    """For the whole of `torch.nn.functional.relu`, given its start."""
    nodes = ast.walk(low.frame.definition.node)
    outer: dict[ast.expr, ast.Attribute] = {
        x.value: x for x in nodes if isinstance(x, ast.Attribute)
    }
    node: ast.expr = module
    name = ""
    while node in outer:
        name, node = outer[node].attr, outer[node]
    known = f"write `{name}`" if _is_built_in(low, name) else None
    spelling = known or habits.equivalent(name, is_declared=low.is_declared)
    return ": ".join(
        filter(None, ["built-in functions have no prefix in a `.tile` file", spelling])
    )


def _size_indexed_by(low: Lowering, index: ast.Name) -> str | None:
    """The size of the array's axis, if this name is a whole index of one."""
    for node in ast.walk(low.frame.definition.node):
        match node:
            case ast.Subscript(ast.Name(name), indices):
                array = low.frame.variables.get(name)
                parts = indices.elts if isinstance(indices, ast.Tuple) else [indices]
                if index in parts and isinstance(array, ArrayParameter):
                    return dict(zip(parts, array.size_names, strict=False)).get(index)
    return None
