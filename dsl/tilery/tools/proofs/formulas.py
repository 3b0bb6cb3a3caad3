"""Formulas over unbounded integers: `Term`s, and numbers where all is known.

Division is Python's, but total: `x // 0` is 0 and `x % 0` is `x`, as in a kernel.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from tilery.frontend.expressions import evaluate
from tilery_compiler.terms import COMPARISONS, Term, is_known_true, parts_of, where

#: A term, an integer or a bool.
Formula: TypeAlias = Any
Values: TypeAlias = Mapping[Term, Formula]

_MEANINGS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": lambda x, y: x // y if y else 0,
    "%": lambda x, y: x % y if y else x,
}


def variable(name: str, low: int, high: int) -> Term:
    """Any integer from `low` to `high`."""
    return Term.of("input", name, 0, low, high)


def data(name: str, low: int, high: int, *arguments: Formula) -> Term:
    """An uninterpreted function, for what comes from memory or is not modelled."""
    return Term.of("data", name, low, high, *arguments)


def make(symbol: str, *operands: Formula) -> Formula:
    """An operation, folded where its operands decide it."""
    x, y = operands[0], operands[-1]
    if symbol == "where":
        return where(*operands)
    if symbol == "data":
        return data(*operands)
    if Term not in map(type, operands):
        meaning = _MEANINGS.get(symbol)
        return meaning(x, y) if meaning else evaluate(Term.of(symbol, *operands), {}, {})
    if x is y and symbol in COMPARISONS:
        return symbol in ("==", "<=", ">=")
    if (symbol == "*" and 0 in operands) or (symbol == "%" and y == 1):
        return 0
    if (symbol in ("+", "-") and y == 0) or (symbol in ("*", "//") and y == 1):
        return x
    return y if (symbol, x) in (("+", 0), ("*", 1)) else Term.of(symbol, *operands)


def add(*terms: Formula) -> Formula:
    total = 0
    for term in terms:
        total = make("+", total, term)
    return total


def multiply(*factors: Formula) -> Formula:
    product = 1
    for factor in factors:
        product = make("*", product, factor)
    return product


def every(conditions: Iterable[Formula]) -> Formula:
    result: Formula = True
    for condition in dict.fromkeys(conditions):
        if not is_known_true(condition):
            result = where(result, condition, False) if condition is not False else False
    return result


def some(conditions: Iterable[Formula]) -> Formula:
    result: Formula = False
    for condition in dict.fromkeys(conditions):
        result = True if is_known_true(condition) else where(condition, True, result)
    return result


def conjuncts(condition: Formula) -> list[Formula]:
    if isinstance(condition, Term) and condition.operator == "where":
        first, second, otherwise = condition.operands
        if otherwise is False:
            return [*conjuncts(first), *conjuncts(second)]
    return [] if condition is True else [condition]


def below(index: Formula, size: Formula) -> Formula:
    return every([make("<=", 0, index), make("<", index, size)])


def is_bool(formula: Formula) -> bool:
    if not isinstance(formula, Term):
        return isinstance(formula, bool)
    if formula.operator == "where":
        return is_bool(formula.operands[1]) and is_bool(formula.operands[2])
    return formula.operator in COMPARISONS


def substitution(values: Values) -> Callable[[Formula], Formula]:
    """A function that puts `values` in place of their terms, which may be any parts."""
    known = dict(values)

    def visit(formula: Formula) -> Formula:
        if not isinstance(formula, Term):
            return formula
        if formula not in known:
            parts = [visit(operand) for operand in formula.operands]
            # Folding a term that has not changed would part it from its other uses.
            is_same = all(map(operator.is_, parts, formula.operands))
            known[formula] = formula if is_same else make(formula.operator, *parts)
        return known[formula]

    return visit


def variables_in(formulas: Iterable[Formula]) -> list[Term]:
    return [part for part in parts_of(formulas) if part.operator == "input"]


def is_chosen(term: Term) -> bool:
    """Whether it is a choice such as heuristics make, which sees sizes only as powers of two."""
    if term.operator not in ("where", "min", "max", "next_power_of_2"):
        return False
    roundings = {part for part in parts_of([term]) if part.operator == "next_power_of_2"}
    direct = {part.operator for part in parts_of([term], roundings)}
    return direct.isdisjoint(("input", "data"))


def has_data(formulas: Iterable[Formula]) -> bool:
    return any(part.operator == "data" for part in parts_of(formulas))
