"""Reads with a `border`, whose indices cannot be solved.

Such a read is one of a padded array. The padded array's adjoint is gathered as any other is, and
only its margins are then added to the elements that they stand for.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce

from tilery.declared.affine import affine
from tilery.declared.derivative.algebra import plus
from tilery.declared.derivative.gathers import gathered
from tilery.declared.derivative.rebinding import Rebinder
from tilery.declared.derivative.space import Space
from tilery.declared.graph import (
    BORDERS,
    TRUE,
    ZERO,
    Apply,
    Array,
    Axis,
    Node,
    Store,
    apply,
    axes_of,
)


def _border(space: Space, index: Node, size: Node) -> str | None:
    match index:
        case Apply(_, function, (inner, own)) if function in (*BORDERS, "%") and own is size:
            if space.extreme(inner, 1) is not None:
                return function.replace("%", "wrapped")
    return None


def _borders(space: Space, array: Array, store: Store) -> tuple[str | None, ...]:
    return tuple(_border(space, *side) for side in zip(store.indices, array.shape, strict=True))


def unfolded(space: Space, array: Array, store: Store) -> Store:
    """As a store to the padded array."""
    pairs = zip(store.indices, _borders(space, array, store), strict=True)
    return store._replace(indices=tuple(x.children[0] if how else x for x, how in pairs))


def with_margins(
    rebind: Rebinder, array: Array, adds: Sequence[Store], axes: Sequence[Axis]
) -> Iterator[Store]:
    """Stores that add what `adds` give the margins. `axes` run over the array."""
    space, groups = rebind.space, dict[tuple[str | None, ...], list[Store]]()
    found = dict.fromkeys(_borders(space, array, store) for store in adds)
    usual = tuple(next(filter(None, column), None) for column in zip(*found, strict=True))
    for store in adds:
        if any(own := _borders(space, array, store)):
            # An index that stays inside suits any border.
            dims = zip(own, usual, store.indices, array.shape, strict=True)
            fits = all(x == y or (isinstance(i, Axis) and space.spans(i, n)) for x, y, i, n in dims)
            groups.setdefault(usual if fits else own, []).append(unfolded(space, array, store))
    for borders, stores in groups.items():
        places = [place for place, how in enumerate(borders) if how]
        ends = {place: _ends(space, [x.indices[place] for x in stores]) for place in places}
        for place in places:
            # A corner belongs to the first of its axes.
            padded: list[Node] = [*axes]
            padded[place] = _margin(space, *ends[place], array.shape[place], axes)
            for later in (x for x in places if x > place):
                padded[later] = space.axis(
                    axes[later].name, *ends[later], axes_of([*padded, *axes])
                )
            terms = [gathered(rebind, store, padded, searches=True) for store in stores]
            value = reduce(plus, (term.masked for term in terms if term))
            sides = zip(borders, padded, array.shape, strict=True)
            indices = tuple(space.folded(apply(how, x, n)) if how else x for how, x, n in sides)
            yield Store(
                indices, value, space.ordered(axes_of(padded)), TRUE, True, (), adds[0].span
            )


def _ends(space: Space, indices: Sequence[Node]) -> tuple[Node, Node]:
    def outermost(function: str, sign: int) -> Node:
        ends = (end for index in indices if (end := space.extreme(index, sign)))
        return reduce(lambda x, y: space.folded(apply(function, x, y)), ends)

    return outermost("minimum", -1), (affine(outermost("maximum", 1)) + 1).node


def _margin(space: Space, start: Node, stop: Node, size: Node, taken: Sequence[Axis]) -> Node:
    """An index that runs from `start` up to 0, and then from `size` up to `stop`."""
    first = (affine(space.natural((affine(start) * -1).node)) * -1).node
    axis = space.axis("margin", first, space.natural((affine(stop) - affine(size)).node), taken)
    is_before = space.folded(apply("<", axis, ZERO))
    return space.folded(apply("where", is_before, axis, (affine(axis) + affine(size)).node))
