"""Finds the values that constants such as `next_power_of_2(N)` take, by following each branch.

A comparison has two branches, and a rounding one for each power of two. Where they read a size
directly, the size takes a value on each side of every step instead, which keeps them consistent.
Taking a branch leaves simpler formulas, and those that come out the same are followed once.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from tilery.frontend.expressions import evaluate
from tilery_compiler.terms import COMPARISONS, Term, parts_of

MOST_VARIANTS = 64
#: A larger constant is only compiled for the sizes of a test case, or of a tuned call.
LARGEST_CONSTANT = 2**16
#: Of the partly decided formulas that are followed.
_MOST_STEPS = 20_000
_POWERS = tuple(2**n for n in range(41))

#: For each constant, its value or what is left of its formula.
_Outcome: TypeAlias = tuple[Any, ...]


def outcomes_of(constants: _Outcome, known: Sequence[Mapping[Term, Any]]) -> list[_Outcome] | None:
    """The values that they take together, or None if there are too many.

    `known` holds the sizes of the calls whose constants are wanted however large they are.
    """
    found = dict.fromkeys(filter(_is_decided, _substituted(constants, map(dict, known))))
    levels = [[{part: value} for value in values] for part, values in _branches(constants, known)]
    pending, seen = [(0, constants)], set()
    while pending:
        depth, outcome = pending.pop()
        if _is_decided(outcome):
            found[outcome] = None
        else:
            for rest in _substituted(outcome, levels[depth]):
                if (step := (depth + 1, rest)) not in seen and _is_small(rest):
                    seen.add(step)
                    pending.append(step)
        if len(found) > MOST_VARIANTS or len(seen) > _MOST_STEPS:
            return None
    return sorted(found)


def _branches(
    constants: _Outcome, known: Sequence[Mapping[Term, Any]]
) -> Iterator[tuple[Term, Sequence[Any]]]:
    """Parts of the formulas, each with values that between them lead to every branch."""
    parts = list(parts_of(constants))
    roundings = {part for part in parts if part.operator == "next_power_of_2"}
    sizes = {
        part: {0, *_POWERS, *(call[part] for call in known if type(call.get(part)) is int)}
        for part in parts
        if part.operator == "input"
    }
    for part in (part for part in parts if part in roundings or part.operator in COMPARISONS):
        # A comparison of rounded sizes needs no branch: those of the roundings decide it.
        direct = [each for each in parts_of(part.operands, roundings) if each in sizes]
        bounds = [operand for operand in part.operands if operand not in sizes]
        if not (direct and bounds):
            continue
        if part in roundings and len(direct) == 1:
            # Such as `next_power_of_2(N + 1)`, which does not step where `N` is a power.
            sizes[direct[0]] |= _around(_POWERS)
        elif len(bounds) == 1 and isinstance(bounds[0], int):
            sizes[direct[0]] |= _around(bounds)
        else:
            yield part, _POWERS if part in roundings else (False, True)
    for size, choices in sizes.items():
        yield size, sorted(choices)


def _around(numbers: Iterable[int]) -> set[int]:
    return {max(number + step, 0) for number in numbers for step in (-1, 0, 1)}


def _substituted(outcome: _Outcome, choices: Iterable[dict[Term, Any]]) -> Iterator[_Outcome]:
    """One for each choice under which it can be computed. Each gathers what follows from it."""
    for values in choices:
        with suppress(ArithmeticError, TypeError, ValueError):
            yield tuple(evaluate(term, {}, values) for term in outcome)


def _is_decided(outcome: _Outcome) -> bool:
    return Term not in map(type, outcome)


def _is_small(outcome: _Outcome) -> bool:
    return all(isinstance(value, Term) or abs(value) <= LARGEST_CONSTANT for value in outcome)
