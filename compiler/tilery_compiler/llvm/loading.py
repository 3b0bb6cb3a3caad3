"""Puts an object file into this process.

All its sections go into one block of memory, and whatever it imports is reached through 64-bit
addresses in that block. So no relocation can overflow, however the address space is filled.
"""

from __future__ import annotations

import ctypes
import errno
import itertools
import mmap
from collections.abc import Sequence
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from tilery_compiler.diagnostics import CallError
from tilery_compiler.llvm import coff
from tilery_compiler.system import HOST, SYSTEMS
from tilery_compiler.system.windows import CodePages

_names = itertools.count()
#: Each has its own permissions, and so is a mapping of its own to the system.
_MOST_SEGMENTS = 4


def load(code: bytes, exports: Sequence[str]) -> tuple[object, dict[str, int]]:
    """What keeps the code in memory, and the addresses of `exports`.

    A damaged object raises `RuntimeError`, as all bad input to LLVM does.
    """
    for system in SYSTEMS:
        if code.startswith(system.object_magic) and system is not HOST:
            message = f"this code is for {system.name}, not for {HOST.name}"
            raise CallError("wrong-machine", message, help="compile it again from an earlier stage")
    try:
        return _with_jitlink(code, exports) if HOST.has_jitlink else _from_coff(code, exports)
    except OSError as error:
        if error.errno == errno.ENOMEM:
            message = "the system has no memory, or no more mappings, for a kernel's code"
            raise CallError("out-of-memory", message) from None
        message = f"the system does not let this process run code that it makes: {error.strerror}"
        hint = "allow it executable memory, or use the target `interpreter`"
        raise CallError("wrong-machine", message, help=hint) from None


@cache
def _engine() -> Any:
    """LLVM's other linker maps each section apart, and aborts if they lie too far apart."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)


def _with_jitlink(code: bytes, exports: Sequence[str]) -> tuple[object, dict[str, int]]:
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name in exports:
        builder.export_symbol(name)
    # Of two engines that threads made at once, one would be freed with the code that is in it.
    with llvm.ffi.lib._lock:
        _rehearse()
        tracker = builder.link(_engine(), f"tilery{next(_names)}")
    return tracker, {name: int(tracker[name]) for name in exports}


def _rehearse() -> None:
    """JITLink aborts if the system refuses to change its pages' permissions, so we ask first."""
    with HOST.zeros(_MOST_SEGMENTS * mmap.PAGESIZE + mmap.PAGESIZE) as pages:
        start = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        for page in range(1, _MOST_SEGMENTS, 2):
            HOST.make_executable(start + page * mmap.PAGESIZE, mmap.PAGESIZE)


def _from_coff(code: bytes, exports: Sequence[str]) -> tuple[object, dict[str, int]]:
    image = coff.Image(code)
    if missing := set(exports).difference(image.exports):
        raise RuntimeError(f"it does not define {', '.join(sorted(missing))}")
    base = (pages := CodePages(image.size)).address
    ctypes.memmove(base, image.linked_at(base, HOST.address_of), image.size)
    HOST.make_executable(base, image.code_size)
    for place, entries in image.unwind_tables:
        pages.add_unwind_table(base + place, entries)
    return pages, {name: base + image.exports[name] for name in exports}
