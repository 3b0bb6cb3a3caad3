"""The adjoint of an array's stores: each value gets that of the element where it ends up."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tilery.declared.derivative.algebra import both, negation, over, wide
from tilery.declared.derivative.gathers import are_apart, told_axes
from tilery.declared.derivative.space import Space
from tilery.declared.derivative.terms import AdjointTerm
from tilery.declared.graph import (
    ONE,
    TRUE,
    ZERO,
    Array,
    Node,
    Read,
    Store,
    apply,
    axes_of,
    cast,
    const,
)
from tilery_compiler.ir.types import BOOL, I64


def seeds(
    space: Space, stores: Sequence[Store], adjoint: Array
) -> Iterator[tuple[Node, AdjointTerm]]:
    for place, store in enumerate(stores):
        if not store.value.dtype.is_float:
            continue
        indices, dtype = store.indices, wide(store.value.dtype)
        value = cast(Read(adjoint, indices), dtype)
        guard = both(store.guard, *_is_kept(space, store, adjoint))
        if later := [x for x in stores[place + 1 :] if not (x.adds or are_apart(x, store))]:
            marks = tuple(x._replace(value=TRUE) for x in later)
            is_lost = Read(Array("overwritten", BOOL, adjoint.shape, "local", marks), indices)
            guard = both(guard, negation(is_lost))
        if not (store.adds or _reaches_once(space, store)):
            # Values that go to one place share its gradient, which is exact if they are one value.
            marks = (store._replace(value=const(1), adds=True),)
            count = Read(Array("repeats", I64, adjoint.shape, "local", marks), indices)
            value = over(value, cast(apply("maximum", count, ONE), dtype))
        yield store.value, AdjointTerm(value, guard, frozenset(each.axis for each in store.ranges))


def _is_kept(space: Space, store: Store, array: Array) -> Iterator[Node]:
    """That it is not outside. Where that is costly to tell, the read there gives 0 anyway."""
    for index, size in zip(store.indices, array.shape, strict=True):
        if index.is_loaded or space.extreme(index, 1) is not None:
            yield space.within(index, ZERO, size)


def _reaches_once(space: Space, store: Store) -> bool:
    """The language takes an element of a segment to tell its segment, if the value needs that."""
    told, axes = told_axes(space, store.indices), {each.axis for each in store.ranges}
    return axes_of(store.indices) <= told and axes <= told | store.value.axes
