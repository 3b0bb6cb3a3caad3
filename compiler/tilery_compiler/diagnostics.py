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
#: Of a longer line of source, this many characters around the place are shown.
_WINDOW = 160
#: A longer line of prose, which must be quoting something, loses its middle.
_LONGEST_PROSE = 1000


@dataclass(frozen=True)
class Source:
    """A named text with `\\n` line ends. `text` is empty when only the name is known."""

    name: str
    text: str = field(default="", repr=False)

    @classmethod
    def excerpt(cls, name: str, line: int, text: str | None) -> Source:
        """A file of which at most the `text` from that line on is known."""
        return cls(name, "" if text is None else "\n" * (line - 1) + text)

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


def called_from(span: Span, caller: Span | None) -> Span:
    return Span(span.source, span.line, span.column, span.length, caller)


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
        return "\n".join(map(_abridged, "\n".join(lines).split("\n")))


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


def as_error(found: Diagnostic, kind: type[TileryError]) -> TileryError:
    return kind(found.code, found.message, found.span, labels=found.labels, help=found.help)


def did_you_mean(name: str, candidates: Iterable[str]) -> str | None:
    """A hint that names the closest candidate, if one is close."""
    if len(name) > _WINDOW:  # Comparing takes time by the square.
        return None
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
        for start, stop, within in _windows(len(text), spans):
            lead = "..." * (start > 0)
            shown = lead + printable(text[start:stop]) + "..." * (stop < len(text))
            yield f"{number} | {shown}".rstrip()
            for span in within:
                first = span.column - 1
                indent = " " * _width(lead + text[start:first])
                carets = "^" * max(1, _width(text[first : min(first + span.length, stop)]))
                yield f"{gutter} | {indent}{carets} {marks[span]}".rstrip()


def _windows(length: int, spans: list[Span]) -> Iterator[tuple[int, int, list[Span]]]:
    """The parts of a line to show, each with the spans that start in it."""
    while spans:
        start = max(0, min(spans[0].column - _WINDOW // 4, length - _WINDOW))
        stop = start + _WINDOW
        inside = {s for s in spans if start < s.column and (s.column <= stop or stop >= length)}
        inside.add(spans[0])
        yield start, stop, [span for span in spans if span in inside]
        spans = [span for span in spans if span not in inside]


def _abridged(line: str) -> str:
    half = _LONGEST_PROSE // 2
    return line if len(line) <= _LONGEST_PROSE else f"{line[:half]} ... {line[-half:]}"


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else "?" for c in text.replace("\t", "    "))


def _width(text: str) -> int:
    """Terminal columns, so that a caret lands under its character in any script."""
    return sum(
        0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1
        for c in printable(text)
    )
