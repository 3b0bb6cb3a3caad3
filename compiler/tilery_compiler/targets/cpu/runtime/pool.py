"""The threads that run a launch. None of them holds the GIL; their code is in pool.ll.

The caller publishes a job, wakes the workers, and takes programs itself. Once none is left it
withdraws the job and waits only for workers that are `inside` it, so one that is slow to wake costs
nothing. PyTorch's OpenMP threads spin for milliseconds after each op and would starve ours, so
where they exist the job goes to them instead.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from ctypes import CFUNCTYPE, c_int, c_int64, c_void_p
from functools import cache
from importlib import resources
from typing import Any

from tilery_compiler.diagnostics import CallError
from tilery_compiler.forks import new_lock
from tilery_compiler.llvm.host import cached_library
from tilery_compiler.progress import deadlock_seconds
from tilery_compiler.system import HOST
from tilery_compiler.targets.cpu.runtime import launch_code, openmp
from tilery_compiler.targets.cpu.runtime.interrupts import SignalWatch
from tilery_compiler.targets.cpu.runtime.launch_code import KernelInfo, LaunchStatus, Threads

MOST_THREADS = 1024
EXPORTS = ("tilery_launch", "serve", "poll_signals", "publish")


class _Worker(ctypes.Structure):
    _fields_ = (("pool", c_void_p), ("number", c_int64), ("asleep", c_int64), ("lock", c_void_p))


class _PoolState(ctypes.Structure):
    _fields_ = (
        ("job", c_void_p),
        ("epoch", c_int64),
        ("inside", c_int64),
        ("count", c_int64),
        ("workers", c_void_p),
    )


@cache
def thread_count() -> int:
    """`TILERY_NUM_THREADS`, or as many as this process may keep busy.

    Launchers of several processes, such as `torchrun`, say how many through `OMP_NUM_THREADS`.
    """
    setting = os.environ.get("TILERY_NUM_THREADS", "").strip()
    if setting:
        if not (setting.isdecimal() and 1 <= int(setting) <= MOST_THREADS):
            message = f"TILERY_NUM_THREADS is `{setting}`"
            hint = f"give a whole number from 1 to {MOST_THREADS}, or leave it unset"
            raise CallError("bad-setting", message, help=hint)
        return int(setting)
    allowed, shared = HOST.cores(), os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(allowed, int(shared) or allowed) if shared.isdecimal() else allowed


def _immortal(value: Any) -> Any:
    """Workers never stop, so what they use must outlast even the interpreter's shutdown."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def _python(name: str, result: Any, *parameters: Any) -> Any:
    """Python's own portable threads and locks, which work without the GIL."""
    return CFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def modules() -> list[str]:
    return [
        resources.files(__package__).joinpath("pool.ll").read_text("utf-8"),
        launch_code.module(),
    ]


class Pool:
    def __init__(self) -> None:
        self._library, key = cached_library(modules(), EXPORTS), HOST.new_local()
        self.watch = SignalWatch(self._library["poll_signals"], threading.main_thread().ident, key)
        self._threads = Threads(
            count=thread_count(),
            scratch_key=key,
            watch=ctypes.addressof(self.watch),
            patience=int(deadlock_seconds() * 1e9),
        )
        #: `LaunchStatus tilery_launch(threads, kernel, record, programs)`, and its first argument.
        self.entry, self.threads = self._library["tilery_launch"], ctypes.addressof(self._threads)
        self._launch = CFUNCTYPE(c_int64, c_void_p, c_void_p, c_void_p, c_int64)(self.entry)
        self._may_use_openmp, self._lock = True, new_lock()
        HOST.at_fork(after_in_child=self._forget_threads)

    def launch(self, kernel: KernelInfo, record: int, programs: int) -> None:
        if self._may_use_openmp and "torch" in sys.modules:
            self._may_use_openmp = False
            # PyTorch leaves out the second thread of each core, which adds little. Beside a team
            # that is smaller still, or than was asked for, our own threads do better.
            count, is_chosen = self._threads.count, os.environ.get("TILERY_NUM_THREADS", "").strip()
            if team := openmp.join_team(least=count if is_chosen else max(count // 2, 2)):
                self._publish("team", _immortal(team))
        while status := self._launch(self.threads, ctypes.addressof(kernel), record, programs):
            if status == LaunchStatus.NO_MEMORY:
                message = f"there is no memory for tiles of {kernel.scratch_bytes:,} bytes a thread"
                raise CallError("out-of-memory", message, help="use smaller tiles")
            with self._lock:
                if not self._threads.pool:
                    with HOST.unpinned():
                        self._publish("pool", self._start_workers())

    def _publish(self, field: str, value: ctypes.Structure) -> None:
        """Other threads may be launching, and do not take the GIL to read it."""
        publish = CFUNCTYPE(None, c_void_p, c_void_p)(self._library["publish"])
        publish(self.threads + getattr(Threads, field).offset, ctypes.addressof(value))

    def _start_workers(self) -> _PoolState:
        workers = _immortal((_Worker * (self._threads.count - 1))())
        shared: _PoolState = _immortal(
            _PoolState(count=len(workers), workers=ctypes.addressof(workers))
        )
        start = _python("PyThread_start_new_thread", ctypes.c_ulong, c_void_p, c_void_p)
        for number, worker in enumerate(workers, 1):
            worker.pool, worker.number = ctypes.addressof(shared), number
            worker.lock = _python("PyThread_allocate_lock", c_void_p)()
            _python("PyThread_acquire_lock", c_int, c_void_p, c_int)(worker.lock, 1)
            start(self._library["serve"], ctypes.addressof(worker))
        return shared

    def _forget_threads(self) -> None:
        self._threads.team, self._threads.pool, self._threads.busy = None, None, 0
        self.watch.main_thread = threading.get_ident()
        self._may_use_openmp = False


@cache
def the_pool() -> Pool:
    pool: Pool = _immortal(Pool())
    return pool
