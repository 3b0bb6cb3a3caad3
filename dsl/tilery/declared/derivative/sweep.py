"""Reverse mode: passes adjoints from values to their operands, and on through local arrays."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from tilery.declared.derivative import reductions, rules
from tilery.declared.derivative.algebra import both, wide
from tilery.declared.derivative.keeping import ValueKeeper
from tilery.declared.derivative.rebinding import Rebinder
from tilery.declared.derivative.stores import seeds
from tilery.declared.derivative.terms import AdjointTerm, merged
from tilery.declared.derivative.transposing import transposed
from tilery.declared.graph import (
    BORDERS,
    FALSE,
    ZERO,
    Apply,
    Array,
    Node,
    Read,
    Reduce,
    Scan,
    Store,
    replaced,
)
from tilery.declared.softmax import peak_of_logsumexp, peak_of_softmax
from tilery_compiler.diagnostics import Span
from tilery_compiler.ir.types import BOOL

#: They give a float's bits, from which another float may be made.
_TO_BITS = ("bitcast", "float_as_int", "float_as_uint", "double_as_longlong", "double2hiint")


def _operands(item: Node | Array) -> Iterable[Node | Array]:
    if isinstance(item, Array):
        return [store.value for store in item.stores]
    if isinstance(item, Read):
        return [item.array]
    return item.operands if isinstance(item, Reduce | Scan) else item.children


def in_order(roots: Iterable[Node]) -> list[Node | Array]:
    """Values and arrays, each after its operands. Indices and bounds pass no gradient."""
    found, seen = [], set[Node | Array]()
    pending: list[tuple[Node | Array, bool]] = [(root, False) for root in roots]
    while pending:
        item, is_done = pending.pop()
        if is_done:
            found.append(item)
        elif item not in seen:
            seen.add(item)
            pending += [(item, True), *((x, False) for x in _operands(item))]
    return found


def active_among(items: Iterable[Node | Array], sources: Collection[Array]) -> set[Node | Array]:
    """Those that vary smoothly with the sources, or hold the bits of such a value."""
    active = set[Node | Array](sources)
    for item in items:
        name = rules.plain_name(item) if isinstance(item, Apply) else None
        if item.dtype is BOOL or (name in rules.STEPS and item.dtype.is_float):
            continue
        takes_floats = item.dtype.is_float or name in _TO_BITS
        if any(x in active and (takes_floats or not x.dtype.is_float) for x in _operands(item)):
            active.add(item)
    return active


class Sweep:
    def __init__(
        self, rebind: Rebinder, keeper: ValueKeeper, saved: Mapping[Node, Node], span: Span
    ) -> None:
        """`saved` has reads of the outputs, for values that need not be computed again."""
        self._rebind, self._space, self._keeper = rebind, rebind.space, keeper
        self._saved, self._span = saved, span

    def __call__(
        self, given: Iterable[tuple[Node, AdjointTerm]], sources: Collection[Array]
    ) -> dict[Array, list[Store]]:
        """What is added to the adjoint of each source, when values get these terms."""
        given = list(given)
        items = in_order(node for node, _ in given)
        active = active_among(items, sources)
        terms, adds = (
            defaultdict[Node, list[AdjointTerm]](list),
            defaultdict[Array, list[Store]](list),
        )

        def hand_on(found: Iterable[tuple[Node, AdjointTerm]]) -> None:
            for node, term in found:
                if node in active and term.guard is not FALSE:
                    terms[node].append(term)

        hand_on(given)
        for item in reversed(items):
            if isinstance(item, Array):
                if item not in sources and item in adds:
                    hand_on(seeds(self._space, item.stores, self._adjoint(item, adds.pop(item))))
            elif item in terms:
                term = merged(self._space, terms.pop(item), self._space.closure(item.axes))
                if isinstance(item, Read):
                    adds[item.array].append(self._addition(item, term))
                else:
                    hand_on(self._adjoints(item, term))
        return adds

    def _adjoints(self, node: Node, term: AdjointTerm) -> Iterator[tuple[Node, AdjointTerm]]:
        if peak := peak_of_softmax(node):
            return reductions.of_softmax(self._space, peak, term)
        if peak := peak_of_logsumexp(node):
            return reductions.of_logsumexp(peak, term)
        if isinstance(node, Reduce):
            return reductions.of_reduction(self._space, node, term)
        if isinstance(node, Scan):
            return reductions.of_scan(node, term)
        assert isinstance(node, Apply)
        return rules.adjoints(node, term)

    def _addition(self, read: Read, term: AdjointTerm) -> Store:
        value, guard = replaced((term.value, term.guard), self._saved)
        ranges = self._space.ordered(term.axes)
        return Store(read.indices, value, ranges, guard, True, (), read.span or self._span)

    def _inside(self, array: Array, store: Store) -> Store:
        """In text, a store outside a local array is not dropped: it makes the array larger."""
        sides = zip(store.indices, array.shape, strict=True)
        loose = (side for side in sides if getattr(side[0], "function", None) not in BORDERS)
        tests = (self._space.within(index, ZERO, size) for index, size in loose)
        return store._replace(guard=both(store.guard, *tests))

    def _adjoint(self, array: Array, adds: list[Store]) -> Array:
        stores = (
            self._inside(array, x) for x in transposed(self._rebind, self._keeper, array, adds)
        )
        return Array(f"grad_{array.name}", wide(array.dtype), array.shape, "local", (*stores,))
