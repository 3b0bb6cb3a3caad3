"""Reads and stores, of parameters and of local arrays."""

from __future__ import annotations

from tilery.declared.building import stores
from tilery.declared.building.extents import Extent
from tilery.declared.building.integers import as_index
from tilery.declared.building.local import Local
from tilery.declared.building.site import PendingWrite, Site
from tilery.declared.graph import BORDERS, ZERO, Array, Node, Read, all_of, apply, is_within
from tilery_compiler.ir.types import DType

_BORDER_FUNCTIONS = {border: function for function, border in BORDERS.items()}


def read(site: Site, subject: Array | Local, *given: Node, border: str | None) -> list[Node]:
    """The element, and whether it is inside the array."""
    indices = tuple(map(as_index, given))
    if isinstance(subject, Local):
        indices, subject = subject.shifted(indices), subject.array
    sides = list(zip(indices, subject.shape, strict=True))
    if border is not None:
        indices = tuple(apply(_BORDER_FUNCTIONS[border], *side) for side in sides)
    return [Read(subject, indices), all_of(is_within(index, ZERO, size) for index, size in sides)]


def store(
    site: Site, subject: Array | Local, value: Node, mask: Node, *given: Node, adds: bool
) -> list[Local]:
    """Gives a local array as it is afterwards, with the value's type."""
    write = PendingWrite(tuple(map(as_index, given)), value, site.guard(mask), adds, site.span)
    if isinstance(subject, Local):
        stores.check(site, subject.name, write, None)
        return [subject.written(write, value.dtype)]
    stores.check(site, subject.name, write, subject.shape)
    site.writes.append((subject, write))
    return []


def new_local(site: Site, *, name: str, dtype: DType, rank: int) -> Local:
    return Local(site, name, dtype, (Extent(),) * rank)


def local_shape(site: Site, local: Local) -> list[Node]:
    for extent in local.extents:
        starts = Extent(extent.starts)
        if ZERO not in extent.starts or not Extent((ZERO,)).holds(starts, site.signs):
            message = f"`{local.name}` does not start at 0, so it has no shape to count back from"
            hint = "use the bounds of its axes; the element at -1 is written `0 - 1`"
            raise site.error("bad-index", message, hint)
    return [extent.stop for extent in local.extents]
