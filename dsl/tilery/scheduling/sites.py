"""Where in a stage's loops each value is computed, and how its accesses step through memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tilery.declared.affine import affine
from tilery.declared.graph import (
    BORDERS,
    Apply,
    Array,
    Axis,
    Final,
    Loop,
    Node,
    Reduce,
    axes_of,
    nodes_in,
)
from tilery.scheduling.domain import Domain
from tilery.scheduling.memory import Memory
from tilery.scheduling.patterns import narrowed, sides
from tilery.scheduling.stage import Product, Write, repeated_by

#: These follow their first operand, but for jumps.
_PIECEWISE = (*BORDERS, "%", "minimum", "maximum")


class ValueSite(NamedTuple):
    """`nest` has the axes of the grid and the loops around the value, outermost first."""

    node: Node
    nest: tuple[Axis, ...]


def nest_of(write: Write, grid: Sequence[Axis]) -> tuple[Axis, ...]:
    counters = [loop.index for loop in write.store.loops]
    return (*grid, *(axis for axis in write.axes if axis not in grid), *counters)


def sites_of(
    parts: Iterable[object],
    nest: tuple[Axis, ...],
    products: Mapping[Reduce, Product],
    fixed: int | None = None,
) -> Iterator[ValueSite]:
    """Parents first. A value leaves the loops that it does not need, but not the `fixed` first.

    Without `fixed`, no reduction is repeated at all, as if each were kept in scratch.
    """
    seen, pending = set[ValueSite](), [(node, nest) for node in nodes_in(parts)]
    while pending:
        node, around = pending.pop()
        if fixed is None and isinstance(node, Reduce):
            around = tuple(axis for axis in dict.fromkeys(around) if axis in node.axes)
        depth = max((place + 1 for place, a in enumerate(around) if a in node.axes), default=0)
        if (
            site := ValueSite(node, around[: max(depth, fixed or 0)])
        ) not in seen and node.children:
            seen.add(site)
            yield site
            inner = (*site.nest, *_opened_by(node, site.nest))
            pending += ((child, inner) for child in _operands(node, products))


def _opened_by(node: Node, nest: Sequence[Axis]) -> Sequence[Axis]:
    if isinstance(node, Final):
        return [each.axis for each in node.loop.ranges if each.axis not in nest]
    return repeated_by(node)


def _operands(node: Node, products: Mapping[Reduce, Product]) -> Iterable[Node]:
    """A `dot` never computes the terms of its sum."""
    if isinstance(node, Reduce) and (product := products.get(node)):
        found = sides(node.operands[0], node.guard, product.rows, product.columns)
        assert found
        return nodes_in([narrowed(*found), node.guard, node.ranges])
    if isinstance(node, Loop):
        return nodes_in([node.firsts, node.nexts, node.bounds])
    return node.children


def steps_of(
    array: Array, indices: Sequence[Node], domain: Domain, memory: Memory
) -> dict[Axis, int | None]:
    """Roughly how many elements a step along each axis moves by. None if that varies."""
    strides, found = memory.strides(array), {}
    for axis in domain.ordered(axes_of(indices)):
        slopes = [slope_of(index, axis, domain) for index in indices]
        parts = [n * stride for n, stride in zip(slopes, strides, strict=True) if n is not None]
        found[axis] = abs(sum(parts)) if len(parts) == len(slopes) else None
    return found


def slope_of(index: Node, axis: Axis, domain: Domain) -> int | None:
    total = 0
    for term, factor in affine(index).terms.items():
        slope: int | None = None
        match term:
            case _ if term is axis or axis not in term.axes:
                slope = int(term is axis)
            case Apply(_, "*", (x, y)) if axis not in x.axes & y.axes:
                moving, fixed = (x, y) if axis in x.axes else (y, x)
                inner, about = slope_of(moving, axis, domain), domain.facts.about(fixed)
                slope = inner * about if inner and about else None
            case Apply(_, "minimum" | "maximum", (x, y)) if axis not in x.axes:
                slope = slope_of(y, axis, domain)
            case Apply(_, function, (x, y)) if function in _PIECEWISE and axis not in y.axes:
                slope = slope_of(x, axis, domain)
        if slope is None:
            return None
        total += slope * factor
    return total
