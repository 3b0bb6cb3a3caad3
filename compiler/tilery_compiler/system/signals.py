"""How native code handles a signal, and finds the address at which it interrupted a thread."""

from __future__ import annotations

import ctypes
import platform
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_int, c_uint32, c_uint64, c_void_p
from functools import partial
from typing import NamedTuple

#: Systems round it up to their tick.
_INTERVAL_SECONDS = 0.001


class _LinuxAction(ctypes.Structure):
    _fields_ = (("run", c_void_p), ("mask", c_uint64 * 16), ("flags", c_int), ("_", c_void_p))


class _MacAction(ctypes.Structure):
    _fields_ = (("run", c_void_p), ("mask", c_uint32), ("flags", c_int))


class Signals(NamedTuple):
    #: `struct sigaction`, and its `SA_SIGINFO | SA_RESTART`.
    action: type[ctypes.Structure]
    flags: int
    #: From a `ucontext_t` to the program counter: the offset of each pointer to follow.
    path: tuple[int, ...]

    @contextmanager
    def on_ticks(self, handler: int) -> Iterator[None]:
        """Calls native code at each tick of CPU time. Another profiler's is put back after."""
        assert sys.platform != "win32"
        ours, former = self.action(run=handler, flags=self.flags), self.action()
        sigaction = partial(ctypes.CDLL(None).sigaction, signal.SIGPROF)
        sigaction(ctypes.byref(ours), ctypes.byref(former))
        timer = signal.setitimer(signal.ITIMER_PROF, _INTERVAL_SECONDS, _INTERVAL_SECONDS)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            # Ignoring the signal drops one that is on its way, which would else end the process.
            sigaction(ctypes.byref(self.action(run=int(signal.SIG_IGN))), None)
            sigaction(ctypes.byref(former), None)
            signal.setitimer(signal.ITIMER_PROF, *timer)


_KNOWN = {
    ("linux", "x86_64"): Signals(_LinuxAction, 0x10000004, (168,)),
    ("linux", "aarch64"): Signals(_LinuxAction, 0x10000004, (440,)),
    ("darwin", "x86_64"): Signals(_MacAction, 0x42, (48, 144)),
    ("darwin", "arm64"): Signals(_MacAction, 0x42, (48, 272)),
}
#: None where there are no signals, or their layout is not known.
SIGNALS = _KNOWN.get((sys.platform, platform.machine()))
