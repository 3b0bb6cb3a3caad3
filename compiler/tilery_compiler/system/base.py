"""What Tilery needs of an operating system.

Native code has these functions, which `System.native_code` defines:

    i64 system_now()                            nanoseconds on a clock that never goes back
    void system_yield()
    void system_sleep(i64 microseconds)         less than a second, and only roughly
    i64 system_cores()
    i64 system_thread()                         as `threading.get_ident`
    i1 system_start(ptr handle, ptr run, ptr argument)    whether a thread started; fills 8 bytes
    void system_join(i64 handle)
    ptr system_local(i64 key)                   for a key from `System.new_local`
    void system_set_local(i64 key, ptr value)
    ptr system_environment()                    C's table of variables, which may be null
"""

from __future__ import annotations

import ctypes
import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import takewhile
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

T = TypeVar("T")

#: Python drops an exception that is raised in a finaliser, so an alarm goes on ringing.
SECONDS_TO_RING_AGAIN = 1


class CacheLevel(NamedTuple):
    """In bytes: what one core can reach, and what all have together."""

    nearest: int = 0
    total: int = 0


class System(ABC):
    name: ClassVar[str]
    #: How its 64-bit object files start.
    object_magic: ClassVar[bytes]
    #: Whether llvmlite can load them with JITLink.
    has_jitlink: ClassVar[bool] = True
    #: What a C program that has exported code is linked with, beside the C library.
    link_flags: ClassVar[tuple[str, ...]] = ()
    #: LLVM's name for the least Arm processor that it runs on.
    least_arm: ClassVar[str] = "generic"
    #: For output that goes to a file or a pipe. None leaves it to the locale.
    redirected_encoding: ClassVar[str | None] = None
    _native_files: ClassVar[tuple[str, ...]]

    def native_code(self) -> str:
        """LLVM text."""
        files = (Path(__file__).with_name(name) for name in self._native_files)
        return "".join(file.read_text("utf-8") for file in files)

    # Processors

    @abstractmethod
    def cores(self) -> int:
        """How many threads this process can keep busy at full speed."""

    @abstractmethod
    def caches(self) -> Mapping[int, CacheLevel]:
        """The data caches that are known, by level."""

    def arm_features(self) -> set[str]:
        """The extensions that an Arm processor here may use, as LLVM names them."""
        return set()

    def grants_amx(self) -> bool:
        """Asks that this process may use Intel's tile registers."""
        return False

    # Threads

    @abstractmethod
    def new_local(self) -> int:
        """The key of a thread-local pointer, which goes to `free` when its thread ends."""

    def unpinned(self) -> AbstractContextManager[None]:
        """Threads that are started within may run on all of `cores`."""
        return nullcontext()

    def openmp(self) -> ctypes.CDLL | None:
        """GNU OpenMP, if it is loaded and its threads can be used."""
        return None

    def at_fork(self, **hooks: Callable[[], object]) -> None:
        """As `os.register_at_fork`."""
        return

    @abstractmethod
    def alarm(self, seconds: float, ring: Callable[..., Any]) -> AbstractContextManager[None]:
        """Has the main thread, from which it must be used, run `ring` as a signal's handler."""

    # Memory

    @abstractmethod
    def physical_memory(self) -> int: ...

    @abstractmethod
    def zeros(self, size: int) -> mmap.mmap:
        """Pages that take no physical memory until they are touched."""

    def prefer_huge_pages(self, address: int, size: int) -> None:
        return None

    @abstractmethod
    def make_executable(self, address: int, size: int) -> None:
        """Whole pages, which can then no longer be written. Raises `OSError` if that is refused."""

    # The process

    @abstractmethod
    def address_of(self, name: str) -> int | None:
        """Of a function or variable of Python, of the C library or of the system."""

    @abstractmethod
    def lower_priority(self) -> None: ...

    @abstractmethod
    def variable_reader(self) -> Callable[[bytes], object]:
        """The quickest function whose result changes when a variable of the environment does."""

    def environment(self) -> list[bytes]:
        """The entries that native code sees. `os.environ` keeps them up to date."""
        entries: Any = ctypes.cast(self._environment_table() or 0, ctypes.POINTER(ctypes.c_char_p))
        return list(takewhile(lambda entry: entry is not None, entries or ()))

    @abstractmethod
    def _environment_table(self) -> int | None: ...

    # Files

    def is_private(self, status: os.stat_result) -> bool:
        """False if a file's owner and mode show that another user could have written it."""
        return True

    def give_owner(self, path: Path, status: os.stat_result) -> None:
        """That of another file, where `status` names one."""
        return

    def when_unshared(self, use: Callable[[], T]) -> T:
        """Opens, replaces or removes a file that another process may be using for a moment."""
        return use()

    @abstractmethod
    def command_line(self, words: list[str]) -> str:
        """As its usual shell takes them."""


def address_in(library: ctypes.CDLL, name: str) -> int | None:
    try:
        return ctypes.cast(library[name], ctypes.c_void_p).value
    except AttributeError:
        return None


def function(library: ctypes.CDLL, name: str, result: Any, *parameters: Any) -> Any:
    """With types of its own, since other packages set those of a library's attributes."""
    found = library[name]
    found.restype, found.argtypes = result, parameters
    return found
