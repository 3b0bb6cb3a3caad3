"""Local arrays, and their extents: the least box around what is stored in them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import NamedTuple

from tilery.declared.affine import Affine, affine
from tilery.declared.building.integers import Signs, converted, length
from tilery.declared.building.site import Site, Write
from tilery.declared.building.stores import store_of
from tilery.declared.graph import (
    TRUE,
    ZERO,
    Apply,
    Array,
    Axes,
    Axis,
    Node,
    Read,
    Variable,
    all_of,
    apply,
    conjuncts,
    walk,
)
from tilery_compiler.ir.types import DType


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


@dataclass(frozen=True, eq=False)
class Local:
    """A local array after some stores. Its indices are still those that the source has."""

    site: Site
    name: str
    dtype: DType
    extents: tuple[Extent, ...]
    writes: tuple[Write, ...] = ()
    #: The indices of the loops around its last store.
    axes: Axes = frozenset()

    def written(self, write: Write, dtype: DType) -> Local:
        site, earlier = self.site, self.writes
        extents = map(self._grown, self.extents, write.indices)
        if write.guard is TRUE and not write.adds and _is_plain(write.indices):
            earlier = tuple(each for each in earlier if each.indices != write.indices)
        return Local(site, self.name, dtype, (*extents,), (*earlier, write), frozenset(site.loops))

    def _grown(self, extent: Extent, index: Node) -> Extent:
        site = self.site
        low, high = (_extreme(site, affine(index), sign) for sign in (-1, 1))
        if low is not None and high is not None:
            return extent.joined(Extent((low.node,), ((high + 1).node,)), site.signs)
        ranges = site.domain.ordered(site.domain.with_ancestors(index.axes))
        is_data = any(isinstance(node, Read | Variable) for node in walk([index, *ranges]))
        if not (is_data and extent.starts):
            message = f"this index does not tell how large the local array `{self.name}` is"
            hint = f"store zeros first, as in `{self.name}[b] = 0` after `axis b < B`"
            if extent.starts:
                hint = "read at a computed index instead, or store to an `out` array"
            raise site.error("local-extent", message, hint)
        return extent

    def merged(self, condition: Node, other: Local) -> Local:
        """This one where `condition` holds, and otherwise the other."""
        site, pairs = self.site, enumerate(zip(self.writes, other.writes, strict=False))
        shared = next((n for n, (x, y) in pairs if x is not y), None)
        shared = min(len(self.writes), len(other.writes)) if shared is None else shared

        def guarded(write: Write, test: Node) -> Write:
            guard = all_of([*conjuncts(write.guard), *conjuncts(test)])
            if guard is not write.guard and site.domain.declared(test.axes):
                message = "a condition that has axes cannot choose between local arrays"
                raise site.error("unsupported", message, "choose their elements with `where`")
            return write._replace(guard=guard)

        writes = [*self.writes[:shared], *(guarded(x, condition) for x in self.writes[shared:])]
        writes += (guarded(x, apply("~", condition)) for x in other.writes[shared:])
        pairs_of_extents = zip(self.extents, other.extents, strict=True)
        extents = tuple(x.joined(y, site.signs) for x, y in pairs_of_extents)
        return replace(self, extents=extents, writes=tuple(writes), axes=frozenset(site.loops))

    def shifted(self, indices: Sequence[Node]) -> tuple[Node, ...]:
        """As indices of `array`, which starts at 0."""
        pairs = zip(indices, (extent.start for extent in self.extents), strict=True)
        return tuple(x if start is ZERO else length(start, x).node for x, start in pairs)

    @cached_property
    def array(self) -> Array:
        def final(write: Write) -> Write:
            value = converted(write.value, self.dtype)
            return write._replace(indices=self.shifted(write.indices), value=value)

        stores = tuple(store_of(self.site, final(write)) for write in self.writes)
        shape = tuple(self.site.signs.count(each.start, each.stop) for each in self.extents)
        return Array(self.name, self.dtype, shape, "local", stores, self.axes)

    def at(self, axes: tuple[Axis, ...]) -> Node:
        """Its elements, for axes that run over its extents."""
        last = self.writes[-1]
        if last.indices == axes and last.guard is TRUE and not last.adds:
            return converted(last.value, self.dtype)
        return Read(self.array, self.shifted(axes)).at(last.span)


def _is_plain(indices: Sequence[Node]) -> bool:
    """Whether a later store at these indices reaches all that an earlier one did."""
    return all(isinstance(index, Axis) or not index.axes for index in indices)


def _extreme(site: Site, form: Affine, sign: int) -> Affine | None:
    """The greatest value, or for a `sign` of -1 the least, in terms of sizes and scalars."""
    if any(term.is_loaded for term in form.terms):
        return None
    if not (varying := [term for term in form.terms if term.axes]):
        return form
    # A child goes before its parent, whose term its bound may cancel.
    order = [*site.loops, *site.domain.ranges]
    term = max(varying, key=lambda x: order.index(x) if x in order else len(order))
    factor = form.terms[term]
    end = _end(site, term, sign if factor > 0 else -sign)
    return None if end is None else _extreme(site, form.without(term) + end * factor, sign)


def _end(site: Site, term: Node, sign: int) -> Affine | None:
    def is_size(node: Node) -> bool:
        return site.signs.is_natural(affine(node))

    def through(function: str, *operands: Node) -> Affine | None:
        ends = [_extreme(site, affine(x), sign) for x in operands]
        nodes = [end.node for end in ends if end is not None]
        return affine(apply(function, *nodes)) if len(nodes) == len(ends) else None

    match term:
        case Axis() if term in site.domain.ranges:
            _, start, stop = site.domain.ranges[term]
            return affine(stop) - 1 if sign > 0 else affine(start)
        case Axis() if term in site.loop_bounds:
            return _loop_end(site.loop_bounds[term], sign)
        case Apply(_, "*", (x, y)) if is_size(x) or is_size(y):
            return through("*", x, y)
        case Apply(_, "//", (x, y)) if is_size(y):
            end = _extreme(site, affine(x), sign)
            return end if end is not None and end.number == 0 else through("//", x, y)
        case Apply(_, "%", (_, y)) if is_size(y):
            return affine(y) - 1 if sign > 0 else Affine({})
        case Apply(_, "minimum" | "maximum" as function, operands):
            return through(function, *operands)
    return None


def _loop_end(bounds: Sequence[Node], sign: int) -> Affine | None:
    start, stop, step = map(affine, bounds)
    if step.number is None:
        return None
    return stop - sign if step.number * sign > 0 else start
