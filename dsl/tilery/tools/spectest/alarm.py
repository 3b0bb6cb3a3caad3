"""Stops a trial that does not end, be it in the interpreter or in compiled code for the CPU."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

#: Python drops an exception that is raised in a finaliser, so the alarm goes on ringing.
_SECONDS_TO_RING_AGAIN = 1


class Overdue(BaseException):
    """Like `KeyboardInterrupt`, it passes the handlers of ordinary errors."""


def _ring(*_: object) -> NoReturn:
    raise Overdue


@contextmanager
def alarm_after(seconds: float) -> Iterator[None]:
    """No alarm is set for 0 seconds, or outside the main thread, which alone takes signals."""
    if not seconds or threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.signal(signal.SIGALRM, _ring)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds, _SECONDS_TO_RING_AGAIN)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)
