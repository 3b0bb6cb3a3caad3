"""The tuner: tries candidates, sets aside those that are refused, and ranks the rest by time.

For `autotune` a candidate is a `Config`, and for `tilery tune` the settings of one step of a spec.
"""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Generic, TypeVar

from tilery_compiler.diagnostics import TileryError

Candidate = TypeVar("Candidate")
Result = TypeVar("Result")

_FINALISTS, _FINAL_ROUNDS = 3, 3
#: Less than this is taken for noise.
_LEAST_GAIN = 1.02


@dataclass(eq=False)
class Trial(Generic[Candidate]):
    candidate: Candidate
    seconds: float = math.inf
    refusal: TileryError | None = None


@dataclass
class Tuner(Generic[Candidate]):
    #: The codes of the errors that rule out one candidate, and not the search. None stands for all.
    unfit: Container[str] | None = None
    trials: list[Trial[Candidate]] = field(default_factory=list)

    def each_that_fits(
        self, candidates: Iterable[Candidate], attempt: Callable[[Candidate], Result]
    ) -> Iterator[tuple[Trial[Candidate], Result]]:
        """If none fits, it raises the first one's error."""
        for candidate in candidates:
            trial = Trial(candidate)
            try:
                result = attempt(candidate)
            except TileryError as error:
                if self.unfit is not None and error.diagnostic.code not in self.unfit:
                    raise
                # A copy has no traceback, which would make a cycle that holds the arguments.
                trial.refusal = copy.copy(error)
            self.trials.append(trial)
            if not trial.refusal:
                yield trial, result
        if not self.ranking and (refusal := self.trials[0].refusal):
            raise copy.copy(refusal)

    def search(
        self,
        candidates: Iterable[Candidate],
        measure: Callable[[Candidate], float],
        budget: float = math.inf,
    ) -> Trial[Candidate]:
        """The fastest. The first two candidates are tried whatever the budget of seconds."""
        deadline = time.monotonic() + budget
        in_time = takewhile(
            lambda _: len(self.trials) < 2 or time.monotonic() < deadline, candidates
        )
        for trial, seconds in self.each_that_fits(in_time, measure):
            trial.seconds = seconds
        return self.ranking[0]

    @property
    def ranking(self) -> list[Trial[Candidate]]:
        return sorted((t for t in self.trials if not t.refusal), key=lambda trial: trial.seconds)

    def confirmed(self, measure: Callable[[Candidate], float]) -> Trial[Candidate]:
        """Times the fastest few again in turns, since the machine's speed drifts during a search.

        The first candidate wins unless another is clearly faster.
        """
        first = self.trials[0]
        finalists = [t for place, t in enumerate(self.ranking) if place < _FINALISTS or t is first]
        rounds = [[measure(t.candidate) for t in finalists] for _ in range(_FINAL_ROUNDS)]
        for trial, *times in zip(finalists, *rounds, strict=True):
            trial.seconds = min(times)
        best = min(finalists, key=lambda trial: trial.seconds)
        return best if best.seconds * _LEAST_GAIN < first.seconds else first
