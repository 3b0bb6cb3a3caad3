"""Parses text with the grammar. Importing this module imports lark, so do it on first use."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from functools import cache, partial
from importlib import resources
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import Any

import lark
from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedToken

from tilery.frontend.syntax_errors import Locate, token_span, unexpected_character, unexpected_token
from tilery.language import limits
from tilery_compiler.cache import current_cache, digest
from tilery_compiler.diagnostics import Source, Span, TileryError

_CLOSERS = {"(": ")", "[": "]", "{": "}"}

#: Ops import the same helpers, and a spec's expressions are read once for each device.
_recent: dict[tuple[str, str], Tree[Token]] = {}
_TREES_KEPT, _LONGEST_KEPT = 256, 10_000


@cache
def _parser() -> Lark:
    grammar = resources.files("tilery_grammar").joinpath("tilery.lark").read_text("utf-8")
    # Building the tables takes twenty times as long as reading them.
    key = digest("parser", grammar, Path(__file__).read_bytes(), lark.__version__, sys.version)
    if saved := current_cache().get(key):
        return Lark.load(BytesIO(saved))
    starts = ["file", "formula", "declaration"]
    parser = Lark(grammar, parser="lalr", lexer="basic", start=starts, propagate_positions=True)
    parser.save(tables := BytesIO())
    current_cache().put(key, tables.getvalue())
    return parser


def keywords() -> frozenset[str]:
    """The words that the grammar spells out, for highlighters."""
    spellings = (terminal.pattern.value for terminal in _parser().terminals)
    return frozenset(filter(str.isalpha, spellings))


def tokens(text: str) -> Iterator[Token]:
    """Every token, comments and spaces included, for tools that must keep them."""
    return _parser().lex(text, dont_ignore=True)


def locate_in_file(source: Source) -> Locate:
    return partial(Span, source)


def locate_within(span: Span, text: str) -> Locate:
    """Places parts of a `text` that another file holds at `span`, perhaps quoted or folded."""
    start = (span.source.line(span.line) or "").find(text, span.column - 1)
    if start < 0:
        return lambda *_: span
    return lambda _, column, length: Span(span.source, span.line, start + column, length)


def parse(text: str, start: str, locate: Locate) -> Tree[Token]:
    """Callers share the tree, and must not change it."""
    _check_length(text, locate)
    tree = _recent.get((text, start)) or _parse(text, start, locate)
    if len(text) <= _LONGEST_KEPT:
        if len(_recent) >= _TREES_KEPT:
            _recent.clear()
        _recent[text, start] = tree
    return tree


def _parse(text: str, start: str, locate: Locate) -> Tree[Token]:
    parser: Any = _parser().parse_interactive(text, start)
    # Not `Lark.lex`, which builds a lexer at each call if the tables came from the cache.
    lexed = parser.lexer_thread.lex(parser.parser_state)
    fed: list[Token] = []
    brackets: list[Token] = []
    try:
        for token in _significant(lexed, brackets, keep_lines=start == "file"):
            parser.feed_token(token)
            fed.append(token)
            if len(brackets) > limits.SYNTAX_DEPTH:
                raise _too_deep(token_span(brackets[-1], locate))
        tree: Tree[Token] = parser.feed_eof()
    except UnexpectedCharacters as error:
        raise unexpected_character(error, fed, locate) from None
    except UnexpectedToken as error:
        accepted = parser.accepts()
        raise unexpected_token(error.token, accepted, fed, brackets, keywords(), locate) from None
    _check_depth(tree, locate)
    return tree


def _significant(
    lexed: Iterator[Token], brackets: list[Token], *, keep_lines: bool
) -> Iterator[Token]:
    """The tokens without the line ends that end nothing. `brackets` holds those still open."""
    line_end: Token | None = None
    previous = ""
    for token in lexed:
        if token.type == "_NEWLINE":
            if keep_lines and (not brackets or brackets[-1] == "{"):
                line_end = line_end or token
            continue
        if line_end and token != "{" and (previous, token) != ("}", "else"):
            yield line_end
        yield token
        line_end, previous = None, token
        if token in _CLOSERS:
            brackets.append(token)
        elif token in _CLOSERS.values():
            brackets.pop()


def _check_length(text: str, locate: Locate) -> None:
    """Counts tokens, comments and line ends, in a fiftieth of the time that parsing them takes."""
    if len(text) <= limits.FILE_TOKENS:
        return
    terminals = sorted(_parser().terminals, key=lambda t: (-t.priority, -t.pattern.max_width))
    any_token = "|".join(terminal.pattern.to_regexp() for terminal in terminals)
    # From a stray character on, all is one token: the parser will stop there.
    found = re.finditer(rf"[^\S\n]*+({any_token}|(?s:.*))", text)
    if (excess := next(islice(found, limits.FILE_TOKENS, None), None)) and excess[1]:
        start = excess.start(1)
        line, column = text.count("\n", 0, start) + 1, start - text.rfind("\n", 0, start)
        what, span = "the number of tokens", locate(line, column, 1)
        raise limits.exceeded(what, limits.FILE_TOKENS, span, "split the file")


def _check_depth(tree: Tree[Token], locate: Locate) -> None:
    level = [tree]
    for _ in range(limits.SYNTAX_DEPTH):
        level = [child for node in level for child in node.children if isinstance(child, Tree)]
        if not level:
            return
    raise _too_deep(locate(level[0].meta.line, level[0].meta.column, 1))


def _too_deep(span: Span) -> TileryError:
    return limits.exceeded("the nesting", limits.SYNTAX_DEPTH, span, "name some of the parts")
