"""Builds values, and leaves out what changes nothing, so that a derivative reads well."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache, reduce

from tilery.declared.affine import affine, slack
from tilery.declared.building.integers import converted
from tilery.declared.graph import (
    FALSE,
    TRUE,
    Apply,
    Const,
    Node,
    Read,
    Reduce,
    all_of,
    apply,
    conjuncts,
    const,
)
from tilery_compiler.ir.types import F32, I64, DType


def wide(dtype: DType) -> DType:
    """The type in which floats of this one are computed."""
    return F32 if dtype.is_narrow_float else dtype


def number(value: float, like: Node) -> Node:
    return converted(const(value, wide(like.dtype)), wide(like.dtype))


def is_number(node: Node, value: float) -> bool:
    return isinstance(node, Const) and node.value == value


def negative(x: Node) -> Node:
    match x:
        case Apply(_, "neg", (inner,)):
            return inner  # type: ignore[no-any-return]
        case Const(dtype, value):
            return const(-value, dtype)
    return apply("neg", x)


def _is_negated(x: Node) -> bool:
    return isinstance(x, Apply) and x.function == "neg"


def plus(x: Node, y: Node) -> Node:
    if is_number(x, 0) or is_number(y, 0):
        return y if is_number(x, 0) else x
    if x is y:
        return times(number(2, x), x)
    if _is_negated(y):
        return apply("-", x, negative(y))
    return apply("-", y, negative(x)) if _is_negated(x) else apply("+", x, y)


def times(x: Node, y: Node) -> Node:
    if is_number(x, 1) or is_number(y, 1):
        return y if is_number(x, 1) else x
    if _is_negated(x):
        return negative(times(negative(x), y))
    return negative(times(x, negative(y))) if _is_negated(y) else apply("*", x, y)


def over(x: Node, y: Node) -> Node:
    if _is_negated(x):
        return negative(over(negative(x), y))
    return x if is_number(y, 1) else apply("/", x, y)


def product(nodes: Iterable[Node]) -> Node:
    """Those with fewer axes are multiplied first."""
    return reduce(times, sorted(nodes, key=lambda node: len(node.axes)))


def factors(node: Node) -> list[Node]:
    match node:
        case Apply(_, "*", (x, y)) if x is not y:
            return [*factors(x), *factors(y)]
        case Apply(_, "/", (x, y)) if y.axes < x.axes:
            return [*factors(x), over(number(1, y), y)]
        case Apply(_, "neg", (x,)):
            return [number(-1, x), *factors(x)]
    return [node]


def unwidened(node: Node) -> Node:
    """Without its casts between floats."""
    while isinstance(node, Apply) and node.function == "cast" and node.arguments[0].dtype.is_float:
        if not node.dtype.is_float:
            break
        node = node.arguments[0]
    return node


def negation(test: Node) -> Node:
    match test:
        case Const(_, holds):
            return FALSE if holds else TRUE
        case Apply(_, "~", (inner,)):
            return inner  # type: ignore[no-any-return]
        case Apply(_, "<" | "<=" as function, (x, y)) if x.dtype is I64:
            return apply("<=" if function == "<" else "<", y, x)
    return apply("~", test)


def both(*tests: Node) -> Node:
    parts = [part for test in tests for part in conjuncts(test)]
    return FALSE if FALSE in parts else all_of(parts)


def either(tests: Iterable[Node]) -> Node:
    found = dict.fromkeys(test for test in tests if test is not FALSE)
    if TRUE in found or any(negation(test) in found for test in found):
        return TRUE
    return reduce(lambda x, y: apply("|", x, y), found) if found else FALSE


def masked(value: Node, guard: Node) -> Node:
    """0 where the guard fails. It selects, as a product with 0 would let a NaN through."""
    if guard is FALSE:
        return const(0, value.dtype)
    if _is_negated(value):
        return negative(masked(negative(value), guard))
    tests = [test for test in conjuncts(guard) if not vanishes(value, test)]
    return apply("where", all_of(tests), value, const(0, value.dtype)) if tests else value


def vanishes(root: Node, condition: Node) -> bool:
    """Whether a value is 0 already wherever a condition fails."""

    @cache
    def check(value: Node, test: Node) -> bool:
        match value:
            case Const(_, 0):
                return True
            case Apply(_, "where", (own, _, Const(_, 0))) if test in conjuncts(own):
                return True
            case Apply(_, "neg" | "cast", (x,)):
                return check(x, test)
            case Apply(_, "+" | "-", (x, y)):
                return check(x, test) and check(y, test)
            case Reduce("sum", _, ranges, guard) if test is Reduce("any", (TRUE,), ranges, guard):
                return True
        match test:
            case Apply(_, "|", (x, y)):
                return check(value, x) or check(value, y)
            case Apply(_, "&", (x, y)):
                return check(value, x) and check(value, y)
        return _is_padding(value, test)

    return check(root, condition)


def _is_padding(value: Node, test: Node) -> bool:
    """Whether it is a product of reads, one of which is outside its array where the test fails."""
    if (form := slack(test)) is None:
        return False
    parts = [unwidened(x) for x in factors(value) if x.axes]
    reads = [x for x in parts if isinstance(x, Read)]
    sides = (side for x in reads for side in zip(x.indices, x.array.shape, strict=True))
    edges = (edge for i, size in sides for edge in (affine(i), affine(size) - affine(i) - 1))
    return len(reads) == len(parts) and any((form - edge).number == 0 for edge in edges)
