"""Finds the files that tools read, and writes theirs so that a kill loses nothing."""

from __future__ import annotations

import codecs
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from tilery_compiler.diagnostics import CallError


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is complete. Links and modes stay."""
    try:
        if path.exists() and not path.is_file():
            with path.open("wb") as device:
                yield device
            return
        final = Path(os.path.realpath(path))
        final.parent.mkdir(parents=True, exist_ok=True)
        draft = final.with_name(f".tilery-{os.urandom(8).hex()}.part")
        try:
            with draft.open("xb") as file:
                with suppress(OSError):
                    shutil.copymode(final, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(final)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise CallError("unwritable-file", f"cannot write `{path}`: {reason(error)}") from None


def publish(path: Path, content: str | bytes) -> None:
    with replacing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def require_replaceable(path: Path, mark: str, tool: str, *, anywhere: bool = False) -> None:
    """Refuses a file that a tool did not write, which is one that does not start with its mark."""
    try:
        data = path.read_bytes() if os.path.lexists(path) else mark.encode()
        place = data.removeprefix(codecs.BOM_UTF8).find(mark.encode())
        is_ours = place >= 0 if anywhere else place == 0
    except OSError:
        is_ours = False
    if not is_ours:
        message = f"`{path}` was not written by `{tool}`, so it will not be replaced"
        raise CallError("foreign-file", message, help="move it, or write to another folder")


def reason(error: OSError) -> str:
    return (error.strerror or str(error)).lower()


def files_under(paths: Iterable[Path], suffixes: Collection[str]) -> list[Path]:
    """The files among `paths`, and those in its folders that have one of the suffixes, once each.

    The walk leaves out hidden folders, and those that hold other people's packages.
    """
    found: dict[str, Path] = {}
    for path in paths:
        for file in _walk(path, suffixes) if path.is_dir() else [path]:
            found.setdefault(os.path.realpath(file), file)
    return list(found.values())


def _walk(top: Path, suffixes: Collection[str]) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise CallError("unreadable-file", f"cannot read `{error.filename}`: {reason(error)}")

    for folder, folders, names in os.walk(top, onerror=refuse):
        folders[:] = sorted(name for name in folders if not _is_foreign(Path(folder, name)))
        paths = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
        yield from (path for path in paths if path.suffix.lower() in suffixes and path.is_file())


def _is_foreign(folder: Path) -> bool:
    if folder.name.startswith(".") or folder.name in ("node_modules", "site-packages"):
        return True
    return os.path.exists(folder / "pyvenv.cfg")
