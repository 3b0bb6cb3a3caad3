"""Tests one spec: runs trials until one fails, or there have been enough."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

from tilery.runtime.targets import device_of
from tilery.specfile.model import Spec
from tilery.spectest.calls import NOT_ALLOWED, Trial
from tilery.spectest.runner import Failure, Runner
from tilery.spectest.shrinking import shrink
from tilery.spectest.trials import Trials
from tilery_compiler.diagnostics import SpecError, TileryError

_SECONDS_TO_SHRINK = 10


@dataclass(frozen=True)
class Budget:
    """For each device. The first trial runs whatever the time.

    Compiling a trial takes far longer than interpreting it, and the interpreter finds most faults.
    So the second half of the time is the interpreter's alone.
    """

    trials: int
    seconds: float
    #: The seconds after which one trial has failed; 0 for never.
    timeout: float = 0


@dataclass
class Outcome:
    passed: int = 0
    #: How many of those ran on the targets too, and how many had a gradient checked.
    everywhere: int = 0
    gradients: int = 0
    failure: Failure | None = None


def try_spec(
    spec: Spec,
    targets: Sequence[str],
    pins: Trial,
    budget: Budget,
    seed: int = 0,
    on_trial: Callable[[Trial], None] = lambda _: None,
) -> Outcome:
    outcome = Outcome()
    for device in dict.fromkeys(map(device_of, targets)):
        deadline, before = time.monotonic() + budget.seconds, outcome.passed
        names = [name for name in targets if device_of(name) == device]
        runner = Runner(spec, device, names, seed, budget.timeout)
        trials, refusal = Trials(runner, pins, seed), None
        for trial in islice(trials, budget.trials):
            on_trial(trial)
            is_early = time.monotonic() < deadline - budget.seconds / 2
            everywhere = is_early or outcome.passed == before or trial in trials.cases
            try:
                failure = runner.run(trial, everywhere=everywhere)
            except TileryError as error:
                # The spec's author meant its own cases to be allowed.
                if trial in trials.cases or error.diagnostic.code not in NOT_ALLOWED:
                    raise
                refusal = error
                continue
            if failure:
                outcome.failure = shrink(failure, runner, trials, pins, _SECONDS_TO_SHRINK)
                return outcome
            outcome.passed += 1
            outcome.everywhere += everywhere
            if time.monotonic() > deadline:
                break
        outcome.gradients += runner.gradients
        if outcome.passed == before:
            raise refusal or _nothing_allowed(spec)
    return outcome


def _nothing_allowed(spec: Spec) -> SpecError:
    span = spec.require[0].span if spec.require else None
    message = f"no call of `{spec.name}` was found that its shapes and `require` allow"
    return SpecError("no-trial", message, span, help="give one under `test.cases`")
