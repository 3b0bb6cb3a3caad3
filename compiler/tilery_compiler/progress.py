"""Forward progress: what all targets on the host do for programs that wait for each other.

A GPU holds many programs at once, so one may wait for another. The host starts a few, starts more
while those only wait, and reports a deadlock once none can go on and no more can start.
"""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Generator, Iterable, Sequence
from contextlib import suppress
from typing import TypeAlias

from tilery_compiler.diagnostics import CallError, KernelError, Span

#: As many programs as an H100 can hold.
MOST_RESIDENT = 132 * 32
#: How long the host has to write what all programs wait for.
DEADLOCK_SECONDS = 4
DEADLOCK_HINT = (
    "check what should end this wait, and that it needs no more programs than a GPU holds"
)

#: Pauses on each trip of a spin loop. After one that saw nothing new, it gives the error to raise.
Coroutine: TypeAlias = Generator[KernelError | None, None, None]


def deadlock_seconds() -> float:
    setting = os.environ.get("TILERY_DEADLOCK_SECONDS") or DEADLOCK_SECONDS
    with suppress(ValueError):
        if (seconds := float(setting)) >= 0:
            return min(seconds, 10**9)
    message = f"TILERY_DEADLOCK_SECONDS is `{setting}`"
    raise CallError("bad-setting", message, help="give a number of seconds, or `inf`")


def deadlock(span: Span | None, program: Sequence[int]) -> KernelError:
    cause = "no running program changes what it waits for"
    message = f"program {tuple(program)} is in a deadlock: {cause}"
    return KernelError("deadlock", message, span, help=DEADLOCK_HINT)


def run_in_turns(coroutines: Iterable[Coroutine], most: int, patience: float) -> None:
    """Round robin, among `most` at a time. Those that never pause run one after another."""
    unstarted, paused, moved_at = iter(coroutines), list[Coroutine](), time.monotonic()
    wanted = 1
    while running := [*paused, *itertools.islice(unstarted, wanted - len(paused))]:
        paused, errors = [], []
        for coroutine in running:
            with suppress(StopIteration):
                errors.append(next(coroutine))
                paused.append(coroutine)
        wanted = min(2 * len(paused), most) if paused == running else len(paused) + 1
        if paused != running or not all(errors):
            moved_at = time.monotonic()
        elif errors[0] and time.monotonic() - moved_at >= patience:
            raise errors[0]
        else:
            time.sleep(0.001)
