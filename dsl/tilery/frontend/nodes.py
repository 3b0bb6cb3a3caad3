"""The syntax tree of both languages: Python's `ast`, with a span on each node, and additions."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import TypeVar

from tilery_compiler.diagnostics import Span

Node = TypeVar("Node", bound=ast.AST)


class PaddedRead(ast.expr):
    """`read else padding`."""

    _fields = ("read", "padding")
    read: ast.Subscript
    padding: ast.expr


class IndexKeyword(ast.expr):
    """A keyword, such as `mask=value`, among a subscript's indices."""

    _fields = ("name", "value")
    name: str
    value: ast.expr


class AxisDeclaration(ast.AST):
    """`target < over`, or else `target in over`."""

    _fields = ("target", "over", "is_below")
    target: ast.Name
    over: ast.expr
    is_below: bool


class AxisStatement(ast.stmt):
    _fields = ("axes",)
    axes: list[AxisDeclaration]


def placed(node: Node, span: Span) -> Node:
    vars(node)["span"] = span
    return node


def span_of(node: ast.AST) -> Span:
    span: Span = vars(node)["span"]
    return span


def text_at(span: Span) -> str:
    """The source that a span covers, as far as it lies on its first line."""
    line = span.source.line(span.line) or ""
    return line[span.column - 1 : span.column - 1 + span.length]


def walk_own(node: ast.AST) -> Iterator[ast.AST]:
    """A node and those within it, in source order, without the insides of nested functions."""
    pending = [node]
    while pending:
        node = pending.pop()
        yield node
        if not isinstance(node, ast.FunctionDef | ast.Lambda):
            pending += reversed(list(ast.iter_child_nodes(node)))
