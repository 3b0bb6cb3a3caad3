"""Other processes that help with a batch of compiles, since the passes hold Python's lock.

They start only for a batch that is slow, and end soon after the last. The caller compiles too, and
takes over whatever they fail at, so errors come from it alone.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import time
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Thread
from typing import IO, Any, TypeAlias

from tilery_compiler.backend import FIRST_STAGE, Artifact, Options
from tilery_compiler.backend.target import target_named
from tilery_compiler.diagnostics import TileryError
from tilery_compiler.driver import Compilation, setting_digest
from tilery_compiler.forks import new_lock
from tilery_compiler.ir.core import Function

#: The seconds of work that repay starting a process, and those that one waits for more.
WORTH_STARTING, _PATIENCE = 0.8, 5.0
_MOST_WORKERS = 8
_claiming = new_lock()
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"

_Job: TypeAlias = tuple[Compilation, Future[Artifact | None]]


class CompileBatch:
    """Compilations that are finished when its `with` block ends."""

    def __init__(self) -> None:
        self._jobs: dict[Compilation, Future[Artifact | None]] = {}

    def __enter__(self) -> CompileBatch:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        try:
            if error is None:
                self._finish()
        finally:
            for job in self._jobs.values():
                job.cancel()

    def add(self, compilation: Compilation) -> None:
        """A worker that is running may start on it at once."""
        if compilation not in self._jobs and not compilation.is_finished:
            self._jobs[compilation] = job = Future[Artifact | None]()
            _pool(os.getpid()).offer(compilation, job)

    def _finish(self) -> None:
        """One that fails stays unfinished, and raises its error when its code is next asked for."""
        made = {}
        for compilation, job in reversed(self._jobs.items()):
            if job.cancel():
                start = time.perf_counter()
                made[compilation] = _compile(*_request(compilation))
                left = [(c, j) for c, j in self._jobs.items() if not (j.running() or j.done())]
                _pool(os.getpid()).consider(time.perf_counter() - start, left)
        for compilation, job in self._jobs.items():
            if (code := made[compilation] if job.cancelled() else job.result()) is not None:
                compilation.finish_with(code)


class _Pool:
    """Each process has a thread that feeds it."""

    def __init__(self) -> None:
        self._queue = SimpleQueue[_Job]()
        self._feeders: list[Thread] = []
        self._unhelped = 0.0
        # A program that embeds Python may name itself here.
        self._works = Path(sys.executable or "").name.lower().startswith("python")

    def offer(self, compilation: Compilation, job: Future[Artifact | None]) -> None:
        if any(feeder.is_alive() for feeder in self._feeders):
            self._queue.put((compilation, job))

    def consider(self, seconds: float, jobs: list[_Job]) -> None:
        """Starts workers for the `jobs` that are left, if those before took long enough."""
        self._unhelped += seconds
        if self._unhelped + seconds * len(jobs) < WORTH_STARTING:
            return
        had = self._feeders = [feeder for feeder in self._feeders if feeder.is_alive()]
        count = min(target_named("cpu").properties.cores - 1, len(jobs), _MOST_WORKERS)
        new = [Thread(target=self._feed, daemon=True) for _ in range(len(had), count * self._works)]
        self._feeders, self._unhelped = had + new, 0.0 if new or had else self._unhelped
        for feeder in new:
            feeder.start()
        for job in () if had else jobs:
            self.offer(*job)

    def _feed(self) -> None:
        command, pipe = [sys.executable, "-c", _START, *map(str, sys.path)], subprocess.PIPE
        try:
            with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as p:
                assert p.stdin and p.stdout
                pickle.load(p.stdout)  # It takes no job before it is ready.
                with suppress(Empty):
                    while True:
                        _delegate(*self._queue.get(timeout=_PATIENCE), p.stdin, p.stdout)
        except (OSError, EOFError, pickle.PickleError):
            self._works = False


@cache
def _pool(process: int) -> _Pool:
    """A forked child has none of its parent's threads."""
    return _Pool()


def _delegate(
    compilation: Compilation, job: Future[Artifact | None], to: IO[bytes], back: IO[bytes]
) -> None:
    with _claiming:  # A job may have been offered twice.
        if job.running() or job.done() or not job.set_running_or_notify_cancel():
            return
    code = None
    try:
        _send(_request(compilation), to)
        code = pickle.load(back)
    finally:
        job.set_result(code)


def _request(compilation: Compilation) -> tuple[str, Options, str, Function]:
    setting = compilation.target, compilation.options
    return *setting, setting_digest(*setting), compilation.function()


def _compile(target: str, options: Options, setting: str, function: Function) -> Artifact | None:
    """The stages on the way are dropped, since most of a batch never runs again."""
    with suppress(TileryError):
        # A worker's files or settings may differ from those with which the caller started.
        if setting_digest(target, options) == setting:
            return Compilation(target, {FIRST_STAGE: function}, options).loadable
    return None


def _send(message: Any, pipe: IO[bytes]) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def serve() -> None:
    """A worker's life, which ends with its input."""
    _send(None, sys.stdout.buffer)
    while True:
        _send(_compile(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
