"""Parses text with the grammar. Importing this module imports lark, so do it on first use."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib import resources
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import Any

import lark
from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedToken

from tilery.frontend import habits
from tilery.language import limits
from tilery_compiler.cache import current_cache, digest
from tilery_compiler.diagnostics import CompileError, Source, Span, TileryError

#: Gives the span of (line, column, length) in the parsed text.
Locate = Callable[[int, int, int], Span]

_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_PYTHON_HABITS = {
    "def": "a kernel starts with `kernel`, and a helper with `fn`",
    "elif": "write `else if`",
    "let": "a variable needs no declaration: write `name = value`",
    "var": "a variable needs no declaration: write `name = value`",
}
_CHARACTER_HINTS = {
    ";": "write one statement a line, with no `;`",
    "!": "write `not` for negation",
    "?": "there is no conditional expression: use `where(condition, a, b)`",
    '"': "a string must end on the line where it starts",
    "'": "a string must end on the line where it starts",
    "\\": "a line continues by itself inside ( ) and [ ]",
}
_DOCSTRING_HINT = "there are no docstrings: start each line of a comment with `#`"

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
        shown = f"`{error.char}`" if error.char.isprintable() else f"U+{ord(error.char):04X}"
        span = locate(error.line, error.column, 1)
        hint = _CHARACTER_HINTS.get(error.char)
        if fed and fed[-1] == 2 * error.char:  # Of three quotes, the first two are a string.
            hint = _DOCSTRING_HINT
        raise CompileError("syntax", f"unexpected character {shown}", span, help=hint) from None
    except UnexpectedToken as error:
        raise _unexpected(error.token, parser.accepts(), fed, brackets, locate) from None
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


def token_span(token: Token, locate: Locate) -> Span:
    return locate(token.line or 1, token.column or 1, len(token))


def _unexpected(
    token: Token, accepted: set[str], fed: list[Token], brackets: list[Token], locate: Locate
) -> CompileError:
    found = {"$END": "the end of the text", "_NEWLINE": "the end of the line"}.get(token.type)
    span = token_span(token, locate)
    if token.type == "$END" and fed:
        span = locate(fed[-1].end_line or 1, fed[-1].end_column or 1, 1)
    labels = {}
    if brackets and (brackets[-1].line != span.line or found):
        opener = brackets[-1]
        if opener != "{" or token.type == "$END":
            labels[token_span(opener, locate)] = f"this `{opener}` is still open"
    message = f"expected {_expectation(accepted)}, but found {found or f'`{token}`'}"
    return CompileError("syntax", message, span, labels=labels, help=_hint(token, accepted, fed))


def _expectation(accepted: set[str]) -> str:
    if "IMPORT" in accepted:
        return "`kernel`, `fn`, `const` or `import`"
    if "NUMBER" in accepted:
        return "a statement" if "WHILE" in accepted else "a value"
    if "NAME" in accepted:
        return "a name"
    words = {"$END": "the end", "_NEWLINE": "the end of the line", "STRING": "a string"}
    words |= {"LPAR": "`(`", "COLON": "`:`", "IN": "`in`", "EQUAL": "`=`"}
    if "PLUS" not in accepted:
        words["LESSTHAN"] = "`<`"
    else:
        words = {"PLUS": "an operator", "$END": "the end", "_NEWLINE": "the end of the line"}
    words |= {"COMMA": "`,`", "RPAR": "`)`", "RSQB": "`]`", "LBRACE": "`{`"}
    if "_NEWLINE" in accepted:
        words["RBRACE"] = "`}`"
        accepted = accepted - {"$END", "COMMA"}
    *others, last = [word for name, word in words.items() if name in accepted] or ["something else"]
    return f"{', '.join(others)} or {last}" if others else last


def _hint(token: Token, accepted: set[str], fed: list[Token]) -> str | None:
    line = [t for t in (*fed[-64:], token) if t.line == token.line and t != "}"]
    for word in (token, *line[:1]):
        if word in _PYTHON_HABITS:
            return _PYTHON_HABITS[word]
    if hint := _foreign_hint(token, accepted, fed, line):
        return hint
    if line[:1] == ["axis"] and accepted == {"LESSTHAN", "IN"}:
        return "an axis is declared as `axis i < N` or `axis i in range(start, stop)`"
    if token == "if" and "PLUS" in accepted:
        return _CHARACTER_HINTS["?"]
    if fed[-2:] in ([":", "out"], [":", "inout"]) or (fed[-1:] == [":"] and token == "const"):
        mode = token if token == "const" else fed[-1]
        return f"in a kernel's parameters, `{mode}` goes before the name"
    if token == ":" and fed[-2:-1] == ["const"]:
        return "a constant has no type: write `const NAME` or `const NAME = value`"
    if token in keywords() and "NAME" in accepted:
        return f"`{token}` is a keyword, so it cannot be a name"
    if token == ":" and "LBRACE" in accepted:
        return "a block stands between `{` and `}`"
    if token == "=" and ("LBRACE" in accepted or accepted == {"$END"}):
        return "write `==` to compare"
    if token == "//" and "PLUS" not in accepted:
        return "a comment starts with `#`"
    if token in ("&", "|") and fed and fed[-1] == token:
        return "write `and` or `or`"
    if token in (",", ")") and "COLON" in accepted:
        return "a kernel's parameter needs a type, as in `x: f32[N]`, or `const` before it"
    if token.type == "_NEWLINE" and "NUMBER" in accepted:
        return "to continue on the next line, put the expression in parentheses"
    return None


def _foreign_hint(
    token: Token, accepted: set[str], fed: list[Token], line: list[Token]
) -> str | None:
    """For what Python, NumPy, PyTorch or Triton would have taken."""
    last, before = (["", "", *fed[-2:]])[:-3:-1]
    if "IMPORT" in accepted and token == "@":
        return "a kernel needs no decorator: start it with `kernel`, in place of `def`"
    if line[:1] in (["import"], ["from"]):
        return "built-in functions need no import, so delete this; `import` takes a `.tile` file"
    if last == "." and before in habits.MODULES:
        return f"built-in names have no prefix in a `.tile` file: write `{token}`"
    if (before, token) == (":", ".") and last in habits.MODULES:
        return f"a type has no prefix, as in `x: f32[N]`; {habits.CONSTANT_HINT}"
    if (before, token) == (":", "(") and "LSQB" in accepted:
        return f"an array's sizes stand in square brackets, as in `{last}[M, N]`"
    if (last, token) == (")", "-") and accepted == {"LBRACE"}:
        return "a kernel has no result: add a parameter such as `out y: f32[N]`, and store to it"
    if (last, token) == ("...", ",") and "NUMBER" in accepted:
        return "leading axes count as one, which needs a name, as in `f32[...M, N]`"
    if token == ":" and last in ("[", ",") and "NUMBER" in accepted:
        return "each size has a name, as in `f32[M, N]`"
    if token == "for" and "PLUS" in accepted:
        return "there are no comprehensions: after `axis i < N`, write `sum(x[i], i)`"
    if last == '""' and token.type == "STRING":
        return _DOCSTRING_HINT
    if token == ":" and len(line) == 2 and "EQUAL" in accepted and last not in keywords():
        return f"a variable takes its value's type: write `{last} = f32(value)` to choose one"
    if "lambda" in line:
        return "there is no `lambda`: write the expression itself, or a helper with `fn`"
    return None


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
