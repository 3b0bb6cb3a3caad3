"""An editor for tests: pygls's client, with `tilery lsp` as its child process."""

import asyncio
import sys
from pathlib import Path

from lsprotocol import types as lsp
from pygls.lsp.client import LanguageClient

#: Marks the cursor in a text.
CURSOR = "‸"
#: In seconds. Only a hang takes this long.
_HUNG = 300


def capabilities(*, is_rich=True, encoding="utf-16"):
    parameters = lsp.ClientSignatureParameterInformationOptions(label_offset_support=is_rich)
    signatures = lsp.ClientSignatureInformationOptions(parameter_information=parameters)
    return lsp.ClientCapabilities(
        general=lsp.GeneralClientCapabilities(position_encodings=[encoding]),
        text_document=lsp.TextDocumentClientCapabilities(
            hover=lsp.HoverClientCapabilities(content_format=[lsp.MarkupKind.Markdown] * is_rich),
            signature_help=lsp.SignatureHelpClientCapabilities(signature_information=signatures),
        ),
    )


class Editor:
    """Files are named from `folder`, or by a URI."""

    def __init__(self, folder, options=(), **kind):
        self.folder, self.client = Path(folder), LanguageClient("editor", "1")
        self._loop, self._versions, self._place = asyncio.new_event_loop(), {}, None
        self.log, self._diagnostics, self._has_news = [], {}, asyncio.Event()

        @self.client.feature(lsp.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)
        def published(params):
            self._diagnostics[params.uri] = list(params.diagnostics)

        @self.client.feature(lsp.WINDOW_LOG_MESSAGE)
        def logged(params):
            self.log.append(params.message)
            self._has_news.set()

        line = [sys.executable, "-P", "-m", "tilery", "lsp", *options]
        self._run(self.client.start_io(*line, cwd=folder))
        self.process = self.client._server
        self._errors = self._loop.create_task(self.process.stderr.read())
        self.request("initialize", lsp.InitializeParams(capabilities(**kind)))
        self.client.initialized(lsp.InitializedParams())

    def _run(self, coroutine):
        return self._loop.run_until_complete(asyncio.wait_for(coroutine, _HUNG))

    def request(self, name, params):
        return self._run(getattr(self.client, f"{name}_async")(params))

    def quit(self):
        """Gives the server's status, and what it and its children wrote to standard error."""
        self.request("shutdown", None)
        self.client.exit(None)
        # The pipe stays open for as long as any of those processes lives.
        errors = self._run(self._errors).decode()
        self._run(self.client.stop())
        self._loop.close()
        return self.process.returncode, errors

    def uri(self, name):
        return name if ":" in name else (self.folder / name).as_uri()

    def type(self, name, text):
        """Opens a document, or replaces its text. Later requests are made at the cursor."""
        before, _, after = text.partition(CURSOR)
        column = len(before.rpartition("\n")[2].encode("utf-16-le", "surrogatepass")) // 2
        uri = self.uri(name)
        self._place = lsp.TextDocumentIdentifier(uri), lsp.Position(before.count("\n"), column)
        version = self._versions[uri] = self._versions.get(uri, 0) + 1
        if version == 1:
            item = lsp.TextDocumentItem(uri, name.rpartition(".")[2], version, before + after)
            self.client.text_document_did_open(lsp.DidOpenTextDocumentParams(item))
        else:
            change = lsp.TextDocumentContentChangeWholeDocument(before + after)
            document = lsp.VersionedTextDocumentIdentifier(version=version, uri=uri)
            params = lsp.DidChangeTextDocumentParams(document, [change])
            self.client.text_document_did_change(params)
        self.log.clear()
        return self

    def close(self, *names):
        for uri in map(self.uri, names or list(self._versions)):
            del self._versions[uri]
            params = lsp.DidCloseTextDocumentParams(lsp.TextDocumentIdentifier(uri))
            self.client.text_document_did_close(params)
        self.log.clear()

    def wait(self, name, *, in_full=False):
        """Until the present text has been checked. Gives its diagnostics."""
        start = f"checked {self.uri(name)}, version {self._versions[self.uri(name)]}, "

        async def checked():
            while not any(line.startswith(start + "in full" * in_full) for line in self.log):
                self._has_news.clear()
                await self._has_news.wait()

        self._run(checked())
        return self.diagnostics(name)

    def diagnostics(self, name):
        return self._diagnostics.get(self.uri(name), [])

    def hover(self):
        self.wait(self._place[0].uri)
        found = self.request("text_document_hover", lsp.HoverParams(*self._place))
        return found.contents.value if found else None

    def completions(self):
        items = self.request("text_document_completion", lsp.CompletionParams(*self._place))
        return {item.label: item for item in items}

    def signature(self):
        """Its label, and the parameter that the cursor is at."""
        found = self.request("text_document_signature_help", lsp.SignatureHelpParams(*self._place))
        if found is None:
            return None
        (signature,), active = found.signatures, found.active_parameter
        if active >= len(signature.parameters):
            return signature.label, None
        label = signature.parameters[active].label
        return signature.label, label if isinstance(label, str) else signature.label[slice(*label)]

    def definition(self):
        """The name of its file, and its line and column from 1."""
        found = self.request("text_document_definition", lsp.DefinitionParams(*self._place))
        start = found and found.range.start
        return found and (found.uri.rpartition("/")[2], start.line + 1, start.character + 1)

    def formatting(self):
        params = lsp.DocumentFormattingParams(self._place[0], lsp.FormattingOptions(4, True))
        return self.request("text_document_formatting", params)
