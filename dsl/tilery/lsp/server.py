"""Answers an editor, over standard input and output."""

from __future__ import annotations

import asyncio
import gc
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from importlib.metadata import version
from itertools import islice
from typing import Any, TypeAlias

from lsprotocol import types as lsp
from pygls import uris
from pygls.lsp.server import LanguageServer

from tilery.frontend.formatting import format_source
from tilery.frontend.nodes import text_at
from tilery.frontend.sources import source_from_text
from tilery.lsp import spec, tile
from tilery.lsp.checks import Checks
from tilery.lsp.convert import Converter
from tilery.lsp.documents import Document, EditorFiles, is_yaml
from tilery.lsp.symbols import Symbol, WordAtCursor
from tilery.lsp.workers import take_standard_streams
from tilery.specfile.origins import real_path
from tilery_compiler.diagnostics import Span, TileryError

AtPlace: TypeAlias = (
    lsp.CompletionParams | lsp.DefinitionParams | lsp.HoverParams | lsp.SignatureHelpParams
)
#: Of the text of an expression that is hovered over.
_LONGEST_SHOWN = 60
#: Of the open brackets around a place, this many are tried for a signature.
_DEEPEST_CALL = 4


def serve(targets: Sequence[str], *, is_strict: bool) -> bool:
    """Tells whether the editor ended it in order."""
    handlers = Handlers(targets, is_strict)
    gc.freeze()  # Walking all the modules takes longer than most answers.
    handlers.server.start_io(*take_standard_streams())
    return handlers.is_shut_down


