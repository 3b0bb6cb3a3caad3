"""Parses the expressions and declarations that stand in a spec. Mistakes raise `SpecError`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tilery.frontend.expressions import Expression
from tilery.frontend.signature import Parameter
from tilery_compiler.diagnostics import CompileError, Span, SpecError, as_error


def parse_expression(text: str, span: Span) -> Expression:
    with _parsed(text, "formula", span) as node:
        return Expression.of_node(node, text)


def parse_parameter(name: str, text: str, span: Span) -> Parameter:
    """An entry of a spec's `params`, such as `out T[M, N]`, `f32 = 1e-5` or `const = 64`."""
    with _parsed(text, "declaration", span) as nameless:
        parameter: Parameter = replace(nameless, name=name, span=span)
    return parameter


@contextmanager
def _parsed(text: str, start: str, span: Span) -> Iterator[Any]:
    from tilery.frontend import parsing, tile_syntax  # They import lark, which is slow.

    try:
        yield tile_syntax.parse(text, start, parsing.locate_within(span, text))
    except CompileError as error:
        raise as_error(error.diagnostic, SpecError) from None
