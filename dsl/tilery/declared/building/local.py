"""Local arrays: their stores so far, and the least box around those."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tilery.declared.building.extents import Extent, extent_of
from tilery.declared.building.integers import converted, length
from tilery.declared.building.site import PendingWrite, Site
from tilery.declared.building.stores import store_of
from tilery.declared.graph import (
    TRUE,
    ZERO,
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
from tilery.language import limits
from tilery_compiler.ir.types import DType


@dataclass(frozen=True, eq=False)
class Local:
    """A local array after some stores. Its indices are still those that the source has."""

    site: Site
    name: str
    dtype: DType
    extents: tuple[Extent, ...]
    writes: tuple[PendingWrite, ...] = ()
    #: The indices of the loops around its last store.
    axes: Axes = frozenset()

    def written(self, write: PendingWrite, dtype: DType) -> Local:
        site, earlier = self.site, self.writes
        extents = map(self._grown, self.extents, write.indices)
        if write.guard is TRUE and not write.adds and _is_plain(write.indices):
            earlier = tuple(each for each in earlier if each.indices != write.indices)
        if len(earlier) >= limits.LOCAL_STORES:
            what, hint = f"the number of stores to `{self.name}`", "store along an axis"
            raise limits.exceeded(what, limits.LOCAL_STORES, site.span, hint)
        return Local(site, self.name, dtype, (*extents,), (*earlier, write), frozenset(site.loops))

    def _grown(self, extent: Extent, index: Node) -> Extent:
        site = self.site
        if (own := extent_of(site, index)) is not None:
            return extent.joined(own, site.signs)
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

        def guarded(write: PendingWrite, test: Node) -> PendingWrite:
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
        def final(write: PendingWrite) -> PendingWrite:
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
