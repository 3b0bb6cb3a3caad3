"""Formats `.tile` source.

Only white space changes. Spaces, indentation, blank lines and the place of braces are set; where
a long line breaks is left to its author. So the tokens stay the same, and with them the IR.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from lark import Tree

from tilery.frontend import parsing
from tilery_compiler.diagnostics import Source

_INDENT = "    "
_OPENERS, _CLOSERS = ("(", "[", "{"), (")", "]", "}")
_PREFIXES = ("+", "-", "~", "*", "...")
#: What a `(` or a `[` follows with no space between.
_APPLIED = ("call", "subscript", "array_type", "kernel", "helper")


@dataclass
class _Word:
    """A token, with the line ends before it and the brackets that it lies in."""

    text: str
    start: int
    breaks: int
    within: str
    #: Whether no space may stand before it, and after it.
    joins_left: bool = False
    joins_right: bool = False

    @property
    def is_comment(self) -> bool:
        return self.text.startswith("#")


def format_source(source: Source) -> str:
    """Raises `CompileError` if the source does not parse."""
    tree = _parsed(source)
    words = list(_words(source.text, tree))
    _mark_joins(words, tree)
    _settle_breaks(words)
    text = "".join(f"{line}\n" for line in _lines(words))
    assert _parsed(Source(source.name, text)) == tree, "formatting changed the meaning"
    return text


def _parsed(source: Source) -> Tree[Any]:
    return parsing.parse(source.text, "file", parsing.locate_in_file(source))


def _words(text: str, tree: Tree[Any]) -> Iterator[_Word]:
    # An `assert` without a message reports its condition as written, so that stays one word.
    verbatim = {
        node.children[0].meta.start_pos: node.children[0].meta.end_pos
        for node in tree.find_data("assertion")
        if node.children[1] is None
    }
    end, brackets = 0, [""]
    for token in parsing.tokens(text):
        start = token.start_pos or 0
        if start < end or token.isspace():
            continue
        breaks = text.count("\n", end, start)
        end = verbatim.get(start, start + len(token))
        word = _Word(text[start:end].rstrip(), start, breaks, brackets[-1])
        if word.text in _OPENERS:
            brackets.append(word.text)
        elif word.text in _CLOSERS:
            brackets.pop()
        yield word


def _mark_joins(words: list[_Word], tree: Tree[Any]) -> None:
    code = [word for word in words if not word.is_comment]
    at = {word.start: word for word in code}
    after = {word.start + len(word.text): following for word, following in pairwise(code)}
    tight: list[_Word | None] = []
    for node in tree.iter_subtrees():
        parts: list[Any] = node.children
        if node.data in _APPLIED and (bracket := after.get(parts[0].meta.end_pos)):
            bracket.joins_left = bracket.text in _OPENERS
        elif node.data in ("unary", "pointer_type", "dimension_mark"):
            if (prefix := at.get(node.meta.start_pos)) and prefix.text in _PREFIXES:
                prefix.joins_right = True
        elif node.data == "keyword":
            tight.append(after.get(parts[0].meta.end_pos))
        elif node.data == "dimension":
            tight += (at.get(part.children[1].start_pos) for part in parts if _broadcasts(part))
        elif node.data == "binary" and parts[1] == "**" and all(map(_is_atom, parts[::2])):
            tight.append(at.get(parts[1].start_pos))
    for previous, word in pairwise(code):
        is_slice = word.text == ":" and word.within == "["
        if is_slice or (word.text == "." and not previous.text[0].isdigit()):
            tight.append(word)
        word.joins_left |= word.text in (",", ")", "]", ":")
        word.joins_right |= word.text in ("(", "[")
    for word in filter(None, tight):
        word.joins_left = word.joins_right = True


def _broadcasts(node: Any) -> bool:
    is_binary = isinstance(node, Tree) and node.data == "binary"
    return is_binary and node.children[1] == "|" and node.children[2].children == ["1"]


def _is_atom(node: Tree[Any]) -> bool:
    return node.data in ("number", "variable")


def _settle_breaks(words: list[_Word]) -> None:
    depth = 0
    for previous, word in pairwise(words):
        depth += (previous.text == "{") - (previous.text == "}")
        pair = (previous.text, word.text)
        word.breaks = min(word.breaks, 2)
        if word.is_comment and not word.breaks:
            continue
        if word.text == "{" or pair in (("}", "else"), ("{", "}")):
            word.breaks = int(previous.is_comment)
        elif previous.text == "{" or word.text == "}":
            word.breaks = 1
        elif previous.text == "}" and depth == 0:
            word.breaks = 2
        elif previous.text in _OPENERS or word.text in _CLOSERS:
            word.breaks = min(word.breaks, 1)


def _lines(words: list[_Word]) -> Iterator[str]:
    """A line lies one level deeper than the one that opened the innermost bracket around it."""
    line, depth = "", 0
    opened_at: list[int] = []
    for previous, word in zip([None, *words], words, strict=False):
        if previous is None or word.breaks:
            if previous:
                yield from [line, ""][: word.breaks]
            depth = opened_at[-1] + (word.text not in _CLOSERS) if opened_at else 0
            line = _INDENT * depth
        else:
            line += _gap(previous, word)
        line += word.text
        if word.text in _OPENERS:
            opened_at.append(depth)
        elif word.text in _CLOSERS:
            # What follows belongs to the line that opened the bracket, as `{` does to its `if`.
            depth = opened_at.pop()
    if words:
        yield line


def _gap(previous: _Word, word: _Word) -> str:
    if word.is_comment:
        return "  "
    if previous.text == ",":
        return "" if word.text in _CLOSERS else " "
    is_joined = previous.joins_right or word.joins_left or previous.text + word.text == "{}"
    return "" if is_joined else " "
