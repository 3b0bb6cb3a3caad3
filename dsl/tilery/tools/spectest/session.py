"""Tests one spec: runs trials until one fails, or there have been enough."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice, tee

from tilery.specfile.model import Spec
from tilery.tools.inputs import with_sizes_of_files
from tilery.tools.spectest.calls import NOT_ALLOWED, Trial
from tilery.tools.spectest.runner import Failure, Runner
from tilery.tools.spectest.shrinking import shrink
from tilery.tools.spectest.trials import TrialSeries
from tilery_compiler.backend.target import family_of
from tilery_compiler.diagnostics import SpecError, TileryError

#: The fewest are beside the spec's own cases, and one that takes each size far.
_FEWEST_TRIALS, _MOST_TRIALS = 6, 60
#: A usual run has about so many ops of IR in all its trials, which takes several seconds.
_USUAL_OPS = 9_000
#: Checking a gradient makes a trial this many times as long.
_GRADIENT_COST = 4
#: With a declared kernel, most trials compile a schedule of their own.
_MOST_SCHEDULED = 20


@dataclass(frozen=True)
class Budget:
    """For each device. No clock decides which trials there are, or where they run.

    Compiling a trial takes far longer than interpreting it, and the interpreter finds most faults.
    So unless `trials` is given, all but the first third are the interpreter's alone. That does not
    hold for a declared kernel, whose schedule the interpreter never sees.
    """

    #: None for as many as suit the size of the kernels.
    trials: int | None = None
    #: The seconds after which the run is left incomplete. The first trial runs whatever the time.
    seconds: float | None = None
    #: The seconds after which one trial has failed; 0 for never.
    timeout: float = 0
    #: Whether a failure is made smaller, which may take longer than finding it.
    shrinks: bool = True


@dataclass
class Outcome:
    passed: int = 0
    #: How many of those ran on the targets too, and how many had a gradient checked.
    everywhere: int = 0
    gradients: int = 0
    #: Why some trial had no derived gradient.
    underived: str | None = None
    failure: Failure | None = None
    is_complete: bool = True


def try_spec(
    spec: Spec,
    targets: Sequence[str],
    pins: Trial,
    budget: Budget,
    seed: int = 0,
    on_trial: Callable[[Trial], None] = lambda _: None,
) -> Outcome:
    outcome, pins = Outcome(), with_sizes_of_files(spec, pins)
    for device in dict.fromkeys(family_of(name).kind for name in targets):
        start, before = time.monotonic(), outcome.passed
        names = [name for name in targets if family_of(name).kind == device]
        runner = Runner(spec, device, names, seed, budget.timeout)
        trials, refusal = TrialSeries(runner, pins, seed), None
        series, ahead = tee(trials)
        usual = _usual_count(runner, next(ahead, None))
        for number, trial in enumerate(islice(series, budget.trials or usual)):
            if number and budget.seconds is not None and time.monotonic() - start > budget.seconds:
                outcome.is_complete = False
                return outcome
            on_trial(trial)
            is_early = outcome.passed - before < (budget.trials or usual / 3)
            everywhere = is_early or runner.has_schedules or trial in trials.cases
            try:
                failure = runner.run(trial, everywhere=everywhere)
            except TileryError as error:
                # The spec's author meant its own cases to be allowed.
                if trial in trials.cases or error.diagnostic.code not in NOT_ALLOWED:
                    raise
                refusal = error
                continue
            if failure:
                outcome.failure = shrink(failure, runner, trials, pins, 2 * usual * budget.shrinks)
                return outcome
            outcome.passed += 1
            outcome.everywhere += everywhere
        outcome.gradients += runner.gradients
        outcome.underived = runner.refusal.message if runner.refusal else outcome.underived
        if outcome.passed == before:
            raise refusal or _nothing_allowed(spec)
    return outcome


def _usual_count(runner: Runner, first: Trial | None) -> int:
    """Fewer trials for larger kernels, so that all specs take about as long."""
    try:
        kernels = [] if first is None else runner.kernels(runner.sample(first))
    except TileryError:
        kernels = []  # Running it reports that.
    ops = sum(1 for kernel in kernels for _ in kernel.body.walk())
    cost = ops * (_GRADIENT_COST if runner.spec.backward or runner.spec.declared else 1)
    fewest = _FEWEST_TRIALS + len(runner.spec.test.cases) + len(runner.spec.signature.sizes)
    most = _MOST_SCHEDULED if runner.has_schedules else _MOST_TRIALS
    return max(min(_USUAL_OPS // max(cost, 1), most), fewest)


def _nothing_allowed(spec: Spec) -> SpecError:
    span = spec.require[0].span if spec.require else None
    message = f"no call of `{spec.name}` was found that its shapes and `require` allow"
    return SpecError("no-trial", message, span, help="give one under `test.cases`")
