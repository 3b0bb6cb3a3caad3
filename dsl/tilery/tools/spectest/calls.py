"""Calls an op so that its faults show: with awkward strides, and with outputs that start marked."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from tilery.frontend.signature import Parameter
from tilery.plan import targets
from tilery.plan.dry_run import plan_sample
from tilery.plan.plan import Plan
from tilery.plan.samples import Sample
from tilery.plan.variants import variants_of
from tilery.runtime.op import Op
from tilery.specfile.model import DEVICES, Spec
from tilery.tools.inputs import NO_INPUTS
from tilery.tools.reference import first_index
from tilery.tools.spectest.arrangements import CONTIGUOUS, arranged, filled
from tilery_compiler.backend import FIRST_STAGE
from tilery_compiler.backend.target import CHECKED, family_of
from tilery_compiler.diagnostics import KernelError
from tilery_compiler.ir.core import Function
from tilery_compiler.ir.numerics import bits_of
from tilery_compiler.ir.types import Array

Trial: TypeAlias = Mapping[str, Any]
Arrays: TypeAlias = Mapping[str, Array]

INTERPRETER = "interpreter"
#: The codes of the refusals that put a trial outside what the op is meant for.
NOT_ALLOWED = ("requirement", "bad-size", "spec-range", "limit", "out-of-resources", NO_INPUTS)
#: Past any of them, the interpreter would take seconds, and compiled bounds checks stand in for it.
MOST_ELEMENTS, MOST_PROGRAMS, _LONGEST_AXIS = 2**19, 256, 2**16
#: Outputs start as one of these bytes. They differ in every bit, so no result can be both.
_FILLERS = (0xA5, 0x5A)


class Caller:
    """For `names`, which are targets of one device. The interpreter runs that device's launch."""

    def __init__(self, spec: Spec, device: str, names: Sequence[str]) -> None:
        self.spec, self.device = _as_on(spec, device), device
        self.targets = [name for name in names if name != INTERPRETER]
        #: The targets that are quick enough for large calls.
        self.compiled = [name for name in self.targets if not family_of(name).is_emulated]
        self.has_schedules = bool(self.targets) and any(step.is_declared for step in spec.steps)
        self.arrays = {p.name: p for p in spec.signature.arrays}
        self._op, self._interpreted = Op(spec), Op(self.spec)
        self._typical = as_read(self.spec)
        self._variants = variants_of(spec)

    def sample(self, trial: Trial) -> Sample:
        given = {n: value for n, value in trial.items() if n not in self.arrays or value is None}
        return Sample(self.spec, self.device, given, {})

    def elements(self, sample: Sample) -> int:
        """Those of all the arrays."""
        present = (p for name, p in self.arrays.items() if sample.scope[name] or not p.optional)
        return sum(math.prod(sample.layout(p).shape) for p in present)

    def plan(self, sample: Sample) -> Plan:
        """For a typical device, so that every machine chooses the same trials."""
        return plan_sample(self._typical, sample, self._variants, INTERPRETER)[0]

    def kernels(self, sample: Sample) -> list[Function]:
        compilations = (launch.variant().compilation for launch in self.plan(sample).launches)
        artifacts = (compilation.artifact(FIRST_STAGE) for compilation in compilations)
        return [each for each in artifacts if isinstance(each, Function)]

    def programs(self, sample: Sample) -> int:
        return sum(math.prod(launch.grid) for launch in self.plan(sample).launches)

    def is_large(self, sample: Sample) -> bool:
        is_long = any(sample.scope[name] > _LONGEST_AXIS for name in self.spec.signature.sizes)
        is_full = self.elements(sample) > MOST_ELEMENTS
        return is_long or is_full or self.programs(sample) > MOST_PROGRAMS

    def targets_for(self, sample: Sample, *, everywhere: bool) -> list[str]:
        """Where to run a call. The first checks its accesses, unless it is large and on a GPU."""
        if self.compiled and self.is_large(sample):
            checks = CHECKED if self.device == "cpu" else ""
            return [name.removesuffix(CHECKED) + checks for name in self.compiled]
        return [INTERPRETER, *self.targets] if everywhere else [INTERPRETER]

    def blanks(self, trial: Trial, sample: Sample, filler: int = 0) -> Arrays:
        """The outputs that a trial does not leave out."""
        outputs = self.spec.signature.outputs.values()
        layouts = {p.name: sample.layout(p) for p in outputs if trial.get(p.name, CONTIGUOUS)}
        return {n: filled(each.shape, each.dtype.numpy, filler) for n, each in layouts.items()}

    def call(self, arrays: Arrays, sample: Sample, target: str) -> Arrays:
        """Gives those of `arrays` that the op writes."""
        with targets.target(target):
            (self._interpreted if target == INTERPRETER else self._op)(**arrays, **sample.values)
        return {name: array for name, array in arrays.items() if self.arrays[name].access != "in"}

    def results(self, trial: Trial, sample: Sample, inputs: Arrays, target: str) -> Arrays:
        """A call on copies of `inputs`. It runs again if an element still looks untouched."""
        untouched: dict[str, Array] = {}
        for filler in _FILLERS:
            blanks = self.blanks(trial, sample, filler)
            given = {**inputs, **blanks}
            arrays = {n: arranged(array, trial.get(n, CONTIGUOUS)) for n, array in given.items()}
            written = self.call(arrays, sample, target)
            for name, blank in blanks.items():
                same = bits_of(written[name]) == bits_of(blank)
                untouched[name] = same & untouched.get(name, same)
            if not any(elements.any() for elements in untouched.values()):
                return written
        name = next(name for name, elements in untouched.items() if elements.any())
        raise _unwritten(self.arrays[name], untouched[name])


def _as_on(spec: Spec, device: str) -> Spec:
    """The spec with the launches of `device` for every device."""
    if device == family_of(INTERPRETER).kind:
        return spec
    steps = (replace(s, launches=dict.fromkeys(DEVICES, s.launches[device])) for s in spec.steps)
    return replace(spec, steps=tuple(steps), tunings={})


def as_read(spec: Spec) -> Spec:
    """The spec with the choices for a typical device, which no heuristic or tuning will change."""
    steps = (
        replace(step, launches={n: replace(x, advised=None) for n, x in step.launches.items()})
        for step in spec.steps
    )
    return replace(spec, steps=tuple(steps), tunings={})


def _unwritten(parameter: Parameter, elements: Array) -> KernelError:
    first = list(first_index(elements))
    count = f"{np.count_nonzero(elements):,} of the {elements.size:,} elements"
    message = f"nothing wrote {count} of `{parameter.name}`; the first is {first}"
    hint = "see that the grid and the masks cover the array, or give it a fill such as `= 0`"
    return KernelError("unwritten-output", message, parameter.span, help=hint)
