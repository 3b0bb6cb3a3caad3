"""Finds the names that nothing defines, also in branches and helpers that no call compiles."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from tilery.declared.lowering import combining
from tilery.frontend.nodes import span_of
from tilery.frontend.tile_file import TileFile, TileHelper, TileKernel
from tilery_compiler.diagnostics import Diagnostic, did_you_mean


def undefined_names(file: TileFile) -> Iterator[Diagnostic]:
    own = (each for each in file.names.values() if each.file is file)
    for definition in (*file.kernels.values(), *own):
        yield from _undefined(definition)


def _undefined(definition: TileHelper) -> Iterator[Diagnostic]:
    nodes = list(ast.walk(definition.node))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    known = {*definition.visible_names(), *combining.FUNCTIONS}
    known |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    # A declared kernel defines a value by assigning to its places, as in `rows[i, j] = ...`.
    stored = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    targets = (node.value if isinstance(node, ast.Subscript) else node for node in stored)
    known |= {target.id for target in targets if isinstance(target, ast.Name)}
    if isinstance(definition, TileKernel):
        known.update(definition.signature.names)
    for name in (name for name in names if name.id not in known):
        hint = did_you_mean(name.id, sorted(known))
        yield Diagnostic("unknown-name", f"unknown name `{name.id}`", span_of(name), help=hint)
