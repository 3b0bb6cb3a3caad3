"""How far the indices of a local array reach, in terms of sizes and scalars."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache, partial, reduce
from typing import NamedTuple

from tilery.declared.affine import Affine, affine
from tilery.declared.building.integers import Signs, length
from tilery.declared.building.site import Site
from tilery.declared.graph import ZERO, Apply, Axis, Node, apply


class Extent(NamedTuple):
    """Along one axis: from the least of `starts` up to the greatest of `stops`."""

    starts: tuple[Node, ...] = ()
    stops: tuple[Node, ...] = ()

    @property
    def start(self) -> Node:
        return reduce(partial(apply, "minimum"), self.starts)

    @property
    def stop(self) -> Node:
        return reduce(partial(apply, "maximum"), self.stops)

    def joined(self, other: Extent, signs: Signs) -> Extent:
        def outermost(bounds: Iterable[Node], sign: int) -> tuple[Node, ...]:
            kept: list[Node] = []
            for new in bounds:
                if not any(signs.is_natural(length(new, old) * sign) for old in kept):
                    kept = [old for old in kept if not signs.is_natural(length(old, new) * sign)]
                    kept.append(new)
            return tuple(kept)

        starts, stops = self.starts + other.starts, self.stops + other.stops
        return Extent(outermost(starts, -1), outermost(stops, 1))

    def holds(self, other: Extent, signs: Signs) -> bool:
        """For sizes that are not tiny."""
        is_ordered = partial(signs.is_natural, if_large=True)
        starts = (any(is_ordered(length(x, y)) for x in self.starts) for y in other.starts)
        stops = (any(is_ordered(length(y, x)) for x in self.stops) for y in other.stops)
        return all(starts) and all(stops)


def extent_of(site: Site, index: Node) -> Extent | None:
    """None if it cannot be told. A `sign` of 1 asks for a greatest value, and -1 for a least."""
    order: dict[Node, int] = {x: n for n, x in enumerate([*site.loops, *site.domain.ranges])}

    def extreme(form: Affine, sign: int) -> Affine | None:
        if any(term.is_loaded for term in form.terms):
            return None
        if not (varying := [term for term in form.terms if term.axes]):
            return form
        # A child goes before its parent, whose term its bound may cancel.
        term = max(varying, key=lambda x: order.get(x, len(order)))
        factor = form.terms[term]
        end = end_of(term, sign if factor > 0 else -sign)
        return None if end is None else extreme(form.without(term) + end * factor, sign)

    def is_size(node: Node) -> bool:
        return site.signs.is_natural(affine(node))

    def rising(function: str, operands: Iterable[Node], sign: int) -> Affine | None:
        ends = [extreme(affine(x), sign) for x in operands]
        nodes = [end.node for end in ends if end is not None]
        if len(nodes) < len(ends):
            return None
        is_zero = function in ("*", "//") and ZERO in nodes
        return affine(ZERO if is_zero else apply(function, *nodes))

    @cache
    def end_of(term: Node, sign: int) -> Affine | None:
        match term:
            case Axis() if term in site.domain.ranges:
                _, start, stop = site.domain.ranges[term]
                return affine(stop) - 1 if sign > 0 else affine(start)
            case Axis() if term in site.loop_bounds:
                first, last, step = map(affine, site.loop_bounds[term])
                if step.number is not None:
                    return last - sign if step.number * sign > 0 else first
            case Apply(_, "*", (x, y)) if is_size(x) or is_size(y):
                return rising("*", (x, y), sign)
            case Apply(_, "//", (x, y)) if is_size(y):
                return rising("//", (x, y), sign)
            case Apply(_, "%", (_, y)) if is_size(y):
                return affine(y) - 1 if sign > 0 else Affine({})
            case Apply(_, "minimum" | "maximum" as function, operands):
                return rising(function, operands, sign)
        return None

    low, high = (extreme(affine(index), sign) for sign in (-1, 1))
    return None if low is None or high is None else Extent((low.node,), ((high + 1).node,))
