"""The least and the greatest value of a formula, by interval arithmetic."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

from tilery.language.constant_arithmetic import next_power_of_2
from tilery.tools.proofs.formulas import Formula, is_bool
from tilery_compiler.terms import COMPARISONS, Term

Interval: TypeAlias = tuple[int, int]

#: For what is not modelled. It is beyond every float, too.
_ANY = -(2**1024), 2**1024


class Intervals:
    def __init__(self, known: Mapping[Term, Interval] = {}) -> None:
        self._known = dict(known)

    def __call__(self, formula: Formula) -> Interval:
        if not isinstance(formula, Term):
            return _ANY if isinstance(formula, float) else (formula, formula)
        if formula not in self._known:
            self._known[formula] = self._compute(formula)
        return self._known[formula]

    def narrow(self, formula: Formula, low: int = _ANY[0], high: int = _ANY[1]) -> None:
        """Notes what is known in another way."""
        least, greatest = self(formula)
        if isinstance(formula, Term) and max(low, least) <= min(high, greatest):
            self._known[formula] = max(low, least), min(high, greatest)

    def folded(self, formula: Formula) -> Formula:
        """Its value, if it has only one."""
        low, high = self(formula)
        return formula if low != high else bool(low) if is_bool(formula) else low

    def truth(self, formula: Formula) -> bool | None:
        low, high = self(formula)
        return True if low > 0 or high < 0 else False if low == high else None

    def _compute(self, term: Term) -> Interval:
        symbol, operands = term.operator, term.operands
        if term.is_float:
            return _ANY
        if symbol in ("input", "data"):
            low, high = operands[2:4] if symbol == "input" else operands[1:3]
            return low, high
        if symbol == "where":
            test = self.truth(operands[0])
            ends = [*self(operands[1]) * (test is not False), *self(operands[2]) * (not test)]
            return min(ends), max(ends)
        x, y = self(operands[0]), self(operands[-1])
        return _compared(symbol, x, y) if symbol in COMPARISONS else _computed(symbol, x, y)


def _compared(symbol: str, x: Interval, y: Interval) -> Interval:
    (a, b), (c, d) = (y, x) if symbol in (">", ">=") else (x, y)
    if symbol in ("==", "!="):
        always, ever = a == b == c == d, a <= d and c <= b
        return (always, ever) if symbol == "==" else (not ever, not always)
    return (b < c, a < d) if symbol in ("<", ">") else (b <= c, a <= d)


def _computed(symbol: str, x: Interval, y: Interval) -> Interval:
    (a, b), (c, d) = x, y
    match symbol:
        case "+":
            ends = [a + c, b + d]
        case "-":
            ends = [a - d, b - c]
        case "*":
            ends = [a * c, a * d, b * c, b * d]
        case "//":
            divisors = [n for n in (c, d, -1, 1) if n and c <= n <= d]
            ends = [end // n for end in x for n in divisors] + [0] * (c <= 0 <= d)
        case "%":
            ends = [min(c + 1, 0), max(d - 1, 0), *x * (c <= 0 <= d)]
        case "min":
            ends = [min(a, c), min(b, d)]
        case "max":
            ends = [max(a, c), max(b, d)]
        case "abs":
            ends = [max(a, -b, 0), max(-a, b)]
        case "next_power_of_2":
            ends = [next_power_of_2(a), next_power_of_2(b)]
        case _:
            return _ANY
    return min(ends), max(ends)
