"""The disk cache: bytes by key, in a folder that many processes may share.

An entry is one file: a checksum of its key and data, then the data. It appears by a rename, so a
reader sees all of it or nothing, and whatever else goes wrong makes a miss.
"""

from __future__ import annotations

import hashlib
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from tilery_compiler.diagnostics import CallError
from tilery_compiler.system import HOST

DEFAULT_MEGABYTES = 1024

#: An entry, or the draft of one. No other file in the folder is ever touched.
_OURS = re.compile(r"[0-9a-f]{64}\.(entry|\w+\.draft)")
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def digest(*parts: str | bytes) -> str:
    """A key that differs if any part does."""
    total = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="backslashreplace") if isinstance(part, str) else part
        total.update(b"%d:" % len(data) + data)
    return total.hexdigest()


@cache
def code_digest(package: Path = Path(__file__).parent) -> str:
    """Stands for all the code in a package's folder, by default the compiler's."""
    files: list[Path] = []
    for folder, folders, names in os.walk(package):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        files += (Path(folder, n) for n in sorted(names) if n.endswith((".py", ".ll", ".lark")))
    return digest(*(path.read_bytes() for path in files))


class CacheEntry(NamedTuple):
    last_used: float
    size: int
    path: str


class Cache:
    """Keeps up to `limit` bytes, dropping what has gone unused longest. A limit of 0 keeps none."""

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit = folder, limit
        self._has_warned = False
        #: What may still be written before the folder is measured again.
        self._allowance = 0

    def get(self, key: str) -> bytes | None:
        if not self.limit:
            return None
        path = self.folder / f"{key}.entry"
        try:
            with HOST.when_unshared(lambda: path.open("rb")) as file:
                # It holds machine code, so one that another user could write is not believed.
                content = file.read() if HOST.is_private(os.fstat(file.fileno())) else b""
        except OSError:
            return None
        data = content[_CHECKSUM_BYTES:]
        if content[:_CHECKSUM_BYTES] != _checksum(key, data):
            return None
        with suppress(OSError):
            os.utime(path)
        return data

    def put(self, key: str, data: bytes) -> None:
        if not self.limit:
            return
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            # `mkstemp` would try names for ever on Windows, in a folder that it may not write.
            draft = self.folder / f"{key}.{os.urandom(8).hex()}.draft"
            try:
                with open(draft, "xb", opener=partial(os.open, mode=0o600)) as file:
                    file.write(_checksum(key, data) + data)
                HOST.when_unshared(partial(draft.replace, self.folder / f"{key}.entry"))
            except FileNotFoundError:
                return  # Another process has just cleared the cache.
            except PermissionError:
                if self.get(key) is None:  # Else Windows kept another's entry for its readers.
                    raise
            finally:
                draft.unlink(missing_ok=True)
        except OSError as error:
            self._warn(error)
            return
        self._allowance -= _CHECKSUM_BYTES + len(data)
        if self._allowance < 0:
            self._trim()

    def entries(self) -> Iterator[CacheEntry]:
        with suppress(OSError), os.scandir(self.folder) as files:
            for file in (file for file in files if _OURS.fullmatch(file.name)):
                with suppress(OSError):
                    status = file.stat()
                    yield CacheEntry(status.st_mtime, status.st_size, file.path)

    def clear(self) -> None:
        for entry in list(self.entries()):
            try:
                HOST.when_unshared(partial(Path(entry.path).unlink, missing_ok=True))
            except OSError as error:
                message = f"cannot remove `{entry.path}`: {error.strerror}"
                raise CallError("unwritable-file", message) from None

    def _trim(self) -> None:
        self._allowance = self.limit // 16
        room = self.limit - self._allowance
        for entry in sorted(self.entries(), reverse=True):
            room -= entry.size
            if room < 0:
                with suppress(OSError):
                    os.unlink(entry.path)

    def _warn(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = (
                f"Tilery cannot write its cache in `{self.folder}` ({error.strerror}), so each "
                "process will compile anew. Set TILERY_CACHE_DIR to another folder."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=1)


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def current_cache() -> Cache:
    """The cache that the environment names."""
    if chosen := os.environ.get("TILERY_CACHE_DIR"):
        folder = Path(chosen)
    elif chosen := os.environ.get("TRITON_CACHE_DIR"):
        folder = Path(chosen, "tilery")
    else:
        from platformdirs import user_cache_path

        folder = user_cache_path("tilery", appauthor=False)
    megabytes = os.environ.get("TILERY_CACHE_MB") or str(DEFAULT_MEGABYTES)
    if not megabytes.isdecimal():
        message = f"TILERY_CACHE_MB must be a whole number, but it is {megabytes!r}"
        raise CallError("bad-setting", message, help="0 turns the cache off")
    return _cache_in(Path(os.path.expanduser(folder)).absolute(), int(megabytes) << 20)


_cache_in = cache(Cache)
