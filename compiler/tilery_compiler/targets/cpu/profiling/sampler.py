"""Notes the address that a thread is running, each time that the process has used a tick of CPU.

The system sends `SIGPROF`, and a handler in machine code copies the address from the state that
the signal saved.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_int64, c_uint64
from functools import cache

from tilery_compiler.llvm import jit
from tilery_compiler.llvm.host import HostEmitter, cached_library
from tilery_compiler.system.signals import SIGNALS, Signals

_MOST_SAMPLES = 2**20


def obstacle() -> str | None:
    if SIGNALS:
        return None
    return "sampling needs Linux or macOS, on x86-64 or ARM64"


@cache
def _handler(system: Signals) -> jit.Library:
    """It is never unloaded, since another thread may still be in it after the timer stops."""
    e = HostEmitter()
    address = e.named("%context", "ptr")
    for offset in system.path:
        address = e.load(e.address(address, offset), "ptr")
    count = e.effect("atomicrmw add ptr @count, i64 1 monotonic", "i64")
    with e.when(count < _MOST_SAMPLES):
        e.store(e.address(e.named("@samples", "ptr"), count, 8), address)
    text = e.finish("define void @sample(i32 %signal, ptr %info, ptr %context)", "ret void")
    text += f"@count = global i64 0\n@samples = global [{_MOST_SAMPLES} x i64] zeroinitializer\n"
    return cached_library([text], ["sample", "count", "samples"])


@contextmanager
def sampling(addresses: list[int]) -> Iterator[None]:
    """Adds to `addresses` as the block ends."""
    assert SIGNALS
    library = _handler(SIGNALS)
    count = c_int64.from_address(library["count"])
    count.value = 0
    with SIGNALS.on_ticks(library["sample"]):
        yield
    addresses += (c_uint64 * min(count.value, _MOST_SAMPLES)).from_address(library["samples"])
