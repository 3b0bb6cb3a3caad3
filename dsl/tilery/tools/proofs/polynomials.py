"""A formula as a sum of products. Whatever is not a sum or a product is an atom."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TypeAlias

from tilery.tools.proofs.formulas import Formula, add, make, multiply
from tilery_compiler.terms import Term

Monomial: TypeAlias = tuple[Term, ...]
Polynomial: TypeAlias = dict[Monomial, int]

#: A product of sums that has more terms than this stays an atom.
_MOST_TERMS = 64


class Expansion:
    """Atoms are ordered as they are first met, so that no result depends on their addresses."""

    def __init__(self, atoms: Collection[Formula] = ()) -> None:
        self._atoms = atoms
        self._ranks: dict[Term, int] = {}
        self._known: dict[Term, Polynomial] = {}

    def __call__(self, formula: Formula) -> Polynomial:
        if not isinstance(formula, Term):
            return {(): formula} if formula else {}
        if formula not in self._known:
            self._known[formula] = {m: n for m, n in self._expand(formula).items() if n}
        return self._known[formula]

    def _expand(self, term: Term) -> Polynomial:
        if term.operator in ("+", "-", "*") and term not in self._atoms:
            x, y = map(self, term.operands)
            if term.operator != "*":
                sign = 1 if term.operator == "+" else -1
                return {m: x.get(m, 0) + sign * y.get(m, 0) for m in x | y}
            if len(x) * len(y) <= _MOST_TERMS:
                product: Polynomial = {}
                for one, other in ((one, other) for one in x for other in y):
                    monomial = tuple(sorted(one + other, key=self._ranks.__getitem__))
                    product[monomial] = product.get(monomial, 0) + x[one] * y[other]
                return product
        self._ranks.setdefault(term, len(self._ranks))
        return {(term,): 1}


def formula_of(polynomial: Polynomial) -> Formula:
    return add(*(multiply(number, *monomial) for monomial, number in polynomial.items()))


def are_equal(x: Formula, y: Formula) -> bool:
    return not Expansion()(make("-", x, y))


def divided(polynomial: Polynomial, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
    """The quotient of the terms that a single product divides, and the other terms."""
    quotient, rest = {}, dict(polynomial)
    for factors, scale in divisor.items() if len(divisor) == 1 else ():
        for monomial, number in polynomial.items():
            if number % scale == 0 and all(monomial.count(x) >= factors.count(x) for x in factors):
                left = list(monomial)
                for factor in factors:
                    left.remove(factor)
                quotient[tuple(left)] = rest.pop(monomial) // scale
    return quotient, rest


def delinearized(
    offset: Formula, shape: Sequence[Formula], strides: Sequence[Formula]
) -> list[Formula]:
    """An index for each axis of a contiguous array. If all are inside, they name that element.

    A stride differs from the product of the later sizes only where its index must be 0.
    """
    expand = Expansion({*shape, *strides})
    rest, indices = expand(offset), []
    for axis, stride in enumerate(strides[:-1]):
        by_stride, rest = divided(rest, expand(stride))
        by_sizes, rest = divided(rest, expand(multiply(*shape[axis + 1 :])))
        indices.append(add(formula_of(by_stride), formula_of(by_sizes)))
    return [*indices, formula_of(rest)]
