"""Brings a derivative into the form that the language can spell: reductions have no guard."""

from __future__ import annotations

import math
from collections.abc import Iterable

from tilery.declared.affine import affine
from tilery.declared.derivative.algebra import both, factors, masked, product, vanishes
from tilery.declared.derivative.bounds import SHORT
from tilery.declared.derivative.rebinding import Rebinder, Values
from tilery.declared.derivative.refusals import no_rule
from tilery.declared.derivative.space import Space
from tilery.declared.graph import (
    TRUE,
    Array,
    Axes,
    Node,
    Range,
    Read,
    Reduce,
    Scan,
    Store,
    all_of,
    apply,
    axes_of,
    conjuncts,
    const,
    identity,
    replace_part,
)
from tilery.declared.ranges import tightened


class Lowerer(Rebinder):
    def __init__(self, space: Space) -> None:
        super().__init__(space)
        self._arrays: dict[Array, Array] = {}

    def stores(self, stores: Iterable[Store]) -> tuple[Store, ...]:
        return tuple(map(self._store, stores))

    def _store(self, store: Store) -> Store:
        ranges, guard = tightened(store.ranges, store.guard)
        made = self.store(store._replace(ranges=(*ranges,), guard=guard))
        if not made.adds:
            # An axis may cancel out of an index, as in `y[i * 0]`. It then has one index at most.
            lost = made.value.axes - self.space.closure(axes_of(made.indices))
            for axis, start, stop in self.space.ordered(lost):
                guard = both(self(made.guard, {axis: start}), apply("<", start, stop))
                made = made._replace(value=self(made.value, {axis: start}), guard=guard)
        else:
            # In text, `+=` has a term for each tuple of the axes that it mentions.
            used = self.space.closure(axes_of([made.indices, made.value, made.guard]))
            made = made._replace(guard=both(made.guard, *_mentions(made.ranges, used)))
        return made

    def _copy(self, node: Node, values: Values) -> Node:
        if isinstance(node, Read) and (array := node.array).stores:
            if array not in self._arrays:
                stores = self.stores(array.stores)
                self._arrays[array] = Array(array.name, array.dtype, array.shape, "local", stores)
            return Read(self._arrays[array], self.each(node.indices, values))
        made = super()._copy(node, values)
        if isinstance(node, Scan) and isinstance(made, Scan):
            return _unguarded(made, [made.range], axes_of(made.operands))
        return made

    def _reduction(self, node: Reduce, values: Values) -> Node:
        node = _flattened(node)
        tests = conjuncts(node.guard)
        if node.kind == "sum":
            tests = [test for test in tests if not vanishes(node.operands[0], test)]
        ranges, guard = tightened(node.ranges, all_of(tests), SHORT * (node.kind == "sum"))
        made = super()._reduction(replace_part(node, ranges=(*ranges,), guard=guard), values)
        assert isinstance(made, Reduce)
        if made.kind == "any" and made.operands == (TRUE,):
            if made.guard is TRUE and axes_of(x[1:] for x in made.ranges).isdisjoint(made.binds):
                return both(*(self.space.folded(apply("<", *x[1:])) for x in made.ranges))
            made = replace_part(made, operands=(made.guard,), guard=TRUE)
        used = axes_of([made.operands, made.guard]).intersection(made.binds)
        return _unguarded(made, made.ranges, self.space.closure(used))


def _flattened(node: Reduce) -> Reduce:
    """A sum of sums is one, whose guard may then go into its bounds or its padding."""
    inner = node.operands[0]
    if not (node.kind == "sum" and isinstance(inner, Reduce) and inner.kind == "sum"):
        return node
    if node.guard is TRUE or not {*inner.binds}.isdisjoint([*node.binds, *node.axes]):
        return node
    ranges, guard = (*inner.ranges, *node.ranges), both(node.guard, inner.guard)
    if not axes_of(inner.ranges).isdisjoint(node.binds):
        ranges = (*node.ranges, *inner.ranges)
    return Reduce("sum", inner.operands, ranges, guard)


def _mentions(ranges: Iterable[Range], used: Axes) -> list[Node]:
    """Conditions that always hold, for the axes that nothing else mentions."""
    return [apply("<=", affine(x.start).node, x.axis) for x in ranges if x.axis not in used]


def _unguarded(node: Reduce | Scan, ranges: Iterable[Range], used: Axes) -> Node:
    is_constant = not any(x.axes or x.is_loaded for x in (*node.operands, node.guard))
    guard = both(node.guard, *([] if is_constant else _mentions(ranges, used)))
    if guard is TRUE:
        return node
    if not isinstance(node.kind, str):
        raise no_rule("a reduction with a helper, over these ragged bounds,", node.span)
    (x,) = node.operands
    if node.kind == "sum":
        x = _masked_terms(x, guard, node.axes)
    elif isinstance(node, Reduce) and node.kind in ("argmax", "argmin"):
        worst = identity("max" if node.kind == "argmax" else "min", x.dtype)
        x = apply("where", guard, x, const(math.nan, x.dtype) if x.dtype.is_float else worst)
        found = replace_part(node, operands=(x,), guard=TRUE)
        return apply("where", Reduce("any", (guard,), node.ranges, TRUE), found, const(-1))
    else:
        x = apply("where", guard, x, identity(node.kind, x.dtype))
    if not all(axis in x.axes for axis in guard.axes):
        x = apply("where", guard, x, identity(node.kind, x.dtype))
    return replace_part(node, operands=(x,), guard=TRUE)  # type: ignore[no-any-return]


def _masked_terms(value: Node, guard: Node, free: Axes) -> Node:
    """A product of matrices stays one: each condition masks the sides that have its axes."""
    parts, tests = factors(value), conjuncts(guard)
    widest = max(parts, key=lambda part: len(part.axes)).axes
    left = [part for part in parts if part.axes <= widest]
    right = [part for part in parts if not part.axes <= widest]
    sides = [product(side) for side in (left, right) if side]
    is_matrix = len(sides) == 2 and all((x.axes - y.axes) & free for x, y in (sides, sides[::-1]))
    if not is_matrix:
        return masked(value, guard)
    fitting = [[test for test in tests if test.axes <= x.axes] for x in sides]
    # Such as which index gave a maximum: it varies along the depth, and one side's own axes.
    for test in (test for test in tests if not any(test in each for each in fitting)):
        pairs = enumerate((sides, sides[::-1]))
        places = [n for n, (x, y) in pairs if test.axes.isdisjoint((y.axes - x.axes) & free)]
        if len(places) != 1:
            return masked(value, guard)
        fitting[places[0]].append(test)
    return product(masked(x, all_of(own)) for x, own in zip(sides, fitting, strict=True))
