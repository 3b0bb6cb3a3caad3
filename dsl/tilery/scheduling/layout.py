"""Reshapes a store's axes for long and contiguous vectors: peels, fuses and unrolls them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from itertools import permutations

from tilery.declared.affine import affine
from tilery.declared.graph import (
    FALSE,
    TRUE,
    ZERO,
    Apply,
    Array,
    Axis,
    Const,
    Node,
    Range,
    Read,
    Reduce,
    Store,
    apply,
    map_nodes,
    replace_part,
    replaced,
    rewritten,
    substituted,
    walk,
)
from tilery.scheduling.costs import WIDEST_STEP, Costs
from tilery.scheduling.domain import Domain, ceiling, minus, plus, times
from tilery.scheduling.facts import formula
from tilery.scheduling.parameters import Memory
from tilery.scheduling.patterns import product_axes
from tilery.scheduling.simplify import BORDERS, Simplifier, frozen_axes
from tilery.scheduling.stage import Write
from tilery_compiler.ir.types import I64

#: On a shorter axis, borders are most of the work anyway.
_SHORTEST_PEELED = 24
#: A longer row gains nothing by being joined with the next.
_LONGEST_FUSED = 512
#: Of the copies of a store's nodes that unrolling its axes makes.
_MOST_UNROLLED = 600


class Layouts:
    def __init__(self, domain: Domain, memory: Memory, costs: Costs) -> None:
        self._domain, self._memory, self._costs = domain, memory, costs
        self._simplify = Simplifier(domain)

    def __call__(self, write: Write) -> Iterator[Write]:
        write = write._replace(store=self._simplify(write.store), origin=write.origin or object())
        interior, *edges = self._peeled(write)
        interior = self._fused(self._simplified(interior, unrolls=True))
        for part in self._unrolled(interior):
            yield self._with_known_steps(part)
        yield from map(self._simplified, edges)

    def _simplified(self, write: Write, *, unrolls: bool = False) -> Write:
        return write._replace(store=self._simplify(write.store, unrolls=unrolls))

    def _free_ranges(self, store: Store) -> list[Range]:
        """Those of a store that no loop, scan or other range depends on."""
        bounds = [store.ranges, *(x.ranges for x in walk([store]) if isinstance(x, Reduce))]
        parents = {a for ranges in bounds for each in ranges for x in each[1:] for a in x.axes}
        fixed = frozen_axes([store]) | parents
        return [
            x for x in store.ranges if x.axis not in fixed and self._domain.is_rectangular(x.axis)
        ]

    # Peeling

    def _peeled(self, write: Write) -> list[Write]:
        """The interior of the axis that vectors will run along, and then its two ends as one."""
        domain, store = self._domain, write.store
        steps = self._costs.steps(write.array, store.indices)
        ranges = sorted(self._free_ranges(store), key=lambda x: steps.get(x.axis) or 2**62)
        long = [each for each in ranges if domain.extent(each.axis) >= _SHORTEST_PEELED]
        if not long or store.adds or domain.facts.is_gpu:
            return [write]
        (axis, start, stop), has_short_rows = long[0], long[0] is not ranges[0]
        lows, highs, plain = [start], [stop], dict[Node, Node]()
        indices = {
            x for read in walk([store]) if isinstance(read, Read) for x in walk(read.indices)
        }
        for node in (node for node in walk([store]) if axis in node.axes):
            is_test = node.dtype is not I64 if isinstance(node, Apply) else False
            for value, slacks in _pieces(node) if is_test or node in indices else ():
                if (found := self._where_natural(slacks, axis)) is not None:
                    plain[node] = value
                    lows, highs = [*lows, *found[0]], [*highs, *found[1]]
                    break
        if not plain or (not has_short_rows and all(node not in indices for node in plain)):
            return [write]
        low = apply("minimum", self._furthest("maximum", lows), stop)
        high = apply("maximum", self._furthest("minimum", highs), low)
        inner = domain.derived(axis, axis.name, low, high)
        ends = domain.derived(
            axis, f"{axis.name}_edge", ZERO, plus(minus(low, start), minus(stop, high))
        )
        place, before = plus(start, ends.axis), minus(low, start)
        outer = apply("where", apply("<", ends.axis, before), place, plus(place, minus(high, low)))
        done: dict[Node, Node] = {}

        def without_borders(node: Node) -> Node:
            if node not in done and axis in node.axes:
                own = plain.get(node, node)
                done[node] = own.mapped(without_borders) if own is node else without_borders(own)
            return done.get(node, node)

        interior = map_nodes(without_borders, store)
        parts = (
            _with_range(interior, axis, inner, inner.axis),
            _with_range(store, axis, ends, outer),
        )
        return [write._replace(store=part) for part in parts]

    def _where_natural(
        self, slacks: Sequence[Node], axis: Axis
    ) -> tuple[list[Node], list[Node]] | None:
        """Starts and stops between which no slack is negative, if they leave most of the axis."""
        domain, (_, start, stop) = self._domain, self._domain.ranges[axis]
        lows, highs = [], []
        for slack in slacks:
            slope = affine(slack).slope(axis)
            rest = domain.extreme(affine(slack).without(axis).node, -1) if slope else None
            if not slope or rest is None or formula(rest) is None:
                return None
            if slope > 0:
                lows.append(ceiling(times(rest, -1), slope))
            else:
                highs.append(ceiling(plus(rest, 1), -slope))
        margins = [*(minus(x, start) for x in lows), *(minus(stop, x) for x in highs)]
        is_thin = all(4 * (domain.facts.about(x) or 0) <= domain.extent(axis) for x in margins)
        return (lows, highs) if is_thin else None

    def _furthest(self, function: str, bounds: Sequence[Node]) -> Node:
        sign, kept = 1 if function == "maximum" else -1, dict[Node, Node]()
        for bound in bounds:
            form = affine(bound)
            other = kept.setdefault(key := (form - form.constant).node, bound)
            kept[key] = bound if sign * (form.constant - affine(other).constant) > 0 else other
        return reduce(partial(apply, function), kept.values())

    # Fusing

    def _fused(self, write: Write) -> Write:
        nodes = list(walk([write.store]))
        binders = [write.store.ranges, *(x.ranges for x in nodes if isinstance(x, Reduce))]
        frozen = frozen_axes([write.store])
        for outer, inner in dict.fromkeys(pair for x in binders for pair in permutations(x, 2)):
            axes = {outer.axis, inner.axis}
            if (
                inner.start is ZERO
                and self._domain.extent(inner.axis) <= _LONGEST_FUSED
                and all(map(self._domain.is_rectangular, axes))
                and frozen.isdisjoint(axes)
                and all((outer in ranges) == (inner in ranges) for ranges in binders)
                and (fused := self._fused_pair(write, outer, inner))
            ):
                return self._fused(self._simplified(fused))
        return write

    def _fused_pair(self, write: Write, outer: Range, inner: Range) -> Write | None:
        """If both axes only ever index the last two axes of arrays in which rows touch."""
        axes, width = {outer.axis, inner.axis}, inner.stop
        flat = Range(Axis("", -1), times(outer.start, width), times(outer.stop, width))

        def access(
            array: Array, indices: tuple[Node, ...]
        ) -> tuple[Array, tuple[Node, ...]] | None:
            if len(indices) < 2 or indices[-1] is not inner.axis or array.shape[-1] is not width:
                return None
            row = affine(indices[-2])
            shift = row.without(outer.axis).node
            if row.slope(outer.axis) != 1 or inner.axis in shift.axes:
                return None
            if not (view := self._memory.flattened(array)):
                return None
            return view, (*indices[:-2], plus(flat.axis, times(shift, width)))

        def ranges(old: Sequence[Range]) -> tuple[Range, ...]:
            return tuple(flat if each == inner else each for each in old if each != outer)

        def rule(node: Node) -> Node:
            if isinstance(node, Read) and (found := access(node.array, node.indices)):
                return Read(*found)
            return (
                replace_part(node, ranges=ranges(node.ranges)) if isinstance(node, Reduce) else node
            )

        store = rewritten(write.store, rule)
        array, indices = access(write.array, store.indices) or (write.array, store.indices)
        store = store._replace(indices=indices, ranges=ranges(store.ranges))
        if any(node in axes for node in walk([store])):
            return None
        own = self._domain.derived(
            inner.axis, f"{outer.axis.name}_{inner.axis.name}", flat.start, flat.stop
        ).axis
        return write._replace(array=array, store=replaced(store, {flat.axis: own}))

    # Short axes

    def _unrolled(self, write: Write) -> Iterator[Write]:
        """A store for each place along a short axis, so that they share what they can."""
        domain, store = self._domain, write.store
        nodes = list(walk([store]))
        in_products = {
            a
            for x in nodes
            if isinstance(x, Reduce) and product_axes(x) and domain.volume(x.binds) > 64
            for a in x.axes
        }
        steps = self._costs.steps(write.array, store.indices)
        for axis, start, _ in self._free_ranges(store):
            count, size = domain.exact_length(axis), sum(axis in node.axes for node in nodes)
            if count is None or not 1 <= count <= WIDEST_STEP or count * size > _MOST_UNROLLED:
                continue
            if count > 1 and (
                store.adds
                or len(store.ranges) == 1
                or ((steps.get(axis) or 0) > WIDEST_STEP and axis in in_products)
            ):
                continue
            for step in range(count):
                rest = store._replace(ranges=tuple(x for x in store.ranges if x.axis is not axis))
                part = write._replace(store=substituted(rest, {axis: plus(start, step)}))
                yield from self._unrolled(self._simplified(part))
            return
        yield write

    def _with_known_steps(self, write: Write) -> Write:
        """`x[i, 2]` in rows of 3 becomes `x[3 * i + 2]`, whose step the back end then knows."""

        def access(array: Array, indices: tuple[Node, ...]) -> tuple[Array, tuple[Node, ...]]:
            match indices, array.shape:
                case (*outer, row, Const(_, column)), (*_, Const(_, width) as step):
                    is_short = 0 <= column < width <= WIDEST_STEP and not row.is_loaded
                    if is_short and row.axes and (view := self._memory.flattened(array)):
                        return view, (*outer, plus(times(row, step), int(column)))
            return array, indices

        if self._domain.facts.is_gpu:
            return write
        store = rewritten(
            write.store, lambda x: Read(*access(x.array, x.indices)) if isinstance(x, Read) else x
        )
        array, indices = access(write.array, store.indices)
        return write._replace(array=array, store=store._replace(indices=indices))


def _with_range(store: Store, axis: Axis, new: Range, value: Node) -> Store:
    ranges = tuple(new if each.axis is axis else each for each in store.ranges)
    return substituted(store._replace(ranges=ranges), {axis: value})


def _pieces(node: Node) -> Iterator[tuple[Node, list[Node]]]:
    """Simpler values that it has wherever some slacks are not negative."""
    match node:
        case Apply(_, function, (x, y)) if isinstance(x, Node) and x.dtype is I64:
            if function in (*BORDERS, "%"):
                # `(i + N - 1) % N` is a way to write `(i - 1) % N`.
                for index in (x, minus(x, y)) if function in ("%", "wrapped") else (x,):
                    yield index, [index, plus(minus(y, index), -1)]
            elif function in ("minimum", "maximum"):
                for one, other in ((x, y), (y, x)):
                    yield one, [minus(other, one) if function == "minimum" else minus(one, other)]
            elif function in ("<", "<="):
                yield TRUE, [plus(minus(y, x), -(function == "<"))]
                yield FALSE, [plus(minus(x, y), -(function == "<="))]
