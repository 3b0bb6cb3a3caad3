"""Living beside GNU OpenMP, on whose threads PyTorch runs its ops."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from contextlib import suppress
from ctypes import c_int, c_int64, c_void_p
from functools import partial
from pathlib import Path

from tilery_compiler.settings import flag

_PAUSE_SOFT = 1
_FORKED_WITHOUT_EXEC = 0x40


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
    if sys.platform != "linux" or not flag("TILERY_OPENMP", True):
        return None
    try:
        library = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
        dismiss = partial(library.omp_pause_resource_all, _PAUSE_SOFT)
        flags = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6])
    except (AttributeError, OSError):
        return None
    # A forked child waits for ever for the team of the thread that forked. This process may be
    # such a child, and must not leave one to its own.
    if flags & _FORKED_WITHOUT_EXEC:
        return None
    os.register_at_fork(before=dismiss)
    functions = library.GOMP_parallel, library.omp_get_thread_num, library.omp_get_max_threads
    return Team(*(ctypes.cast(function, c_void_p) for function in functions), least)


def cores_in_places() -> set[int]:
    """Told to pin its threads, OpenMP pins the one that loads it. These were that one's cores."""
    cores: set[int] = set()
    paths: list[str] = []
    if os.environ.keys() & {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"}:
        with suppress(OSError):
            maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
            paths = re.findall(r"/.*/libgomp[^/\n]*$", maps, re.MULTILINE)
    for path in set(paths):
        with suppress(AttributeError, OSError):
            library = ctypes.CDLL(path, os.RTLD_NOLOAD)
            for place in range(library.omp_get_num_places()):
                numbers = (c_int * library.omp_get_place_num_procs(place))()
                library.omp_get_place_proc_ids(place, numbers)
                cores.update(numbers)
    return cores
