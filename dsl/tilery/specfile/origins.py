"""Where the files of a spec come from: the disk, or the texts that bindings hold."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path, PurePath

from tilery.frontend.sources import read_source
from tilery_compiler.diagnostics import CompileError, Source, Span, TileryError


def beside(folder: Path, name: str) -> Path:
    """The file that a spec in `folder` names. One written on Windows should work elsewhere."""
    return folder / name.replace("\\", "/")


class Origin:
    """The disk."""

    def read(
        self,
        path: str | PurePath,
        span: Span | None = None,
        error: type[TileryError] = CompileError,
    ) -> Source:
        return self._read(PurePath(path), span, error)

    def _read(self, path: PurePath, span: Span | None, error: type[TileryError]) -> Source:
        return read_source(path, span, error)

    def names_in(self, folder: PurePath) -> list[str]:
        try:
            return sorted(os.listdir(folder))
        except OSError:
            return []


class Listing(Origin):
    """The disk, with a list of the files that have been read."""

    def __init__(self) -> None:
        self.paths: list[Path] = []

    def _read(self, path: PurePath, span: Span | None, error: type[TileryError]) -> Source:
        self.paths.append(Path(path))
        return super()._read(path, span, error)


class Recording(Origin):
    """Reads paths relative to `folder`, and keeps what it has read for an `Embedded`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.texts: dict[str, str] = {}

    def _read(self, path: PurePath, span: Span | None, error: type[TileryError]) -> Source:
        text = self.texts[path.as_posix()] = read_source(self.folder / path, span, error).text
        return Source(str(path), text)

    def names_in(self, folder: PurePath) -> list[str]:
        return super().names_in(self.folder / folder)


class Embedded(Origin):
    def __init__(self, texts: Mapping[str, str]) -> None:
        self.texts = texts

    def _read(self, path: PurePath, span: Span | None, error: type[TileryError]) -> Source:
        name = path.as_posix()
        if name not in self.texts:
            hint = "run `tilery bindgen` again"
            raise error("unreadable-file", f"the bindings hold no `{name}`", span, help=hint)
        return Source(name, self.texts[name])

    def names_in(self, folder: PurePath) -> list[str]:
        return sorted(path.name for path in map(PurePath, self.texts) if path.parent == folder)
