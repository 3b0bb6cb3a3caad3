"""The range of each axis, and what follows from it: extents, bounds and proofs.

In a graph one axis may be bound over several ranges. Here each gets an axis of its own, so a value
means the same wherever it stands.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import count

from tilery.declared.affine import Affine, affine
from tilery.declared.graph import (
    ONE,
    TRUE,
    ZERO,
    Apply,
    Axis,
    Const,
    Loop,
    Node,
    Range,
    Read,
    Reduce,
    Scalar,
    Scan,
    Store,
    apply,
    axes_of,
    const,
    map_deep,
    replace_part,
    substituted,
    walk,
)
from tilery.scheduling.facts import Facts, formula
from tilery.scheduling.nodes import ceiling, masked, minus, plus, times
from tilery_compiler.ir.types import I64

#: The extent that is assumed where nothing hints at it.
_USUAL_EXTENT = 32
#: Above the versions that a front end or a substitution gives.
_FIRST_VERSION = 1 << 20
_PROOF_DEPTH, _LARGEST_FACTOR = 6, 1 << 24
#: A product of two sizes or scalars up to the first is far from wrapping.
_MODEST, _DEEPEST = 1 << 28, 12


class Domain:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        #: Each comes after the axes in its bounds.
        self.ranges: dict[Axis, Range] = {}
        #: Values that cannot be negative, since they are sizes of arrays.
        self.sizes: set[Node] = set()
        self._derived: dict[tuple[Axis, str, Node, Node], Range] = {}
        self._extents: dict[Axis, int] = {}
        self._versions = count(_FIRST_VERSION)

    # Giving each range its axis

    def new(self, name: str, start: Node, stop: Node) -> Range:
        axis = Axis(name, next(self._versions))
        self.ranges[axis] = Range(axis, start, stop)
        return self.ranges[axis]

    def derived(self, source: Axis, name: str, start: Node, stop: Node) -> Range:
        """As `new`, but stores and reductions that change one axis alike still share it."""
        if (key := (source, name, start, stop)) not in self._derived:
            self._derived[key] = self.new(name, start, stop)
        return self._derived[key]

    def from_zero(self, each: Range) -> Range:
        """As long a range, which starts at 0."""
        own = self.derived(each.axis, each.axis.name, ZERO, minus(each.stop, each.start))
        self._extents.setdefault(own.axis, self.extent(each.axis))
        return own

    def pieces(
        self, axis: Axis, count: int, multiple: int = 1, *, may_cut: Node = TRUE
    ) -> tuple[Range, Range]:
        """An axis of pieces, and one within each. The first has all, unless it `may_cut`."""
        _, start, stop = self.ranges[axis]
        piece = self.derived(axis, f"{axis.name}_piece", ZERO, const(count))
        whole = apply("maximum", minus(stop, start), ZERO)
        length = masked(times(ceiling(whole, count * multiple), multiple), may_cut, whole)
        first = plus(start, times(piece.axis, length))
        part = self.derived(axis, axis.name, first, apply("minimum", plus(first, length), stop))
        self._extents[part.axis] = -(-self.extent(axis) // count)
        return piece, part

    def settled(self, store: Store) -> Store:
        """With each axis bound over one range only."""
        done: dict[Node, Node] = {}

        def visit(node: Node) -> Node:
            if node not in done:
                done[node] = self._entered(node).mapped(visit) if node.children else node
            return done[node]

        for loop in (node for node in walk([store]) if isinstance(node, Loop)):
            self._enter_loop(loop)
        for place in range(len(store.ranges)):
            axis, start, stop = store.ranges[place]
            own = self._axis_for(Range(axis, visit(start), visit(stop)))
            store = store if own is axis else substituted(store, {axis: own})
        return map_deep(visit, store)

    def _enter_loop(self, loop: Loop) -> None:
        for each in loop.ranges:
            self.ranges.setdefault(each.axis, each)
        start, stop, step = loop.bounds or (ZERO, const(_USUAL_EXTENT), ONE)
        if (affine(step).number or 0) <= 0 or not loop.bounds:
            # Nothing may be proved from this range: it only gives the number of trips.
            self._extents[loop.index] = self.facts.about(minus(start, stop)) or _USUAL_EXTENT
        else:
            self._extents[loop.index] = self.facts.about(minus(stop, start)) or _USUAL_EXTENT

    def _entered(self, node: Node) -> Node:
        if not isinstance(node, Reduce | Scan):
            return node
        # The range of a free axis speaks of the axes outside, which these must not hide.
        hidden = self.with_parents(parent for axis in node.axes for parent in self.parents(axis))
        for place in range(len(node.binds)):
            assert isinstance(node, Reduce | Scan)
            each = node.ranges[place] if isinstance(node, Reduce) else node.range
            own = self._axis_for(each)
            while own in hidden:
                own = self.derived(own, own.name, each.start, each.stop).axis
            if own is not each.axis:
                renamed = type(node)(*substituted(node.parts, {each.axis: own})).at(node.span)
                node = (
                    replace_part(renamed, index=node.index) if isinstance(node, Scan) else renamed
                )
        return node

    def _axis_for(self, each: Range) -> Axis:
        if self.ranges.setdefault(each.axis, each) == each:
            return each.axis
        own = self.derived(each.axis, each.axis.name, each.start, each.stop).axis
        if self.length(own).is_loaded and each.axis in self._extents:
            self._extents.setdefault(own, self._extents[each.axis])
        return own

    # The shape of the domain

    def ordered(self, axes: Iterable[Axis]) -> list[Axis]:
        wanted = set(axes)
        counters = sorted(wanted - self.ranges.keys(), key=lambda axis: (axis.name, axis.version))
        return [*counters, *(axis for axis in self.ranges if axis in wanted)]

    def parents(self, axis: Axis) -> frozenset[Axis]:
        return axes_of(self.ranges[axis][1:]) if axis in self.ranges else frozenset()

    def with_parents(self, axes: Iterable[Axis]) -> set[Axis]:
        return {each for axis in axes for each in (axis, *self.with_parents(self.parents(axis)))}

    def length(self, axis: Axis) -> Node:
        return minus(self.ranges[axis].stop, self.ranges[axis].start)

    def is_rectangular(self, axis: Axis) -> bool:
        """Whether its bounds are known before a launch."""
        return axis in self.ranges and all(formula(x) is not None for x in self.ranges[axis][1:])

    def extent(self, axis: Axis) -> int:
        """Roughly how many indices it has, and at least 1."""
        if axis not in self._extents:
            self._extents[axis] = max(self._estimate(self.length(axis)), 1)
        return self._extents[axis]

    def volume(self, axes: Iterable[Axis]) -> int:
        return math.prod(map(self.extent, axes))

    def _estimate(self, length: Node) -> int:
        for axis in reversed(self.ordered(self.with_parents(length.axes))):
            if axis in self.ranges:
                middle = apply("//", plus(*self.ranges[axis][1:]), const(2))
                length = substituted(length, {axis: middle})
        about = self.facts.about(length)
        return _USUAL_EXTENT if about is None else about

    def guess_loaded_extents(self, store: Store) -> None:
        """Segments are taken to share out the array that they index."""
        for read in (node for node in walk([store]) if isinstance(node, Read)):
            for index, size in zip(read.indices, read.array.shape, strict=True):
                if isinstance(index, Axis) and index in self.ranges and index not in self._extents:
                    whole, is_moving = self.facts.about(size), self.ranges[index].start.axes
                    if whole and self.length(index).is_loaded:
                        parents = self.with_parents(self.parents(index))
                        shares = self.volume(parents) if is_moving else 1
                        self._extents[index] = max(whole // shares, 1)

    # Bounds

    def extreme(self, node: Node, sign: int, over: Iterable[Axis] | None = None) -> Node | None:
        """An upper bound for a `sign` of 1 and a lower one for -1, free of the axes `over`."""
        free = self.with_parents(node.axes) if over is None else set(over)
        form = affine(node)
        for axis in reversed(self.ordered(free)):
            for term, factor in [(x, n) for x, n in form.terms.items() if axis in x.axes]:
                if (end := self._end(term, axis, sign if factor > 0 else -sign)) is None:
                    return None
                form = form + (affine(end) - affine(term)) * factor
        return form.node

    def _end(self, term: Node, axis: Axis, sign: int) -> Node | None:
        def end(part: Node, way: int = sign) -> Node | None:
            return self.extreme(part, way, [axis])

        match term:
            case Axis() if axis in self.ranges:
                return plus(self.ranges[axis].stop, -1) if sign > 0 else self.ranges[axis].start
            case Apply(dtype, "minimum" | "maximum" as function, (x, y)) if dtype is I64:
                if (one := end(x)) and (other := end(y)):
                    return apply(function, one, other)
                return (end(x) or end(y)) if (function == "minimum") == (sign > 0) else None
            case Apply(dtype, "//", (x, y)) if dtype is I64 and (affine(y).number or 0) > 0:
                return (one := end(x)) and apply("//", one, y)
            case Apply(dtype, "%", (_, y)) if dtype is I64 and (affine(y).number or 0) > 0:
                return plus(y, -1) if sign > 0 else ZERO
            case Apply(dtype, "*", (x, y)) if dtype is I64 and axis not in x.axes & y.axes:
                moving, fixed = (x, y) if axis in x.axes else (y, x)
                if not ((one := end(moving)) and (other := end(moving, -sign))):
                    return None
                if self.is_natural(affine(fixed)):
                    return times(one, fixed)
                ends = times(one, fixed), times(other, fixed)
                return apply("maximum" if sign > 0 else "minimum", *ends)
        return None

    def hull(self, axis: Axis) -> tuple[Node, Node] | None:
        """A start and a stop around all of its indices, which are known before a launch."""
        if axis not in self.ranges:
            return None
        _, start, stop = self.ranges[axis]
        low, high = self.extreme(start, -1), self.extreme(stop, 1)
        is_known = low and high and formula(low) is not None and formula(high) is not None
        return (low, high) if low and high and is_known else None

    def is_at_most(self, axis: Axis, limit: int) -> bool:
        """Whether it never has more indices. The schedule may then rely on that."""
        longest = self.extreme(self.length(axis), 1)
        return longest is not None and self.facts.is_at_most(longest, limit)

    def is_within(self, node: Node, limit: int) -> bool:
        """Whether its magnitude never exceeds the limit. The schedule may then rely on that."""
        ends = [self.extreme(times(node, sign), 1) for sign in (1, -1)]
        return all(end and self.facts.is_at_most(end, limit) for end in ends)

    def stays_inside(self, index: Node, start: Node, stop: Node) -> bool:
        """Whether it never leaves the range. The schedule may then rely on that."""

        def holds(low: Node, high: Node, gap: int) -> bool:
            if self.proves(low, high, gap):
                return True
            excess = self.extreme(minus(low, high), 1)
            return excess is not None and self.facts.is_at_most(excess, -gap)

        return holds(start, index, 0) and holds(index, stop, 1)

    def never_wraps(self, node: Node) -> bool:
        """Whether it, and the bounds of its axes, fit in i64. The schedule may rely on that."""
        return node.depth <= _DEEPEST and self._magnitude(node) <= I64.limits[1]

    def _magnitude(self, node: Node) -> float:
        """No less than that of the node or any of its parts."""
        match node:
            case Const(_, value):
                return abs(float(value))
            case Axis() if node in self.ranges:
                return max(map(self._magnitude, self.ranges[node][1:]))
            case Scalar() if self.is_within(node, _MODEST):
                return _MODEST
            case Apply(_, "cast", (x,)) if x.dtype.bits < 64 and not x.dtype.is_float:
                return float(max(map(abs, x.dtype.limits)))
            case Apply(_, "*", factors):
                return math.prod(max(self._magnitude(x), 1) for x in factors)
            case Apply(_, "+" | "-" | "neg" | "//" | "%" | "minimum" | "maximum", operands):
                return sum(map(self._magnitude, operands))
        return math.inf

    def covering(self, axis: Axis, limit: int) -> int | None:
        """The size of a tile that holds all of it. The schedule may rely on that."""
        if (exact := self.exact_length(axis)) is not None:
            return max(exact, 1) if exact <= limit else None
        sizes = (1 << power for power in range(4, limit.bit_length()))
        return next((size for size in sizes if self.is_at_most(axis, size)), None)

    def exact_length(self, axis: Axis) -> int | None:
        return affine(self.length(axis)).number if axis in self.ranges else None

    # Proofs, which hold where every axis is within its range

    def proves(self, low: Node, high: Node, gap: int = 0) -> bool:
        """Whether `low + gap <= high`."""
        return self.is_natural(affine(high) - affine(low) - gap)

    def is_natural(self, form: Affine, depth: int = _PROOF_DEPTH) -> bool:
        # Such numbers are part of a hash, which is meant to wrap.
        largest = max(map(abs, form.terms.values()), default=0)
        if abs(form.constant) > _LARGEST_FACTOR**2 or largest > _LARGEST_FACTOR:
            return False
        if form.constant >= 0 and all(n > 0 and x in self.sizes for x, n in form.terms.items()):
            return True
        if depth == 0:
            return False
        axes = self.ordered(x for x in form.terms if isinstance(x, Axis) and x in self.ranges)
        others = [x for x in form.terms if isinstance(x, Apply)]
        for term in [*axes[-1:], *others[:2]]:
            factor, rest = form.terms[term], form.without(term)
            for ends in self._limits(term, is_upper=factor < 0, depth=depth - 1):
                if all(self.is_natural(rest + end * factor, depth - 1) for end in ends):
                    return True
        return False

    def _limits(self, term: Node, *, is_upper: bool, depth: int) -> list[list[Affine]]:
        """Alternatives, in each of which one of the values bounds the term."""
        zero = affine(ZERO)
        match term:
            case Axis():
                _, start, stop = self.ranges[term]
                return [[affine(stop) - 1 if is_upper else affine(start)]]
            case Apply(_, "minimum" | "maximum" as function, (x, y)):
                ends = [affine(x), affine(y)]
                return [[end] for end in ends] if (function == "minimum") == is_upper else [ends]
            case Apply(_, "%", (_, y)) if self.is_natural(affine(y) - 1, depth):
                return [[affine(y) - 1 if is_upper else zero]]
            case Apply(_, "*" | "//" | "%", (x, y)) if not (is_upper or (x.axes and y.axes)):
                return [[zero]] * all(self.is_natural(affine(each), depth) for each in (x, y))
            case Apply(_, "cast", (x,)) if x.dtype.bits < 64 and not x.dtype.is_float:
                return [[zero + x.dtype.limits[is_upper]]]
        return []
