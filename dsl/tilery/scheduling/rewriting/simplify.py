"""Reshapes a store's reductions in ways that pay however it is tiled."""

from __future__ import annotations

import itertools
import math
from functools import partial, reduce

from tilery.declared.affine import affine
from tilery.declared.graph import (
    ZERO,
    Apply,
    Axis,
    Loop,
    Node,
    Range,
    Reduce,
    Scan,
    Store,
    all_of,
    apply,
    axes_of,
    cast,
    conjuncts,
    identity,
    replace_part,
    rewritten,
    substituted,
    walk,
)
from tilery.declared.ranges import choices, tightened
from tilery.scheduling.domain import Domain
from tilery.scheduling.nodes import COMBINING, extreme_so_far, frozen_axes, masked, minus, plus
from tilery.scheduling.patterns import product_axes
from tilery.scheduling.rewriting.folding import folded
from tilery.scheduling.slicing import sliced_final, with_sliced_loops

#: The longest axis that is unrolled, and the most nodes that a reduction may grow to.
LONGEST_UNROLLED, _MOST_UNROLLED = 16, 180


class GraphSimplifier:
    def __init__(self, domain: Domain) -> None:
        self._domain = domain

    def __call__(self, store: Store, *, unrolls: bool = False) -> Store:
        """Folding needs each axis's range, and changing ranges needs them settled again."""
        settled = self._domain.settled
        store = with_sliced_loops(rewritten(store, sliced_final))
        store = rewritten(settled(store), partial(folded, self._domain))
        reshaped = rewritten(store, partial(self._reshaped, frozen_axes([store]), unrolls))
        if reshaped != store:
            store = rewritten(settled(reshaped), partial(folded, self._domain))
        store = settled(store)
        self._domain.guess_loaded_extents(store)
        return store

    def _reshaped(self, frozen: set[Axis], unrolls: bool, node: Node) -> Node:
        if not isinstance(node, Reduce):
            return node
        if node.kind == "sum" and (parts := _normalization(node)):
            weights, scale = parts
            return apply(
                "*", self._reshaped(frozen, unrolls, replace_part(node, operands=(weights,))), scale
            )
        if frozen.isdisjoint(node.binds) and (scan := _scan_of_totals(node)):
            return replace_part(scan, operands=(self._reshaped(frozen, unrolls, scan.operands[0]),))  # type: ignore[no-any-return]
        if not frozen.isdisjoint((merged := _merged(node)).binds):
            return node
        node = self._shifted(_tightened(merged))
        return self._unrolled(node) if unrolls else node

    def _shifted(self, node: Reduce) -> Reduce:
        """A window that slides counts from its own start, so that neighbours go in step."""
        has_product = any(isinstance(x, Reduce) and product_axes(x) for x in walk([node]))
        if node.kind in ("argmax", "argmin") or has_product:
            return node
        for place, (axis, start, stop) in enumerate(node.ranges):
            lows, highs = choices(start, "maximum"), choices(stop, "minimum")
            for low, high in itertools.product(lows, highs):
                if low.axes and not low.is_loaded and not minus(high, low).axes:
                    own = self._domain.derived(axis, axis.name, ZERO, minus(high, low))
                    tests = [apply("<=", x, axis) for x in lows if x is not low]
                    tests += [apply("<", axis, x) for x in highs if x is not high]
                    later = node.operands, node.ranges[place + 1 :], all_of([node.guard, *tests])
                    operands, rest, guard = substituted(later, {axis: plus(low, own.axis)})
                    ranges = (*node.ranges[:place], own, *rest)
                    return self._shifted(
                        replace_part(node, operands=operands, ranges=ranges, guard=guard)
                    )
        return node

    def _unrolled(self, node: Reduce) -> Node:
        """Short axes become terms, the innermost first. A product keeps them as its depth."""
        if node.kind not in COMBINING:
            return node
        inside = list(walk(node.children))
        groups, volume = product_axes(node), self._domain.volume
        is_deep = math.prod(map(self._length, node.ranges)) >= 8
        if groups and is_deep and min(volume(x & self._domain.ranges.keys()) for x in groups) >= 8:
            return node
        for place in reversed(range(len(node.ranges))):
            axis, start, stop = node.ranges[place]
            count, size = affine(minus(stop, start)).number, sum(axis in x.axes for x in inside)
            others = (*node.ranges[:place], *node.ranges[place + 1 :])
            if count is None or count > LONGEST_UNROLLED or count * size > _MOST_UNROLLED:
                continue
            if (
                any(axis in x.axes and (x.binds or isinstance(x, Loop)) for x in inside)
                and count > 4
            ):
                continue
            if any(axis in bound.axes for each in others for bound in each[1:]):
                continue
            nothing: Node = identity(node.kind, node.dtype)
            own = [x for x in conjuncts(node.guard) if axis in x.axes or not others]
            term = masked(node.operands[0], all_of(own), nothing)
            terms = [substituted(term, {axis: plus(start, step)}) for step in range(count)]
            skips_nan = node.kind in ("max", "min") and node.dtype.is_float
            if skips_nan and not self._domain.facts.is_gpu:
                total = reduce(partial(extreme_so_far, node.kind), terms, nothing)
            else:
                terms += [nothing] * ((skips_nan and not others) or not terms)
                total = reduce(partial(apply, COMBINING[node.kind]), terms)
            if not others:
                return total
            guard = all_of(x for x in conjuncts(node.guard) if x not in own)
            rest = replace_part(node, operands=(total,), ranges=others, guard=guard)
            return self._unrolled(rest)
        return node

    def _length(self, each: Range) -> int:
        return self._domain.facts.about(minus(each.stop, each.start)) or 32


