"""An i64 value as a sum of multiples of other values, such as `2 * y + dy - N + 1`.

Indices are taken not to overflow i64.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from weakref import WeakKeyDictionary

from tilery.declared.graph import Apply, Axis, Const, Node, apply, const
from tilery_compiler.ir.types import I64


@dataclass(frozen=True)
class Affine:
    #: No factor is 0.
    terms: Mapping[Node, int]
    constant: int = 0

    def __add__(self, other: Affine | int) -> Affine:
        if isinstance(other, int):
            return Affine(self.terms, self.constant + other)
        sums = {**self.terms, **{x: self.terms.get(x, 0) + n for x, n in other.terms.items()}}
        return Affine({x: n for x, n in sums.items() if n}, self.constant + other.constant)

    def __mul__(self, factor: int) -> Affine:
        terms = {x: n * factor for x, n in self.terms.items() if factor}
        return Affine(terms, self.constant * factor)

    def __sub__(self, other: Affine | int) -> Affine:
        return self + other * -1

    @property
    def number(self) -> int | None:
        return None if self.terms else self.constant

    def slope(self, axis: Axis) -> int | None:
        """What it gains with each step of `axis`, if that is a constant."""
        is_linear = all(term is axis or axis not in term.axes for term in self.terms)
        return self.terms.get(axis, 0) if is_linear else None

    def without(self, term: Node) -> Affine:
        return Affine({x: n for x, n in self.terms.items() if x is not term}, self.constant)

    @property
    def node(self) -> Node:
        """Terms with fewer axes come first, so that their sum can be computed outside loops."""
        ordered = sorted(self.terms.items(), key=lambda term: (len(term[0].axes), term[1] < 0))
        if not ordered:
            return const(I64.wrap(self.constant))

        def multiple(term: Node, factor: int) -> Node:
            return term if factor == 1 else apply("*", term, const(I64.wrap(factor)))

        def plus(total: Node, term: tuple[Node, int]) -> Node:
            return apply("+" if term[1] > 0 else "-", total, multiple(term[0], abs(term[1])))

        total = reduce(plus, ordered[1:], multiple(*ordered[0]))
        return apply("+", total, const(I64.wrap(self.constant))) if self.constant else total


#: A value that is its own only term is left out, as that would keep it alive.
_FORMS: WeakKeyDictionary[Node, Affine] = WeakKeyDictionary()


def affine(node: Node) -> Affine:
    if isinstance(node, Const):
        return Affine({}, int(node.value))
    if node not in _FORMS and (form := _expanded(node)) is not None:
        _FORMS[node] = form
    return _FORMS.get(node) or Affine({node: 1})


def _expanded(node: Node) -> Affine | None:
    if not isinstance(node, Apply) or node.dtype is not I64:
        return None
    match node.function, node.arguments:
        case "+", (x, y):
            return affine(x) + affine(y)
        case "-", (x, y):
            return affine(x) - affine(y)
        case "neg", (x,):
            return affine(x) * -1
        case "*", (x, y):
            for one, other in ((x, y), (y, x)):
                if (factor := affine(other).number) is not None:
                    return affine(one) * factor
    return None


def slack(test: Node) -> Affine | None:
    """For a comparison of indices, what is at least 0 just where it holds."""
    match test:
        case Apply(_, "<" | "<=" as function, (x, y)) if x.dtype is I64:
            return affine(y) - affine(x) - int(function == "<")
    return None
