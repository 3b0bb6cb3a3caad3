"""Runs a call's kernels once with counters, and then again and again under a profiler."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tilery.arrays.kinds import NUMPY
from tilery.launch.dispatch import Dispatcher
from tilery.launch.executor import StandIn, execute
from tilery.plan.plan import Plan, PlannedLaunch
from tilery.plan.variants import Variant
from tilery.runtime.timing import repeated, wall_seconds
from tilery.specfile.model import Spec
from tilery_compiler.backend.profiles import Peaks, Probe, Profiler, Reading
from tilery_compiler.backend.target import target_named
from tilery_compiler.counting import CountedKernel, Work
from tilery_compiler.diagnostics import CallError, Span
from tilery_compiler.driver import Compilation
from tilery_compiler.ir.core import Function
from tilery_compiler.ir.types import F32, F64, Array, DType

_DEVICE_ALIGNMENT = 256


@dataclass
class KernelRun:
    """One launch of the call."""

    name: str
    #: Of the kernel that the user wrote.
    span: Span
    optimized: Function
    programs: int
    #: If that kernel is declared, the lines of its schedule, each with the place that it is from.
    schedule: list[tuple[str, Span]]
    reading: Reading
    #: Its best time, and what it did. Neither is known on a simulator.
    seconds: float = 0.0
    work: Work = field(default_factory=Work)


class Measurement(NamedTuple):
    name: str
    target: str
    threads: int
    #: The call's arrays and values.
    arguments: dict[str, str]
    kernels: list[KernelRun]
    #: The arrays that are copied before a kernel can use them.
    copied: list[str]
    #: For the arithmetic of `dtype`.
    peaks: Peaks | None
    dtype: DType
    #: Why no line has a share, if none can have.
    obstacle: str | None


def measure(
    spec: Spec,
    arrays: Mapping[str, Array],
    values: Mapping[str, Any],
    profiler: Profiler,
    seconds: float,
) -> Measurement:
    call = _Call(spec, arrays, values, profiler.target)
    probes: dict[int, Probe] = {}
    variants: dict[int, Variant] = {}
    works: dict[int, Work] = defaultdict(Work)
    times: dict[int, float] = defaultdict(lambda: math.inf)
    is_timed = not target_named(profiler.target).is_emulated

    def prepare(launch: PlannedLaunch, variant: Variant, arguments: list[Any]) -> None:
        compilation, variants[id(launch)] = variant.compilation, variant
        probes[id(launch)] = profiler.probe(compilation.artifact, compilation.options)
        if is_timed:
            counted = CountedKernel(compilation.function("optimized"))
            code = Compilation(
                profiler.target, {"optimized": counted.function}, compilation.options
            )
            works[id(launch)] = counted.launch(code.executable, launch.grid, arguments)
        else:
            probes[id(launch)].launch(launch.grid, arguments)

    def timed(launch: PlannedLaunch, _: Variant, arguments: list[Any]) -> None:
        taken = wall_seconds(lambda: probes[id(launch)].launch(launch.grid, arguments))
        times[id(launch)] = min(times[id(launch)], taken)

    if not (launches := [launch for launch in call.plan.launches if 0 not in launch.grid]):
        raise CallError("nothing-to-profile", "with these sizes, no kernel is launched")
    call.run(prepare)
    if is_timed:
        with profiler.watching():
            repeated(lambda: wall_seconds(lambda: call.run(timed)), seconds)
    kernels = [
        KernelRun(
            *(launch.variants.kernel.name, launch.variants.origin.span),
            *(variants[id(launch)].compilation.function("optimized"), math.prod(launch.grid)),
            *(_schedule(call.plan, launch), probes[id(launch)].reading()),
            *(times.get(id(launch), 0.0), works[id(launch)]),
        )
        for launch in launches
    ]
    doubles = sum(work.double_operations for work in works.values())
    dtype = F64 if 2 * doubles > sum(work.operations.total() for work in works.values()) else F32
    read, written = map(sum, zip(*(work.traffic for work in works.values()), strict=True))
    peaks = profiler.peaks(dtype, read, written)
    described = {name: str(NUMPY.layout(name, array)) for name, array in arrays.items()}
    described |= {name: str(x) for name, x in values.items() if name not in spec.signature.sizes}
    return Measurement(
        *(spec.name, profiler.target, profiler.threads, described, kernels),
        *(call.copied, peaks, dtype, profiler.obstacle),
    )


class _Call:
    """One call that can be made many times, each from the same inputs."""

    def __init__(
        self, spec: Spec, arrays: Mapping[str, Array], values: Mapping[str, Any], target: str
    ) -> None:
        self._dispatcher, self._target = Dispatcher(spec), target
        changed = (p.name for p in spec.signature.parameters if p.access != "in")
        self._originals = {name: arrays[name] for name in changed if name in arrays}
        self._given = {**arrays, **{n: a.copy() for n, a in self._originals.items()}, **values}
        # New outputs for each call would charge the system's page faults to the stores.
        first = self._dispatcher.prepare((), self._given, target)
        for name, layout, is_result in first.plan.allocations:
            if is_result:
                self._given[name] = NUMPY.empty(layout, None)[1]
        if target_named(target).is_emulated:
            arrays = {name: x for name, x in self._given.items() if isinstance(x, np.ndarray)}
            self._given |= {name: _as_on_device(array) for name, array in arrays.items()}
        call = self._dispatcher.prepare((), self._given, target)
        self.plan = call.plan
        self.copied = [call.names[c.source] for c in self.plan.copies if c.source < len(call.names)]

    def run(self, stand_in: StandIn) -> None:
        def unless_empty(launch: PlannedLaunch, variant: Variant, arguments: list[Any]) -> None:
            if 0 not in launch.grid:
                stand_in(launch, variant, arguments)

        for name, original in self._originals.items():
            self._given[name][...] = original
        call = self._dispatcher.prepare((), self._given, self._target)
        execute(self.plan, call.frame, None, unless_empty)


def _as_on_device(array: Array) -> Array:
    """A copy, aligned as a GPU's allocations are: the counts of sectors depend on that."""
    room = np.empty(array.nbytes + _DEVICE_ALIGNMENT, np.uint8)
    flat = room[-room.ctypes.data % _DEVICE_ALIGNMENT :][: array.nbytes].view(array.dtype)
    copy = flat.reshape(array.shape, order="F" if np.isfortran(array) else "C")
    copy[...] = array
    return copy


def _schedule(plan: Plan, launch: PlannedLaunch) -> list[tuple[str, Span]]:
    for scheduled in (x for x in plan.scheduled if x.step.kernel is launch.variants.origin):
        for each in scheduled.schedule.launches:
            if each.kernel == launch.variants.kernel.name:
                return list(zip(each.source.splitlines(), each.spans, strict=True))
    return []
