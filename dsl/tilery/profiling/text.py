"""A report, for a terminal."""

from __future__ import annotations

from collections.abc import Iterator

from tilery.profiling.report import LEAST_SHARE, Report, scaled
from tilery_compiler.diagnostics import printable


def as_text(report: Report) -> str:
    summary = [printable(f"  {title:<12} {text}") for title, text in report.summary()]
    parts = ["\n".join([report.title, *summary]), "\n".join(map(printable, _source(report)))]
    for share, note in report.notes:
        lead = f"{share:.0%} " if report.weight else ""
        parts.append(note.render(f"{lead}note"))
    if report.hidden_notes:
        parts.append(hidden_notes(report))
    return "\n\n".join(parts)


def hidden_notes(report: Report) -> str:
    where = f"code that takes under {LEAST_SHARE:.0%}"
    return (
        f"Notes on {where} are left out: {report.hidden_notes}. `tilery compile --explain` has all."
    )


def _source(report: Report) -> Iterator[str]:
    titles = [report.unit, *report.columns]
    widths = [max(len(title), 6) + 2 for title in titles]
    digits, last = len(str(max(place.line for place in report.lines))), None

    def cells(texts: list[str]) -> str:
        return "".join(text.rjust(width) for text, width in zip(texts, widths, strict=True))

    for place, line in report.lines.items():
        if last is None or place.file != last.file:
            yield f"{cells(titles)}  {place.file}"
        elif place.line != last.line + 1:
            yield ""
        counts = (scaled(line.counts[name]) if line.counts[name] else "" for name in report.columns)
        figures = cells([f"{line.share:.1%}" if line.share else "", *counts])
        yield f"{figures}  {place.line:>{digits}} | {line.text}".rstrip()
        last = place
