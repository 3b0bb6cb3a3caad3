"""Values of the forward pass that the gradient reads, and need not compute again."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from tilery.declared.building.integers import length
from tilery.declared.derivative.algebra import unwidened
from tilery.declared.derivative.bounds import SHORT
from tilery.declared.derivative.gathers import told_axes
from tilery.declared.derivative.keeping import ValueKeeper
from tilery.declared.derivative.reductions import is_weighted_sum
from tilery.declared.derivative.space import Space
from tilery.declared.graph import (
    TRUE,
    Apply,
    Array,
    Const,
    Node,
    Read,
    Reduce,
    Scalar,
    Store,
    cast,
    walk,
)
from tilery.declared.softmax import peak_of_softmax

#: A result of these functions alone is quicker to compute again than to read.
_CHEAP = frozenset(("+", "-", "*", "/", "neg", "cast", "where", "abs", "minimum", "maximum"))

Outputs = Mapping[Array, Sequence[Store]]


def in_outputs(space: Space, outputs: Outputs) -> Iterator[tuple[Node, Node]]:
    """Costly values that an output holds, each with its read."""
    for array, stores in outputs.items():
        if len(stores) != 1 or stores[0].adds or stores[0].guard is not TRUE:
            continue
        indices, value, ranges = stores[0][:3]
        is_whole = all(map(space.spans, indices, array.shape)) and value.axes == {*indices}
        if not (is_whole and len(ranges) == len(indices) == len(value.axes) and _is_costly(value)):
            continue
        read = Read(Array(array.name, array.dtype, array.shape, "in"), indices)
        yield value, read
        # PyTorch, too, takes these two as they were rounded.
        exact = unwidened(value)
        if exact is not value and (is_weighted_sum(exact) or peak_of_softmax(exact)):
            yield exact, cast(read, exact.dtype)


def _is_costly(value: Node) -> bool:
    nodes = (x for x in walk([value]) if x.is_loaded and x.dtype.is_float)
    return any(x.binds or (isinstance(x, Apply) and x.function not in _CHEAP) for x in nodes)


def residuals(
    space: Space, keeper: ValueKeeper, outputs: Outputs, *, only_nested: bool
) -> Iterator[tuple[Node, Read]]:
    """Reductions that are worth an array of their own, each with its read.

    None is larger than an output, unless it is smaller than an input: so scores are never held.
    """
    stores = [store for each in outputs.values() for store in each]
    results = [told_axes(space, store.indices) for store in stores]
    for node in (x for x in walk(stores) if isinstance(x, Reduce) and x.is_loaded):
        widths = [length(start, stop).number for _, start, stop in node.ranges]
        is_short = None not in widths and math.prod(filter(None, widths)) <= SHORT
        if is_short or (only_nested and not _is_nested(node)):
            continue
        if keeper.is_smaller(node.axes) or any(node.axes <= axes for axes in results):
            read = keeper.kept(node, "saved")
            if isinstance(read, Read) and all(map(formula, read.array.shape)):
                yield node, read


def _is_nested(node: Reduce) -> bool:
    """Whether each of its terms is a reduction too, as in the softmax of a product."""
    inner = (x for x in walk(node.operands) if isinstance(x, Reduce))
    return any(node.axes.union(node.binds) <= x.axes for x in inner)


def formula(size: Node, is_operand: bool = False) -> str | None:
    """As a signature would spell it, if it can."""
    match size:
        case Const(_, value):
            return str(value)
        case Scalar(_, name) if name.isidentifier():
            return name
        case Apply(_, "cast", (x,)) if x.dtype.is_integer:
            return formula(x, is_operand)
        case Apply(_, "minimum" | "maximum" as function, (x, y)):
            return (one := formula(x)) and (two := formula(y)) and f"{function[:3]}({one}, {two})"
        case Apply(_, "+" | "-" | "*" | "//" | "%" as function, (x, y)):
            if (one := formula(x, True)) and (two := formula(y, True)):
                return f"({one} {function} {two})" if is_operand else f"{one} {function} {two}"
    return None
