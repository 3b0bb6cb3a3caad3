"""Runs a trial that has passed again: with other values, and with other tiles."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tilery.plan.samples import Sample
from tilery.tools.spectest.calls import INTERPRETER, Arrays, Caller, Trial
from tilery.tools.spectest.overflow import counting_overflows, needless_overflow
from tilery.tools.spectest.tilings import Tilings
from tilery.tools.spectest.values import (
    DRAWN,
    LARGE,
    RANGES_HINT,
    SHIFTS,
    Change,
    Oracle,
    departure,
    dtype_of,
    scaled,
)
from tilery_compiler.diagnostics import KernelError, TileryError
from tilery_compiler.ir.types import F32, DType

#: A larger trial is slow, and takes only one change of its values.
_FEW_ELEMENTS = 2**15


@dataclass(frozen=True)
class Stress:
    caller: Caller
    trial: Trial
    sample: Sample
    inputs: Callable[[Change], Arrays]
    #: What the first target gave for the inputs as they are drawn.
    outputs: Arrays
    reference: Oracle | None

    def run(self, targets: Sequence[str], tilings: Tilings) -> Iterator[str]:
        """Yields each target before it runs anything there, and raises at the first fault.

        Only a schedule needs more than the first target, since the interpreter never sees it.
        """
        caller, (first, *others) = self.caller, targets
        run = partial(caller.results, self.trial, self.sample, target=first)
        scheduled = [name for name in others if name in caller.compiled and caller.has_schedules]
        tiling = tilings.for_call(self.trial, self.sample, scheduled or [first])
        drawn, changes = self.inputs(DRAWN), [*SHIFTS, LARGE]
        if (elements := caller.elements(self.sample)) > _FEW_ELEMENTS:
            changes = [changes[elements % len(changes)]]
        for change in (DRAWN, *changes):
            inputs = self.inputs(change)
            is_new = not all(map(np.array_equal, inputs.values(), drawn.values()))
            if not (is_new or (tiling and change is DRAWN)):
                continue
            yield first
            outputs = run(inputs) if is_new else self.outputs
            judge = partial(self._judge, change, inputs)
            if is_new and self.reference:
                judge(outputs, "disagrees with the reference", partial(_trusted, self.reference))
            elif change is LARGE and first == INTERPRETER:
                self._judge_overflow(inputs, outputs)
            if change is LARGE:
                return
            for target in scheduled if is_new else ():
                yield target
                compiled = caller.results(self.trial, self.sample, inputs, target)
                judge(compiled, "disagrees with the interpreter", run, outputs)
            if tiling:
                yield tiling.target
                if (retiled := tiling.results(self.trial, inputs)) is not None:
                    claim = f"changes with {tiling.text}"
                    judge(retiled, claim, run, outputs, "tile-dependent", tiling.hint)

    def _judge(
        self,
        change: Change,
        inputs: Arrays,
        results: Arrays,
        claim: str,
        oracle: Oracle,
        expected: Arrays | None = None,
        code: str = "wrong-result",
        hint: str = RANGES_HINT,
    ) -> None:
        spec, expected = self.caller.spec, expected or oracle(inputs)
        for name in expected:
            if change is LARGE and not dtype_of(results[name]).is_float:
                continue  # NumPy's casts wrap, where a kernel's saturate.
            if fault := departure(spec, self.sample, name, inputs, results, expected, oracle):
                message = f"`{name}` {claim}{change.text}: {fault}"
                raise KernelError(code, message, self.caller.arrays[name].span, help=hint)

    def _judge_overflow(self, inputs: Arrays, outputs: Arrays) -> None:
        """With no reference. For narrow floats, the same op in f32 stands in for one."""
        caller, scope = self.caller, self.sample.scope
        allowed = (name for name, types in caller.spec.types.items() if F32 in types)
        wide = {name: F32 for name in allowed if scope[name].is_narrow_float}
        if wide and counting_overflows(partial(self._interpreted, inputs))[1]:
            oracle = partial(_trusted, partial(self._widened, wide))
            self._judge(LARGE, inputs, outputs, "is another in f32", oracle, code="overflow")
        needless_overflow(
            lambda x: self._interpreted(self.inputs(scaled(x))), outputs, caller.arrays
        )

    def _interpreted(self, inputs: Arrays) -> Arrays:
        return self.caller.results(self.trial, self.sample, inputs, INTERPRETER)

    def _widened(self, types: dict[str, DType], inputs: Arrays) -> Arrays:
        caller, trial = self.caller, {**self.trial, **types}
        sample = caller.sample(trial)
        dtypes = {name: sample.layout(caller.arrays[name]).dtype.numpy for name in inputs}
        wide = {name: array.astype(dtypes[name]) for name, array in inputs.items()}
        return caller.results(trial, sample, wide, INTERPRETER)


def _trusted(oracle: Oracle, inputs: Arrays) -> Arrays:
    """Nothing where the oracle itself overflows, or refuses the values."""
    try:
        expected, overflows = counting_overflows(partial(oracle, inputs))
    except TileryError:
        return {}
    return {} if overflows else expected
