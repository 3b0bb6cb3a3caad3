"""Finds the files that tools read, and writes theirs so that a kill loses nothing."""

from __future__ import annotations

import codecs
import errno
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from tilery_compiler.diagnostics import CallError
from tilery_compiler.system import HOST


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is complete. Only the contents change."""
    try:
        if path.exists() and not path.is_file():
            with path.open("wb") as device:
                yield device
            return
        final = Path(os.path.realpath(path))
        if final.exists() and not os.access(final, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        final.parent.mkdir(parents=True, exist_ok=True)
        draft = final.with_name(f".tilery-{os.urandom(8).hex()}.part")
        try:
            with draft.open("xb") as file:
                may_rename = not final.exists() or _made_alike(draft, final)
                yield file
                file.flush()
                os.fsync(file.fileno())
        except BaseException:
            draft.unlink(missing_ok=True)
            raise
        _put_in_place(draft, final, may_rename)
    except OSError as error:
        raise CallError("unwritable-file", f"cannot write `{path}`: {reason(error)}") from None


def _made_alike(draft: Path, original: Path) -> bool:
    """Gives it the original's owner, mode and ACLs. False if it still cannot pass for that."""
    status = original.stat()
    try:
        draft.chmod(0o600)
        HOST.give_owner(draft, status)
        shutil.copystat(original, draft)
        os.utime(draft)
    except OSError:
        return False
    return status.st_nlink == 1


def _put_in_place(draft: Path, final: Path, may_rename: bool) -> None:
    """A copy is not atomic, as a rename is, so the draft stays until that has ended."""
    if may_rename:
        with suppress(OSError):  # As for a single file that is mounted into a container.
            HOST.when_unshared(lambda: draft.replace(final))
            return
    try:
        shutil.copyfile(draft, final)
    except OSError as error:
        message = f"cannot write `{final}`: {reason(error)}"
        raise CallError(
            "unwritable-file", message, help=f"its new contents are in `{draft}`"
        ) from None
    draft.unlink()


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
