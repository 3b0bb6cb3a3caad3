"""Makes a trial that failed as plain and as small as it can be while it fails in the same way."""

from __future__ import annotations

from collections.abc import Iterator

from tilery.tools.spectest.calls import INTERPRETER, Trial
from tilery.tools.spectest.runner import TIMEOUT, Failure, Runner
from tilery.tools.spectest.trials import TrialSeries
from tilery_compiler.diagnostics import TileryError


def shrink(
    failure: Failure, runner: Runner, trials: TrialSeries, pins: Trial, steps: int
) -> Failure:
    if failure.diagnostic.code == TIMEOUT:
        return failure  # Each step would take as long again.
    tried: list[Trial] = []
    while True:
        for trial in _simpler(failure.trial, runner, trials, pins):
            if len(tried) >= steps:
                return failure
            if trial not in tried:
                tried.append(trial)
                if found := _failing_alike(trial, runner, failure):
                    failure = found
                    break
        else:
            return failure


def _failing_alike(trial: Trial, runner: Runner, failure: Failure) -> Failure | None:
    try:
        found = runner.run(trial, everywhere=failure.target != INTERPRETER)
    except TileryError:
        return None
    same = found and found.target == failure.target
    return found if found and same and found.diagnostic.code == failure.diagnostic.code else None


def _simpler(trial: Trial, runner: Runner, trials: TrialSeries, pins: Trial) -> Iterator[Trial]:
    """Sizes come first, largest first, since they make every later step quicker."""
    sizes = [name for name in trials.sizes if name in trial]
    edges = [edge + step for edge in trials.edges for step in (0, 1)]
    for name in sorted(sizes, key=lambda name: -trial[name]):
        size = trial[name]
        nearer = (size - (size >> halvings) for halvings in range(1, size.bit_length()))
        for smaller in sorted({1, 2, 3, *edges, *nearer}):
            if smaller < size:
                yield {**trial, name: smaller}
    types, declared = runner.spec.types, runner.spec.signature.by_name
    for name in (name for name in trial if name not in pins and name not in sizes):
        if name in types:
            if trial[name] is not types[name][0]:
                yield {**trial, name: types[name][0]}
        elif name in runner.arrays or name not in declared or declared[name].default:
            yield {other: value for other, value in trial.items() if other != name}
