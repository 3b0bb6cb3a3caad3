"""Loads a `.tile` file, with the files that it imports."""

from __future__ import annotations

import ast
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from tilery.frontend.definitions import Definition
from tilery.frontend.nodes import AxisDeclaration, span_of, walk_own
from tilery.frontend.signature import Parameter, Signature
from tilery.frontend.sources import read_source, source_from_text
from tilery.language import limits
from tilery_compiler.diagnostics import CompileError, Source, Span

#: Gives the text of a file, given its path and the place that names it.
Read = Callable[[str, Span | None], Source]


@dataclass(eq=False)
class TileFile:
    source: Source
    kernels: dict[str, TileKernel] = field(default_factory=dict)
    #: The helpers and constants that the file defines or imports.
    names: dict[str, TileHelper | TileConstant] = field(default_factory=dict)
    #: This file and all that it imports, directly or not.
    sources: list[Source] = field(default_factory=list)


class TileHelper(Definition):
    language = "tile"

    def __init__(self, node: ast.FunctionDef, file: TileFile) -> None:
        self._node = node
        self.file = file

    def __repr__(self) -> str:
        return f"<{self.name} at {self.span}>"

    @property
    def node(self) -> ast.FunctionDef:
        return self._node

    def lookup(self, name: str) -> object:
        from tilery.frontend.tile_names import tile_name

        return self.file.names[name] if name in self.file.names else tile_name(name)

    def visible_names(self) -> Iterable[str]:
        from tilery.frontend.tile_names import tile_names

        return [*self.file.names, *tile_names()]


class TileConstant(TileHelper):
    """A file's `const NAME = value`: a helper without parameters that is called by naming it."""


class TileKernel(TileHelper):
    def __init__(self, node: ast.FunctionDef, file: TileFile, signature: Signature) -> None:
        super().__init__(node, file)
        self.signature = signature

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return self.signature.parameters

    @cached_property
    def axes(self) -> dict[str, Span]:
        """Those that its body declares, in any branch."""
        nodes = (node for statement in self.node.body for node in walk_own(statement))
        names = (node.target for node in nodes if isinstance(node, AxisDeclaration))
        return {name.id: span_of(name) for name in names}

    @cached_property
    def used_names(self) -> frozenset[str]:
        """Those that its body reads or stores through, in any branch."""
        names = (node for node in ast.walk(self.node) if isinstance(node, ast.Name))
        return frozenset(name.id for name in names if not isinstance(name.ctx, ast.Store))

    @property
    def is_declared(self) -> bool:
        """Whether it has an `axis` statement, and so is for `tilery.declared` to lower."""
        return bool(self.axes)


def load_tile_file(
    path: str | os.PathLike[str], span: Span | None = None, read: Read = read_source
) -> TileFile:
    """Parses a file and checks its signatures. `span` is the place that names the file."""
    return _Loader(read).load(read(os.fspath(path), span))


def load_tile_text(text: str, name: str = "<text>") -> TileFile:
    """As `load_tile_file`, for a file called `name` that holds `text`."""
    return _Loader(read_source).load(source_from_text(name, text))


def load_generated(text: str, spans: Sequence[Span], origin: TileFile) -> TileFile:
    """Text that was made from `origin`, in which each of its lines stands for one of `spans`."""
    source = Source(origin.source.name, text)
    file = _Loader(read_source).load(source, lambda line, *_: spans[min(line, len(spans)) - 1])
    file.sources += origin.sources  # Compiled code holds those places, so it depends on them.
    return file


class _Loader:
    def __init__(self, read: Read) -> None:
        self._read = read
        self._sources: dict[str, Source] = {}
        self._loaded: dict[str, TileFile] = {}
        #: The names of the files that are being loaded, by their real paths.
        self._chain: dict[str, str] = {}

    def load(
        self, source: Source, locate: Callable[[int, int, int], Span] | None = None
    ) -> TileFile:
        from tilery.frontend import parsing, tile_syntax

        key = os.path.realpath(source.name)
        self._chain[key] = source.name
        file = TileFile(source, sources=[source])
        for item in tile_syntax.parse_file(source.text, locate or parsing.locate_in_file(source)):
            match item:
                case tile_syntax.Include(path, span):
                    imported = self._import(str(Path(source.name).parent / path), span)
                    file.sources += [s for s in imported.sources if s not in file.sources]
                    for definition in imported.names.values():
                        _define(file, definition, span)
                case tile_syntax.KernelSyntax(function, parameters):
                    _define(file, TileKernel(function, file, Signature(parameters)))
                case ast.AnnAssign(ast.Name() as name, _, ast.expr() as value):
                    _define(file, TileConstant(tile_syntax.returning(name, value), file))
                case _:
                    _define(file, TileHelper(item, file))
        del self._chain[key]
        self._loaded[key] = file
        return file

    def _import(self, path: str, span: Span) -> TileFile:
        if path not in self._sources:
            self._sources[path] = self._read(path, span)
        key = os.path.realpath(path)
        if key in self._chain:
            message = f"these files import each other: {' -> '.join([*self._chain.values(), path])}"
            hint = "move what they share into a file of its own"
            raise CompileError("import-cycle", message, span, help=hint)
        if len(self._chain) >= limits.IMPORT_DEPTH:
            raise limits.exceeded("the depth of imports", limits.IMPORT_DEPTH, span)
        return self._loaded.get(key) or self.load(self._sources[path])


def _define(file: TileFile, definition: TileHelper, span: Span | None = None) -> None:
    name = definition.name
    earlier = file.names.get(name) or file.kernels.get(name)
    if earlier is not None and earlier is not definition:
        labels = {span_of(earlier.node): "first defined here"}
        message = f"`{name}` is defined twice"
        raise CompileError("duplicate-name", message, span or definition.span, labels=labels)
    if isinstance(definition, TileKernel):
        file.kernels[name] = definition
    else:
        file.names[name] = definition
