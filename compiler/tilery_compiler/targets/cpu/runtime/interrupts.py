"""Lets Ctrl-C, or any signal whose Python handler raises, stop a launch.

Each thread counts the work that it does. Every so often it calls the record's `SignalWatch`, and
then stops if the launch has failed. On Python's main thread, the watch runs the pending handlers.
So a handler that does not raise costs the launch nothing but time.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_int64, c_void_p

from tilery_compiler.llvm.emitter import Emitter, Reg, StackVariable
from tilery_compiler.llvm.host import Fields, HostEmitter
from tilery_compiler.targets.cpu.manifest import Slot

#: In `Slot.FAILURE`, once a handler has raised.
INTERRUPTED = -1

#: Roughly, in instructions.
_WORK_BETWEEN_CHECKS = 2**18
_SHORT_LOOP = 2**23
#: Taking the GIL from a busy thread takes 5 ms, so this is seldom.
_NANOSECONDS_BETWEEN_POLLS = 10**8
_EXCEPTION = ("type", "value", "traceback")


class SignalWatch(ctypes.Structure):
    """One for the process. `poll(watch, record)` keeps what a handler raises."""

    _fields_ = (
        ("poll", c_void_p),
        ("main_thread", ctypes.c_uint64),
        ("scratch_key", c_int64),
        ("due", c_int64),
        *((name, c_void_p) for name in _EXCEPTION),
    )

    def reraise(self) -> None:
        restore = ctypes.PYFUNCTYPE(None, *[c_void_p] * 3)(("PyErr_Restore", ctypes.pythonapi))
        restore(*(getattr(self, name) for name in _EXCEPTION))


class InterruptChecks:
    """Writes a kernel's side."""

    def __init__(self, e: Emitter, record: Reg) -> None:
        self._e, self._record = e, record
        self._allowance = StackVariable(e, e.const(_WORK_BETWEEN_CHECKS, "i64"))
        #: Whether a short loop has spent work in this trip, and made no check.
        self._is_owed = False

    @contextmanager
    def loop(self, start: Reg | int, stop: Reg, work: int, most: float = math.inf) -> Iterator[Reg]:
        """As `Emitter.loop`. A trip's `work` leaves out the loops within, which count their own.

        Trips are counted in runs, so that the inner loop has no call to spill its registers. If its
        `most` trips are little work, the call is left to the end of the enclosing loop's trip.
        """
        e, run = self._e, max(_WORK_BETWEEN_CHECKS // work, 1)
        if most * work <= _SHORT_LOOP:
            self._allowance.set(self._allowance.get() - (stop - start) * work)
            with e.loop(start, stop) as index, self._trip():
                yield index
            self._is_owed = True
            return
        with e.loop(start, stop, run) as first:
            trips = e.min(stop - first, run)
            self.spend(trips * work)
            with e.loop(first, first + trips) as index, self._trip():
                yield index

    @contextmanager
    def _trip(self) -> Iterator[None]:
        was_owed, self._is_owed = self._is_owed, False
        yield
        if self._is_owed:
            self.spend(0)
        self._is_owed = was_owed

    def spend(self, work: Reg | int) -> None:
        e, left = self._e, self._allowance.get() - work
        self._allowance.set(left)
        with e.when(left < 0, rarely=True):
            self._allowance.set(_WORK_BETWEEN_CHECKS)
            self.check()

    def check(self) -> None:
        e = self._e
        watch = e.load(e.address(self._record, Slot.WATCH, 8), "ptr")
        with e.when(watch.ne(0)):
            e.line(f"call void {Fields(SignalWatch, watch)['poll'].text}({watch}, {self._record})")
        with e.when(failure(self._record).ne(0)):
            e.leave("ret void")


def poll(e: HostEmitter) -> str:
    watch, record = Fields(SignalWatch, e.named("%watch", "ptr")), e.named("%record", "ptr")
    is_elsewhere = e.c("system_thread", "i64")().ne(watch["main_thread"])
    with e.when(is_elsewhere | failure(record).eq(INTERRUPTED)):
        e.leave("ret void")
    moment = now(e)
    with e.when(moment < watch["due"]):
        e.leave("ret void")
    watch["due"] = moment + _NANOSECONDS_BETWEEN_POLLS
    # A handler may launch a kernel, which must not take the scratch of this one.
    key, set_scratch = watch["scratch_key"], e.c("system_set_local", "void")
    scratch = e.c("system_local", "ptr")(key)
    set_scratch(key, e.const(0, "ptr"))
    state = e.c("PyGILState_Ensure", "i32")()
    with e.when(e.c("PyErr_CheckSignals", "i32")().ne(0)):
        e.c("PyErr_Fetch", "void")(*map(watch.at, _EXCEPTION))
        slot = e.address(record, Slot.FAILURE, 8)
        e.line(f"store atomic i64 {INTERRUPTED}, {slot} monotonic, align 8")
    e.c("PyGILState_Release", "void")(state)
    e.c("free", "void")(e.c("system_local", "ptr")(key))
    set_scratch(key, scratch)
    return e.finish("define void @poll_signals(ptr %watch, ptr %record)", "ret void")


def now(e: HostEmitter) -> Reg:
    """In nanoseconds."""
    return e.c("system_now", "i64")()


def failure(record: Reg) -> Reg:
    e = record.emitter
    slot = e.address(record, Slot.FAILURE, 8)
    return e.effect(f"load atomic i64, {slot} monotonic, align 8", "i64")
