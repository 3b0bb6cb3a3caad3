"""Chooses trials. Each puts one or two sizes at a telling value, and keeps the others small."""

from __future__ import annotations

import math
import random
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, combinations, filterfalse
from typing import Any

from tilery.frontend.expressions import Expression
from tilery.plan.scope import Scope
from tilery.specfile.model import Formulas
from tilery.tools.spectest.arrangements import CONTIGUOUS, arrangements_of
from tilery.tools.spectest.calls import MOST_ELEMENTS, NOT_ALLOWED, Caller, Trial
from tilery_compiler.diagnostics import TileryError
from tilery_compiler.ir.ops import IOTA
from tilery_compiler.ir.types import BOOL
from tilery_compiler.terms import parts_of

_SMALL = (1, 2, 3, 5, 7, 13, 31)
_PRIMES = (61, 97)
_LONG = 2**17
#: The most elements of a trial that is to get past the largest tile, or past a grid's cap.
_FARTHEST = 2**23
#: A schedule's own differ between machines, which must all choose the same trials.
_SCHEDULED_TILES = (16, 64, 256)
#: For the product of the sizes that a trial is not about, and for its programs.
_MOST_OTHERS, _FEW_PROGRAMS = 512, 48
#: How often the other sizes are drawn, and how often a draw is changed to meet `require`.
_DRAWS, _REPAIRS = 6, 40
#: The spec's own cases come after this many trials, whose failures are quicker to shrink. A large
#: one takes as long as many trials, so it comes later still.
_CASES_AFTER, _LARGE_CASES_AFTER = 6, 24
#: Those past the largest tile come after so many, which have the first types.
_FAR_AFTER = 3


