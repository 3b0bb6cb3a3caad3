"""The claim that every element of an output is written."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product

import numpy as np

from tilery.frontend.signature import Parameter
from tilery.tools.proofs.accesses import Access, SymbolicProgram
from tilery.tools.proofs.calls import SymbolicCall
from tilery.tools.proofs.claims import Unknown, Verdict
from tilery.tools.proofs.formulas import (
    Formula,
    Values,
    add,
    below,
    conjuncts,
    has_data,
    make,
    multiply,
    some,
    substitution,
    variable,
)
from tilery.tools.proofs.replay import Inconclusive, Replay
from tilery.tools.proofs.search import check_overflow, from_data, refute
from tilery.tools.proofs.solver import solve
from tilery.tools.proofs.tactics import is_impossible, provable
from tilery.tools.proofs.witnesses import Equation, stores_at
from tilery_compiler.backend import Grid
from tilery_compiler.diagnostics import Diagnostic, TileryError
from tilery_compiler.terms import negated, parts_of

#: A larger grid is replayed only at its corners and its middle.
_MOST_PROGRAMS = 512


class Coverage:
    """Of one output, by one variant of each launch."""

    def __init__(
        self, call: SymbolicCall, programs: Sequence[SymbolicProgram], parameter: Parameter
    ) -> None:
        self._call, self._programs, self._parameter = call, programs, parameter
        self._view = call.outputs[parameter.name]
        shape = self._view.layout.shape
        self._element = [variable(f"element {axis}", 0, 2**60) for axis in range(len(shape))]
        self._offset = add(*(multiply(x, *shape[n + 1 :]) for n, x in enumerate(self._element)))
        self._stores = [
            (program, access)
            for program in programs
            for access in program.accesses
            if access.writes and (access.view is None or access.view.slot == self._view.slot)
        ]

    def check(self) -> Iterator[Verdict]:
        call, traced = self._call, [access for _, access in self._stores if access.view]
        failure = [fact for program in self._programs for fact in program.facts]
        failure += map(below, self._element, self._view.layout.shape)
        given = failure.copy()

        def in_parts(conditions: Sequence[Formula]) -> bool:
            goals = (dict.fromkeys(conjuncts(each)) for each in conditions)
            return any(len(provable(call, given, each)) == len(each) for each in goals)

        guesses = [stores_at(access, self._equations(access), self._typical) for access in traced]
        for conditions in zip(*guesses, strict=True) if guesses else [()]:
            if (missed := negated(some(conditions))) not in failure:
                failure.append(missed)
                is_first = len(failure) == len(given) + 1
                if is_impossible(call, failure, partial(in_parts, conditions * is_first)):
                    break
        else:
            verdict = refute(call, failure, self._replay)
            unsure = [x for _, x in self._stores if not x.view or has_data([x.offset, *x.guards])]
            yield (
                from_data(unsure[0].op.span) if unsure and isinstance(verdict, Unknown) else verdict
            )
        yield check_overflow(call, (store for store in self._stores if store[1].view))

    def _equations(self, access: Access) -> list[Equation]:
        """That the access reaches the element."""
        assert access.view
        if access.indices is not None and access.view.layout.shape == self._view.layout.shape:
            return list(zip(access.indices, self._element, strict=True))
        return [(access.offset, self._offset)]

    def _typical(self, formula: Formula) -> int:
        """Its value where arrays are much longer than tiles."""
        fixed = {x for each in self._programs for s in each.generic.shapes.values() for x in s}
        sizes = {self._call.inputs.get(name) for name in self._call.spec.signature.sizes}
        values = {x: 3 for x in parts_of([formula]) if x.operator in ("input", "data")}
        values |= {x: 64 if x in fixed else 2**26 for x in values if x in sizes}
        try:
            return int(substitution(values)(formula))
        except (ArithmeticError, TypeError, ValueError):
            return 1

    def _replay(self, model: Values) -> Diagnostic | None:
        name, replay = self._parameter.name, Replay()
        numbers = {program.launch.number for program in self._programs}
        try:
            call = self._call.at(model)
            view, written = call.outputs[name], [np.zeros(0, np.int64)]
            for launch in (each for each in call.launches if each.number in numbers):
                written += replay.written(launch, _programs_of(launch.planned.grid), view)
        except (Inconclusive, TileryError):
            return None
        # The solver's element may only have escaped the guesses, so the first gap is tried too.
        shape, reached = view.layout.shape, np.concatenate(written)
        gaps = np.setdiff1d(np.arange(min(math.prod(shape), reached.size + 1)), reached)[:1]
        elements = [[int(x) for x in np.unravel_index(gap, shape)] for gap in gaps]
        own = [model.get(index, 0) for index in self._element]
        if sum(x * math.prod(shape[n + 1 :]) for n, x in enumerate(own)) not in reached:
            elements.append(own)
        element = next((each for each in elements if self._is_missed(model, each)), None)
        if element is None:
            return None
        grids = " and ".join(str(list(each.planned.grid)) for each in call.launches) or "empty"
        hint = (
            f"the grid is {grids}: see that it and the tiles reach the end of each axis, "
            f"or give `{name}` a fill such as `= 0`"
        )
        labels = {access.op.span: "misses it" for _, access in self._stores}
        message = f"nothing writes `{name}{element}`"
        return Diagnostic("unwritten-output", message, self._parameter.span, labels, hint)

    def _is_missed(self, model: Values, element: list[int]) -> bool:
        """By every program and for all data, which a replay of some programs cannot show."""
        inputs = {term: model[term] for term in self._call.inputs.values() if term in model}
        known = substitution(inputs | dict(zip(self._element, element, strict=True)))
        for _, access in self._stores:
            if access.view is None:
                return False
            hits = [*access.guards, *(make("==", *pair) for pair in self._equations(access))]
            if not all(solve(map(known, each)).is_unsat for each in (hits, [access.overflow])):
                return False
        return True


def _programs_of(grid: Grid) -> list[Grid]:
    is_small = math.prod(grid) <= _MOST_PROGRAMS
    x, y, z = (range(size) if is_small else sorted({0, size // 2, size - 1}) for size in grid)
    return list(product(x, y, z))
