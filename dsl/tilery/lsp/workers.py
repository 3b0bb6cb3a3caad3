"""A child process that checks documents, one at a time. Run as a module, this file is the child."""

from __future__ import annotations

import asyncio
import gc
import os
import pickle
import struct
import sys
import traceback
from contextlib import suppress
from typing import TYPE_CHECKING, Any, BinaryIO

from tilery_compiler.system import HOST

if TYPE_CHECKING:
    from tilery.lsp.analysis import AnalysisJob, Result

_LENGTH = struct.Struct("Q")


class WorkerError(Exception):
    pass


class Worker:
    def __init__(self, *, is_background: bool) -> None:
        self._is_background = is_background
        self._process: asyncio.subprocess.Process | None = None

    async def start(self) -> None:
        """Waits until it has imported all that it needs."""
        if self._process is None or self._process.returncode is not None:
            # With `-P`, a `numpy.py` in the user's folder is not imported.
            line = [sys.executable, "-P", "-m", __name__, *["background"] * self._is_background]
            pipe = asyncio.subprocess.PIPE
            self._process = await asyncio.create_subprocess_exec(*line, stdin=pipe, stdout=pipe)
            await self._exchange(b"")

    async def run(self, job: AnalysisJob) -> Result:
        """If this is cancelled, the process is killed, and must be started again."""
        answer: Result | str = await self._exchange(_packed(job))
        if isinstance(answer, str):
            raise WorkerError(answer)
        return answer

    async def _exchange(self, message: bytes) -> Any:
        process = self._process
        assert process and process.stdin and process.stdout
        try:
            process.stdin.write(message)
            await process.stdin.drain()
            (length,) = _LENGTH.unpack(await process.stdout.readexactly(_LENGTH.size))
            return pickle.loads(await process.stdout.readexactly(length))
        except (asyncio.IncompleteReadError, ConnectionError):
            raise WorkerError(f"its process ended with the status {await process.wait()}") from None
        except asyncio.CancelledError:
            await self.stop()
            raise

    async def stop(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()


def _packed(value: object) -> bytes:
    data = pickle.dumps(value)
    return _LENGTH.pack(len(data)) + data


def take_standard_streams() -> tuple[BinaryIO, BinaryIO]:
    """Input and output, for messages alone. What anything prints then goes to standard error."""
    streams = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    return streams


def _serve() -> None:
    jobs, answers = take_standard_streams()
    if sys.argv[1:]:
        HOST.lower_priority()
    from tilery.lsp.analysis import analyse, warm_up

    warm_up()
    gc.freeze()  # Walking all the modules takes longer than most checks.
    answers.write(_packed("ready"))
    answers.flush()
    while header := jobs.read(_LENGTH.size):
        job = pickle.loads(jobs.read(*_LENGTH.unpack(header)))
        try:
            answer = _packed(analyse(job))
        except Exception as error:
            traceback.print_exc()
            answer = _packed(f"{type(error).__name__}: {error}")
        answers.write(answer)
        answers.flush()


if __name__ == "__main__":
    with suppress(BrokenPipeError, KeyboardInterrupt):
        _serve()