class TrialSeries:
    """An endless series for one seed, unless `pins` leave too little to vary.

    The first trial is the plainest: the first types, contiguous arrays and the defaults.
    """

    def __init__(self, caller: Caller, pins: Trial, seed: int) -> None:
        self._caller, self._pins, self._rng = caller, pins, random.Random(seed)
        self._spec = spec = caller.spec
        settled = {*spec.signature.derived_sizes, *spec.constants(caller.device), *pins}
        #: Those that a trial chooses.
        self.sizes = [name for name in spec.signature.sizes if name not in settled]
        self._tiled = [name for name in self.sizes if name not in spec.signature.const_sizes]
        #: The spec's own.
        self.cases = [dict(Scope.of(case)) for case in spec.test.cases]
        #: The values of the tile sizes, and the numbers in their formulas.
        self.edges = sorted(edge for edge in set(self._tile_sizes()) if 2 < edge < _FARTHEST)

    def __iter__(self) -> Iterator[Trial]:
        seen: list[Trial] = []
        while True:
            known = len(seen)
            for trial in self._round(first=not seen):
                if trial is not None and trial not in seen:
                    seen.append(trial)
                    yield trial
            if len(seen) == known:
                return

    def _round(self, *, first: bool) -> Iterator[Trial | None]:
        if first:
            plainest = self._complete({}, self._plain())
            yield plainest or self._complete({}, self._plain() | self._like(0))
        cases = [{**case, **self._pins} for case in self.cases if first]
        for number, focus in enumerate(chain(self._foci(), [{}] * _LARGE_CASES_AFTER)):
            if number == _CASES_AFTER - 1:
                yield from filterfalse(self._is_large, cases)
            elif number == _LARGE_CASES_AFTER - 1 and self._caller.compiled:
                yield from filter(self._is_large, cases)
            if first and number == _FAR_AFTER - 1:
                yield from self._far()
            yield self._complete(focus, self._variation(number + 1 if first else None))

    # What to try

    def _tile_sizes(self) -> Iterator[int]:
        spec, caller = self._spec, self._caller
        for step in spec.steps:
            # The numbers in a heuristic's formulas are about the device, such as its caches.
            formulas = step.launches[caller.device].constants
            yield from _literals(e for n, e in formulas.items() if n not in spec.advised_names)
            yield from _literals(step.launches[caller.device].tiles.values())
            yield from _SCHEDULED_TILES if step.is_declared else ()
        parameters = (p for step in spec.steps for p in step.kernel.parameters)
        constants = {p.name for p in parameters if p.kind == "const"}
        cases = self.cases or [{}]
        # A long axis shows the largest tile that a heuristic gives it.
        long = [{**cases[0], name: _LONG} for name in self._tiled if spec.advised_names]
        for case in (*cases, *long):
            with suppress(TileryError, MemoryError):
                sample = caller.sample({**case, **self._pins})
                for launch in caller.plan(sample).launches:
                    values = (launch.specialization.get(name) for name in constants)
                    yield from (value for value in values if type(value) is int)
                if case is cases[0]:
                    # Tile sizes may also be written into the kernel.
                    steps = (op for kernel in caller.kernels(sample) for op in kernel.body.walk())
                    yield from (op.result.shape[0] for op in steps if op.kind is IOTA)

    def _far(self) -> Iterator[Trial | None]:
        """Takes each size past two of the largest tile, and past a tile times any count of them.

        Such a count is the cap of a grid, or another step's tile, which may hold a value for each.
        """
        launches = [step.launches[self._caller.device] for step in self._spec.steps]
        counts = {n for x in launches for n in _literals(x.grid, x.constants, "min")}
        counts |= {2, *(self.edges if len(launches) > 1 else ())}
        sizes = {count * edge * 5 // 4 + 3 for edge in (1, *self.edges) for count in counts}
        for name in self._tiled:
            for size in sorted(sizes, reverse=True):
                if trial := self._complete({name: size}, self._plain(), is_far=True):
                    yield trial
                    break

    def _foci(self) -> Iterator[dict[str, int]]:
        """Takes turns among kinds of values, so that a short run has some of each."""
        tiled = self._tiled

        def each(names: Iterable[str], values: Collection[int]) -> list[dict[str, int]]:
            return [{name: value} for name in names for value in values]

        beyond = [edge + 1 for edge in self.edges] or [_SMALL[-1]]
        kinds = [
            each(tiled, beyond),
            each(tiled, [0]) + each(self.sizes, [1]),
            [{name: self._rng.choice(beyond) for name in pair} for pair in combinations(tiled, 2)],
            each(tiled, [edge - step for edge in self.edges for step in (0, 1)]),
            each(tiled, [turns * edge + 3 for edge in self.edges for turns in (2, 9)]),
            each(self.sizes, _PRIMES),
        ]
        for kind in kinds:
            self._rng.shuffle(kind)
        while any(kinds):
            yield from (kind.pop() for kind in kinds if kind)

    def _variation(self, turn: int | None) -> dict[str, Any]:
        """All but the sizes. Types and cases go by `turn`, so that the first trials have each."""
        rng, signature = self._rng, self._spec.signature
        chosen = self._like(rng.randrange(1 << 16) if turn is None else turn)
        for name, allowed in self._spec.types.items():
            is_early = turn is not None and turn < len(allowed)
            chosen[name] = allowed[turn] if turn and is_early else rng.choice(allowed)
        for parameter in signature.parameters:
            default = parameter.default.text if parameter.default else ""
            is_flag = default in ("true", "false") or parameter.element is BOOL
            if parameter.name in self._caller.arrays:
                if parameter.optional and rng.random() < 0.3:
                    chosen[parameter.name] = None
                elif (how := rng.choice(arrangements_of(parameter))) != CONTIGUOUS:
                    chosen |= {parameter.name: how} if rng.random() < 0.6 else {}
            elif is_flag and rng.random() < 0.5:
                chosen[parameter.name] = rng.random() < 0.5
        return chosen

    def _plain(self) -> dict[str, Any]:
        types = {name: allowed[0] for name, allowed in self._spec.types.items()}
        return types | (self._required(self.cases[0]) if self.cases else {})

    def _like(self, number: int) -> dict[str, Any]:
        """The scalars, constants and absent arrays of one of the cases."""
        case = self.cases[number % len(self.cases)] if self.cases else {}
        named = (*self._spec.signature.sizes, *self._spec.types)
        return {name: value for name, value in case.items() if name not in named}

    def _required(self, case: Trial) -> dict[str, Any]:
        parameters = (p for p in self._spec.signature.parameters if not p.default)
        names = (p.name for p in parameters if p.name not in self._caller.arrays)
        return {name: case[name] for name in names if name in case}

    # What the spec allows

    def _complete(self, focus: dict[str, int], rest: Trial, is_far: bool = False) -> Trial | None:
        """A trial with small sizes beside those in `focus`, if one can be found."""
        others = [name for name in self.sizes if name not in focus]
        for draw in range(_DRAWS):
            sizes, room = dict(focus), _MOST_OTHERS >> 2 * (draw + len(focus) // 2 + 3 * is_far)
            for name in self._rng.sample(others, len(others)):
                sizes[name] = self._rng.choice([size for size in _SMALL if size <= max(room, 1)])
                room //= sizes[name]
            trial = {**{name: sizes[name] for name in self.sizes}, **rest, **self._pins}
            if self._repair(trial, focus) and (not focus or self._is_quick(trial, is_far)):
                return trial
        return None

    def _repair(self, trial: dict[str, Any], focus: Collection[str]) -> bool:
        """Changes sizes until `require` holds. Those in `focus` go last, and not far."""
        for attempt in range(_REPAIRS):
            try:
                sample = self._caller.sample(trial)
                broken = next((c for c in self._spec.require if not c.evaluate(sample.scope)), None)
                if broken is None:
                    self._caller.elements(sample)
                    return True
                numbers = [*_literals([broken]), *(sample.scope[name] for name in broken.names)]
            except TileryError as error:
                if error.diagnostic.code not in NOT_ALLOWED:
                    return True  # Running it reports that.
                broken, numbers = None, [trial[name] for name in self.sizes if name not in focus]
            named = [name for name in self.sizes if broken and name in broken.names] or self.sizes
            free = [name for name in named if name not in focus or attempt >= _REPAIRS // 4]
            if free:
                name = self._rng.choice(free)
                trial[name] = self._rng.choice(self._mends(name, trial[name], numbers))
        return False

    def _mends(self, name: str, size: int, numbers: Iterable[object]) -> list[int]:
        """Values that may meet a condition about `numbers`."""
        known = [number for number in numbers if type(number) is int and number > 0]
        multiples = [math.ceil(size / number) * number for number in known]
        nearby = [number + step for number in known for step in (-1, 0, 1, number)]
        in_cases = [case[name] for case in self.cases if case.get(name, math.inf) <= 4096]
        power = 1 << max(size - 1, 0).bit_length()
        return [*multiples * 4, *nearby, *in_cases, power, 1, 2, 3]

    def _is_large(self, case: Trial) -> bool:
        try:
            return self._caller.is_large(self._caller.sample(case))
        except TileryError:
            return False  # Running it reports that.

    def _is_quick(self, trial: Trial, is_far: bool) -> bool:
        caller = self._caller
        try:
            sample = caller.sample(trial)
            if is_far:
                is_small = caller.elements(sample) <= _FARTHEST
                return is_small and (not caller.is_large(sample) or bool(caller.compiled))
            return (
                caller.elements(sample) <= MOST_ELEMENTS
                and caller.programs(sample) <= _FEW_PROGRAMS
            )
        except TileryError as error:
            return error.diagnostic.code not in NOT_ALLOWED


def _literals(
    formulas: Iterable[Expression], constants: Formulas | None = None, operator: str | None = None
) -> Iterator[int]:
    """The integers in them that depend on no call, or only an `operator`'s operands."""
    for formula in formulas:
        parts = (part for part in parts_of([formula.term]) if operator in (None, part.operator))
        operands = (x for part in parts if part.operator != "name" for x in part.operands)
        for term in (*[formula.term] * (operator is None), *operands):
            with suppress(TileryError):
                value = Expression(term, formula.span).evaluate(Scope.of(constants or {}))
                yield from [value] * (type(value) is int)
