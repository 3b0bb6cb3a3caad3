"""Living beside GNU OpenMP, on whose threads PyTorch runs its ops."""

from __future__ import annotations

import ctypes
from ctypes import c_int64, c_void_p

from tilery_compiler.settings import flag
from tilery_compiler.system import HOST


class Team(ctypes.Structure):
    """The library's functions that a launch needs, and the least team that is worth joining."""

    _fields_ = (
        ("parallel", c_void_p),
        ("thread_number", c_void_p),
        ("size", c_void_p),
        ("least", c_int64),
    )


def join_team(least: int) -> Team | None:
    """That of PyTorch's library, if launches may use it."""
    if not (library := flag("TILERY_OPENMP", True) and HOST.openmp()):
        return None
    functions = library.GOMP_parallel, library.omp_get_thread_num, library.omp_get_max_threads
    return Team(*(ctypes.cast(function, c_void_p) for function in functions), least)
