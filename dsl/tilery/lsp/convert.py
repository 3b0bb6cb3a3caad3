"""Our values as the protocol's, in the forms that one client takes."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from lsprotocol import types as lsp

from tilery.lsp.checks import NOT_CHECKED
from tilery.lsp.documents import NOT_RUN, Document
from tilery.lsp.symbols import OpenCall, Symbol, WordAtCursor
from tilery_compiler.diagnostics import Diagnostic, Span

_SEVERITIES = {
    NOT_CHECKED: lsp.DiagnosticSeverity.Warning,
    NOT_RUN: lsp.DiagnosticSeverity.Information,
    **dict.fromkeys(
        ("spec-unused", "tuning-stale", "unproved", "unused-axis", "unused-parameter"),
        lsp.DiagnosticSeverity.Warning,
    ),
}
_CODECS = {"utf-8": ("utf-8", 1), "utf-16": ("utf-16-le", 2), "utf-32": ("utf-32-le", 4)}


class Converter:
    def __init__(
        self, client: lsp.ClientCapabilities, encoding: str, uri_of: Callable[[str], str]
    ) -> None:
        self._codec, self._unit = _CODECS[encoding]
        self._uri_of = uri_of
        formats = _capability(client, "hover.content_format") or ()
        self._has_markdown = lsp.MarkupKind.Markdown in formats
        offsets = "signature_information.parameter_information.label_offset_support"
        self._has_offsets = _capability(client, f"signature_help.{offsets}")

    def _units(self, text: str) -> int:
        return len(text.encode(self._codec, "surrogatepass")) // self._unit

    def offset(self, document: Document, position: lsp.Position) -> int:
        line = document.source.line(position.line + 1) or ""
        column = bisect_left(
            range(len(line)), position.character, key=lambda count: self._units(line[:count])
        )
        return document.offset(position.line + 1, column + 1)

    def range(self, span: Span) -> lsp.Range:
        """A span's length may reach into later lines."""
        line, stop = span.line, span.column - 1 + span.length
        first = text = span.source.line(line) or ""
        while stop > len(text) + 1 and (following := span.source.line(line + 1)) is not None:
            line, stop, text = line + 1, stop - len(text) - 1, following
        start = lsp.Position(span.line - 1, self._units(first[: span.column - 1]))
        return lsp.Range(start, lsp.Position(line - 1, self._units(text[:stop])))

    def whole(self, document: Document) -> lsp.Range:
        end = len(document.text)
        return lsp.Range(lsp.Position(0, 0), self.range(document.span(end, end)).end)

    def location(self, span: Span) -> lsp.Location:
        return lsp.Location(self._uri_of(span.source.name), self.range(span))

    def diagnostic(self, found: Diagnostic) -> lsp.Diagnostic:
        assert found.span
        notes = {**found.labels, **dict.fromkeys(found.span.callers(), "called from here")}
        return lsp.Diagnostic(
            self.range(found.span),
            found.message + (f"\nhelp: {found.help}" if found.help else ""),
            _SEVERITIES.get(found.code, lsp.DiagnosticSeverity.Error),
            found.code,
            source="tilery",
            related_information=[
                lsp.DiagnosticRelatedInformation(self.location(span), note)
                for span, note in notes.items()
                if note
            ],
        )

    def hover(self, code: Sequence[str], prose: str, span: Span) -> lsp.Hover:
        """`code` holds all that a user wrote, so that none of it is taken for Markdown."""
        kind, text = lsp.MarkupKind.PlainText, "\n".join(code)
        if self._has_markdown:
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
            kind, text = lsp.MarkupKind.Markdown, text and f"{fence}tile\n{text}\n{fence}"
        value = "\n\n".join(filter(None, [text, prose]))
        return lsp.Hover(lsp.MarkupContent(kind, value), self.range(span))

    def completions(self, word: WordAtCursor, typed: Span) -> list[lsp.CompletionItem]:
        """In the order of the symbols, where the nearest come first."""
        place = self.range(typed)
        return [
            lsp.CompletionItem(
                symbol.name,
                kind=lsp.CompletionItemKind[symbol.kind],
                detail=symbol.declaration or None,
                documentation=symbol.doc or symbol.comments or None,
                sort_text=f"{rank:05}",
                text_edit=lsp.TextEdit(place, symbol.name + symbol.suffix),
            )
            for rank, symbol in enumerate(word.symbols.values())
        ]

    def signature(self, symbol: Symbol, call: OpenCall) -> lsp.SignatureHelp:
        label, parameters = symbol.declaration, []
        place = label.index(call.bracket)
        for text in symbol.parameters:
            start = label.index(text, place)
            place = start + len(text)
            ends = (self._units(label[:start]), self._units(label[:place]))
            parameters.append(lsp.ParameterInformation(ends if self._has_offsets else text))
        information = lsp.SignatureInformation(label, symbol.doc or symbol.comments, parameters)
        return lsp.SignatureHelp([information], 0, _active(symbol.parameters, call.arguments))


def _capability(client: lsp.ClientCapabilities, path: str) -> Any:
    """None if the client leaves out any part of the path."""
    return reduce(lambda x, name: getattr(x, name, None), path.split("."), client.text_document)


def _active(parameters: Sequence[str], arguments: Sequence[str]) -> int:
    names = [re.split(r"\s*=", text)[0] for text in parameters]
    if keyword := re.match(r"\s*(\w+)\s*=(?!=)", arguments[-1]):
        return names.index(keyword[1]) if keyword[1] in names else len(names)
    starred = (place for place, name in enumerate(names) if name.startswith("*"))
    return min([len(arguments) - 1, *starred])
