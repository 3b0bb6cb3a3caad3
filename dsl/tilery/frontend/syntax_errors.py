"""Words the parser's errors, with hints for the habits of other languages.

`fed` is always the tokens that the parser has taken so far.
"""

from __future__ import annotations

from collections.abc import Callable, Collection

from lark import Token, UnexpectedCharacters

from tilery.frontend import habits
from tilery_compiler.diagnostics import CompileError, Span

#: Gives the span of (line, column, length) in the parsed text.
Locate = Callable[[int, int, int], Span]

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


def token_span(token: Token, locate: Locate) -> Span:
    return locate(token.line or 1, token.column or 1, len(token))


def unexpected_character(
    error: UnexpectedCharacters, fed: list[Token], locate: Locate
) -> CompileError:
    shown = f"`{error.char}`" if error.char.isprintable() else f"U+{ord(error.char):04X}"
    span = locate(error.line, error.column, 1)
    hint = _CHARACTER_HINTS.get(error.char)
    if fed and fed[-1] == 2 * error.char:  # Of three quotes, the first two are a string.
        hint = _DOCSTRING_HINT
    return CompileError("syntax", f"unexpected character {shown}", span, help=hint)


def unexpected_token(
    token: Token,
    accepted: set[str],
    fed: list[Token],
    brackets: list[Token],
    keywords: Collection[str],
    locate: Locate,
) -> CompileError:
    """`accepted` names the terminals that could have come, and `brackets` are those still open."""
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
    hint = _hint(token, accepted, fed, keywords)
    return CompileError("syntax", message, span, labels=labels, help=hint)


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


def _hint(
    token: Token, accepted: set[str], fed: list[Token], keywords: Collection[str]
) -> str | None:
    line = [t for t in (*fed[-64:], token) if t.line == token.line and t != "}"]
    for word in (token, *line[:1]):
        if word in _PYTHON_HABITS:
            return _PYTHON_HABITS[word]
    if hint := _foreign_hint(token, accepted, fed, line, keywords):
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
    if token in keywords and "NAME" in accepted:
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
    token: Token, accepted: set[str], fed: list[Token], line: list[Token], keywords: Collection[str]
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
    if token == ":" and len(line) == 2 and "EQUAL" in accepted and last not in keywords:
        return f"a variable takes its value's type: write `{last} = f32(value)` to choose one"
    if "lambda" in line:
        return "there is no `lambda`: write the expression itself, or a helper with `fn`"
    return None
