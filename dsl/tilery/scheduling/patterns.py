"""Forms of sums that have a quicker way: products of matrices, and sums of a softmax's powers."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from functools import reduce

from tilery.declared.graph import (
    Apply,
    Axis,
    Const,
    Node,
    Reduce,
    apply,
    axes_of,
    cast,
    conjuncts,
    const,
    walk,
)
from tilery.declared.softmax import shift_of
from tilery_compiler.ir.types import F32, I16, I32, DType


def factors(node: Node) -> list[Node]:
    match node:
        case Apply(_, "*" | "normalized", (x, y)):
            return [*factors(x), *factors(y)]
        case Apply(dtype, "/", (x, y)) if len(factors(x)) > 1:
            return [*factors(x), apply("/", const(1, dtype), y)]
    return [node]


def product(nodes: Iterable[Node]) -> Node:
    """Those with fewer axes are multiplied first."""
    return reduce(lambda x, y: apply("*", x, y), sorted(nodes, key=lambda node: len(node.axes)))


def sides(
    operand: Node, guard: Node, rows: Collection[Axis], columns: Collection[Axis]
) -> tuple[Node, Node] | None:
    """The operand as the product of a value that lacks the columns and one that lacks the rows."""
    parts = factors(operand)
    if any(part.axes & {*rows} and part.axes & {*columns} for part in (*parts, *conjuncts(guard))):
        return None
    right = [part for part in parts if not part.axes.isdisjoint(columns)]
    left = [part for part in parts if part.axes.isdisjoint(columns)]
    is_whole = axes_of(left) >= {*rows} and axes_of(right) >= {*columns}
    return (product(left), product(right)) if left and right and is_whole else None


def narrowed(left: Node, right: Node) -> tuple[Node, Node] | None:
    """Both sides in the narrowest type that holds them, if a `dot` can sum their products."""
    x, y = map(_before_widening, (left, right))
    if left.dtype.is_float:
        is_narrow = x.dtype is y.dtype and x.dtype.is_narrow_float and left.dtype is F32
        return (x, y) if is_narrow else (left, right)
    if left.dtype is I32 and x.dtype.bits <= 8 >= y.dtype.bits:
        shared: DType = x.dtype if x.dtype is y.dtype and x.dtype.bits == 8 else I16
        return cast(x, shared), cast(y, shared)
    return (left, right) if left.dtype.kind == "signed" else None


def is_widened_half(node: Node) -> bool:
    return node.dtype is F32 and _before_widening(node) is not node


def _before_widening(node: Node) -> Node:
    match node:
        case Apply(dtype, "cast", (x,)) if x.dtype.is_float == dtype.is_float:
            return x if x.dtype.bits < dtype.bits else node
    return node


def product_axes(node: Reduce) -> tuple[set[Axis], set[Axis]] | None:
    """Two groups of a sum's free axes, such that no factor has one of each."""
    if node.kind != "sum":
        return None
    parts = [*factors(node.operands[0]), *conjuncts(node.guard)]
    summed = [part for part in factors(node.operands[0]) if not part.axes.isdisjoint(node.binds)]
    free = axes_of(summed).difference(node.binds)
    for seed in summed:
        own = seed.axes & free
        others = set(free - own)
        rows = {a for a in own if all(not (a in x.axes and x.axes & others) for x in parts)}
        if rows and others:
            return rows, others
    return None


def softmax_peak(node: Reduce) -> Reduce | None:
    """For a sum of terms that are in proportion to `exp(scores - peak)`, that peak.

    Such a sum can share the peak's loop, if it is scaled down whenever the peak rises.
    """
    if node.kind != "sum":
        return None
    parts = factors(node.operands[0])
    for place, part in enumerate(parts):
        peak = _peak_of(part)
        if peak and (peak.ranges, peak.guard) == (node.ranges, node.guard):
            others: Sequence[Node] = [*parts[:place], *parts[place + 1 :]]
            return None if peak in walk(others) else peak
    return None


def is_power_of(node: Node, peak: Reduce) -> bool:
    return isinstance(node, Apply) and node.function == "exp" and _peak_of(node) is peak


def _peak_of(power: Node) -> Reduce | None:
    while isinstance(power, Apply) and power.function == "cast" and power.dtype.is_float:
        power = power.arguments[0]
    match power:
        case Apply(
            _, "exp", (Apply(_, "-", (scores, Apply(_, "where", (_, Const(), peak)) as shift)),)
        ):
            is_peak = isinstance(peak, Reduce) and (peak.kind, peak.operands) == ("max", (scores,))
            return peak if is_peak and shift is shift_of(peak) else None
    return None
