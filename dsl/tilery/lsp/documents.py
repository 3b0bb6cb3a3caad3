"""The editor's texts, and the files that they name."""

from __future__ import annotations

import os
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from pathlib import PurePath

from tilery.specfile.discovery import SPEC_SUFFIXES
from tilery.specfile.origins import Unsaved, real_path
from tilery_compiler.diagnostics import Source, Span, TileryError

#: The code of the note that a spec's Python source was left alone.
NOT_RUN = "not-run"
#: In characters. The server itself parses no longer text for names, since it must go on answering.
LONGEST_READ = 50_000


@dataclass(frozen=True)
class Document:
    source: Source
    is_yaml: bool

    @property
    def text(self) -> str:
        return self.source.text

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(len(line) + 1 for line in self.text.split("\n")[:-1])]

    def offset(self, line: int, column: int) -> int:
        """Both count from 1, as a span's do."""
        if line > len(self._starts):
            return len(self.text)
        return self._starts[line - 1] + min(column - 1, len(self.source.line(line) or ""))

    def span(self, start: int, stop: int) -> Span:
        line = bisect_right(self._starts, start)
        return Span(self.source, line, start - self._starts[line - 1] + 1, stop - start)


def is_yaml(path: str) -> bool:
    return path.lower().endswith(SPEC_SUFFIXES)


def moved(span: Span, source: Source) -> Span | None:
    """The same place in a later text of its file. None if it lies within what has changed."""
    if span.source.text in (source.text, ""):
        return replace(span, source=source)
    old, new = span.source.text.split("\n"), source.text.split("\n")
    if old[: span.line] == new[: span.line]:
        return replace(span, source=source)
    line = span.line + len(new) - len(old)
    if line > 0 and old[span.line - 1 :] == new[line - 1 :]:
        return replace(span, source=source, line=line)
    return None


class EditorFiles(Unsaved):
    """It gives no Python file, so opening a spec cannot run one."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        super().__init__(texts)
        #: The real path of each file that was asked for, even in vain.
        self.wanted: set[str] = set()

    def _read(self, path: PurePath, span: Span | None, error: type[TileryError]) -> Source:
        self.wanted.add(real_path(path))
        # Reading a pipe or a device may never end.
        if os.path.exists(path) and not os.path.isfile(path):
            raise error("unreadable-file", f"cannot read `{path}`: it is no plain file", span)
        source = super()._read(path, span, error)
        if path.name.lower().endswith(".py"):
            message = f"the kernel is not checked here, since that would run `{path.name}`"
            raise error(NOT_RUN, message, span, help="`tilery check` runs it, and checks it")
        return source
