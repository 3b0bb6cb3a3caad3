"""Arrays beside memory that cannot be touched, so that a stray access kills the test."""

import ctypes
import mmap
import sys

import numpy as np

_LIBC = None if sys.platform == "win32" else ctypes.CDLL(None)
FILLER = 0xA5


def _forbid(address, size):
    if sys.platform == "win32":
        assert ctypes.windll.kernel32.VirtualProtect(address, size, 1, ctypes.byref(ctypes.c_int()))
    else:
        assert _LIBC.mprotect(address, size, 0) == 0


def guarded(array, *, at_start=False):
    """A copy of `array` that ends, or starts, at an inaccessible page."""
    page = mmap.PAGESIZE
    inner = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for start in (0, page + inner):
        _forbid(ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(page))
    memory[page:-page] = FILLER
    first = page if at_start else page + inner - array.nbytes
    copy = memory[first : first + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def stray_bytes(*views):
    """How many bytes have changed around a guarded array, on the side that has no guard page.

    The `views` are the array, or cover it.
    """
    memory = views[0].base[mmap.PAGESIZE : -mmap.PAGESIZE]
    changed = memory != FILLER
    for view in views:
        start = view.ctypes.data - memory.ctypes.data
        changed[start : start + view.nbytes] = False
    return int(changed.sum())
