"""Tabulates values that depend on some axes only through one index, such as `y + dy` or `y // 2`.

Many tuples of those axes give the same index, so an earlier launch computes the value once for
each. That makes a box filter two passes, interpolates each row of an enlarged image only once, and
computes what a graph's edges look up once for each vertex.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from tilery.declared.affine import Affine, affine
from tilery.declared.graph import (
    BORDERS,
    ONE,
    TRUE,
    ZERO,
    Apply,
    Array,
    Axis,
    Loop,
    Node,
    Range,
    Read,
    Reduce,
    Store,
    apply,
    const,
    identity,
    is_within,
    nodes_in,
    replaced,
    substituted,
    walk,
)
from tilery.scheduling.choosing.scratch import LAUNCH, Keeper
from tilery.scheduling.costs import Costs, own_cost
from tilery.scheduling.facts import formula
from tilery.scheduling.nodes import COMBINING, frozen_axes, masked, minus, plus, times
from tilery.scheduling.rewriting.folding import folded
from tilery.tiling.problem import power_within
from tilery_compiler.ir.types import I64

#: In instructions for a vector: a gather, and writing a table to memory and reading it back.
_GATHER, _ROUND_TRIP = 24, 20
#: A window of this length may be reduced from a table of shorter ones.
_LONG_WINDOW = 48
_ENTRY = Axis("", -2)


class _Trial(NamedTuple):
    key: Node
    entry: Range
    store: Store
    #: Each part of `store` that could be looked up, as a value over `entry`.
    tables: dict[Node, Node]


class Tables:
    def __init__(self, keeper: Keeper, costs: Costs) -> None:
        self._keeper, self._costs, self._domain = keeper, costs, costs.domain
        self._made = set[Node]()

    def __call__(self, array: Array, store: Store, unready: Collection[Array]) -> Store:
        """No earlier launch may read the `unready` arrays."""
        steps = self._costs.steps(array, store.indices)
        order = sorted(steps, key=lambda axis: -(steps[axis] or 0))
        vector = [axis for axis in order if self._domain.extent(axis) >= 8][-1:]
        while True:
            trials = [*filter(None, (self._trial(*each) for each in self._forms(store)))]
            uses = Counter[Node]()
            for part, table in (pair for trial in trials for pair in trial.tables.items()):
                uses[table] += self._domain.volume(part.axes)
            for trial in trials:
                paying = {
                    part: self._looked_up(table, trial, order)
                    for part, table in trial.tables.items()
                    if all(x.array not in unready for x in walk([part]) if isinstance(x, Read))
                    and self._pays(part, table, trial, uses[table], vector)
                }
                if paying:
                    store = self._domain.settled(replaced(trial.store, paying))
                    break
            else:
                return store

    def _forms(self, store: Store) -> Iterator[tuple[Store, Node]]:
        """The indices that may repeat, each with the store in a form that lets values leave."""
        nodes, found = list(walk([store])), dict[Node, None]()
        for node in walk(index for x in nodes if isinstance(x, Read) for index in x.indices):
            if node.dtype is I64 and node.axes and not node.is_loaded:
                terms = {x: n for x, n in affine(node).terms.items() if x.axes}
                found |= dict.fromkeys([Affine(terms).node] if len(terms) > 1 else terms)
        frozen = frozen_axes([store])
        indices = (index for x in nodes if isinstance(x, Read) for index in x.indices)
        for index in dict.fromkeys(x for x in indices if x.is_loaded and x.axes):
            if frozen.isdisjoint(index.axes) and affine(index).terms == {index: 1}:
                yield store, index
        for index in (x for x in found if not isinstance(x, Axis) and frozen.isdisjoint(x.axes)):
            windows = {x: own for x in nodes if (own := self._sliding(x, index))}
            nested = {x: _nested(x, own) for x, own in windows.items() if x.binds[1:]}
            yield replaced(store, nested), index
            for window, own in windows.items():
                if window not in nested and self._domain.extent(own.axis) >= _LONG_WINDOW:
                    blocked, first = self._in_blocks(window, own)
                    moved = affine(substituted(index, {own.axis: first})).node
                    yield replaced(store, {window: blocked}), moved

    def _sliding(self, node: Node, index: Node) -> Range | None:
        """The range along which a reduction is a window over values of `index`, if it is one."""
        if not (isinstance(node, Reduce) and node.kind in COMBINING):
            return None
        own = [each for each in node.ranges if each.axis in index.axes]
        is_box = len(own) == 1 and all(map(self._domain.is_rectangular, node.binds))
        return (
            own[0] if is_box and _term(node) in _in_terms_of(index, _ENTRY, _term(node)) else None
        )

    def _in_blocks(self, window: Node, own: Range) -> tuple[Node, Node]:
        """The window as whole blocks and a rest, and where a block starts."""
        assert isinstance(window, Reduce)
        domain, (axis, start, stop) = self._domain, own
        size = power_within(math.isqrt(2 * domain.extent(axis)))
        count = apply("//", apply("maximum", minus(stop, start), ZERO), const(size))
        block = domain.derived(axis, f"{axis.name}_block", ZERO, folded(domain, count))
        within = domain.derived(axis, axis.name, ZERO, const(size))
        rest = domain.derived(axis, axis.name, plus(start, times(block.stop, size)), stop)
        first = plus(start, times(block.axis, size))

        def over(each: Range, value: Node, place: Node) -> Node:
            return Reduce(window.kind, (substituted(value, {axis: place}),), (each,), TRUE)

        blocks = over(block, over(within, _term(window), plus(axis, within.axis)), first)
        return apply(
            COMBINING[str(window.kind)], blocks, over(rest, _term(window), rest.axis)
        ), first

    def _trial(self, store: Store, index: Node) -> _Trial | None:
        domain = self._domain
        low, high = domain.extreme(index, -1), domain.extreme(plus(index, 1), 1)
        length = None
        if size := _bordered(index):
            low, high = ZERO, size
        elif index.is_loaded:
            # One entry past the end stands for all that are outside.
            length = next(_lengths(index, store))
            low, high = ZERO, plus(length, 1)
        if not (low and high and formula(low) is not None and formula(high) is not None):
            return None
        entry, taken = domain.derived(_ENTRY, "entry", low, high), {*walk([store])}
        while entry.axis in taken:  # The store may itself make a table.
            entry = domain.derived(entry.axis, "entry", low, high)
        moved = _in_terms_of(index, entry.axis, store)
        tables, seen, pending = {}, set[Node](), [*nodes_in([store.value, store.guard])]
        while pending:
            if (node := pending.pop()) in seen or not node.is_loaded:
                continue
            seen.add(node)
            if node not in moved or (length and not _only_indexes(index, length, node)):
                pending += node.children
            elif moved[node] is not node and moved[node].is_loaded and not isinstance(node, Read):
                tables[node] = moved[node]
        return _Trial(index, entry, store, tables)

    def _pays(self, part: Node, table: Node, trial: _Trial, uses: int, vector: list[Axis]) -> bool:
        if table in self._made:
            return True
        if self._domain.volume(table.axes) > uses or not self._keeper.can_keep(table):
            return False
        domain, cost = self._domain, 0.0
        for node in (node for node in walk([part]) if node.axes & trial.key.axes):
            steps = self._costs.steps(node.array, node.indices) if isinstance(node, Read) else {}
            each = _GATHER if any(steps.get(a, 0) is None for a in vector) else own_cost(node)
            cost += each * domain.volume(node.axes.union(node.binds)) / domain.volume(part.axes)
        is_gathered = any(affine(trial.key).slope(axis) is None for axis in vector)
        size = domain.volume(table.axes)
        saved = uses * (cost - (_GATHER if is_gathered else 1)) - size * (cost + _ROUND_TRIP)
        if saved <= max(LAUNCH * self._costs.lanes, self._keeper.room, uses * cost / 8):
            return False
        # In an empty array a border has no index to give.
        length = _bordered(trial.key)
        return length is None or domain.facts.is_at_most(minus(ONE, length), 0)

    def _looked_up(self, table: Node, trial: _Trial, order: list[Axis]) -> Node:
        self._made.add(table)
        entry = trial.entry.axis
        axes = dict.fromkeys(entry if axis in trial.key.axes else axis for axis in order)
        kept = self._keeper.keep(table, [*axes], trial.store.span)
        found = substituted(kept, {entry: trial.key})
        if not trial.key.is_loaded or _bordered(trial.key):
            return found
        last = plus(trial.entry.stop, -1)
        return masked(found, is_within(trial.key, ZERO, last), substituted(kept, {entry: last}))


def _bordered(index: Node) -> Node | None:
    """The size within which a border keeps the index, if one does."""
    return index.arguments[1] if isinstance(index, Apply) and index.function in BORDERS else None


def _lengths(index: Node, part: object) -> Iterator[Node]:
    """Of the axes of arrays that are read at `index`."""
    for read in (x for x in walk([part]) if isinstance(x, Read)):
        yield from (n for x, n in zip(read.indices, read.array.shape, strict=True) if x is index)


def _only_indexes(index: Node, length: Node, part: Node) -> bool:
    """Whether `part` uses it for nothing but to read along axes of that length."""
    users = (x for x in walk([part]) if index in x.children)
    return all(isinstance(x, Read) for x in users) and {*_lengths(index, part)} == {length}


def _term(node: Reduce) -> Node:
    assert isinstance(node.kind, str)
    return masked(node.operands[0], node.guard, identity(node.kind, node.dtype))


def _nested(window: Node, outer: Range) -> Node:
    assert isinstance(window, Reduce)
    others = tuple(each for each in window.ranges if each != outer)
    inner = Reduce(window.kind, (_term(window),), others, TRUE)
    return Reduce(window.kind, (inner,), (outer,), TRUE)


def _in_terms_of(index: Node, entry: Axis, part: object) -> dict[Node, Node]:
    """The nodes that have the axes of `index` only through it, each with `entry` in its place."""
    form, moved = affine(index), dict[Node, Node]()
    lead, factor = next(iter(form.terms.items()))
    for node in walk([part]):
        if node.axes.isdisjoint(index.axes):
            moved[node] = node
            continue
        if isinstance(node, Loop):
            continue
        if node.dtype is I64 and (multiple := affine(node).terms.get(lead, 0) // factor):
            rest = affine(node) - form * multiple
            if all(term.axes.isdisjoint(index.axes) for term in rest.terms):
                moved[node] = plus(rest.node, times(entry, multiple))
                continue
        is_inside = node.children and all(child in moved for child in node.children)
        if is_inside and index.axes.isdisjoint(node.binds):
            moved[node] = node.mapped(lambda child: moved.get(child, child))
    return moved
