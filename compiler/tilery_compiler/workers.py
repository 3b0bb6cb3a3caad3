"""Other processes that help with a batch of compiles, since the passes hold Python's lock.

They start only for a batch that is slow, and end soon after the last. The caller compiles too, and
takes over whatever they fail at, so errors come from it alone.
"""

from __future__ import annotations

import os
import pickle
import sys
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from subprocess import DEVNULL, PIPE, Popen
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
            compilation.function()  # Lowering runs the user's code, which belongs on this thread.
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
    """The workers of one process. Each has a thread here that feeds it jobs from the queue."""

    def __init__(self) -> None:
        self._queue = SimpleQueue[_Job]()
        self._feeders: list[Thread] = []
        #: The seconds that callers have compiled with no worker running.
        self._unhelped = 0.0
        # A program that embeds Python may name itself here.
        self._can_start = Path(sys.executable or "").name.lower().startswith("python")

    def offer(self, compilation: Compilation, job: Future[Artifact | None]) -> None:
        if any(feeder.is_alive() for feeder in self._feeders):
            self._queue.put((compilation, job))

    def consider(self, seconds: float, jobs: list[_Job]) -> None:
        """Starts workers for the `jobs` that are left, if those before took long enough."""
        self._unhelped += seconds
        if self._unhelped + seconds * len(jobs) < WORTH_STARTING:
            return
        running = [feeder for feeder in self._feeders if feeder.is_alive()]
        most = _MOST_WORKERS if self._can_start else 0
        count = min(target_named("cpu").properties.cores - 1, len(jobs), most)
        new = [Thread(target=self._feed, daemon=True) for _ in range(len(running), count)]
        self._feeders = running + new
        if self._feeders:
            self._unhelped = 0.0
        for feeder in new:
            feeder.start()
        for job in () if running else jobs:
            self.offer(*job)

    def _feed(self) -> None:
        """Until no job comes, or one fails. Only a worker that cannot start rules out others."""
        is_ready = False
        with suppress(Exception), _worker() as (to, back):
            pickle.load(back)
            is_ready = True
            while True:
                _delegate(*self._queue.get(timeout=_PATIENCE), to, back)
        self._can_start &= is_ready


@contextmanager
def _worker() -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """The pipes to a new one, and back."""
    command = [sys.executable, "-c", _START, *map(str, sys.path)]
    with Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL) as process:
        assert process.stdin and process.stdout
        try:
            yield process.stdin, process.stdout
        finally:
            process.kill()  # Its input would not end while a forked child holds the pipe.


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
    """A worker's life. Its first message says that it is ready."""
    _send(None, sys.stdout.buffer)
    while True:
        _send(_compile(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
