"""Times calls on NumPy arrays, each of which starts from the same inputs."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from tilery.runtime.op import Op
from tilery.specfile.model import Spec
from tilery_compiler.ir.types import Array
from tilery_compiler.targets.nvidia.runtime.executable import timing

Arrays: TypeAlias = Mapping[str, Array]
#: Makes fresh copies of what a call changes. The call gives the arrays that it wrote, by name.
Prepare: TypeAlias = Callable[..., Callable[[], dict[str, Array]]]

_MOST_RUNS = 50


def op_call(spec: Spec, arrays: Arrays, values: Mapping[str, Any]) -> Prepare:
    """What it gives may be passed arrays to use as the outputs that `arrays` lacks."""
    op, parameters = Op(spec), spec.signature.parameters
    returned = [p.name for p in parameters if p.access == "out"]

    def prepare(outputs: Arrays | None = None) -> Callable[[], dict[str, Array]]:
        changed = [p.name for p in parameters if p.access != "in" and p.name in arrays]
        written = {**(outputs or {}), **{name: arrays[name].copy() for name in changed}}

        def call() -> dict[str, Array]:
            result = op(**{**arrays, **written, **values})
            results = zip(returned, result if isinstance(result, tuple) else [result], strict=False)
            return written | {name: array for name, array in results if array is not None}

        return call

    return prepare


def timed(prepare: Prepare, seconds: float = 0.5) -> tuple[dict[str, Array], float]:
    """The results of a first call, which may compile, and the best time of those after it.

    On a GPU that is the time of its kernels alone: copying the arrays would drown it.
    """
    results = prepare()()
    times: list[float] = []
    spent = 0.0
    while not times or (len(times) < _MOST_RUNS and spent < seconds):
        call = prepare()
        with timing() as on_device:
            start = time.perf_counter()
            call()
            taken = time.perf_counter() - start
        times.append(sum(on_device) or taken)
        spent += taken
    return results, min(times)


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.0f} us" if seconds < 1e-3 else f"{seconds * 1e3:,.2f} ms"
