"""Windows on x86-64."""

from __future__ import annotations

import _thread
import ctypes
import mmap
import os
import signal
import struct
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any

from tilery_compiler.system.base import (
    SECONDS_TO_RING_AGAIN,
    CacheLevel,
    System,
    T,
    address_in,
    function,
)

_PAGE_READWRITE, _PAGE_EXECUTE_READ = 0x04, 0x20
_MEM_COMMIT_AND_RESERVE, _MEM_RELEASE = 0x3000, 0x8000
_FLS_OUT_OF_INDEXES = 2**32 - 1
_BELOW_NORMAL_PRIORITY_CLASS = 0x4000
#: A SYSTEM_LOGICAL_PROCESSOR_INFORMATION as a cache: its relation, level, size and type.
_RELATION = struct.Struct("<8xI4xB3xII4x")
_IS_CACHE, _OF_INSTRUCTIONS = 2, 1
#: In seconds, between tries at a file that is in use.
_PAUSES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2)


@cache
def _library(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(name, use_last_error=True)


def _kernel(name: str, result: Any, *parameters: Any) -> Any:
    return function(_library("kernel32"), name, result, *parameters)


def _last_error() -> OSError:
    only_on_windows: Any = ctypes
    error: OSError = only_on_windows.WinError(only_on_windows.get_last_error())
    return error


class Windows(System):
    name = "Windows"
    object_magic = b"\x64\x86"
    has_jitlink = False
    # The locale's code page cannot spell all of a source file, and Tilery reads only UTF-8.
    redirected_encoding = "utf-8"
    _native_files = ("windows.ll",)

    def cores(self) -> int:
        """A mask covers one group of 64 at most, so it counts only if it leaves some out."""
        own, every = c_uint64(), c_uint64()
        read = _kernel("GetProcessAffinityMask", c_int, c_void_p, c_void_p, c_void_p)
        read(_kernel("GetCurrentProcess", c_void_p)(), byref(own), byref(every))
        return (own.value != every.value and own.value.bit_count()) or os.cpu_count() or 1

    def caches(self) -> Mapping[int, CacheLevel]:
        read = _kernel("GetLogicalProcessorInformation", c_int, c_void_p, c_void_p)
        read(None, byref(size := c_uint32()))
        records = ctypes.create_string_buffer(size.value)
        levels: dict[int, CacheLevel] = {}
        if read(records, byref(size)):
            for relation, level, count, kind in _RELATION.iter_unpack(records.raw):
                if relation == _IS_CACHE and kind != _OF_INSTRUCTIONS:
                    nearest, total = levels.get(level, (count, 0))
                    levels[level] = CacheLevel(nearest, total + count)
        return levels

    def new_local(self) -> int:
        """Unlike thread-local storage, that of fibers has a destructor."""
        key: int = _kernel("FlsAlloc", c_uint32, c_void_p)(self.address_of("free"))
        if key == _FLS_OUT_OF_INDEXES:
            raise _last_error()
        return key

    @contextmanager
    def alarm(self, seconds: float, ring: Callable[..., Any]) -> Iterator[None]:
        """No timer sends a signal, so a thread feigns one that Windows itself never sends."""
        is_over = threading.Event()

        def keep_time(wait: float) -> None:
            while not is_over.wait(min(wait, threading.TIMEOUT_MAX)):
                _thread.interrupt_main(signal.SIGTERM)
                wait = SECONDS_TO_RING_AGAIN

        handler = signal.signal(signal.SIGTERM, lambda *why: is_over.is_set() or ring(*why))
        timer = threading.Thread(target=keep_time, args=[seconds], daemon=True)
        try:
            timer.start()
            yield
        finally:
            is_over.set()
            timer.join()
            signal.signal(signal.SIGTERM, handler or signal.SIG_DFL)

    def physical_memory(self) -> int:
        # A MEMORYSTATUSEX, which starts with its size.
        status = (c_uint64 * 8)(64)
        if not _kernel("GlobalMemoryStatusEx", c_int, c_void_p)(status):
            raise _last_error()
        return int(status[1])

    def zeros(self, size: int) -> mmap.mmap:
        return mmap.mmap(-1, size)

    def make_executable(self, address: int, size: int) -> None:
        protect = _kernel("VirtualProtect", c_int, c_void_p, c_size_t, c_uint32, c_void_p)
        if not protect(address, size, _PAGE_EXECUTE_READ, byref(c_uint32())):
            raise _last_error()
        flush = _kernel("FlushInstructionCache", c_int, c_void_p, c_void_p, c_size_t)
        flush(_kernel("GetCurrentProcess", c_void_p)(), address, size)

    def address_of(self, name: str) -> int | None:
        libraries = ctypes.pythonapi, *map(_library, ("ucrtbase", "kernel32", "ntdll"))
        return next(filter(None, (address_in(library, name) for library in libraries)), None)

    def lower_priority(self) -> None:
        change = _kernel("SetPriorityClass", c_int, c_void_p, c_uint32)
        change(_kernel("GetCurrentProcess", c_void_p)(), _BELOW_NORMAL_PRIORITY_CLASS)

    def variable_reader(self) -> Callable[[bytes], object]:
        return lambda name: os.environ.get(name.decode())

    def _environment_table(self) -> int | None:
        # Python keeps a table of wide characters. The first `getenv` adds this one beside it.
        function(_library("ucrtbase"), "getenv", c_void_p, c_char_p)(b"PATH")
        table: int | None = function(_library("ucrtbase"), "__p__environ", POINTER(c_void_p))()[0]
        return table

    def when_unshared(self, use: Callable[[], T]) -> T:
        """An open file cannot be replaced or removed, nor one that is being replaced opened."""
        for pause in _PAUSES:
            with suppress(PermissionError):
                return use()
            time.sleep(pause)
        return use()

    def command_line(self, words: list[str]) -> str:
        from subprocess import list2cmdline

        return list2cmdline(words)


class CodePages:
    """Memory for machine code, until this is collected. Those of `mmap` could never be run."""

    def __init__(self, size: int) -> None:
        allocate = _kernel("VirtualAlloc", c_void_p, c_void_p, c_size_t, c_uint32, c_uint32)
        self.address: int = allocate(None, size, _MEM_COMMIT_AND_RESERVE, _PAGE_READWRITE)
        if not self.address:
            raise _last_error()
        self._tables: list[int] = []
        # Other threads may still be in the code while Python shuts down.
        weakref.finalize(self, _release, self.address, self._tables).atexit = False

    def add_unwind_table(self, address: int, entries: int) -> None:
        """Lets exceptions, debuggers and profilers walk the stack through the code."""
        add = _kernel("RtlAddFunctionTable", c_int, c_void_p, c_uint32, c_void_p)
        add(address, entries, self.address)
        self._tables.append(address)


def _release(address: int, unwind_tables: list[int]) -> None:
    for table in unwind_tables:
        _kernel("RtlDeleteFunctionTable", c_int, c_void_p)(table)
    _kernel("VirtualFree", c_int, c_void_p, c_size_t, c_uint32)(address, 0, _MEM_RELEASE)
