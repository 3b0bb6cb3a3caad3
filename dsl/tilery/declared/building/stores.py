"""The ranges of a store, and the checks that it gives each place one value."""

from __future__ import annotations

from collections.abc import Sequence

from tilery.declared.affine import affine
from tilery.declared.building.collisions import colliding_axes
from tilery.declared.building.domain import parents_of
from tilery.declared.building.integers import length
from tilery.declared.building.site import PendingWrite, Site
from tilery.declared.graph import ONE, Axis, Node, Range, Store, axes_of


def store_of(site: Site, write: PendingWrite) -> Store:
    domain = site.domain
    used = domain.declared(axes_of([write.indices, write.value, write.guard]))
    # A sum has a term for each tuple, while storing one value again changes nothing.
    ranges = domain.ordered(domain.with_ancestors(used)) if write.adds else domain.covering(used)
    indices, value, guard, adds, span, loops = write
    return Store(indices, value, tuple(ranges), guard, adds, loops, span)


def check(site: Site, name: str, write: PendingWrite, shape: Sequence[Node] | None) -> None:
    if write.adds:
        return
    domain, placed = site.domain, axes_of(write.indices)
    known = set(placed)
    for child in reversed(domain.ranges.values()):
        if child.axis in known:
            known |= {parent for parent in parents_of([child]) if _may_partition(child, parent)}
    if missing := domain.declared(write.value.axes - known):
        axes = site.listed(missing)
        message = f"the value varies along `{axes}`, but the index of `{name}` does not"
        hint = f"reduce it first, as in `sum(value, {axes})`, or add the terms up with `+=`"
        site.doubt(site.error("unreduced-axis", message, hint))
        return
    ranges = domain.ordered(domain.with_ancestors(placed | write.guard.axes))
    bounds = {index: site.loop_bounds[index] for index in site.loops if index in site.loop_bounds}
    bounds |= {axis: (start, stop, ONE) for axis, start, stop in ranges}
    if varied := colliding_axes(write.indices, write.guard, bounds, shape):
        axes = " and ".join(f"`{axis.name}`" for axis in varied)
        message = f"this index gives one place of `{name}` for several values of {axes}"
        hint = "`+=` adds up all that go to one place; or give each place an axis, and reduce"
        site.doubt(site.error("repeated-place", message, hint))


def _may_partition(child: Range, parent: Axis) -> bool:
    """Whether the child's index may tell the parent's, as a segment's element tells its segment."""
    if parent not in child.start.axes & child.stop.axes:
        return False
    slopes = [affine(bound).slope(parent) for bound in (child.start, child.stop)]
    if slopes[0] is None or slopes[1] is None:
        return True
    width = length(child.start, child.stop)
    if width.number is not None:
        return width.number <= abs(slopes[0])
    # A width that only the call gives overlaps the next range, unless the step leaves it room.
    return slopes[0] == slopes[1] and abs(slopes[0]) > 1
