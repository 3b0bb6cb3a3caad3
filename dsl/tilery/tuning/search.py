"""The search of one step's `tune.space`, for one call."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilery.frontend.expressions import Expression
from tilery.language import limits
from tilery.plan import targets
from tilery.plan.samples import Sample
from tilery.plan.scope import Scope
from tilery.plan.tuned import fitted, key_of
from tilery.runtime.tuner import Trial, Tuner
from tilery.specfile.model import Formulas, Spec, Winner
from tilery.tools.inputs import made_inputs
from tilery.tools.reference import Reference, compare
from tilery.tools.spectest.arrangements import filled
from tilery.tuning.calls import Prepare, best_time, op_call
from tilery_compiler.backend.target import family_of
from tilery_compiler.diagnostics import CallError, KernelError, SpecError, TileryError
from tilery_compiler.ir.types import Array

_SECONDS_EACH = 0.1


def described(trial: Trial[Formulas]) -> str:
    settings = " ".join(f"{name}={value}" for name, value in trial.candidate.items())
    return settings or "the spec's own settings"


@dataclass
class Search:
    """A candidate is a value for each name of the space. The first, the spec's own, is empty."""

    spec: Spec
    step: int
    target: str
    #: NumPy arrays and values, and the test case that supplies the rest.
    given: Mapping[str, Any]
    case: Formulas
    tuner: Tuner[Formulas] = field(default_factory=Tuner)

    def __post_init__(self) -> None:
        self.spec = fitted(self.spec, self.target)
        self._device = family_of(self.target).kind
        tune = self.spec.steps[self.step].launches[self._device].tune
        assert tune
        self._tune = tune
        count = math.prod(map(len, tune.space.values()))
        if count > limits.TUNING_CANDIDATES:
            what, (first, *_) = "the number of candidates in `tune.space`", tune.space.values()
            raise limits.exceeded(what, limits.TUNING_CANDIDATES, first[0].span, error=SpecError)
        rng = np.random.default_rng(0)
        choices = list(itertools.product(*tune.space.values()))
        candidates = [
            dict(zip(tune.space, choices[i], strict=True)) for i in rng.permutation(count)
        ]
        # The first candidate gives the constants for which the spec has no value.
        launch = self.spec.steps[self.step].launches[self._device]
        absent = {n: value for n, value in candidates[0].items() if n not in launch.constants}
        case = {name: value for name, value in self.case.items() if name not in tune.space}
        self.sample = Sample(self._with(absent), self._device, self.given, case)
        self._untried = [each for each in candidates if each and self._is_worth_trying(each)]
        self.count = len(self._untried) + 1
        self._arrays = made_inputs(self.spec, self.sample, rng) | self.sample.optional_outputs()
        self._expected: Mapping[str, Array] | None = None
        self._accepted: Mapping[str, Array] = {}
        self._calls: dict[tuple[Expression, ...], Prepare] = {}

    def _with(self, settings: Formulas) -> Spec:
        return self.spec.with_settings(self.step, self._device, settings)

    def _scope(self, settings: Formulas) -> Scope:
        """The step's names, as far as the op and the constants up to this step give them."""
        scope = self.sample.scope
        for number, step in enumerate(self.spec.steps[: self.step + 1]):
            launch, earlier, scope = step.launches[self._device], scope, Scope()
            formulas = {**launch.constants, **launch.options}
            formulas |= settings if number == self.step else {}
            scope.define_all({n: f for n, f in formulas.items() if n not in self.sample.values})
            scope.inherit(earlier)
        return scope

    def _is_worth_trying(self, settings: Formulas) -> bool:
        scope = self._scope(settings)
        for condition in (*self.spec.require, *self._tune.conditions):
            # A condition that cannot be evaluated yet is checked by the call.
            with suppress(CallError):
                if not condition.evaluate(scope):
                    return False
        return True

    def values_of(self, trial: Trial[Formulas]) -> dict[str, object]:
        """What the names of the space come to, where that can be told."""
        scope, values = self._scope(trial.candidate), {}
        for name in (name for name in self._tune.space if name in scope):
            with suppress(CallError):
                values[name] = scope[name]
        return values

    def entry(self, settings: Formulas) -> Winner:
        scope = self.sample.scope
        return Winner(
            self.step,
            {name: str(scope[name]) for name in self.spec.signature.type_variables},
            key_of(self._tune, scope),
            {name: value.text for name, value in settings.items()},
            {name: scope[name] for name in self.spec.signature.sizes},
        )

    def run(self, seconds: float, on_trial: Callable[[], None]) -> Trial[Formulas]:
        """The winner. The spec's own settings and one candidate are tried, whatever the time."""
        if self.spec.test.reference:
            self._expected = Reference(self.spec).prepare(self._arrays, self.sample.scope)()
        with targets.target(self.target):
            try:
                self.tuner.search(self._candidates(on_trial), self._measure, seconds)
            except TileryError:
                raise self._failure() from None
            return self.tuner.confirmed(
                lambda settings: best_time(self._calls[tuple(settings.values())], _SECONDS_EACH / 2)
            )

    def _candidates(self, on_trial: Callable[[], None]) -> Iterator[Formulas]:
        for number in range(self.count):
            yield self._next() if number else {}
            on_trial()

    def _next(self) -> Formulas:
        """The candidate closest to the best so far: time may not last for all of them."""
        best = self.values_of((self.tuner.ranking or self.tuner.trials)[0])
        scope = self._scope({})
        apart = {
            value: _distance(value, best.get(name), scope)
            for name, values in self._tune.space.items()
            for value in values
        }
        distances = [sum(apart[value] for value in each.values()) for each in self._untried]
        return self._untried.pop(distances.index(min(distances)))

    def _measure(self, settings: Formulas) -> float:
        call = op_call(self._with(settings), self._arrays, self.sample.values)
        # A new array may hold an earlier candidate's results where this one writes nothing.
        poisoned = {name: filled(x.shape, x.dtype, 0xFF) for name, x in call()().items()}
        self._check(call(poisoned)())
        self._calls[tuple(settings.values())] = call
        return best_time(call, _SECONDS_EACH)

    def _check(self, outputs: Mapping[str, Array]) -> None:
        self._expected = self._expected or outputs
        for name, array in outputs.items():
            # Many candidates agree exactly, which is far quicker to see.
            if name in self._accepted and np.array_equal(array, self._accepted[name]):
                continue
            if fault := compare(self.spec, self.sample.scope, array, self._expected[name]).fault:
                raise KernelError("wrong-result", f"`{name}` is wrong: {fault}")
        self._accepted = outputs

    def _failure(self) -> CallError:
        trials = self.tuner.trials
        hints = [f"{described(t)}: {t.refusal.diagnostic.message}" for t in trials[:3] if t.refusal]
        message = f"none of the {len(trials)} settings tried gives the right results"
        return CallError("tuning-failed", message, help="\nhelp: ".join(hints))


def _distance(formula: Expression, other: object, scope: Scope) -> float:
    """In doublings, between sizes; any other two values are equal or one apart."""
    try:
        value = formula.evaluate(scope)
    except CallError:
        return 1
    if type(value) is int and type(other) is int and min(value, other) > 0:
        return abs(math.log2(value / other))
    return float(value != other)
