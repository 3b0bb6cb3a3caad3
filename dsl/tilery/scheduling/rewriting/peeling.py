"""Peels the ends off an axis, so that its interior needs no clamps, wraps or tests of borders."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial, reduce

from tilery.declared.affine import affine
from tilery.declared.graph import (
    BORDERS,
    FALSE,
    TRUE,
    ZERO,
    Apply,
    Axis,
    Node,
    Range,
    Read,
    Reduce,
    Store,
    apply,
    map_deep,
    rewritten,
    walk,
)
from tilery.scheduling.costs import Costs
from tilery.scheduling.domain import Domain
from tilery.scheduling.facts import formula
from tilery.scheduling.nodes import COMBINING, ceiling, frozen_axes, minus, plus, times, with_range
from tilery.scheduling.patterns import product_axes
from tilery.scheduling.stage import Write, owned_axes
from tilery_compiler.ir.types import I64

#: On a shorter axis, borders are most of the work anyway.
_SHORTEST_PEELED = 24


def free_ranges(store: Store, domain: Domain) -> list[Range]:
    """Those of a store that no loop, scan or other range depends on."""
    bounds = [store.ranges, *(x.ranges for x in walk([store]) if isinstance(x, Reduce))]
    parents = {a for ranges in bounds for each in ranges for x in each[1:] for a in x.axes}
    fixed = frozen_axes([store]) | parents
    return [x for x in store.ranges if x.axis not in fixed and domain.is_rectangular(x.axis)]


def peeled(write: Write, costs: Costs) -> list[Write]:
    """The interior of the axis that vectors will run along, and then its two ends as one."""
    if costs.domain.facts.is_gpu:
        return _peeled_scatter(write, costs.domain)
    store = rewritten(write.store, partial(_peeled_reduction, costs, write.store))
    steps = costs.steps(write.array, store.indices)
    ranges = sorted(free_ranges(store, costs.domain), key=lambda x: steps.get(x.axis) or 2**62)
    parts = [] if store.adds else _parts(store, ranges, costs.domain)
    return [write._replace(store=part) for part in parts or [store]]


def _peeled_scatter(write: Write, domain: Domain) -> list[Write]:
    """One thread makes all of a GPU's terms that may meet, and in an interior none do."""
    store = write.store
    if not store.adds or write.is_shared or store.loops:
        return [write]
    loose = (x for x in free_ranges(store, domain) if x.axis not in owned_axes(write))
    parts = _parts(store, sorted(loose, key=lambda x: -domain.extent(x.axis)), domain)
    if not parts:
        return [write]
    # A clamp may be a `minimum` of a `maximum`, which take a turn each.
    interior, ends = (write._replace(store=part) for part in parts)
    return [*_peeled_scatter(interior, domain), ends]


def _peeled_reduction(costs: Costs, store: Store, node: Node) -> Node:
    """As two, if vectors will run along one of its own axes."""
    if not (isinstance(node, Reduce) and node.kind in COMBINING) or product_axes(node):
        return node
    domain, steps = costs.domain, costs.least_steps(node)
    if any(steps.get(a) == 1 and domain.extent(a) >= _SHORTEST_PEELED for a in node.axes):
        return node
    terms = Store((), node.operands[0], node.ranges, node.guard, False, (), store.span)
    free = (x for x in free_ranges(terms, domain) if x.axis not in frozen_axes([store]))
    parts = _parts(terms, [x for x in free if steps.get(x.axis) == 1], domain)
    halves = [Reduce(node.kind, (x.value,), x.ranges, x.guard) for x in parts]
    return apply(COMBINING[node.kind], *halves) if halves else node


