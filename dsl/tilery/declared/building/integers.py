"""Indices in i64, and what can be proved about them."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from tilery.declared.affine import Affine, affine
from tilery.declared.graph import ZERO, Apply, Const, Node, apply, cast, const
from tilery_compiler.ir import numerics
from tilery_compiler.ir.types import I64, DType

#: How many of its operands must be at least 0 for a function's result to be.
_KEEP_SIGNS = {"*": all, "//": all, "minimum": all, "maximum": any}


def converted(value: Node, dtype: DType) -> Node:
    """A cast, which is folded if the value is a constant."""
    if not isinstance(value, Const) or value.dtype is dtype:
        return cast(value, dtype)
    with np.errstate(all="ignore"):
        result = numerics.cast(np.array(value.value, value.dtype.numpy), value.dtype, dtype)
    return const(result.item(), dtype)


def as_index(value: Node) -> Node:
    """In i64, with its signed sums and products computed there, so that they do not wrap."""
    exact: dict[Node, Node] = {}

    def visit(node: Node) -> Node:
        if node not in exact:
            exact[node] = widened(node).at(node.span)
        return exact[node]

    def widened(node: Node) -> Node:
        match node:
            case Apply(dtype, "+" | "-" | "*" | "neg" as name, operands) if dtype.kind == "signed":
                return apply(name, *map(visit, operands))
            case Apply(dtype, "cast", (x,)) if dtype.kind == "signed" and x.dtype.is_integer:
                if x.dtype.bits < dtype.bits:
                    return visit(x)
        return converted(node, I64)

    return visit(value)


def length(start: Node, stop: Node) -> Affine:
    """Negative if the bounds are crossed."""
    return affine(stop) - affine(start)


class Signs:
    def __init__(self, sizes: Iterable[Node]) -> None:
        """`sizes` are never negative."""
        self._known = dict.fromkeys(sizes, True)

    def is_natural(self, form: Affine, *, if_large: bool = False) -> bool:
        """Whether it is provably at least 0: for all sizes, or for all that are large enough."""
        grows = all(factor > 0 and self._is_size(term) for term, factor in form.terms.items())
        return grows and (form.constant >= 0 or (if_large and bool(form.terms)))

    def _is_size(self, term: Node) -> bool:
        if isinstance(term, Apply) and term.function in _KEEP_SIGNS and term not in self._known:
            signs = (self.is_natural(affine(x)) for x in term.arguments)
            self._known[term] = _KEEP_SIGNS[term.function](signs)
        return self._known.get(term, False)

    def count(self, start: Node, stop: Node) -> Node:
        """How many indices lie between two bounds."""
        form = length(start, stop)
        if form.number is not None:
            return const(max(form.number, 0))
        return form.node if self.is_natural(form) else apply("maximum", form.node, ZERO)
