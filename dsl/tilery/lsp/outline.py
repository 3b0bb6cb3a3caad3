"""What a `.tile` file defines, as far as it parses."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import takewhile
from pathlib import Path

from tilery.frontend.nodes import AxisDeclaration, span_of, text_at, walk_own
from tilery.frontend.recovery import code_of, recover
from tilery.frontend.signature import Parameter
from tilery.frontend.tile_syntax import Include, KernelSyntax
from tilery.lsp.documents import LONGEST_READ
from tilery.lsp.symbols import Kind, Symbol, by_name
from tilery.specfile.origins import Origin, real_path
from tilery_compiler.diagnostics import Source, Span, TileryError


@dataclass
class OutlinedFunction:
    """A kernel or a helper."""

    node: ast.FunctionDef
    #: None for a helper.
    parameters: list[Parameter] | None

    @cached_property
    def symbol(self) -> Symbol:
        arguments, span = self.node.args, span_of(self.node)
        defaults = [""] * (len(arguments.args) - len(arguments.defaults))
        defaults += (f" = {text_at(span_of(default))}" for default in arguments.defaults)
        texts = [each.arg + text for each, text in zip(arguments.args, defaults, strict=True)]
        texts += map(str, self.parameters or ())
        word = "fn" if self.parameters is None else "kernel"
        declaration = f"{word} {self.node.name}({', '.join(texts)})"
        return Symbol(self.node.name, "Function", declaration, "", span, texts, _comments(span))

    @cached_property
    def axes(self) -> list[Symbol]:
        return [
            Symbol(node.target.id, "Variable", f"axis {text_at(span)}", span=span_of(node.target))
            for node in self._nodes
            if isinstance(node, AxisDeclaration) and (span := span_of(node))
        ]

    @cached_property
    def signature(self) -> list[Symbol]:
        arguments = self.node.args.args
        own = [Symbol(each.arg, "Variable", span=span_of(each)) for each in arguments]
        return [*own, *signature_symbols(self.parameters or [])]

    def variables(self, line: int) -> Iterator[Symbol]:
        """Those that are set by that line, each at its first assignment."""
        for node in self._nodes:
            match node:
                case ast.AnnAssign(ast.Name() as name):
                    symbol = _constant(node, name)
                case ast.Subscript(ast.Name() as name, _, ast.Store()) | (
                    ast.Name(_, ast.Store()) as name
                ):
                    symbol = Symbol(name.id, "Variable", span=span_of(name))
                case _:
                    continue
            if span_of(name).line <= line:
                yield symbol

    @cached_property
    def _nodes(self) -> list[ast.AST]:
        return [node for statement in self.node.body for node in walk_own(statement)]


@dataclass
class Outline:
    #: The text without comments and the insides of strings.
    code: str
    functions: list[OutlinedFunction] = field(default_factory=list)
    constants: list[Symbol] = field(default_factory=list)
    imports: list[str] = field(default_factory=list)

    @property
    def kernels(self) -> dict[str, OutlinedFunction]:
        return {each.node.name: each for each in self.functions if each.parameters is not None}

    @property
    def shared(self) -> list[Symbol]:
        """What a file that imports this one gets."""
        return [*(f.symbol for f in self.functions if f.parameters is None), *self.constants]


@lru_cache(maxsize=32)
def outline_of(source: Source) -> Outline:
    outline = Outline(code_of(source.text))
    for item in recover(source).items if len(source.text) <= LONGEST_READ else ():
        match item:
            case Include(path):
                outline.imports.append(str(Path(source.name).parent / path))
            case KernelSyntax(node, parameters):
                outline.functions.append(OutlinedFunction(node, parameters))
            case ast.AnnAssign(ast.Name() as name):
                outline.constants.append(_constant(item, name))
            case ast.FunctionDef():
                outline.functions.append(OutlinedFunction(item, None))
    return outline


def imported(outline: Outline, files: Origin) -> Iterator[Symbol]:
    pending, seen = list(outline.imports), set()
    for path in pending:
        if (real := real_path(path)) not in seen:
            seen.add(real)
            with suppress(TileryError):
                other = outline_of(files.read(path))
                pending += other.imports
                yield from other.shared


def signature_symbols(parameters: list[Parameter]) -> list[Symbol]:
    """The parameters, and then their sizes and type variables, each at its first use."""
    own, implied = [], []
    for each in parameters:
        kind: Kind = "Constant" if each.kind == "const" else "Variable"
        own.append(Symbol(each.name, kind, str(each), "", each.span, [*map(str, each.shape)]))
        if isinstance(each.element, str):
            doc = "A type variable. A call of it casts."
            span = _first(each.element, each.span)
            implied.append(Symbol(each.element, "TypeParameter", str(each), doc, span))
        for axis in each.shape:
            used = axis.expression.names if axis.expression else ()
            for name in filter(None, [axis.name, *used]):
                doc = "A size, which is a compile-time value." if axis.is_const else "A size."
                implied.append(Symbol(name, "Constant", str(each), doc, _first(name, axis.span)))
    return list(by_name(own, implied).values())


def _first(name: str, span: Span) -> Span:
    """The name's first place in the line, from `span` on."""
    pattern, line = re.compile(rf"\b{re.escape(name)}\b"), span.source.line(span.line) or ""
    found = pattern.search(line, span.column - 1)
    return Span(span.source, span.line, found.start() + 1, len(name)) if found else span


def _constant(node: ast.AST, name: ast.Name) -> Symbol:
    span = span_of(name)
    return Symbol(name.id, "Constant", text_at(span_of(node)), span=span, comments=_comments(span))


def _comments(span: Span) -> str:
    above = ((span.source.line(line) or "").strip() for line in range(span.line - 1, 0, -1))
    return "\n".join(reversed(list(takewhile(lambda line: line.startswith("#"), above))))
