"""Linux, with the limits that containers and OpenMP put on a process's cores."""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from ctypes import c_int, c_long, c_size_t, c_ulong, c_void_p
from functools import partial
from pathlib import Path

from tilery_compiler.system.base import CacheLevel, function
from tilery_compiler.system.posix import Posix, libc

_AT_HWCAP, _AT_HWCAP2 = 16, 26
#: The word of the auxiliary vector, and the bit in it, by which the kernel offers each extension.
_ARM_FEATURES = {
    "lse": (_AT_HWCAP, 8),
    "fullfp16": (_AT_HWCAP, 10),
    "rcpc": (_AT_HWCAP, 15),
    "dotprod": (_AT_HWCAP, 20),
    "i8mm": (_AT_HWCAP2, 13),
    "bf16": (_AT_HWCAP2, 14),
}
#: The system call `arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)`.
AMX_REQUEST = 158, 0x1023, 18
_PAUSE_SOFT = 1
_FORKED_WITHOUT_EXEC = 0x40


class Linux(Posix):
    name = "Linux"
    object_magic = b"\x7fELF\x02"
    link_flags = ("-pthread", "-lm")
    _native_files = ("posix.ll", "linux.ll")
    _lazy_mapping = 0x4000  # MAP_NORESERVE

    def cores(self) -> int:
        allowed = len(_allowed_cores())
        return min(allowed, container_limit(Path("/sys/fs/cgroup")) or allowed)

    def caches(self) -> Mapping[int, CacheLevel]:
        return caches_of(Path("/sys/devices/system/cpu/cpu0/cache"), os.cpu_count() or 1)

    def arm_features(self) -> set[str]:
        read = function(libc(), "getauxval", c_ulong, c_ulong)
        return {name for name, (word, bit) in _ARM_FEATURES.items() if read(word) >> bit & 1}

    def grants_amx(self) -> bool:
        return bool(function(libc(), "syscall", *[c_long] * 4)(*AMX_REQUEST) == 0)

    @contextmanager
    def unpinned(self) -> Iterator[None]:
        """A new thread inherits the cores of the one that starts it."""
        if (own := os.sched_getaffinity(0)) == (cores := _allowed_cores()):
            yield
            return
        with suppress(OSError):
            os.sched_setaffinity(0, cores)
        try:
            yield
        finally:
            with suppress(OSError):
                os.sched_setaffinity(0, own)

    def openmp(self) -> ctypes.CDLL | None:
        try:
            library = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
            dismiss = partial(library.omp_pause_resource_all, _PAUSE_SOFT)
            flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        except (AttributeError, OSError):
            return None
        # A forked child waits for ever for the team of the thread that forked. This process may be
        # such a child, and must not leave one to its own.
        if flags & _FORKED_WITHOUT_EXEC:
            return None
        os.register_at_fork(before=dismiss)
        return library

    def prefer_huge_pages(self, address: int, size: int) -> None:
        skipped = -address % mmap.PAGESIZE
        libc().madvise(c_size_t(address + skipped), c_size_t(size - skipped), mmap.MADV_HUGEPAGE)

    def _environment_table(self) -> int | None:
        return c_void_p.in_dll(libc(), "environ").value


def caches_of(first_core: Path, cores: int) -> dict[int, CacheLevel]:
    """Takes every core to be like the first."""
    levels = {}
    for entry in first_core.glob("index*"):
        with suppress(OSError, ValueError):
            kind, level, kilobytes, users = (
                (entry / name).read_text().strip()
                for name in ("type", "level", "size", "shared_cpu_map")
            )
            if kind != "Instruction":
                size = int(kilobytes.removesuffix("K")) << 10
                sharers = int(users.replace(",", ""), 16).bit_count() or 1
                levels[int(level)] = CacheLevel(size, size * math.ceil(cores / sharers))
    return levels


def container_limit(cgroup: Path) -> int | None:
    """The cores' worth of time that a control group grants, in either version of its files."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = (int(x) for name in names for x in (cgroup / name).read_text().split())
        except (OSError, ValueError):
            continue
        if quota > 0:
            return math.ceil(quota / period)
    return None


def _allowed_cores() -> set[int]:
    return os.sched_getaffinity(0) | _cores_in_places()


def _cores_in_places() -> set[int]:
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
