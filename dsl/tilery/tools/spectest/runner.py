"""Runs one trial: under the interpreter, which checks every access, and then on each target."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from tilery.plan.derivatives import Derivative, derivative_of
from tilery.plan.samples import Sample
from tilery.specfile.model import Spec
from tilery.tools.inputs import Inputs
from tilery.tools.reference import Reference, compare
from tilery.tools.spectest.alarm import Overdue, alarm_after
from tilery.tools.spectest.arrangements import BROADCAST, repeated
from tilery.tools.spectest.calls import (
    INTERPRETER,
    MOST_ELEMENTS,
    NOT_ALLOWED,
    Arrays,
    Caller,
    Trial,
)
from tilery.tools.spectest.gradients import GradientCheck
from tilery.tools.spectest.stress import Stress
from tilery.tools.spectest.tilings import Tilings
from tilery.tools.spectest.values import DRAWN, Change
from tilery_compiler.backend.target import CHECKED
from tilery_compiler.diagnostics import CallError, Diagnostic, KernelError, SpecError, TileryError

#: With fewer elements, an output's own size says too little about the rounding to expect.
_TELLING_COUNT, _MOST_DRAWS = 256, 32
_CANNOT_RUN_HERE = ("wrong-machine", "no-driver")
TIMEOUT = "timeout"


@dataclass(frozen=True)
class Failure:
    trial: Trial
    target: str
    diagnostic: Diagnostic


class Runner(Caller):
    """Makes up a trial's inputs, and judges its results."""

    def __init__(
        self, spec: Spec, device: str, names: Sequence[str], seed: int, timeout: float = 0
    ) -> None:
        super().__init__(spec, device, names)
        self._seed, self._timeout = seed, timeout
        self._reference = Reference(spec) if spec.test.reference else None
        self._structure = Inputs(spec)
        asked = [*self._structure.asks, *(self._reference.asks if self._reference else ())]
        self._tilings = Tilings(self, asked, seed)
        self._backward = Caller(spec.backward, device, names) if spec.backward else None
        #: How many trials have had a gradient checked.
        self.gradients = 0
        self._derived: dict[Derivative, Caller] = {}
        #: Why no gradient could be derived. That is no fault, as an op need not be trained.
        self.refusal: Diagnostic | None = None

    def run(self, trial: Trial, *, everywhere: bool) -> Failure | None:
        """Gives what is wrong with the op. Raises what is wrong with the trial or the target."""
        target = INTERPRETER
        try:
            with alarm_after(self._timeout):
                sample = self.sample(trial)
                trial = {**trial, **sample.values}
                for name in self._checks(trial, sample, everywhere):
                    target = name.removesuffix(CHECKED)
        except Overdue:
            message = f"the trial did not end within {self._timeout:g} s"
            hint = "look for an endless loop, or allow more time with `--timeout`"
            span = self.spec.steps[0].kernel.span if len(self.spec.steps) == 1 else None
            return Failure(trial, target, Diagnostic(TIMEOUT, message, span, help=hint))
        except TileryError as error:
            if error.diagnostic.code in (*NOT_ALLOWED, *_CANNOT_RUN_HERE):
                raise
            return Failure(trial, target, error.diagnostic)
        return None

    def _checks(self, trial: Trial, sample: Sample, everywhere: bool) -> Iterator[str]:
        """Yields each target before it runs anything there, and raises at the first fault."""
        oracles = {}
        if self._reference:
            oracles["the reference"] = cache(partial(self._expected, trial, sample))
        given: list[Arrays] = []
        targets = self.targets_for(sample, everywhere=everywhere)
        for target in targets:
            yield target
            results = cache(partial(self._results, trial, sample, target))
            given.append(outputs := results(0))
            for source, expected in oracles.items():
                self._compare(sample, outputs, source, expected)
            if target == INTERPRETER:
                oracles["the interpreter"] = results
        # As for a reference, what an empty array gives is a matter of convention.
        is_empty = any(sample.layout(p).is_empty for p in sample.random)
        if not is_empty and self.elements(sample) <= MOST_ELEMENTS:
            reference = partial(self._referred, trial, sample) if self._reference else None
            changed = partial(self._inputs, trial, sample, 0)
            stress = Stress(self, trial, sample, changed, given[0], reference)
            yield from stress.run(targets, self._tilings)
        if found := self._gradient(sample):
            inputs, rng = self._inputs(trial, sample, 0), np.random.default_rng(self._seed)
            check = GradientCheck(found[0], self, found[1], trial, sample, inputs, given[-1], rng)
            yield from check.run(everywhere=everywhere)
            self.gradients += check.probes > 0

    def _gradient(self, sample: Sample) -> tuple[Spec, Caller] | None:
        """The spec with its `backward`, and the caller of that. None if the call has none."""
        spec = self.spec
        if self._backward or not spec.is_derivable:
            return (spec, self._backward) if self._backward and sample.has_gradient else None
        floats = [p for p in self.arrays.values() if sample.layout(p).dtype.is_float]
        wanted = [p.name for p in floats if p.access == "in" and sample.scope[p.name]]
        if not wanted or spec.why_no_gradient(wanted[0]) or all(p.access == "in" for p in floats):
            return None
        try:
            derivative = derivative_of(spec, sample.scope, wanted)
        except CallError as error:
            self.refusal = error.diagnostic
            return None
        if derivative not in self._derived:
            self._derived[derivative] = Caller(derivative.spec, self.device, self.targets)
        return derivative.attached(spec), self._derived[derivative]

    def _inputs(self, trial: Trial, sample: Sample, draw: int, change: Change = DRAWN) -> Arrays:
        rng, arrays = np.random.default_rng([self._seed, draw, 1]), {}
        for name, array in sample.make_arrays(rng).items():
            array = change.of(sample, name, array)
            is_repeated = trial.get(name) == BROADCAST
            arrays[name] = repeated(self.arrays[name], array) if is_repeated else array
        return arrays | self._structure.structured(sample, arrays, rng)

    def _results(self, trial: Trial, sample: Sample, target: str, draw: int) -> Arrays:
        return self.results(trial, sample, self._inputs(trial, sample, draw), target)

    def _expected(self, trial: Trial, sample: Sample, draw: int) -> Arrays:
        return self._referred(trial, sample, self._inputs(trial, sample, draw))

    def _referred(self, trial: Trial, sample: Sample, inputs: Arrays) -> Arrays:
        assert self._reference
        blanks = {n: a for n, a in self.blanks(trial, sample).items() if self.arrays[n].optional}
        arrays = {**inputs, **blanks}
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
