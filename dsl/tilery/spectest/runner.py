"""Runs one trial: under the interpreter, which checks every access, and then on each target."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np

from tilery.frontend.signature import Parameter
from tilery.runtime import targets
from tilery.runtime.dry_run import plan_sample
from tilery.runtime.op import Op
from tilery.runtime.plan import Plan
from tilery.runtime.reference import Reference, compare
from tilery.runtime.samples import Sample
from tilery.runtime.variants import Variants
from tilery.specfile.model import DEVICES, Spec, is_array
from tilery.spectest.arrangements import BROADCAST, CONTIGUOUS, arranged, filled, repeated
from tilery_compiler.checking import CHECKED
from tilery_compiler.diagnostics import Diagnostic, KernelError, SpecError, TileryError
from tilery_compiler.ir.types import Array

Trial: TypeAlias = Mapping[str, Any]
Arrays: TypeAlias = Mapping[str, Array]

INTERPRETER = "interpreter"
#: The codes of the refusals that put a trial outside what the op is meant for.
NOT_ALLOWED = ("requirement", "bad-size", "spec-range", "limit", "out-of-resources")
#: Past either, the interpreter would take seconds, and compiled bounds checks stand in for it.
MOST_ELEMENTS, MOST_PROGRAMS = 2**19, 256
#: Outputs start as one of these bytes. They differ in every bit, so no result can be both.
_FILLERS = (0xA5, 0x5A)
#: With fewer elements, an output's own size says too little about the rounding to expect.
_TELLING_COUNT, _MOST_DRAWS = 256, 32


@dataclass(frozen=True)
class Failure:
    trial: Trial
    target: str
    diagnostic: Diagnostic


class Runner:
    """For `names`, which are targets of one device. The interpreter runs that device's launch."""

    def __init__(self, spec: Spec, device: str, names: Sequence[str], seed: int) -> None:
        self.spec, self.device, self._seed = _as_on(spec, device), device, seed
        self._targets = [name for name in names if name != INTERPRETER]
        self.arrays = {p.name: p for p in spec.signature.parameters if is_array(p)}
        self._reference = Reference(spec) if spec.test.reference else None
        self._op, self._interpreted = Op(spec), Op(self.spec)
        self._variants = {step.kernel: Variants(step.kernel) for step in spec.steps}

    def sample(self, trial: Trial) -> Sample:
        given = {n: value for n, value in trial.items() if n not in self.arrays or value is None}
        return Sample(self.spec, self.device, given, {})

    def elements(self, sample: Sample) -> int:
        """Those of the largest array."""
        present = (p for name, p in self.arrays.items() if sample.scope[name] or not p.optional)
        return max((math.prod(sample.layout(p).shape) for p in present), default=0)

    def plan(self, sample: Sample) -> Plan:
        return plan_sample(self.spec, sample, self._variants, INTERPRETER)[0]

    def programs(self, sample: Sample) -> int:
        return sum(math.prod(launch.grid) for launch in self.plan(sample).launches)

    def run(self, trial: Trial) -> Failure | None:
        """Raises an error that is `NOT_ALLOWED`, and gives any other as a failure."""
        target = INTERPRETER
        try:
            sample = self.sample(trial)
            trial = {**trial, **sample.values}
            names = [INTERPRETER, *self._targets]
            is_large = self.elements(sample) > MOST_ELEMENTS
            if self._targets and (is_large or self.programs(sample) > MOST_PROGRAMS):
                names = [name.removesuffix(CHECKED) + CHECKED for name in self._targets]
            oracles = {}
            if self._reference:
                oracles["the reference"] = cache(partial(self._expected, trial, sample))
            for target in names:
                results = cache(partial(self._results, trial, sample, target))
                for source, expected in oracles.items():
                    self._compare(sample, results(0), source, expected)
                if target == INTERPRETER:
                    oracles["the interpreter"] = results
                results(0)
        except TileryError as error:
            if error.diagnostic.code in NOT_ALLOWED:
                raise
            return Failure(trial, target.removesuffix(CHECKED), error.diagnostic)
        return None

    def _inputs(self, trial: Trial, sample: Sample, draw: int) -> Arrays:
        drawn = sample.make_arrays(np.random.default_rng([self._seed, draw]))
        return {
            name: repeated(self.arrays[name], array) if trial.get(name) == BROADCAST else array
            for name, array in drawn.items()
        }

    def _outputs(self, trial: Trial, sample: Sample, filler: int) -> Arrays:
        outputs = (p for p in self.arrays.values() if p.access == "out")
        layouts = {p.name: sample.layout(p) for p in outputs if trial.get(p.name, CONTIGUOUS)}
        return {n: filled(each.shape, each.dtype.numpy, filler) for n, each in layouts.items()}

    def _results(self, trial: Trial, sample: Sample, target: str, draw: int) -> Arrays:
        """The arrays that the op wrote. It runs again if an element still looks untouched."""
        inputs, untouched = self._inputs(trial, sample, draw), dict[str, Array]()
        for filler in _FILLERS:
            blanks = self._outputs(trial, sample, filler)
            given = {**inputs, **blanks}
            arrays = {n: arranged(array, trial.get(n, CONTIGUOUS)) for n, array in given.items()}
            with targets.target(target):
                (self._interpreted if target == INTERPRETER else self._op)(
                    **arrays, **sample.values
                )
            for name, blank in blanks.items():
                same = _bits(arrays[name]) == _bits(blank)
                untouched[name] = same & untouched.get(name, same)
            if not any(elements.any() for elements in untouched.values()):
                return {n: array for n, array in arrays.items() if self.arrays[n].access != "in"}
        name = next(name for name, elements in untouched.items() if elements.any())
        raise _unwritten(self.arrays[name], untouched[name])

    def _expected(self, trial: Trial, sample: Sample, draw: int) -> Arrays:
        assert self._reference
        blanks = {
            n: a for n, a in self._outputs(trial, sample, 0).items() if self.arrays[n].optional
        }
        arrays = {**self._inputs(trial, sample, draw), **blanks}
        try:
            with warnings.catch_warnings(action="ignore"):
                return self._reference.prepare(arrays, sample.scope)()
        except SpecError as error:
            # Many a NumPy formula has no answer for an empty array, such as one with `max`.
            if error.__cause__ and any(array.size == 0 for array in arrays.values()):
                return {}
            raise

    def _compare(
        self, sample: Sample, results: Arrays, source: str, expected: Callable[[int], Arrays]
    ) -> None:
        for name, wanted in expected(0).items():
            judge = partial(compare, self.spec, sample.scope, results[name], wanted)
            fault = judge().fault
            if fault and 0 < wanted.size < _TELLING_COUNT:
                draws = range(min(-(-_TELLING_COUNT // wanted.size), _MOST_DRAWS))
                fault = judge(like=np.stack([expected(draw)[name] for draw in draws])).fault
            if fault:
                message = f"`{name}` disagrees with {source}: {fault}"
                raise KernelError("wrong-result", message, self.arrays[name].span)


def _as_on(spec: Spec, device: str) -> Spec:
    """The spec with the launches of `device` for every device."""
    if device == targets.device_of(INTERPRETER):
        return spec
    steps = (replace(s, launches=dict.fromkeys(DEVICES, s.launches[device])) for s in spec.steps)
    return replace(spec, steps=tuple(steps), tunings={})


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def _unwritten(parameter: Parameter, elements: Array) -> KernelError:
    first = list(map(int, np.unravel_index(elements.argmax(), elements.shape)))
    count = f"{np.count_nonzero(elements):,} of the {elements.size:,} elements"
    message = f"nothing wrote {count} of `{parameter.name}`; the first is {first}"
    hint = "see that the grid and the masks cover the array, or give it a fill such as `= 0`"
    return KernelError("unwritten-output", message, parameter.span, help=hint)
