"""Indices in i64, and what can be proved about them."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from tilery.declared.affine import Affine, affine
from tilery.declared.graph import ZERO, Apply, Const, Node, apply, cast, const
from tilery_compiler.ir import numerics
from tilery_compiler.ir.types import I64, DType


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


@dataclass(frozen=True)
class Signs:
    #: The values that are never negative.
    sizes: Collection[Node]

    def is_natural(self, form: Affine, *, if_large: bool = False) -> bool:
        """Whether it is provably at least 0: for all sizes, or for all that are large enough."""
        grows = all(factor > 0 and self._is_size(term) for term, factor in form.terms.items())
        return grows and (form.constant >= 0 or (if_large and bool(form.terms)))

    def _is_size(self, term: Node) -> bool:
        match term:
            case Apply(_, "*" | "//" | "minimum", operands):
                return all(self.is_natural(affine(x)) for x in operands)
            case Apply(_, "maximum", operands):
                return any(self.is_natural(affine(x)) for x in operands)
        return term in self.sizes

    def count(self, start: Node, stop: Node) -> Node:
        """How many indices lie between two bounds."""
        form = length(start, stop)
        if form.number is not None:
            return const(max(form.number, 0))
        return form.node if self.is_natural(form) else apply("maximum", form.node, ZERO)
