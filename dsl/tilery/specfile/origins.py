"""Where the files of a spec come from: the disk, an editor, or the texts that bindings hold."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path, PurePath

from tilery.frontend.sources import read_source, source_from_text
from tilery_compiler.diagnostics import CompileError, Source, Span, TileryError


def beside(folder: Path, name: str) -> Path:
    """The file that a spec in `folder` names. One written on Windows should work elsewhere."""
    return folder / name.replace("\\", "/")


def real_path(path: str | PurePath) -> str:
    """The same for all names of a file. One that no file can have stays as it is."""
    try:
        return os.path.realpath(path)
    except ValueError:
        return str(path)


class Origin:
    """The disk, with paths counted from `folder`."""

    def __init__(self, folder: Path = Path()) -> None:
        self._folder = folder
        #: All that has been read, in order and by path. An `Embedded` can give it again.
        self.texts: dict[str, str] = {}

    def read(
        self,
        path: str | PurePath,
        span: Span | None = None,
        error: type[TileryError] = CompileError,
    ) -> Source:
        source = self._read(PurePath(path), span, error)
        self.texts[PurePath(path).as_posix()] = source.text
        return source

    def _read(self, path: PurePath, span: Span | None, error: type[TileryError]) -> Source:
        return Source(str(path), read_source(self._folder / path, span, error).text)

    def names_in(self, folder: PurePath) -> list[str]:
        try:
            return sorted(os.listdir(self._folder / folder))
        except OSError:
            return []


class GivenText(Origin):
    """One file that is only a text. What it imports is on the disk."""

    NAME = "<text>"

    def __init__(self, text: str) -> None:
        super().__init__()
        self._source = source_from_text(self.NAME, text)

    def _read(self, path: PurePath, span: Span | None, error: type[TileryError]) -> Source:
        return self._source if str(path) == self.NAME else super()._read(path, span, error)

    def names_in(self, folder: PurePath) -> list[str]:
        return []


class Unsaved(Origin):
    """The disk, but for the files whose `texts` an editor or a notebook holds."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        super().__init__()
        self._unsaved = {real_path(path): text for path, text in texts.items()}

    def _read(self, path: PurePath, span: Span | None, error: type[TileryError]) -> Source:
        if (text := self._unsaved.get(real_path(path))) is None:
            return super()._read(path, span, error)
        return source_from_text(str(path), text)


class Embedded(Origin):
    def __init__(self, files: Mapping[str, str]) -> None:
        super().__init__()
        self._files = files

    def _read(self, path: PurePath, span: Span | None, error: type[TileryError]) -> Source:
        name = path.as_posix()
        if name not in self._files:
            hint = "run `tilery bindgen` again"
            raise error("unreadable-file", f"the bindings hold no `{name}`", span, help=hint)
        return Source(name, self._files[name])

    def names_in(self, folder: PurePath) -> list[str]:
        return sorted(path.name for path in map(PurePath, self._files) if path.parent == folder)
