"""Turns the grammar's parse trees into the syntax tree of `nodes`, and into parameters."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from lark import Token, Tree

from tilery.frontend import parsing
from tilery.frontend.expressions import Expression
from tilery.frontend.nodes import (
    AxisDeclaration,
    AxisStatement,
    IndexKeyword,
    Node,
    PaddedRead,
    placed,
    span_of,
)
from tilery.frontend.signature import Dimension, Parameter, element_named
from tilery.frontend.syntax_errors import Locate
from tilery.language import limits
from tilery.language.constant_arithmetic import OPERATORS
from tilery_compiler.diagnostics import CompileError, Span

#: No statement looks like it.
HEADER = re.compile(r"\s*(?:kernel|fn)\s+(\w+)\s*\(")
_LITERALS: dict[str, Any] = {
    "true": True,
    "false": False,
    "none": None,
    "None": None,
    "...": ...,
    "inf": math.inf,
    "nan": math.nan,
}
_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\", '"': '"', "'": "'"}


def _by_spelling(family: type[ast.AST]) -> dict[str, Any]:
    return {text: kind for kind, (text, _) in OPERATORS.items() if issubclass(kind, family)}


_BINARY, _UNARY, _COMPARISONS = map(_by_spelling, (ast.operator, ast.unaryop, ast.cmpop))


@dataclass(frozen=True)
class KernelSyntax:
    function: ast.FunctionDef
    parameters: list[Parameter]


@dataclass(frozen=True)
class Include:
    path: str
    span: Span


def parse(text: str, start: str, locate: Locate) -> Any:
    """What the `_Converter` method named `start` makes of the text."""
    return _Converter(locate).convert(parsing.parse(text, start, locate))


def sections(lines: Sequence[str]) -> Iterator[tuple[int, int]]:
    """The start and stop of each run of lines from one kernel's or helper's header to the next."""
    starts = (number for number, line in enumerate(lines) if HEADER.match(line))
    return pairwise(sorted({0, *starts, len(lines)}))


def parse_section(lines: Sequence[str], offset: int, locate: Locate) -> list[Any]:
    """The items in some lines of a file, of which `offset` more come before."""
    items: list[Any] = parse(
        "\n".join(lines), "file", lambda line, *rest: locate(line + offset, *rest)
    )
    return items


def parse_file(text: str, locate: Locate) -> list[Any]:
    """Section by section, so that after an edit the trees of the others are found again."""
    lines = text.split("\n")
    if len(text) <= limits.FILE_TOKENS:
        # A bracket that is left open is best reported in the whole text.
        with suppress(CompileError):
            parts = (parse_section(lines[a:b], a, locate) for a, b in sections(lines))
            return [item for part in parts for item in part]
    return parse_section(lines, 0, locate)


class _Converter:
    """Has a method for each rule of the grammar, which takes its span and converted children."""

    def __init__(self, locate: Locate) -> None:
        self._locate = locate

    def convert(self, tree: Tree[Token] | Token | None) -> Any:
        if not isinstance(tree, Tree):
            return tree
        span = self._span(tree)
        method: Callable[..., Any] = getattr(self, f"_{tree.data}")
        result = method(span, *map(self.convert, tree.children))
        unplaced = isinstance(result, ast.AST) and "span" not in vars(result)
        return placed(result, span) if unplaced else result

    def _span(self, tree: Tree[Token]) -> Span:
        meta = tree.meta
        if meta.empty:
            return self._locate(1, 1, 1)
        return self._locate(meta.line, meta.column, meta.end_pos - meta.start_pos)

    # Files

    def _file(self, _: Span, *items: Any) -> list[Any]:
        return list(items)

    def _formula(self, _: Span, node: ast.expr) -> ast.expr:
        return node

    def _include(self, _: Span, path: ast.Constant) -> Include:
        return Include(str(path.value), span_of(path))

    def _kernel(self, _: Span, name: ast.Name, *rest: Any) -> KernelSyntax:
        *parameters, body = rest
        return KernelSyntax(_function(name, [], [], body), parameters)

    def _helper(self, _: Span, name: ast.Name, *rest: Any) -> ast.FunctionDef:
        *parameters, body = rest
        arguments: dict[str, ast.arg] = {}
        defaults: list[ast.expr] = []
        for parameter, default in parameters:
            if parameter.id in arguments:
                message = f"there are two parameters named `{parameter.id}`"
                raise CompileError("duplicate-name", message, span_of(parameter))
            if default is not None:
                defaults.append(default)
            elif defaults:
                message = f"`{parameter.id}` needs a default, as it follows a parameter with one"
                raise CompileError("syntax", message, span_of(parameter))
            arguments[parameter.id] = placed(ast.arg(parameter.id), span_of(parameter))
        return _function(name, list(arguments.values()), defaults, body)

    def _helper_parameter(self, _: Span, *parts: Any) -> tuple[Any, ...]:
        return parts

    # Parameters. A type is a parameter that has no name yet.

    def _declaration(
        self, _: Span, mode: str | None, typed: Parameter, default: ast.expr | None
    ) -> Parameter:
        is_none = isinstance(default, ast.Constant) and default.value is None
        optional = is_none and typed.is_array
        value = None if default is None or optional else Expression.of_node(default)
        return replace(typed, access=mode or "in", default=value, optional=optional)

    def _const_declaration(self, span: Span, default: ast.expr | None) -> Parameter:
        return self._declaration(span, None, Parameter("", span, "const"), default)

    def _parameter(self, span: Span, mode: str | None, name: ast.Name, *rest: Any) -> Parameter:
        return replace(self._declaration(span, mode, *rest), name=name.id, span=span_of(name))

    def _const_parameter(self, span: Span, name: ast.Name, default: ast.expr | None) -> Parameter:
        return replace(self._const_declaration(span, default), name=name.id, span=span_of(name))

    def _scalar_type(self, span: Span, name: ast.Name) -> Parameter:
        return Parameter("", span, "scalar", element_named(name.id, span_of(name)))

    def _pointer_type(self, span: Span, name: ast.Name) -> Parameter:
        return replace(self._scalar_type(span, name), kind="pointer")

    def _array_type(self, span: Span, name: ast.Name, *shape: Dimension) -> Parameter:
        return replace(self._scalar_type(span, name), kind="array", shape=shape)

    def _dimension(
        self, span: Span, mark: str | None, size: ast.expr, value: ast.expr | None
    ) -> Dimension:
        broadcasts = False
        match size:
            case ast.BinOp(left, ast.BitOr(), ast.Constant(1)) if value is None:
                size, broadcasts = left, True
        name = size.id if isinstance(size, ast.Name) else None
        if name is None and (mark or value):
            message = f"a size's name must stand {f'after `{mark}`' if mark else 'before `=`'}"
            raise CompileError("syntax", message, span_of(size))
        formula = value if name else size
        expression = None if formula is None else Expression.of_node(formula)
        return Dimension(span, name, expression, mark == "const", mark == "...", broadcasts)

    def _mode(self, _: Span, word: Token) -> str:
        return str(word)

    _dimension_mark = _mode

    # Statements

    def _block(self, _: Span, *statements: ast.stmt) -> list[ast.stmt]:
        return list(statements)

    def _expression_statement(self, span: Span, value: ast.expr) -> ast.stmt:
        if not isinstance(value, ast.Call):
            hint = "assign it to a name; to continue the line above, put both in parentheses"
            raise CompileError("unused-value", "this value is never used", span, help=hint)
        return ast.Expr(value)

    def _assignment(self, _: Span, target: ast.expr, value: ast.expr) -> ast.stmt:
        return ast.Assign([_target(target)], value)

    def _update(self, _: Span, target: ast.expr, symbol: Token, value: ast.expr) -> ast.stmt:
        if not isinstance(_target(target), ast.Name | ast.Subscript):
            raise CompileError("syntax", f"`{symbol}` updates one variable", span_of(target))
        assert isinstance(target, ast.Name | ast.Subscript)
        return ast.AugAssign(target, _BINARY[symbol[:-1]](), value)

    def _constant(self, span: Span, name: ast.Name, value: ast.expr) -> ast.stmt:
        _target(name)
        return ast.AnnAssign(name, placed(ast.Constant("constexpr"), span), value, 1)

    def _if_statement(self, _: Span, test: ast.expr, body: list[ast.stmt], rest: Any) -> ast.stmt:
        return ast.If(test, body, [rest] if isinstance(rest, ast.If) else rest or [])

    def _for_loop(self, _: Span, index: ast.expr, over: ast.expr, body: list[ast.stmt]) -> ast.stmt:
        return ast.For(_target(index), over, body, [])

    def _while_loop(self, _: Span, test: ast.expr, body: list[ast.stmt]) -> ast.stmt:
        return ast.While(test, body, [])

    def _break_statement(self, _: Span) -> ast.stmt:
        return ast.Break()

    def _continue_statement(self, _: Span) -> ast.stmt:
        return ast.Continue()

    def _return_statement(self, _: Span, value: ast.expr | None) -> ast.stmt:
        return ast.Return(value)

    def _assertion(self, _: Span, test: ast.expr, message: ast.expr | None) -> ast.stmt:
        return ast.Assert(test, message)

    def _axis_statement(self, _: Span, *axes: AxisDeclaration) -> ast.stmt:
        return _made(AxisStatement, list(axes))

    def _axis_below(self, _: Span, name: ast.Name, stop: ast.expr) -> ast.AST:
        return _made(AxisDeclaration, _target(name), stop, True)

    def _axis_in(self, _: Span, name: ast.Name, over: ast.expr) -> ast.AST:
        return _made(AxisDeclaration, _target(name), over, False)

    # Expressions

    def _padded_read(self, _: Span, read: ast.expr, padding: ast.expr) -> ast.expr:
        if not isinstance(read, ast.Subscript):
            hint = "`else` binds loosest of all, so write `a + (x[i] else 0)`"
            message = "`else` needs an array read on its left"
            raise CompileError("else-without-read", message, span_of(read), help=hint)
        return _made(PaddedRead, read, padding)

    def _disjunction(self, _: Span, *values: ast.expr) -> ast.expr:
        return ast.BoolOp(ast.Or(), list(values))

    def _conjunction(self, _: Span, *values: ast.expr) -> ast.expr:
        return ast.BoolOp(ast.And(), list(values))

    def _comparison(self, _: Span, first: ast.expr, *rest: Any) -> ast.expr:
        return ast.Compare(first, list(rest[::2]), list(rest[1::2]))

    def _comparator(self, _: Span, *words: Token) -> Any:
        return _COMPARISONS[" ".join(words)]()

    def _binary(self, _: Span, left: ast.expr, symbol: Token, right: ast.expr) -> ast.expr:
        return ast.BinOp(left, _BINARY[symbol](), right)

    def _unary(self, _: Span, symbol: Token, operand: ast.expr) -> ast.expr:
        return ast.UnaryOp(_UNARY[symbol](), operand)

    def _call(self, _: Span, function: ast.expr, *arguments: Any) -> ast.expr:
        return ast.Call(function, *_split_keywords(arguments))

    def _subscript(self, span: Span, value: ast.expr, *arguments: Any) -> ast.expr:
        indices, keywords = _split_keywords(arguments)
        for keyword in keywords:
            if keyword.arg not in ("mask", "border", "unchecked"):
                hint = "the value of lanes that are not read goes after `else`"
                message = f"indexing takes `mask`, `border` and `unchecked`, not `{keyword.arg}=`"
                raise CompileError("syntax", message, span_of(keyword), help=hint)
            node = _made(IndexKeyword, keyword.arg, keyword.value)
            indices.append(placed(node, span_of(keyword)))
        index = indices[0] if len(indices) == 1 else placed(ast.Tuple(indices, ast.Load()), span)
        return ast.Subscript(value, index, ast.Load())

    def _slice(self, _: Span, *parts: ast.expr | None) -> ast.expr:
        return ast.Slice(*parts[:3])

    def _keyword(self, _: Span, name: ast.Name, value: ast.expr) -> ast.keyword:
        return ast.keyword(name.id, value)

    def _attribute(self, _: Span, value: ast.expr, name: ast.Name) -> ast.expr:
        return ast.Attribute(value, name.id, ast.Load())

    def _tuple(self, _: Span, *items: ast.expr) -> ast.expr:
        return ast.Tuple(list(items), ast.Load())

    def _list(self, _: Span, *items: ast.expr) -> ast.expr:
        return ast.List(list(items), ast.Load())

    def _name(self, _: Span, word: Token) -> ast.Name:
        return ast.Name(str(word), ast.Load())

    _variable = _group = _formula

    def _literal(self, _: Span, word: Token) -> ast.expr:
        return ast.Constant(_LITERALS[word])

    def _number(self, span: Span, digits: Token) -> ast.expr:
        if len(digits) > limits.INTEGER_BITS // 4:
            raise limits.exceeded("the length of this number", limits.INTEGER_BITS // 4, span)
        is_float = re.fullmatch(r"[\d_]*[.eE].*", digits)
        try:
            return ast.Constant(float(digits) if is_float else int(digits, 0))
        except ValueError:
            hint = "numbers are written as in Python: 10, 0x1F, 1.5, 1e-5; `f16(1.5)` gives a type"
            raise CompileError("syntax", f"`{digits}` is not a number", span, help=hint) from None

    def _string(self, _: Span, quoted: Token) -> ast.expr:
        return ast.Constant(re.sub(r"\\(.)", lambda m: _ESCAPES.get(m[1], m[0]), quoted[1:-1]))


def _made(kind: type[Node], *fields: object) -> Node:
    return kind(*fields)


def _function(
    name: ast.Name, parameters: list[ast.arg], defaults: list[ast.expr], body: list[ast.stmt]
) -> ast.FunctionDef:
    arguments = ast.arguments([], parameters, None, [], [], None, defaults)
    return placed(ast.FunctionDef(name.id, arguments, body, [], None), span_of(name))


def _target(node: ast.expr) -> ast.expr:
    if not isinstance(node, ast.Name | ast.Subscript | ast.Tuple | ast.List):
        message = "only a variable or an array's elements can be assigned"
        raise CompileError("syntax", message, span_of(node))
    node.ctx = ast.Store()
    for item in getattr(node, "elts", ()):
        _target(item)
    return node


def _split_keywords(arguments: tuple[Any, ...]) -> tuple[list[ast.expr], list[ast.keyword]]:
    positional: list[ast.expr] = []
    keywords: dict[str | None, ast.keyword] = {}
    for argument in arguments:
        if not isinstance(argument, ast.keyword):
            if keywords:
                raise CompileError("syntax", "this must come before keywords", span_of(argument))
            positional.append(argument)
        elif argument.arg in keywords:
            raise CompileError("syntax", f"`{argument.arg}` is given twice", span_of(argument))
        else:
            keywords[argument.arg] = argument
    return positional, list(keywords.values())


def returning(name: ast.Name, value: ast.expr) -> ast.FunctionDef:
    """A function without parameters that gives `value`."""
    return _function(name, [], [], [placed(ast.Return(value), span_of(value))])
