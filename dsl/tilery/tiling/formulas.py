"""What the rules need beside the arithmetic of terms, in which they write their formulas."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from typing import TypeAlias

from tilery.language.constant_arithmetic import next_power_of_2
from tilery_compiler.terms import Term, least, most, where

Number: TypeAlias = Term | int


def rounded(number: Number) -> Number:
    """Up to a power of two."""
    is_term = isinstance(number, Term)
    return Term.of("next_power_of_2", number) if is_term else next_power_of_2(number)


def clamp(number: Number, low: Number, high: Number) -> Number:
    clamped: Number = most(least(number, high), low)
    return clamped


def product(numbers: Sequence[Number]) -> Number:
    return reduce(operator.mul, numbers, 1)


def ladder(number: Number, *rungs: int) -> Number:
    """The lowest rung that reaches `number`, or else the highest. Each one is a compilation."""
    *lower, top = sorted(set(rungs))
    start: Number = top
    return reduce(lambda above, rung: where(number <= rung, rung, above), reversed(lower), start)
