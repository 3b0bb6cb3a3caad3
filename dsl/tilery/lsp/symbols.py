"""What a name stands for. Hover, completion, signatures and definitions are all made from this."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from tilery.specfile.origins import Origin, beside
from tilery_compiler.diagnostics import Source, Span

Kind: TypeAlias = Literal[
    "Constant", "File", "Function", "Keyword", "Module", "Property", "TypeParameter", "Variable"
]


@dataclass(frozen=True)
class Symbol:
    name: str
    #: As the protocol names it.
    kind: Kind
    #: In the syntax of `.tile` files.
    declaration: str = ""
    #: Markdown, and never a user's text.
    doc: str = ""
    span: Span | None = None
    #: Those of a function, or the axes of an array, as they stand in the declaration.
    parameters: Sequence[str] = ()
    #: The user's, from above the definition.
    comments: str = ""
    #: What completion puts after the name.
    suffix: str = ""

    @property
    def bracket(self) -> str | None:
        """The one that its parameters follow."""
        return ("[" if self.kind == "Variable" else "(") if self.parameters else None


class WordAtCursor(NamedTuple):
    """What stands at a place, perhaps nothing yet, and all that could."""

    start: int
    stop: int
    symbols: dict[str, Symbol]


class OpenCall(NamedTuple):
    """The call or the indexing whose brackets are open at a place."""

    #: Within the name before the bracket.
    offset: int
    bracket: str
    #: The text of the arguments so far.
    arguments: list[str]


def by_name(*groups: Iterable[Symbol]) -> dict[str, Symbol]:
    """Of two with one name, the first hides the second."""
    found: dict[str, Symbol] = {}
    for symbol in (symbol for group in groups for symbol in group):
        found.setdefault(symbol.name, symbol)
    return found


def keywords(words: str) -> list[Symbol]:
    return [Symbol(word, "Keyword") for word in words.split()]


def extent(text: str, offset: int, letter: str = r"\w") -> tuple[int, int]:
    """Of the run of letters that a place touches."""
    run, line_start = re.compile(f"{letter}*"), text.rfind("\n", 0, offset) + 1
    before, after = run.match(text[line_start:offset][::-1]), run.match(text, offset)
    assert before and after
    return offset - before.end(), after.end()


def open_calls(code: str, offset: int) -> Iterator[OpenCall]:
    """Innermost first. `code` has no comments and no strings."""
    depth, stop, arguments = 0, offset, list[str]()
    for place in reversed(range(max(code.rfind(brace, 0, offset) for brace in "{}") + 1, offset)):
        letter = code[place]
        depth += (letter in ")]") - (letter in "([")
        if depth < 0 or (depth == 0 and letter == ","):
            arguments.insert(0, code[place + 1 : stop])
            stop = place
        if depth < 0:
            if re.match(r"\w", code[place - 1 : place]):
                yield OpenCall(place - 1, letter, arguments)
            depth, arguments = 0, []


def file_word(source: Source, start: int, stop: int, suffixes: Collection[str]) -> WordAtCursor:
    """For a path that counts from the folder of `source`. Folders end with `/`."""
    written = source.text[start:stop]
    within = written[: written.rfind("/") + 1]
    folder = beside(Path(source.name).parent, within)
    names = [] if "\0" in within else Origin().names_in(folder)
    symbols = [
        Symbol(name + "/", "File")
        if os.path.isdir(folder / name)
        else Symbol(name, "File", span=Span(Source(str(folder / name)), 1, 1, 0))
        for name in names
        if name[0] != "."
        if name.lower().endswith(tuple(suffixes)) or os.path.isdir(folder / name)
    ]
    return WordAtCursor(start + len(within), stop, by_name(symbols))