class Handlers:
    def __init__(self, targets: Sequence[str], is_strict: bool) -> None:
        # Whole texts, since pygls also ends lines at form feeds when it applies a change.
        whole = lsp.TextDocumentSyncKind.Full
        self.server = LanguageServer("tilery", version("tilery"), text_document_sync_kind=whole)
        self.is_shut_down = False
        self._checks = Checks(targets, is_strict, self._checked)
        self._checking: asyncio.Task[None] | None = None
        #: By URI: the open documents, and the diagnostics that the editor has.
        self._documents: dict[str, Document] = {}
        self._published: dict[str, list[lsp.Diagnostic]] = {}

        self._on(lsp.INITIALIZED, self._start)
        self._on(lsp.SHUTDOWN, self._shut_down)
        self._on(lsp.TEXT_DOCUMENT_DID_OPEN, self._update)
        self._on(lsp.TEXT_DOCUMENT_DID_CHANGE, self._update)
        self._on(lsp.TEXT_DOCUMENT_DID_CLOSE, self._close)
        self._on(lsp.WORKSPACE_DID_CHANGE_WATCHED_FILES, self._files_changed)
        self._on(lsp.TEXT_DOCUMENT_HOVER, self._hover)
        self._on(lsp.TEXT_DOCUMENT_DEFINITION, self._definition)
        self._on(lsp.TEXT_DOCUMENT_FORMATTING, self._formatting)
        self._on(lsp.TEXT_DOCUMENT_COMPLETION, self._completion, lsp.CompletionOptions(["."]))
        triggers = lsp.SignatureHelpOptions(["(", "[", ","])
        self._on(lsp.TEXT_DOCUMENT_SIGNATURE_HELP, self._signature, triggers)

    def _on(self, method: str, handler: Callable[[Any], Any], options: object = None) -> None:
        # pygls sets attributes on a handler, which a bound method cannot take.
        self.server.feature(method, options)(partial(handler))

    @cached_property
    def _convert(self) -> Converter:
        encoding = self.server.workspace.position_encoding or lsp.PositionEncodingKind.Utf16
        encoding = lsp.PositionEncodingKind(encoding).value
        return Converter(self.server.client_capabilities, encoding, self._uri_of)

    # Documents and their findings

    def _start(self, _: lsp.InitializedParams) -> None:
        self._checking = asyncio.create_task(self._checks.serve())

    async def _shut_down(self, _: None) -> None:
        self.is_shut_down = True
        if self._checking:
            self._checking.cancel()
            await asyncio.wait([self._checking])

    def _update(
        self, params: lsp.DidOpenTextDocumentParams | lsp.DidChangeTextDocumentParams
    ) -> None:
        uri = params.text_document.uri
        held, path = self.server.workspace.get_text_document(uri), _path_of(uri)
        # A byte order mark takes up a column.
        text = " " + held.source[1:] if held.source.startswith("\ufeff") else held.source
        yaml = is_yaml(path) or held.language_id == "yaml"
        self._documents[uri] = Document(source_from_text(path, text), yaml)
        self._checks.update(self._documents[uri])

    def _close(self, params: lsp.DidCloseTextDocumentParams) -> None:
        if document := self._documents.get(uri := params.text_document.uri):
            self._checks.close(document.source.name)
            self._publish()
            del self._documents[uri]

    def _files_changed(self, params: lsp.DidChangeWatchedFilesParams) -> None:
        for change in params.changes:
            if change.uri not in self._documents:
                self._checks.changed(_path_of(change.uri))

    def _checked(self, document: Document, is_final: bool) -> None:
        uri = self._uri_of(document.source.name)
        self._publish(uri)
        number = self.server.workspace.get_text_document(uri).version
        message = f"checked {uri}, version {number}, {'in full' if is_final else 'quickly'}"
        self.server.window_log_message(lsp.LogMessageParams(lsp.MessageType.Log, message))

    def _publish(self, checked: str | None = None) -> None:
        present = {
            self._uri_of(path): list(map(self._convert.diagnostic, findings))
            for path, findings in self._checks.findings().items()
        }
        for uri in {*present, *self._published, *filter(None, [checked])}:
            if uri == checked or present.get(uri) != self._published.get(uri):
                params = lsp.PublishDiagnosticsParams(uri, present.get(uri, []))
                self.server.text_document_publish_diagnostics(params)
        self._published = present

    def _uri_of(self, path: str) -> str:
        """As the editor spells it, if it has the file open."""
        real, documents = real_path(path), self._documents.items()
        own = (uri for uri, document in documents if real_path(document.source.name) == real)
        return next(own, None) or uris.from_fs_path(real) or real

    # Requests

    def _place(self, params: AtPlace) -> tuple[Document, int]:
        uri = params.text_document.uri
        document = self._documents.get(uri) or Document(source_from_text(_path_of(uri), ""), True)
        return document, self._convert.offset(document, params.position)

    def _word(self, document: Document, offset: int) -> WordAtCursor:
        language = spec if document.is_yaml else tile
        word: WordAtCursor = language.word_at(document, offset, EditorFiles(self._checks.texts))
        return word

    def _symbol(self, document: Document, offset: int) -> tuple[Symbol | None, Span]:
        start, stop, symbols = self._word(document, offset)
        return symbols.get(document.text[start:stop]), document.span(start, stop)

    async def _hover(self, params: lsp.HoverParams) -> lsp.Hover | None:
        document, offset = self._place(params)
        facts = await self._checks.facts(document.source.name)
        if self._documents.get(params.text_document.uri) is not document:
            return None
        symbol, span = self._symbol(document, offset)
        if offset >= document.offset(span.line, span.column) + span.length:
            symbol = None  # The character under the cursor comes after the word.
        code = [symbol.comments, symbol.declaration] if symbol else []
        around = (f for f in facts if 0 <= offset - document.offset(f.line, f.column) < f.length)
        if fact := min(around, key=lambda each: each.length, default=None):
            part = Span(document.source, fact.line, fact.column, fact.length)
            text = text_at(part)[:_LONGEST_SHOWN]
            text += " ..." * (len(text) < fact.length)
            typed = [text + suffix for suffix in fact.types if text + suffix not in code]
            code += [*typed, f"# {fact.setting}"] if typed else []
            span = span if symbol else part
        code, prose = list(filter(None, code)), symbol.doc if symbol else ""
        return self._convert.hover(code, prose, span) if code or prose else None

    def _definition(self, params: lsp.DefinitionParams) -> lsp.Location | None:
        symbol, _ = self._symbol(*self._place(params))
        return self._convert.location(symbol.span) if symbol and symbol.span else None

    def _completion(self, params: lsp.CompletionParams) -> list[lsp.CompletionItem]:
        document, offset = self._place(params)
        word = self._word(document, offset)
        return self._convert.completions(word, document.span(min(word.start, offset), offset))

    def _signature(self, params: lsp.SignatureHelpParams) -> lsp.SignatureHelp | None:
        document, offset = self._place(params)
        language = spec if document.is_yaml else tile
        for call in islice(language.calls_at(document, offset), _DEEPEST_CALL):
            symbol, span = self._symbol(document, call.offset)
            if symbol and symbol.span != span and symbol.bracket == call.bracket:
                return self._convert.signature(symbol, call)
        return None

    def _formatting(self, params: lsp.DocumentFormattingParams) -> list[lsp.TextEdit] | None:
        document = self._documents.get(uri := params.text_document.uri)
        if document and not document.is_yaml:
            with suppress(TileryError):
                text = format_source(document.source)
                if text == document.text:
                    return []
                if "\r\n" in self.server.workspace.get_text_document(uri).source:
                    text = text.replace("\n", "\r\n")
                return [lsp.TextEdit(self._convert.whole(document), text)]
        return None


def _path_of(uri: str) -> str:
    """A document that is no file yet gets a name in the current folder."""
    return uris.to_fs_path(uri) or re.sub(r"[^\w.]", "_", uri)
