"""What can stand at a place of a `.tile` file."""

from __future__ import annotations

import re
from collections.abc import Iterator

from tilery.frontend.nodes import span_of
from tilery.lsp import builtins
from tilery.lsp.documents import Document
from tilery.lsp.outline import Outline, OutlinedFunction, imported, outline_of
from tilery.lsp.symbols import (
    OpenCall,
    Symbol,
    WordAtCursor,
    by_name,
    extent,
    file_word,
    keywords,
    open_calls,
)
from tilery.specfile.origins import Origin

_VALUES = keywords("and false in inf is nan none not or true")
_STATEMENTS = keywords("assert axis break const continue else for if return while")
_ITEMS = keywords("const fn import kernel")
_MODES = keywords("const inout none out")
_INDEXING = {
    "mask": "Where this is false, the index counts as outside the array.",
    "border": 'What a read outside the array takes: `"clamp"`, `"wrap"` or `"mirror"`.',
}


def word_at(document: Document, offset: int, files: Origin) -> WordAtCursor:
    outline = outline_of(document.source)
    code, text = outline.code, document.text
    start, stop = extent(text, offset)
    line_start = text.rfind("\n", 0, offset) + 1
    if found := re.compile(r"""\s*import\s*["']([^"'\n]*)""").match(text, line_start):
        is_inside = found.start(1) <= offset <= found.end(1)
        return (
            file_word(document.source, *found.span(1), [".tile"])
            if is_inside
            else WordAtCursor(0, 0, {})
        )
    if _is_prose(text[line_start:start], code[line_start:start]) or text[start:stop][:1].isdigit():
        return WordAtCursor(start, stop, {})

    line = document.span(offset, offset).line
    function = next((f for f in reversed(outline.functions) if span_of(f.node).line <= line), None)
    shared = [*outline.shared, *imported(outline, files)]
    header = document.offset(span_of(function.node).line, 1) if function else 0
    own = code[header:start]
    if function and "{" not in own and re.match(r"\s*(kernel|fn)\s", own):
        rest = builtins.formula_functions() if own.lstrip().startswith("kernel") else shared
        groups = [function.signature, [function.symbol], builtins.types(), _MODES, rest]
        return WordAtCursor(start, stop, by_name(*groups))
    if not function or own.count("{") <= own.count("}"):
        if "=" not in code[line_start:start]:
            return WordAtCursor(start, stop, by_name(_ITEMS, outline.constants))
        return WordAtCursor(
            start, stop, by_name(shared, builtins.builtins(is_declared=False), _VALUES)
        )

    names = by_name(function.signature, function.axes, function.variables(line), shared)
    dialects = _dialects(function, outline)
    if code[start - 1] == ".":
        owner = code[extent(code, start - 1)[0] : start - 1]
        return WordAtCursor(
            start, stop, by_name(*(_members(owner, names, each) for each in dialects))
        )
    general = (builtins.builtins(is_declared=each) for each in dialects)
    symbols = by_name(names.values(), *general, _VALUES, _STATEMENTS)
    if re.search(r"[,(\[]\s*$", own[-200:]) and (call := next(open_calls(code, start), None)):
        named = list(_keywords(call, code, symbols, dialects[0]))
        is_keyword = re.compile(r"\s*=(?!=)").match(code, stop)
        symbols = by_name(named) if is_keyword else by_name(symbols.values(), named)
    return WordAtCursor(start, stop, symbols)


def calls_at(document: Document, offset: int) -> Iterator[OpenCall]:
    return open_calls(outline_of(document.source).code, offset)


def _is_prose(text: str, code: str) -> bool:
    """Whether a comment or a string is open after this start of a line."""
    quotes = code.count('"') + code.count("'")
    return len(code.rstrip()) < len(text.rstrip()) or quotes % 2 == 1


def _dialects(function: OutlinedFunction, outline: Outline) -> tuple[bool, ...]:
    """Whether it is declared. A helper may serve both kinds, and its file's kind comes first."""
    if function.axes or function.parameters is not None:
        return (bool(function.axes),)
    kernels = outline.kernels.values()
    is_declared = bool(kernels) and all(kernel.axes for kernel in kernels)
    return is_declared, not is_declared


def _members(owner: str, names: dict[str, Symbol], is_declared: bool) -> list[Symbol]:
    if owner not in names:
        if (members := builtins.members(owner, is_declared=is_declared)) is not None:
            return members
    elif names[owner].bracket == "[":
        return builtins.array_attributes(is_declared=is_declared)
    return builtins.methods(is_declared=is_declared)


def _keywords(
    call: OpenCall, code: str, symbols: dict[str, Symbol], is_declared: bool
) -> Iterator[Symbol]:
    if call.bracket == "[":
        yield from (Symbol(n, "Property", doc=doc, suffix="=") for n, doc in _INDEXING.items())
        return
    start, stop = extent(code, call.offset)
    if code[start - 1] == ".":
        owner = code[extent(code, start - 1)[0] : start - 1]
        symbols = by_name(_members(owner, {}, is_declared))
    callee = symbols.get(code[start:stop])
    for parameter in callee.parameters if callee and callee.kind == "Function" else ():
        if name := re.match(r"\w+", parameter):
            yield Symbol(name[0], "Property", parameter, suffix="=")
