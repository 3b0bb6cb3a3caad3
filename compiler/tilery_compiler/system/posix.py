"""What Linux and macOS do alike."""

from __future__ import annotations

import ctypes
import mmap
import os
import shlex
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_int, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

from tilery_compiler.system.base import SECONDS_TO_RING_AGAIN, System, address_in, function


@cache
def libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


class Posix(System):
    _lazy_mapping: ClassVar[int] = 0

    def new_local(self) -> int:
        key = ctypes.c_int64()
        if error := libc().pthread_key_create(ctypes.byref(key), libc().free):
            raise OSError(error, os.strerror(error))
        return key.value

    def at_fork(self, **hooks: Callable[[], object]) -> None:
        os.register_at_fork(**hooks)

    @contextmanager
    def alarm(self, seconds: float, ring: Callable[..., Any]) -> Iterator[None]:
        handler = signal.signal(signal.SIGALRM, ring)
        timer = signal.setitimer(signal.ITIMER_REAL, seconds, SECONDS_TO_RING_AGAIN)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, *timer)
            signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)

    def physical_memory(self) -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def zeros(self, size: int) -> mmap.mmap:
        return mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | self._lazy_mapping)

    def make_executable(self, address: int, size: int) -> None:
        protect = function(libc(), "mprotect", c_int, c_void_p, c_size_t, c_int)
        if protect(address, size, mmap.PROT_READ | mmap.PROT_EXEC):
            raise OSError(error := ctypes.get_errno(), os.strerror(error))

    def address_of(self, name: str) -> int | None:
        return address_in(libc(), name)

    def lower_priority(self) -> None:
        os.nice(10)

    def variable_reader(self) -> Callable[[bytes], object]:
        # `os.environ` raises and catches two exceptions for each variable that is not set.
        return ctypes.PYFUNCTYPE(ctypes.c_char_p)(("getenv", ctypes.pythonapi))

    def is_private(self, status: os.stat_result) -> bool:
        return status.st_uid == os.geteuid() and not status.st_mode & 0o022

    def give_owner(self, path: Path, status: os.stat_result) -> None:
        os.chown(path, status.st_uid, status.st_gid)

    def command_line(self, words: list[str]) -> str:
        return shlex.join(words)
