"""Small ways to build and to classify nodes, which all parts of the scheduler use."""

from __future__ import annotations

from collections.abc import Iterable

from tilery.declared.affine import affine
from tilery.declared.graph import (
    TRUE,
    Axis,
    Loop,
    Node,
    Range,
    Scan,
    Store,
    apply,
    const,
    substituted,
    walk,
)

INFIX = {"+", "-", "*", "/", "//", "%", "**", "<<", ">>", "&", "|", "^", "<", "<=", "==", "!="}
#: The function that each plain kind of reduction applies.
COMBINING = {"sum": "+", "prod": "*", "max": "maximum", "min": "minimum", "any": "|", "all": "&"}


def plus(x: Node, y: Node | int) -> Node:
    return (affine(x) + (y if isinstance(y, int) else affine(y))).node


def minus(x: Node, y: Node) -> Node:
    return (affine(x) - affine(y)).node


def times(x: Node, y: Node | int) -> Node:
    return affine(apply("*", x, const(y) if isinstance(y, int) else y)).node


def ceiling(x: Node, divisor: int) -> Node:
    if (number := affine(x).number) is not None:
        return const(-(-number // divisor))
    return x if divisor == 1 else apply("//", plus(x, divisor - 1), const(divisor))


def masked(value: Node, mask: Node, other: Node) -> Node:
    return value if mask is TRUE else apply("where", mask, value, other)


def extreme_so_far(kind: str, so_far: Node, term: Node) -> Node:
    """Of floats, where `so_far` is not NaN. It is one x86 instruction, and `maximum` is three."""
    return apply("where", apply("<", *(so_far, term)[:: 1 if kind == "max" else -1]), term, so_far)


def is_looked_up(index: Node) -> bool:
    """Whether it varies with what comes from memory, or from floats."""
    return any(x.axes and (x.is_loaded or x.dtype.is_float) for x in walk([index]) if not x.binds)


def frozen_axes(parts: Iterable[object]) -> set[Axis]:
    """Those that loops and scans run along, which must stay as they are."""
    found = set[Axis]()
    for node in walk(parts):
        if isinstance(node, Loop):
            found.update(each.axis for each in node.ranges)
        elif isinstance(node, Scan):
            found |= {node.range.axis, *node.index.axes}
    return found


def with_range(store: Store, axis: Axis, new: Range, value: Node) -> Store:
    """Over `new` in place of an axis, which then has this value."""
    ranges = tuple(new if each.axis is axis else each for each in store.ranges)
    return substituted(store._replace(ranges=ranges), {axis: value})