def _parts(store: Store, ranges: Sequence[Range], domain: Domain) -> list[Store]:
    """Along the first of the ranges that is long. Nothing, if that has no borders to leave out."""
    if not (long := [x for x in ranges if domain.extent(x.axis) >= _SHORTEST_PEELED]):
        return []
    (axis, start, stop), has_short_rows = long[0], long[0] is not ranges[0]
    lows, highs, plain = [start], [stop], dict[Node, Node]()
    # A scatter is peeled for the sake of its own indices.
    nodes = list(walk(store.indices if store.adds else [store]))
    reads = (x for read in nodes if isinstance(read, Read) for x in walk(read.indices))
    indices = {*(nodes if store.adds else reads)}
    for node in (node for node in nodes if axis in node.axes):
        is_test = node.dtype is not I64 if isinstance(node, Apply) else False
        for value, slacks in _pieces(node) if is_test or node in indices else ():
            if (found := _where_natural(slacks, axis, domain)) is not None:
                plain[node] = value
                lows, highs = [*lows, *found[0]], [*highs, *found[1]]
                break
    if not plain or (not has_short_rows and all(node not in indices for node in plain)):
        return []
    low = apply("minimum", _furthest("maximum", lows), stop)
    high = apply("maximum", _furthest("minimum", highs), low)
    inner = domain.derived(axis, axis.name, low, high)
    ends = domain.derived(
        axis, f"{axis.name}_edge", ZERO, plus(minus(low, start), minus(stop, high))
    )
    place, before = plus(start, ends.axis), minus(low, start)
    outer = apply("where", apply("<", ends.axis, before), place, plus(place, minus(high, low)))
    done: dict[Node, Node] = {}

    def without_borders(node: Node) -> Node:
        if node not in done and axis in node.axes:
            own = plain.get(node, node)
            done[node] = own.mapped(without_borders) if own is node else without_borders(own)
        return done.get(node, node)

    interior = map_deep(without_borders, store)
    return [with_range(interior, axis, inner, inner.axis), with_range(store, axis, ends, outer)]


def _where_natural(
    slacks: Sequence[Node], axis: Axis, domain: Domain
) -> tuple[list[Node], list[Node]] | None:
    """Starts and stops between which no slack is negative, if they leave most of the axis."""
    _, start, stop = domain.ranges[axis]
    lows, highs = [], []
    for slack in slacks:
        slope = affine(slack).slope(axis)
        rest = domain.extreme(affine(slack).without(axis).node, -1) if slope else None
        if not slope or rest is None or formula(rest) is None:
            return None
        if slope > 0:
            lows.append(ceiling(times(rest, -1), slope))
        else:
            highs.append(ceiling(plus(rest, 1), -slope))
    margins = [*(minus(x, start) for x in lows), *(minus(stop, x) for x in highs)]
    is_thin = all(4 * (domain.facts.about(x) or 0) <= domain.extent(axis) for x in margins)
    return (lows, highs) if is_thin else None


def _furthest(function: str, bounds: Sequence[Node]) -> Node:
    sign, kept = 1 if function == "maximum" else -1, dict[Node, Node]()
    for bound in bounds:
        form = affine(bound)
        other = kept.setdefault(key := (form - form.constant).node, bound)
        kept[key] = bound if sign * (form.constant - affine(other).constant) > 0 else other
    return reduce(partial(apply, function), kept.values())


def _pieces(node: Node) -> Iterator[tuple[Node, list[Node]]]:
    """Simpler values that it has wherever some slacks are not negative."""
    match node:
        case Apply(_, function, (x, y)) if isinstance(x, Node) and x.dtype is I64:
            if function in (*BORDERS, "%"):
                # `(i + N - 1) % N` is a way to write `(i - 1) % N`.
                for index in (x, minus(x, y)) if function in ("%", "wrapped") else (x,):
                    yield index, [index, plus(minus(y, index), -1)]
            elif function in ("minimum", "maximum"):
                for one, other in ((x, y), (y, x)):
                    yield one, [minus(other, one) if function == "minimum" else minus(one, other)]
            elif function in ("<", "<="):
                yield TRUE, [plus(minus(y, x), -(function == "<"))]
                yield FALSE, [plus(minus(x, y), -(function == "<="))]
