"""The timer: two clocks, and the loop that reads one. A GPU's own clock is `Stream.seconds`."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import TypeAlias

from tilery.plan.settings import launch_target
from tilery_compiler.backend.target import target_named

#: Calls a function, and gives the seconds that its work took.
Clock: TypeAlias = Callable[[Callable[[], object]], float]


def wall_seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def kernel_seconds(run: Callable[[], object]) -> float:
    """For launches on host arrays. It leaves out copies to a GPU, which would drown the kernels."""
    with target_named(launch_target()).timing() as on_device:
        taken = wall_seconds(run)
    return sum(on_device) or taken


def repeated(measure: Callable[[], float], seconds: float, most: float = math.inf) -> list[float]:
    """Measures once, and again until `seconds` have passed or there are `most` results."""
    stop = time.perf_counter() + seconds
    times = [measure()]
    while len(times) < most and time.perf_counter() < stop:
        times.append(measure())
    return times
