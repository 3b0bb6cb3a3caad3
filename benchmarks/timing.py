"""Times contenders in turns, so that a noisy machine treats them alike, and weighs their memory."""

from __future__ import annotations

import ctypes
import random
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeAlias

Call: TypeAlias = Callable[[], object]

#: Idle threads of OpenBLAS and OpenMP spin for a while, and would slow the next contender.
_LONGEST_SPIN = 0.3
_TURN = 0.05
_STATUS = Path("/proc/self/status")


def median_seconds(contenders: Mapping[str, Call], rounds: int) -> dict[str, float]:
    """For each contender, the median over its turns of the median call in a turn."""
    turns: dict[str, list[float]] = {name: [] for name in contenders}
    # Even after waiting, whoever follows OpenBLAS starts slowly. So the order changes.
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(list(contenders), len(contenders)):
            _wait_until_idle()
            turns[name].append(_turn(contenders[name]))
    return {name: statistics.median(seconds) for name, seconds in turns.items()}


def _turn(call: Call) -> float:
    once = _seconds(call, 1)
    batch = max(1, min(int(2e-4 / once), 1000))
    times, stop = [_seconds(call, batch)], time.perf_counter() + _TURN
    while len(times) < 3 or time.perf_counter() < stop:
        times.append(_seconds(call, batch))
    return statistics.median(times)


def _seconds(call: Call, count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def _wait_until_idle() -> None:
    stop = time.perf_counter() + _LONGEST_SPIN
    while time.perf_counter() < stop:
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.002:
            return


def keep_freed_memory() -> None:
    """Stops glibc from returning large blocks, or page faults would outweigh every kernel."""
    if sys.platform == "linux":
        trim_threshold, most_mappings = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(most_mappings, 0)


def peak_megabytes(call: Call) -> float | None:
    """How far a call raises the process's resident memory. None where Linux does not tell."""

    def megabytes(field: str) -> float:
        return int(re.findall(rf"{field}:\s*(\d+)", _STATUS.read_text())[0]) / 1024

    try:
        ctypes.CDLL(None).malloc_trim(0)
        _STATUS.with_name("clear_refs").write_text("5")  # It starts the peak anew.
        before = megabytes("VmRSS")
        call()
        return megabytes("VmHWM") - before
    except (AttributeError, IndexError, OSError):
        return None
