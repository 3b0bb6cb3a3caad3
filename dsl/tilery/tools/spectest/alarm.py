"""Stops a trial that does not end, be it in the interpreter or in compiled code for the CPU."""

from __future__ import annotations

import threading
from contextlib import AbstractContextManager, nullcontext
from typing import NoReturn

from tilery_compiler.system import HOST


class Overdue(BaseException):
    """Like `KeyboardInterrupt`, it passes the handlers of ordinary errors."""


def _ring(*_: object) -> NoReturn:
    raise Overdue


def alarm_after(seconds: float) -> AbstractContextManager[None]:
    """No alarm is set for 0 seconds, or outside the main thread, which alone takes signals."""
    if not seconds or threading.current_thread() is not threading.main_thread():
        return nullcontext()
    return HOST.alarm(seconds, _ring)
