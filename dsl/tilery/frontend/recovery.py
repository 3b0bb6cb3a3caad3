"""Finds all the syntax errors of a `.tile` file, and what is left of it without them.

The parser stops at an error. So the statement that holds it is blanked, and its function is parsed
again. Indentation tells where a broken statement ends, since its brackets cannot.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tilery.frontend.parsing import locate_in_file
from tilery.frontend.tile_syntax import HEADER, parse_file, parse_section, sections
from tilery_compiler.diagnostics import CompileError, Diagnostic, Source

MOST_ERRORS = 50
#: The characters that may be parsed for nothing, so that any text is done with soon.
_BUDGET = 300_000
_PROSE = re.compile(r"""#.*|(["'])((?:\\.|(?!\1).)*+)(\1?)""")


class Recovered(NamedTuple):
    errors: list[Diagnostic]
    #: It parses, and what is kept stays in its place.
    text: str
    #: Those of `text`, as `parse_file` gives them.
    items: list[Any]


def code_of(text: str) -> str:
    """With spaces for comments and for the insides of strings."""

    def blanked(found: re.Match[str]) -> str:
        return found[1] + " " * len(found[2]) + found[3] if found[1] else " " * len(found[0])

    return _PROSE.sub(blanked, text)


def recover(source: Source) -> Recovered:
    recovery, lines = _Recovery(source), source.text.split("\n")
    try:
        return Recovered([], source.text, parse_file(source.text, locate_in_file(source)))
    except CompileError as error:
        if (first := error.diagnostic).code == "limit":
            return Recovered([first], "", [])
    kept = [line for a, b in sections(lines) for line in recovery.mended(lines[a:b], a)]
    errors = sorted(recovery.errors, key=lambda found: found.span.line if found.span else 0)
    return Recovered(errors or [first], "\n".join(kept), recovery.items)


class _Recovery:
    def __init__(self, source: Source) -> None:
        self._locate, self._budget = locate_in_file(source), _BUDGET
        self.errors: list[Diagnostic] = []
        self.items: list[Any] = []

    def mended(self, lines: list[str], offset: int) -> list[str]:
        changed: set[int] = set()
        while len(self.errors) < MOST_ERRORS and self._budget > 0:
            try:
                self.items += parse_section(lines, offset, self._locate)
                return lines
            except CompileError as error:
                found = error.diagnostic
            assert found.span
            self._budget -= sum(map(len, lines))
            place, code = found.span.line - 1 - offset, code_of("\n".join(lines)).split("\n")
            # An error in a line that recovery has rewritten is not the user's.
            if place not in changed:
                self.errors.append(found)
            rest = "".join([code[place][found.span.column - 1 :], *code[place + 1 :]])
            if not rest.strip() and _unclosed(code) > 0 and _start(code, place + 1) > place:
                edits = {place: lines[place][: len(code[place].rstrip())] + " }" * _unclosed(code)}
            else:
                edits = _without_statement(code, place)
            if all(lines[number] == line for number, line in edits.items()):
                break
            lines = [edits.get(number, line) for number, line in enumerate(lines)]
            changed.update(edits)
        return [""] * len(lines)


def _start(code: list[str], place: int) -> int:
    """The first line of the statement that has reached this line."""
    start = depth = 0
    for number, line in enumerate(code[:place]):
        depth = max(0, depth + _opened(line))
        start = start if depth else number + 1
    return start


def _opened(line: str) -> int:
    return sum(map(line.count, "([")) - sum(map(line.count, ")]"))


def _unclosed(code: list[str]) -> int:
    return sum(line.count("{") - line.count("}") for line in code)


def _without_statement(code: list[str], place: int) -> dict[int, str]:
    """New lines for those of the statement at `place`. A block that it opens is kept."""
    start = _start(code, place)
    below = list(_indented_below(code, start))
    own, depth = [start], _opened(code[start])
    for number in below:
        if depth <= 0 or code[own[-1]].rstrip().endswith("{"):
            break
        own.append(number)
        depth += _opened(code[number])
    text, body = "".join(code[n] for n in own).strip(), below[len(own) - 1 :]
    after = next((line for line in code[max(own + body) + 1 :] if line.strip()), "")
    is_closed_below = after.lstrip().startswith("}") and _indent(after) == _indent(code[start])
    opens = text.count("{") > text[1:].count("}") or bool(body and is_closed_below)
    closes = text.startswith("}")
    if not opens:
        own += body  # As under Python's `for i in x:`.
    if _unclosed(code[:start]) > 0:
        first = "} else if true {" if closes and opens else "}" * closes + "if true {" * opens
    elif (header := HEADER.match(code[start])) and header[1].isidentifier():
        first = f"fn {header[1]}() {{" + "}" * (not opens)
    else:
        first = f"fn _{start}() {{" * opens
    indent = " " * _indent(code[start])
    return dict.fromkeys(own, "") | {start: indent + first if first else ""}


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _indented_below(code: list[str], start: int) -> Iterator[int]:
    """With those that start by closing a bracket."""
    for number in range(start + 1, len(code)):
        if line := code[number].strip():
            if _indent(code[number]) <= _indent(code[start]) and line[0] not in ")]":
                return
            yield number
