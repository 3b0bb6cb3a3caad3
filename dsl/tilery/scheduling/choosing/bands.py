"""Overlapped tiling: stages that hand on large scratch share a launch, and go a band at a time.

Each program keeps only the rows of scratch that its present band needs, so they stay in the cache.
The rows that two bands both need are computed twice.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

from tilery.declared.affine import Affine, affine
from tilery.declared.graph import (
    ZERO,
    Apply,
    Array,
    Axis,
    Node,
    Read,
    all_of,
    apply,
    const,
    rewritten,
    substituted,
    walk,
)
from tilery.language.constant_arithmetic import next_power_of_2
from tilery.scheduling.costs import Costs
from tilery.scheduling.hazards import are_apart
from tilery.scheduling.memory import Memory
from tilery.scheduling.nodes import ceiling, masked, minus, plus, times
from tilery.scheduling.rewriting.peeling import free_ranges
from tilery.scheduling.stage import Bands, Stage, Write, stores_of
from tilery.tiling.problem import power_within

#: A band has at least so many times the rows that it shares with the next.
_LEAST_ROWS_PER_SHARED = 4
#: Of the second-level cache: the scratch that is left whole, and what a band's should and may take.
_LEAST_SHARE, _USUAL_SHARE, _MOST_SHARE = 1, 0.4, 2
#: How many rows of scratch a row of the result may move by, and the most stages of one launch.
_SLOPES, _MOST_STAGES = (1, 2), 8
_PROGRAMS_PER_CORE = 2


class _Rows(NamedTuple):
    """A band from `start` to `stop` needs `slope * start - before` to `slope * stop + after`."""

    slope: int
    before: int
    after: int

    def count(self, rows: int) -> int:
        return self.slope * rows + self.before + self.after


class _Chain(NamedTuple):
    """For each stage the axis that is cut, and for each array the place of its index."""

    stages: list[tuple[Stage, Axis, _Rows]]
    arrays: dict[Array, tuple[int, _Rows]]


class Bander:
    def __init__(self, costs: Costs, memory: Memory) -> None:
        self._costs, self._domain, self._memory = costs, costs.domain, memory
        self._device = costs.domain.facts.device

    def __call__(self, stages: Sequence[Stage]) -> list[Stage | Bands]:
        """The longest runs that can share a launch, from the last stage back."""
        found, stop = list[Stage | Bands](), len(stages)
        while stop:
            starts = range(
                max(stop - _MOST_STAGES, 0), 0 if self._domain.facts.is_gpu else stop - 1
            )
            tried = (
                (n, self._banded(stages[n:stop], [*stages[:n], *stages[stop:]])) for n in starts
            )
            stop, launch = next(((n, x) for n, x in tried if x), (stop - 1, stages[stop - 1]))
            found.append(launch)
        return found[::-1]

    def _written(self, stages: Sequence[Stage]) -> set[Array]:
        return {self._memory.base(write.array) for x in stages for write in x.writes}

    def _reads(self, stages: Sequence[Stage]) -> Iterator[tuple[Array, Read]]:
        nodes = walk([stores_of(stage.writes) for stage in stages])
        return ((self._memory.base(x.array), x) for x in nodes if isinstance(x, Read))

    def _banded(self, stages: Sequence[Stage], others: Sequence[Stage]) -> Bands | None:
        if not all(map(_is_plain, stages)):
            return None
        handed = self._written(stages) & {array for array, _ in self._reads(stages)}
        elsewhere = self._written(others) | {array for array, _ in self._reads(others)}
        is_own = all(self._memory.unmade.get(x) is False and x not in elsewhere for x in handed)
        cached = _LEAST_SHARE * self._device.l2_bytes * self._device.cores
        if not (is_own and self._bytes(handed) > cached):
            return None
        # Bands run in any order.
        last = [w for x in stages for w in x.writes if self._memory.base(w.array) not in handed]
        read = {
            array.name for array, _ in self._reads(stages) if array not in self._memory.snapshots
        }
        if any(write.array.name in read for write in last):
            return None
        if not all(are_apart(*pair, self._memory, self._domain) for pair in combinations(last, 2)):
            return None
        for axis in stages[-1].tiling.grid:
            if (chain := self._chain(stages, handed, axis)) and (rows := self._rows(chain, axis)):
                return self._cut(chain, axis, rows)
        return None

    def _bytes(self, arrays: set[Array]) -> int:
        return sum(self._costs.elements(array) * array.dtype.size for array in arrays)

    # What each band needs

    def _chain(self, stages: Sequence[Stage], handed: set[Array], last: Axis) -> _Chain | None:
        chain, unready = _Chain([], {}), set[Array]()
        for stage in reversed(stages):
            written = self._written([stage])
            found = self._needed(stage, chain) if written & handed else (last, _Rows(1, 0, 0))
            if not (found and self._can_cut(stage, found[0])):
                return None
            chain.stages.insert(0, (stage, *found))
            unready |= written
            for array, node in self._reads([stage]):
                if array not in handed:
                    continue
                if array in unready or not self._note(chain, array, node, *found):
                    return None
        return chain

    def _can_cut(self, stage: Stage, axis: Axis) -> bool:
        stores, domain = stores_of(stage.writes), self._domain
        is_free = all(domain.ranges[axis] in free_ranges(store, domain) for store in stores)
        is_bound = any(axis in node.binds for node in walk(stores))
        return axis in stage.tiling.grid and is_free and not is_bound

    def _needed(self, stage: Stage, chain: _Chain) -> tuple[Axis, _Rows] | None:
        """Of a stage that writes scratch: its axis along the rows, and what later ones read."""
        found = []
        for array, store, *_ in stage.writes:
            place, rows = chain.arrays.get(self._memory.base(array), (None, None))
            if place is None or rows is None or not self._keeps(array, place):
                return None
            form = affine(store.indices[place])
            if len(form.terms) != 1 or [*form.terms.items()] != [(x, 1) for x in form.node.axes]:
                return None
            moved = _Rows(rows.slope, rows.before + form.constant, rows.after - form.constant)
            found.append((*form.node.axes, moved))
        axes, needs = zip(*found, strict=True)
        return (axes[0], rows) if len({*axes}) == 1 and (rows := _union(needs)) else None

    def _keeps(self, array: Array, place: int) -> bool:
        """Whether a view has that axis of its array as it is."""
        return array not in self._memory.bases or place < self._memory.bases[array][1]

    def _note(self, chain: _Chain, array: Array, read: Read, axis: Axis, own: _Rows) -> bool:
        places = [place for place, index in enumerate(read.indices) if axis in index.axes]
        if len(places) != 1 or not self._keeps(read.array, place := places[0]):
            return False
        for slope in _SLOPES:
            stray = affine(read.indices[place]) - affine(axis) * slope
            before, after = self._most(stray * -1, axis), self._most(stray, axis)
            if before is None or after is None:
                continue
            rows = _Rows(
                slope * own.slope, slope * own.before + before, slope * (own.after - 1) + after + 1
            )
            known, earlier = chain.arrays.get(array, (place, rows))
            if known == place and (both := _union([rows, earlier])):
                chain.arrays[array] = place, both
                return True
        return False

    def _most(self, form: Affine, axis: Axis) -> int | None:
        """A small number that it never exceeds. The schedule may rely on that."""
        for term, factor in form.terms.items():
            if axis in term.axes and (found := self._choices(term, axis, factor)):
                is_largest, choices = found
                ends = [self._most(form.without(term) + affine(x) * factor, axis) for x in choices]
                known = [end for end in ends if end is not None]
                if is_largest != (factor > 0):
                    return min(known, default=None)
                return max(known) if len(known) == len(ends) else None
        facts, end = self._domain.facts, self._domain.extreme(form.node, 1)
        most = facts.about(end) if end else None
        if not end or most is None or _LEAST_ROWS_PER_SHARED * most > self._domain.extent(axis):
            return None
        return most if facts.is_at_most(end, most) else None

    def _choices(self, index: Node, axis: Axis, sign: int) -> tuple[bool, Sequence[Node]] | None:
        """Values whose largest, or else least, bounds it from the side that `sign` gives."""
        proves = self._domain.proves
        match index:
            case Apply(_, "maximum" | "minimum" as function, (x, y)):
                return function == "maximum", (x, y)
            case Apply(_, "clamped", (x, size)):
                return True, (apply("minimum", x, plus(size, -1)), ZERO)
            case Apply(_, "mirrored", (x, size)) if proves(ZERO, axis) and proves(axis, size, 1):
                # Mirroring brings it no further from a place that is inside.
                return sign > 0, (x, minus(times(axis, 2), x))
        return None

    def _rows(self, chain: _Chain, axis: Axis) -> int | None:
        """Of a band, if there is a number that pays."""
        about, device = self._domain.facts.about, self._device

        def size(rows: int) -> int:
            return sum(
                self._bytes({array}) // (about(array.shape[place]) or 1) * needed.count(rows)
                for array, (place, needed) in chain.arrays.items()
            )

        shared = max(-(-x.count(0) // x.slope) for _, x in chain.arrays.values())
        fitting = int(_USUAL_SHARE * device.l2_bytes - size(0)) // (size(1) - size(0) or 1)
        most = self._domain.extent(axis) // (_PROGRAMS_PER_CORE * device.cores)
        least = max(_LEAST_ROWS_PER_SHARED * shared, chain.stages[-1][0].tiling.sizes.get(axis, 1))
        rows = max(power_within(max(min(fitting, most), 0)), next_power_of_2(least))
        return rows if rows <= most and size(rows) <= _MOST_SHARE * device.l2_bytes else None

    # The launch

    def _cut(self, chain: _Chain, axis: Axis, rows: int) -> Bands:
        domain, memory = self._domain, self._memory
        every = domain.new("band", ZERO, ceiling(domain.length(axis), rows))
        program, band = domain.pieces(every.axis, _PROGRAMS_PER_CORE * self._device.cores)
        start = plus(domain.ranges[axis].start, times(band.axis, rows))
        buffers = {}
        for array, (place, needed) in chain.arrays.items():
            shape = [program.stop, *array.shape]
            shape[place + 1] = const(needed.count(rows))
            buffers[array] = Array(array.name, array.dtype, tuple(shape), "local")
            memory.unmade[buffers[array]] = memory.unmade.pop(array)

        def first(needed: _Rows) -> Node:
            return plus(times(start, needed.slope), -needed.before)

        def element(array: Array, indices: Sequence[Node]) -> tuple[Read, Node]:
            """In the program's buffer, and whether the whole array has it."""
            base = memory.base(array)
            (place, needed), buffer = chain.arrays[base], buffers[base]
            while len(buffer.shape) > len(indices) + 1:
                buffer = memory.flattened(buffer) or buffer
            index, moved = indices[place], [program.axis, *indices]
            moved[place + 1] = minus(index, first(needed))
            tests = [apply("<=", ZERO, index)] * (not domain.proves(ZERO, index))
            size = base.shape[place]
            tests += [apply("<", index, size)] * (not domain.proves(index, size, 1))
            return Read(buffer, tuple(moved)), all_of(tests)

        def rule(node: Node) -> Node:
            if not (isinstance(node, Read) and memory.base(node.array) in buffers):
                return node
            return masked(*element(node.array, node.indices), const(0, node.dtype))

        def moved(write: Write) -> Write:
            array, store = write.array, rewritten(write.store, rule)
            if memory.base(array) in buffers:
                read, _ = element(array, store.indices)
                array, store = read.array, store._replace(indices=read.indices)
            return write._replace(array=array, store=store)

        parts = [
            self._within(
                stage._replace(writes=[*map(moved, stage.writes)]), own, first(x), x.count(rows)
            )
            for stage, own, x in chain.stages
        ]
        return Bands(program.axis, band.axis, parts)

    def _within(self, stage: Stage, axis: Axis, first: Node, count: int) -> Stage:
        """For only so many places of an axis, and with loops in place of the grid."""
        (writes, tiling), (_, start, stop) = stage, self._domain.ranges[axis]
        low, high = apply("maximum", first, start), apply("minimum", plus(first, count), stop)
        own = self._domain.new(axis.name, low, high)

        def narrowed(write: Write) -> Write:
            place = {each: n for n, each in enumerate(dict.fromkeys([*tiling.grid, *write.axes]))}
            ordered = sorted(write.store.ranges, key=lambda each: place[each.axis])
            ranges = tuple(own if each.axis is axis else each for each in ordered)
            store = substituted(write.store._replace(ranges=ranges), {axis: own.axis})
            return write._replace(store=store)

        sizes = {own.axis if each is axis else each: n for each, n in tiling.sizes.items()}
        if own.axis in sizes:
            sizes[own.axis] = min(sizes[own.axis], next_power_of_2(count))
        return Stage([*map(narrowed, writes)], replace(tiling, sizes=sizes, grid=[], upcoming={}))


def _is_plain(stage: Stage) -> bool:
    """Whether it only stores, over one set of axes. A product is not bound by memory."""
    stores = stores_of(stage.writes)
    is_alike = all(x.ranges == stores[0].ranges and not (x.adds or x.loops) for x in stores)
    is_special = stage.tiling.products or stage.tiling.upcoming
    return is_alike and not is_special and all(x.message is None for x in stage.writes)


def _union(needs: Sequence[_Rows]) -> _Rows | None:
    slopes, befores, afters = zip(*needs, strict=True)
    return _Rows(slopes[0], max(befores), max(afters)) if len({*slopes}) == 1 else None
