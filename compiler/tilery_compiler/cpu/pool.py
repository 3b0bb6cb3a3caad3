"""The threads that run a launch. None of them holds the GIL; their code is in pool.ll.

The caller publishes a job, wakes the workers, and takes programs itself. Once none is left it
withdraws the job and waits only for workers that are `inside` it, so one that is slow to wake costs
nothing. PyTorch's OpenMP threads spin for milliseconds after each op and would starve ours, so
where they exist the job goes to them instead.
"""

from __future__ import annotations

import ctypes
import math
import os
import sys
import threading
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_int, c_int64, c_uint, c_void_p
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

from tilery_compiler.diagnostics import CallError
from tilery_compiler.llvm import jit

_MOST_THREADS = 1024


class Job(ctypes.Structure):
    _fields_ = (
        ("run", c_void_p),
        ("record", c_void_p),
        ("scratch", c_void_p),
        ("scratch_bytes", c_int64),
        ("programs", c_int64),
        ("threads", c_int64),
        ("next", c_int64),
    )


class _Worker(ctypes.Structure):
    _fields_ = (("pool", c_void_p), ("number", c_int64), ("asleep", c_int64), ("lock", c_void_p))


class _Shared(ctypes.Structure):
    _fields_ = (
        ("job", c_void_p),
        ("epoch", c_int64),
        ("inside", c_int64),
        ("count", c_int64),
        ("workers", c_void_p),
    )


@cache
def thread_count() -> int:
    """`TILERY_NUM_THREADS`, or as many as this process may keep busy."""
    setting = os.environ.get("TILERY_NUM_THREADS", "").strip()
    if setting:
        if not (setting.isdecimal() and 1 <= int(setting) <= _MOST_THREADS):
            message = f"TILERY_NUM_THREADS is `{setting}`"
            hint = f"give a whole number from 1 to {_MOST_THREADS}, or leave it unset"
            raise CallError("bad-setting", message, help=hint)
        return int(setting)
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(allowed, container_limit(Path("/sys/fs/cgroup")) or allowed)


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


def run_in_parallel(job: Job) -> bool:
    """Runs the job, unless the threads are busy with another caller's."""
    if not _turn.acquire(blocking=False):
        return False
    try:
        team = _openmp_team() if "torch" in sys.modules and not _forked else None
        (team or _own_pool())(job)
    finally:
        _turn.release()
    return True


def _immortal(value: Any) -> Any:
    """Workers never stop, so what they use must outlast even the interpreter's shutdown."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


@cache
def _library() -> jit.Library:
    text = resources.files(__package__).joinpath("pool.ll").read_text()
    code = jit.machine_code(text, jit.host())
    library: jit.Library = _immortal(jit.Library(code, ["drain_in_team", "launch", "serve"]))
    return library


def _python(name: str, result: Any, *parameters: Any) -> Any:
    """Python's own portable threads and locks, which work without the GIL."""
    return CFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


@cache
def _own_pool() -> Callable[[Job], None]:
    workers = _immortal((_Worker * (thread_count() - 1))())
    shared = _immortal(_Shared(count=len(workers), workers=ctypes.addressof(workers)))
    address = ctypes.addressof(shared)
    for number, worker in enumerate(workers, 1):
        worker.pool, worker.number = address, number
        worker.lock = _python("PyThread_allocate_lock", c_void_p)()
        _python("PyThread_acquire_lock", c_int, c_void_p, c_int)(worker.lock, 1)
        start = _python("PyThread_start_new_thread", ctypes.c_ulong, c_void_p, c_void_p)
        start(_library()["serve"], ctypes.addressof(worker))
    launch = CFUNCTYPE(None, c_void_p, c_void_p)(_library()["launch"])
    return lambda job: launch(address, ctypes.addressof(job))


@cache
def _openmp_team() -> Callable[[Job], None] | None:
    if sys.platform != "linux" or os.environ.get("TILERY_OPENMP") == "0":
        return None
    try:
        openmp = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
        flags = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6])
    except OSError:
        return None
    # OpenMP hangs in a forked child, also one that was forked before this module was imported.
    forked_without_exec = 0x40
    if flags & forked_without_exec:
        return None
    parallel = CFUNCTYPE(None, c_void_p, c_void_p, c_uint, c_uint)(("GOMP_parallel", openmp))
    thread_number = ctypes.cast(openmp.omp_get_thread_num, c_void_p).value
    drain = _library()["drain_in_team"]

    def run(job: Job) -> None:
        parallel(drain, (c_void_p * 2)(ctypes.addressof(job), thread_number), job.threads, 0)

    return run


def _forget_threads() -> None:
    global _turn, _forked
    _turn, _forked = threading.Lock(), True
    _own_pool.cache_clear()


_turn = threading.Lock()
_forked = False
os.register_at_fork(after_in_child=_forget_threads)