def _normalization(node: Reduce) -> tuple[Node, Node] | None:
    """A sum's terms with a softmax's powers in place of its weights, and the factor left over."""

    def split(factor: Node) -> tuple[Node, Node] | None:
        match factor:
            case Apply(_, "normalized", (power, scale)) if scale.axes.isdisjoint(node.binds):
                return power, scale
            case Apply(dtype, "cast", (x,)) if dtype.is_float and (parts := split(x)):
                return cast(parts[0], dtype), parts[1]
            case Apply(_, "*", (x, y)):
                if parts := split(x):
                    return apply("*", parts[0], y), parts[1]
                if parts := split(y):
                    return apply("*", x, parts[0]), parts[1]
        return None

    found = split(node.operands[0])
    return found and (found[0], cast(found[1], node.dtype))


def _scan_of_totals(node: Reduce) -> Scan | None:
    """A total of many running sums, as one running sum of totals."""
    scan = node.operands[0]
    if not (isinstance(scan, Scan) and scan.kind == node.kind == "sum"):
        return None
    inner = axes_of([scan.index, scan.guard, *scan.range])
    outer = axes_of([node.guard, *itertools.chain(*node.ranges)])
    if scan.range.axis in outer or not inner.isdisjoint(node.binds):
        return None
    return replace_part(scan, operands=(replace_part(node, operands=scan.operands),))  # type: ignore[no-any-return]


def _merged(node: Reduce) -> Reduce:
    """A reduction of a reduction of the same kind is one."""
    inner = node.operands[0]
    if not (isinstance(inner, Reduce) and inner.kind == node.kind and node.kind in COMBINING):
        return node
    if not {*inner.binds}.isdisjoint([*node.binds, *node.axes]):
        return node
    guard = all_of([node.guard, inner.guard])
    return replace_part(inner, ranges=(*node.ranges, *inner.ranges), guard=guard)  # type: ignore[no-any-return]


def _tightened(node: Reduce) -> Reduce:
    """A condition such as `j < i + 1` becomes a bound of the last of its axes."""
    tests = conjuncts(node.guard)
    ranges, rest = tightened(node.ranges, all_of(x for x in tests if not x.is_loaded), steepest=1)
    guard = all_of(x for x in tests if x.is_loaded or x in conjuncts(rest))
    return replace_part(node, ranges=tuple(ranges), guard=guard)  # type: ignore[no-any-return]
