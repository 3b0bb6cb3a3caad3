"""Guesses which program, trip and lane store a given element, by inverting the store's indices.

A sum of variables times their strides is read as a number in mixed radix. A quotient or a remainder
counts as a variable, and once known gives an equation for its dividend. Nothing here is trusted: a
wrong guess only makes the solver fail to prove that it does store the element.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from tilery.tools.proofs.accesses import Access
from tilery.tools.proofs.formulas import Formula, add, below, every, make, multiply, substitution
from tilery.tools.proofs.polynomials import Expansion, Polynomial, divided, formula_of
from tilery_compiler.terms import Term, parts_of

Equation: TypeAlias = tuple[Formula, Formula]


def stores_at(
    access: Access, equations: Sequence[Equation], typical: Callable[[Formula], int]
) -> Iterator[Formula]:
    """Conditions under each of which the access meets the equations, the likeliest first."""
    tests = [test for test in access.guards if isinstance(test, Term) and test.operator == "=="]
    pinned = [(make("-", *test.operands), 0) for test in tests]
    for clamps, spare in ((False, 0), (True, 0), (False, 1)):
        guess = _Guess(access, typical, clamps, spare)
        guess.solve([*equations, *pinned])
        goals = [*access.guards, *(make("==", *pair) for pair in equations), *guess.goals]
        yield every(map(substitution(guess.values), goals))


class _Guess:
    """It `clamps` a variable to its range if blocks may overlap. A free quotient is `spare`."""

    def __init__(
        self, access: Access, typical: Callable[[Formula], int], clamps: bool, spare: int
    ) -> None:
        self._variables, self._typical = access.variables, typical
        self._clamps, self._spare = clamps, spare
        self.values: dict[Term, Formula] = {}
        #: That each quotient and remainder is what it was taken to be.
        self.goals: list[Formula] = []
        #: The divisions of which a part has a value, and whether that has become an equation.
        self._divisions: dict[Equation, bool] = {}

    def solve(self, equations: list[Equation]) -> None:
        while True:
            left = [equation for equation in equations if not self._invert(*equation)]
            waiting = [pair for pair, is_done in self._divisions.items() if not is_done]
            whole = [pair for pair in waiting if all(x in self.values for x in _parts(pair))]
            if len(left) == len(equations) and not waiting:
                break
            ready = whole or (waiting[:1] if len(left) == len(equations) else [])
            equations = [*left, *map(self._dividend, ready)]
        for variable in self._variables:
            self.values.setdefault(variable, 0)

    def _dividend(self, division: Equation) -> Equation:
        (x, y), (quotient, remainder) = division, _parts(division)
        self._divisions[division] = True
        q, r = self.values.setdefault(quotient, self._spare), self.values.setdefault(remainder, 0)
        self.goals += make("==", x, whole := add(multiply(q, y), r)), below(r, y)
        return x, whole

    def _is_open(self, formula: Formula) -> bool:
        return any(part in self._variables for part in parts_of([formula]))

    def _invert(self, formula: Formula, wanted: Formula) -> bool:
        """Whether it is done with, as opposed to waiting for other values."""
        known, strides = substitution(self.values), dict[Term, Polynomial]()
        if self._is_open(wanted := known(wanted)):
            return False
        closed: Polynomial = {}
        # Atoms keep their first form, by which their values are looked up.
        for monomial, number in Expansion(self.values)(formula).items():
            unknown = [atom for atom in monomial if self._is_open(known(atom))]
            if len(unknown) > 1 or any(x.operator not in ("input", "//", "%") for x in unknown):
                return False
            part = strides.setdefault(unknown[0], {}) if unknown else closed
            part[tuple(atom for atom in monomial if atom not in unknown)] = number
        rest = make("-", wanted, known(formula_of(closed)))
        steps = {atom: known(formula_of(stride)) for atom, stride in strides.items()}
        sizes = {atom: self._typical(step) for atom, step in steps.items()}
        # Where strides tie, as with a grid of one program, what has no count goes first.
        ranks = {x: n for n, (x, count) in enumerate(self._variables.items()) if count is not None}
        order = sorted(steps, key=lambda atom: (-abs(sizes[atom]), ranks.get(atom, -1)))
        sign = -1 if order and sizes[order[-1]] < 0 else 1
        rest = multiply(sign, rest)
        digits = [(atom, -1 if sizes[atom] < 0 else 1) for atom in order]
        positive = [multiply(direction, steps[atom]) for atom, direction in digits]
        values = self._clamped(rest, order, positive) if self._clamps else _digits(rest, positive)
        for (atom, direction), value in zip(digits, values, strict=True):
            self.values[atom] = multiply(direction * sign, value)
            if atom.operator != "input":
                self._divisions.setdefault((atom.operands[0], atom.operands[1]), False)
        return True

    def _clamped(self, rest: Formula, atoms: list[Term], steps: list[Formula]) -> list[Formula]:
        values = []
        for atom, step in zip(atoms, steps, strict=True):
            value = make("//", rest, step)
            if (count := self._variables.get(atom)) is not None:
                value = make("max", 0, make("min", value, make("-", count, 1)))
            values.append(value)
            rest = make("-", rest, multiply(value, step))
        return values


def _digits(number: Formula, steps: list[Formula]) -> list[Formula]:
    """The steps come largest first. A factor that some share is divided out once."""
    expand = Expansion()
    for split in range(len(steps), 1, -1):
        unit = steps[split - 1]
        quotients = [divided(expand(step), expand(unit)) for step in steps[:split]]
        if unit != 1 and not any(left for _, left in quotients):
            upper = _digits(make("//", number, unit), [formula_of(x) for x, _ in quotients])
            return [*upper, *_digits(make("%", number, unit), steps[split:])]
    if not steps:
        return []
    return [make("//", number, steps[0]), *_digits(make("%", number, steps[0]), steps[1:])]


def _parts(division: Equation) -> tuple[Term, Term]:
    return Term.of("//", *division), Term.of("%", *division)
