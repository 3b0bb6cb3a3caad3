"""The adjoint of an array's reads: each adds to the element that it read.

Those whose indices can be solved become one store with `=`. The rest stay stores with `+=`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import combinations, product

from tilery.declared.affine import affine
from tilery.declared.derivative.algebra import masked, plus, wide
from tilery.declared.derivative.borders import unfolded, with_margins
from tilery.declared.derivative.gathers import are_apart, gathered, stride_of, told_axes
from tilery.declared.derivative.keeping import ValueKeeper
from tilery.declared.derivative.rebinding import Rebinder
from tilery.declared.derivative.space import Space
from tilery.declared.graph import TRUE, ZERO, Array, Axis, Node, Store, apply, axes_of, const

#: Each is a store of its own.
_MOST_PHASES = 9


def element_axes(space: Space, shape: Sequence[Node], like: Sequence[Store]) -> tuple[Axis, ...]:
    """Axes over a shape. They are those of some stores where they can be, or have their names."""
    axes: list[Axis] = []
    for place, size in enumerate(shape):
        used = [x for store in like for x in space.ordered(store.indices[place].axes)]
        used.sort(key=lambda each: not space.spans(each.axis, size))
        if used and space.spans(used[0].axis, size) and used[0].axis not in axes:
            axes.append(used[0].axis)
        else:
            axes.append(space.axis(used[0].axis.name if used else "at", ZERO, size, axes))
    return tuple(axes)


def transposed(
    rebind: Rebinder, keeper: ValueKeeper, array: Array, adds: list[Store]
) -> list[Store]:
    """Stores that give what `adds` would add to zeros."""
    space, inner = rebind.space, [unfolded(rebind.space, array, store) for store in adds]
    if inner == adds and _are_distinct(space, adds):
        return [x._replace(value=masked(x.value, x.guard), guard=TRUE, adds=False) for x in adds]
    axes = element_axes(space, array.shape, inner)
    is_solved = [gathered(rebind, store, axes) is not None for store in inner]
    rest = [store for store, solved in zip(adds, is_solved, strict=True) if not solved]
    kept = keeper.before_shifting([x for x, solved in zip(adds, is_solved, strict=True) if solved])
    if not kept:
        return rest
    inner = [unfolded(space, array, store) for store in kept]
    stores = []
    for indices in _phases(space, array, inner, axes):
        value = reduce(plus, _values(rebind, inner, indices))
        ranges = space.ordered(axes_of(indices))
        stores.append(Store.plain(indices, value, ranges, adds[0].span))
    return [*stores, *with_margins(rebind, array, kept, axes), *rest]


def _phases(
    space: Space, array: Array, adds: Sequence[Store], axes: Sequence[Axis]
) -> Iterator[tuple[Node, ...]]:
    """Indices that together cover an array. For a stride of 2, even and odd places go apart.

    Each phase then has only the terms that reach it, and needs no division.
    """
    strides = [math.lcm(*(stride_of(x, place) for x in adds)) for place in range(len(axes))]
    if math.prod(strides) > _MOST_PHASES:
        strides = [1] * len(axes)
    coarse: list[Axis] = []
    for axis, size, stride in zip(axes, array.shape, strides, strict=True):
        count = space.folded(apply("//", (affine(size) + (stride - 1)).node, const(stride)))
        coarse.append(axis if stride == 1 else space.axis(axis.name, ZERO, count, [*axes, *coarse]))
    for phase in product(*map(range, strides)):
        yield tuple(
            (affine(x) * n + r).node for x, n, r in zip(coarse, strides, phase, strict=True)
        )


def element(rebind: Rebinder, array: Array, adds: list[Store], indices: Sequence[Node]) -> Node:
    """What `adds` add to one element, at whatever cost."""
    space = rebind.space
    inner = [unfolded(space, array, store) for store in adds]
    inner += with_margins(rebind, array, adds, element_axes(space, array.shape, inner))
    return reduce(plus, [const(0, wide(array.dtype)), *_values(rebind, inner, indices)])


def _values(rebind: Rebinder, adds: list[Store], indices: Sequence[Node]) -> Iterator[Node]:
    terms = (gathered(rebind, store, indices, searches=True) for store in adds)
    return (term.masked for term in terms if term)


def _are_distinct(space: Space, adds: Sequence[Store]) -> bool:
    """Whether no element gets two terms."""
    for store in adds:
        if {each.axis for each in store.ranges} != told_axes(space, store.indices):
            return False
    return all(are_apart(*pair) for pair in combinations(adds, 2))
