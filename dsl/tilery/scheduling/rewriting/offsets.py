"""Gives each gather and scatter one flat index in i32, which takes half the vectors of an i64."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from tilery.declared.affine import affine
from tilery.declared.graph import (
    BORDERS,
    TRUE,
    ZERO,
    Apply,
    Array,
    Node,
    Read,
    all_of,
    apply,
    cast,
    const,
    is_within,
    rewritten,
)
from tilery.scheduling.costs import Costs
from tilery.scheduling.memory import Memory
from tilery.scheduling.nodes import is_looked_up, masked, minus, plus, times
from tilery.scheduling.stage import Stage, Write
from tilery_compiler.ir.types import I32, I64, U32

#: An i32 that is moved by up to so much, and wraps, never lands in an array of up to this size.
_SMALL = 2**30


class FlatOffsets:
    """A bounds test of a flat index lets too much pass, so each axis gets a test of its own."""

    def __init__(self, costs: Costs, memory: Memory) -> None:
        self._costs, self._domain, self._memory = costs, costs.domain, memory

    def __call__(self, stage: Stage) -> Stage:
        if self._domain.facts.is_gpu or stage.tiling.products:
            return stage

        def rule(node: Node) -> Node:
            if isinstance(node, Read) and (found := self._flat(stage, node.array, node.indices)):
                read, is_inside = found
                return masked(read.at(node.span), is_inside, const(0, node.dtype))
            return node

        def changed(write: Write) -> Write:
            store = rewritten(write.store, rule)
            if not (found := self._flat(stage, write.array, store.indices)):
                return write._replace(store=store)
            element, is_inside = found
            store = store._replace(indices=element.indices, guard=all_of([store.guard, is_inside]))
            return write._replace(array=element.array, store=store)

        return stage._replace(writes=[*map(changed, stage.writes)])

    def _flat(
        self, stage: Stage, array: Array, indices: Sequence[Node]
    ) -> tuple[Read, Node] | None:
        """The element in a flat view, and whether it is inside the array."""
        dims, domain = stage.tiling.dims, self._domain
        along = dims(axis for index in indices for axis in index.axes)
        if not along or self._costs.steps(array, indices)[along[-1]] is not None:
            return None
        first = next(place for place, index in enumerate(indices) if dims(index.axes))
        own, sizes = indices[first:], array.shape[first:]
        # The back end finds the rows along which a quotient or a border counts up.
        if not any(map(is_looked_up, own)) or (not own[1:] and _narrow_source(own[0])):
            return None
        view: Array | None = array
        while view and len(view.shape) > first + 1:
            view = self._memory.flattened(view)
        if not (view and domain.facts.is_at_most(view.shape[-1], _SMALL)):
            return None
        flat: Node = ZERO
        for index, size in zip(own, sizes, strict=True):
            flat = plus(times(flat, size), index)
        element = Read(view, (*indices[:first], cast(cast(self._low_bits(flat), I32), I64)))
        return element, all_of(map(self._is_inside, own, sizes))

    def _is_inside(self, index: Node, size: Node) -> Node:
        proves = self._domain.proves
        # If its size is 0, so is that of the flat view.
        has_border = isinstance(index, Apply) and index.function in BORDERS
        if (has_border and index.children[1] is size) or (
            proves(ZERO, index) and proves(index, size, 1)
        ):
            return TRUE
        if self._as_moved(index):
            return apply("<", self._low_bits(index), self._low_bits(size))
        return is_within(index, ZERO, size)

    def _as_moved(self, index: Node) -> tuple[Node, Node] | None:
        """As an i32, and a small i64 that is added to it."""
        form = affine(index)
        for term, factor in form.terms.items():
            narrow, rest = _narrow_source(term), form.without(term).node
            if narrow and factor == 1 and self._domain.is_within(rest, _SMALL):
                return cast(narrow, I32), rest
        return None

    def _low_bits(self, index: Node) -> Node:
        """As a u32, which a kernel lets wrap. Neighbouring elements share all but the constant."""
        form, terms = affine(index), list[Node]()
        for term, factor in sorted(form.terms.items(), key=lambda each: len(each[0].axes)):
            low = self._low_bits_of_term(term)
            terms.append(low if factor == 1 else apply("*", low, const(U32.wrap(factor), U32)))
        terms += [const(U32.wrap(form.constant), U32)] * (form.constant != 0 or not terms)
        return reduce(partial(apply, "+"), terms)

    def _low_bits_of_term(self, term: Node) -> Node:
        match term:
            case Apply(_, "*", factors):
                return apply("*", *map(self._low_bits, factors))
            case Apply(_, "clamped", (x, size)) if parts := self._as_moved(x):
                if self._domain.is_within(size, _SMALL):
                    (narrow, rest), ends = parts, (ZERO, plus(size, -1))
                    low, high = (cast(self._low_bits(minus(end, rest)), I32) for end in ends)
                    kept = apply("minimum", apply("maximum", narrow, low), high)
                    return apply("+", cast(kept, U32), self._low_bits(rest))
        return cast(_narrow_source(term) or term, U32)


def _narrow_source(index: Node) -> Node | None:
    """What it is cast from, if an i32 holds that."""
    match index:
        case Apply(_, "cast", (x,)) if x.dtype.is_integer and x.dtype.limits[1] <= I32.limits[1]:
            return x  # type: ignore[no-any-return]
    return None
