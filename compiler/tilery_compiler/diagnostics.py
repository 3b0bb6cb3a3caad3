"""Source positions, and the one way in which a mistake is shown to a user.

error[dot-shape]: inner dimensions of `dot` differ: 32 and 16
  --> matmul.tile:13:9
13 |     c = dot(a, b)
   |         ^^^^^^^^^
   |             ^ f16[64, 32]
   |                ^ f16[16, 64]
help: the left tile needs as many columns as the right has rows
"""

from __future__ import annotations

import difflib
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

_CALLERS_SHOWN = 8


@dataclass(frozen=True)
class Source:
    """A named text with `\\n` line ends. `text` is empty when only the name is known."""

    name: str
    text: str = field(default="", repr=False)

    @cached_property
    def _lines(self) -> list[str]:
        return self.text.split("\n") if self.text else []

    def line(self, number: int) -> str | None:
        return self._lines[number - 1] if 0 < number <= len(self._lines) else None


@dataclass(frozen=True)
class Span:
    """`length` characters from a line and column that count from 1.

    In a helper's code, `caller` is the place of the call.
    """

    source: Source
    line: int
    column: int
    length: int = 1
    caller: Span | None = None

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}:{self.column}"

    def callers(self) -> Iterator[Span]:
        """The chain of calls that led here, innermost first."""
        span = self.caller
        while span is not None:
            yield span
            span = span.caller


@dataclass(frozen=True)
class Diagnostic:
    """One finding. `code` is a stable name for its kind; `labels` annotate parts of the source."""

    code: str
    message: str
    span: Span | None = None
    labels: Mapping[Span, str] = field(default_factory=dict)
    help: str | None = None

    def __str__(self) -> str:
        return self.render("error")

    def render(self, severity: str) -> str:
        lines = [f"{severity}[{self.code}]: {self.message}"]
        marks = {self.span: ""} if self.span else {}
        lines += _excerpts({**marks, **self.labels})
        if self.span:
            callers = [f"note: called from {span}" for span in self.span.callers()]
            if len(callers) > _CALLERS_SHOWN:
                callers[_CALLERS_SHOWN - 1 : -1] = ["note: ..."]
            lines += callers
        if self.help:
            lines.append(f"help: {self.help}")
        return "\n".join(lines)


class TileryError(Exception):
    """The base of every error that Tilery raises. `diagnostic` holds its parts."""

    def __init__(
        self,
        code: str,
        message: str,
        span: Span | None = None,
        *,
        labels: Mapping[Span, str] | None = None,
        help: str | None = None,
    ) -> None:
        super().__init__(code, message, span)
        self.diagnostic = Diagnostic(code, message, span, labels or {}, help)

    def __str__(self) -> str:
        return str(self.diagnostic)


class CompileError(TileryError):
    """A kernel's source, or saved IR, is wrong."""


class SpecError(TileryError):
    """A spec is wrong, or disagrees with its kernel."""


class CallError(TileryError):
    """A call or a setting was refused. Nothing has been written."""


class KernelError(TileryError):
    """A kernel failed while it ran, so its outputs may be partly written."""


def did_you_mean(name: str, candidates: Iterable[str]) -> str | None:
    """A hint that names the closest candidate, if one is close."""
    by_lower_case = {candidate.lower(): candidate for candidate in candidates}
    # By its spelling alone, `gpu` would be taken for `cpu`.
    meant = "cuda" if name.lower() == "gpu" and "cuda" in by_lower_case else name.lower()
    close = difflib.get_close_matches(meant, by_lower_case, n=1)
    return f"did you mean `{by_lower_case[close[0]]}`?" if close else None


def suggestion(name: str, candidates: Collection[str], lead: str) -> str:
    """A hint that names the closest candidate, or else lists them all after `lead`."""
    return did_you_mean(name, candidates) or f"{lead} {', '.join(candidates) or 'none'}"


def _excerpts(marks: Mapping[Span, str]) -> Iterator[str]:
    by_line: dict[tuple[Source, int], list[Span]] = {}
    for span in marks:
        by_line.setdefault((span.source, span.line), []).append(span)
    for (source, number), spans in by_line.items():
        gutter = " " * len(str(number))
        yield f"{gutter}--> {spans[0]}"
        text = source.line(number)
        if text is None:
            yield from (f"{gutter} = {marks[span]}" for span in spans if marks[span])
            continue
        yield f"{number} | {_printable(text)}".rstrip()
        for span in spans:
            start = span.column - 1
            indent = " " * _width(text[:start])
            carets = "^" * max(1, _width(text[start : start + span.length]))
            yield f"{gutter} | {indent}{carets} {marks[span]}".rstrip()


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else "?" for c in text.replace("\t", "    "))


def _width(text: str) -> int:
    """Terminal columns, so that a caret lands under its character in any script."""
    return sum(
        0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1
        for c in _printable(text)
    )
