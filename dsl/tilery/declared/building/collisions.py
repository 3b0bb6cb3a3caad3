"""Finds an index that computes one place twice, as `y[i + j]` and `y[i // 2]` do.

It looks for two tuples that collide, among the first few of each axis and those that the index's
constants suggest. Sizes are taken to be large, and a collision counts only if it shows whichever of
them is the largest. So nothing is refused on a guess: what depends on an array is let through.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import combinations, islice, permutations
from typing import Any

from tilery.declared.affine import affine
from tilery.declared.graph import Apply, Axis, Const, Node, Scalar, axes_of, walk

#: The start, stop and step of each axis, parents first.
Bounds = Mapping[Axis, Sequence[Node]]
Point = dict[Node, Any]

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "neg": operator.neg,
    "//": operator.floordiv, "%": operator.mod, "&": operator.and_, "|": operator.or_,
    "^": operator.xor, "<": operator.lt, "<=": operator.le, "==": operator.eq, "!=": operator.ne,
    ">>": operator.rshift, "<<": lambda x, count: x << min(count, 64),
    "~": lambda x: not x if isinstance(x, bool) else ~x,
    "minimum": min, "maximum": max, "abs": abs, "cast": lambda x: x,
    "where": lambda condition, x, y: x if condition else y,
}  # fmt: skip
_ORDERS, _CONSTANTS, _AXES = 24, 6, 8


def colliding_axes(
    indices: Sequence[Node], guard: Node, bounds: Bounds, shape: Sequence[Node] | None
) -> tuple[Axis, ...]:
    """Along which two tuples give one place within `shape`. Empty if none are found."""
    loose = _undetermined(indices, bounds)[:_AXES]
    if not loose:
        return ()
    nodes = walk([tuple(indices), guard, tuple(shape or ()), *map(tuple, bounds.values())])
    scalars = [node for node in nodes if isinstance(node, Scalar)]
    numbers = {abs(x.value) for x in walk(indices) if isinstance(x, Const) and x.dtype.is_integer}
    offsets = sorted({0, 1, 2, 3, *map(int, sorted(numbers)[:_CONSTANTS])})

    def collides(varied: Sequence[Axis], sizes: Point) -> bool | None:
        """None if these sizes leave nothing to store."""
        places = []
        for point in _points(list(bounds.items()), dict.fromkeys(varied, offsets), sizes):
            place = tuple(_value(index, point) for index in indices)
            sides = zip(place, shape or (), strict=False)
            if _value(guard, point) and all(0 <= x < _value(size, point) for x, size in sides):
                places.append(place)
        return len(set(places)) < len(places) if places else None

    def always_collides(varied: Sequence[Axis]) -> bool:
        is_found = False
        for order in islice(permutations(scalars), _ORDERS):
            sizes: Point = {name: 100_003 * 7**rank for rank, name in enumerate(order)}
            if (verdict := collides(varied, sizes)) is False:
                return False
            is_found |= bool(verdict)
        return is_found

    for varied in (*combinations(loose, 1), *combinations(loose, 2)):
        with suppress(KeyError, ArithmeticError, ValueError):
            if always_collides(varied):
                return varied
    return ()


def _undetermined(indices: Sequence[Node], bounds: Bounds) -> list[Axis]:
    """The axes of the indices, but for those that can plainly be solved for."""
    loose = set(axes_of(indices))
    for index in [*indices] * len(indices):
        if len(own := index.axes & loose) == 1 and affine(index).slope(*own):
            loose -= own
    return [axis for axis in bounds if axis in loose]


def _points(
    bounds: Sequence[tuple[Axis, Sequence[Node]]], offsets: Mapping[Axis, list[int]], point: Point
) -> Iterator[Point]:
    """An axis that has no offsets stands in the middle of its range."""
    if not bounds:
        yield dict(point)
        return
    (axis, own), *rest = bounds
    known = dict(point)
    values = range(*(_value(bound, known) for bound in own))
    for offset in offsets.get(axis, [len(values) // 2]):
        if offset < len(values):
            yield from _points(rest, offsets, {**point, axis: values[offset]})


def _value(root: Node, known: Point) -> Any:
    """Raises KeyError for what only a call can tell."""
    for node in () if root in known else walk([root]):
        if isinstance(node, Apply | Scalar) and node.dtype.is_float:
            raise KeyError(node)
        if isinstance(node, Const):
            known[node] = node.value
        elif isinstance(node, Apply) and node not in known:
            number = _FUNCTIONS[node.function](*(known[x] for x in node.arguments))
            known[node] = node.dtype.wrap(int(number)) if node.dtype.is_integer else bool(number)
        elif node not in known:
            raise KeyError(node)
    return known[root]
