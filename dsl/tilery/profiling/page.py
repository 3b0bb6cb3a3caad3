"""A report, as one HTML page that fetches nothing.

The page is built as a tree, so source and names can only ever be text in it. Its policy also
allows no script but its own.
"""

from __future__ import annotations

import base64
import hashlib
from importlib import resources
from xml.etree.ElementTree import Element, SubElement, tostring

from tilery.profiling.report import FileLine, Report, scaled
from tilery.profiling.roofline import roofline
from tilery.profiling.text import hidden_notes
from tilery_compiler.diagnostics import printable


def as_page(report: Report) -> str:
    style, script = (
        resources.files(__package__).joinpath(name).read_text("utf-8")
        for name in ("page.css", "page.js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    html = Element("html", lang="en")
    head, body = SubElement(html, "head"), SubElement(html, "body")
    SubElement(head, "meta", charset="utf-8")
    SubElement(head, "meta", {"http-equiv": "Content-Security-Policy", "content": policy})
    SubElement(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    _add(head, "title", report.title)
    SubElement(head, "style").text = style
    _Writer(report).write(body)
    SubElement(body, "script").text = script
    return f"<!DOCTYPE html>\n{tostring(html, 'unicode', method='html')}\n"


def _add(parent: Element, tag: str, text: str = "", kind: str = "") -> Element:
    element = SubElement(parent, tag, {"class": kind} if kind else {})
    element.text = printable(text)
    return element


class _Writer:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._numbers = {place: str(number) for number, place in enumerate(report.lines)}

    def write(self, body: Element) -> None:
        report = self._report
        _add(body, "h1", report.title)
        top = _add(body, "header")
        facts = _add(top, "dl")
        for title, text in report.summary():
            _add(facts, "dt", title, "part" if title.startswith(" ") else "")
            _add(facts, "dd", text)
        if (peaks := report.measurement.peaks) and report.operations and report.bytes:
            top.append(roofline(peaks, report.operations, report.bytes, report.seconds))
        self._notes(_add(body, "ul", kind="notes"))
        _add(body, "p", "Pick a line to see what it became.", "aside")
        panes = _add(body, "main")
        self._source(self._pane(panes, "Source"))
        if any(kernel.schedule for kernel in report.kernels):
            self._schedule(self._pane(panes, "Schedule"))
        self._code(self._pane(panes, "Machine code" if report.is_timed else "PTX"))

    def _pane(self, panes: Element, title: str) -> Element:
        section = _add(panes, "section")
        _add(section, "h2", title)
        return _add(_add(section, "div", kind="pane"), "table")

    def _linked(self, element: Element, place: FileLine | None) -> Element:
        if place in self._numbers:
            element.set("data-line", self._numbers[place])
        return element

    def _notes(self, notes: Element) -> None:
        report = self._report
        for share, note in report.notes:
            item = self._linked(_add(notes, "li"), FileLine.of(note.span) if note.span else None)
            item.set("tabindex", "0")
            _add(item, "b", f"{share:.0%} {note.code}" if report.weight else note.code)
            _add(item, "span", f" at {note.span}: {note.message}.")
            _add(item, "div", f"Try: {note.help}.", "aside")
        if report.hidden_notes:
            _add(notes, "li", hidden_notes(report), "aside")

    def _source(self, table: Element) -> None:
        report, file = self._report, None
        for place, line in report.lines.items():
            if place.file != file:
                _heading(table, report.unit, *report.columns, "", file := place.file)
            row = self._linked(_add(table, "tr"), place)
            row.set("tabindex", "0")
            _share(row, line.share)
            for count in (line.counts[name] for name in report.columns):
                _add(row, "td", scaled(count) if count else "", "figure")
            _add(row, "td", str(place.line), "figure aside")
            _add(row, "td", line.text)

    def _schedule(self, table: Element) -> None:
        for kernel in (kernel for kernel in self._report.kernels if kernel.schedule):
            _heading(table, "line", kernel.name)
            for text, span in kernel.schedule:
                row = self._linked(_add(table, "tr"), place := FileLine.of(span))
                _add(row, "td", str(place.line), "figure aside")
                _add(row, "td", text)

    def _code(self, table: Element) -> None:
        report = self._report
        for kernel in report.kernels:
            _heading(table, report.unit, "line", kernel.name)
            for line, share in zip(kernel.reading.code, report.code_shares(kernel), strict=True):
                place = FileLine.of(line.span) if line.span else None
                row = self._linked(_add(table, "tr"), place)
                _share(row, share)
                _add(row, "td", str(place.line) if place else "", "figure aside")
                _add(row, "td", line.text)


def _heading(table: Element, *titles: str) -> None:
    row = _add(table, "tr")
    for title in titles:
        _add(row, "th", title)


def _share(row: Element, share: float) -> None:
    cell = _add(row, "td", f"{share:.1%}" if share >= 0.0005 else "", "figure share")
    if share:
        row.set("data-share", f"{share:.6f}")
        cell.set("style", f"--share: {share:.1%}")
