"""The cost model: roughly the instructions that a stage takes under a tiling.

It knows two kinds of tile. A CPU holds a small one in registers. It walks a large one row by row,
which costs a little for each row and a store and a load for each value that a loop carries.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from tilery.declared.graph import (
    BORDERS,
    Apply,
    Array,
    Axis,
    Const,
    Loop,
    Node,
    Read,
    Reduce,
    Scan,
    Variable,
    walk,
)
from tilery.scheduling.domain import Domain
from tilery.scheduling.memory import Memory
from tilery.scheduling.nodes import INFIX
from tilery.scheduling.sites import ValueSite, nest_of, sites_of, steps_of
from tilery.scheduling.stage import Product, Tiling, Write, repeated_by
from tilery_compiler.ir.core import OP_DEFS
from tilery_compiler.ir.types import BOOL, I64

#: A program with fewer instructions takes less time than handing it to another core.
LEAST_WORK = 4000
#: The longest step that the back end takes by shuffling whole vectors, of any type.
WIDEST_STEP = 6
#: The most rows of a tile in registers, and the most vectors in each.
HELD_ROWS, HELD_VECTORS = 4, 4
#: For a lane that is fetched by itself, and for a vector that is read across rows and turned.
_GATHERED, _TURNED = 1.5, 6
#: For a lane whose index is looked up, and for the end of a row of them.
_LOOKED_UP, _EDGE = 2.5, 16
#: What an access costs more if it takes little from each line of the cache or page that it needs.
_FAR, _STRIP = 3, 8
#: The lanes of a row that repays a jump in memory, and the rows that are prefetched side by side.
_LONG_ROW, _STREAMS = 256, 8
#: For each access of a program, up to the second number of them, where rows are this short.
_START, _MOST_STARTED, _SHORT_ROW = 14, 12, 64
#: For each row of a tile: finding where an access starts and stops, and folding a vector.
_ROW, _HELD_ROW, _FOLD = 10, 2, 14
#: For each step of a recurrence on one scalar, which waits for the step before.
_WAIT = 16
_CHEAP = INFIX - {"/", "//", "%", "**"} | {"neg", "~", "cast", "bitcast", "where", "normalized"}
_OP_NAMES = {"/": "div", "minimum": "min", "maximum": "max"}
_DIVIDING = ("//", "%")
_BUILT_IN, _BORDER, _MANY_GATHERS = 30, 6, 4


def _divides(node: Node) -> bool:
    """By a power of two it only shifts."""
    match node:
        case Apply(dtype, function, (_, Const(_, divisor))) if function in _DIVIDING:
            return dtype.is_float or int(divisor).bit_count() != 1
    return isinstance(node, Apply) and node.function in _DIVIDING


def own_cost(node: Node) -> int:
    """For a vector of lanes, or for a scalar. Indices go into the cost of accesses."""
    if not isinstance(node, Apply):
        return int(isinstance(node, Read | Reduce | Scan))
    if node.dtype is BOOL and not node.is_loaded and node.function in ("<", "<=", "&"):
        return 0  # It becomes the bound of a loop.
    if node.function in _CHEAP:
        return int(node.dtype is not I64 or node.is_loaded)
    if node.function in _DIVIDING and not _divides(node):
        return 1
    if node.function in BORDERS:
        return _BORDER
    kind = OP_DEFS.get(_OP_NAMES.get(node.function, node.function))
    return min(kind.cost, _BUILT_IN) if kind else _BUILT_IN


class AccessPattern(NamedTuple):
    steps: Mapping[Axis, int | None]
    nest: tuple[Axis, ...]
    #: Whether an earlier launch could copy it to a layout that suits.
    can_pack: bool
    #: Of the elements that it reaches.
    bytes: int
    is_packed: bool = False
    #: Whether another access of the array goes in step with it, a few elements away.
    follows: bool = False
    is_stored: bool = False


class Costs:
    def __init__(self, domain: Domain, memory: Memory) -> None:
        self.domain, self._memory, self._device = domain, memory, (device := domain.facts.device)
        self.lanes = device.warp_size or max(device.vector_bytes // 4, 1)
        #: How many vectors loops can carry in registers, beside their temporaries.
        self.registers = 16 if device.vector_bytes >= 64 else 8

    def steps(self, array: Array, indices: Sequence[Node]) -> dict[Axis, int | None]:
        return steps_of(array, indices, self.domain, self._memory)

    def least_steps(self, node: Node) -> dict[Axis, float]:
        """For each axis, the shortest step of any read that moves along it."""
        least: dict[Axis, float] = {}
        for read in (x for x in walk([node]) if isinstance(x, Read)):
            for axis, step in self.steps(read.array, read.indices).items():
                least[axis] = min(step or math.inf, least.get(axis, math.inf))
        return least

    def elements(self, array: Array) -> int:
        return math.prod(self.domain.facts.about(size) or 1 for size in array.shape)

    def tiles(self, axis: Axis, tiling: Tiling) -> int:
        return -(-self.domain.extent(axis) // tiling.sizes.get(axis, 1))

    def repeats(self, axes: Iterable[Axis], nest: Sequence[Axis], tiling: Tiling) -> int:
        """How often a value is computed again, in the loops along which it does not vary."""
        lacked = list(nest)
        for axis in {*axes} & {*nest}:
            lacked.remove(axis)
        return math.prod(self.tiles(axis, tiling) for axis in lacked)

    def is_held(self, axes: Iterable[Axis], tiling: Tiling) -> bool:
        """Whether a tile over these axes stays in registers."""
        *rows, length = 1, *(tiling.sizes[axis] for axis in tiling.dims(axes))
        is_small = length <= (1 if rows[1:] else 2) * HELD_VECTORS * self.lanes
        is_small &= math.prod(rows) <= HELD_ROWS
        return self.domain.facts.is_gpu or (is_small and length.bit_count() == 1)

    def _vector_axis(self, axes: Iterable[Axis], tiling: Tiling) -> Axis | None:
        """A few lanes that only head the rows of other tiles are computed as scalars."""
        last = next(reversed(tiling.dims(axes)), None)
        is_head = last and tiling.sizes[last] <= HELD_ROWS and last is not [*tiling.sizes][-1]
        return None if is_head else last

    def vectors(
        self, axes: Collection[Axis], nest: Sequence[Axis], tiling: Tiling
    ) -> tuple[float, float]:
        """How many vectors or scalars are computed, and in how many rows of tiles."""
        count = self.domain.volume(axes) * self.repeats(axes, nest, tiling)
        if not (last := self._vector_axis(axes, tiling)):
            return count, 0
        extent, size = self.domain.extent(last), tiling.sizes[last]
        # A ragged axis ends anywhere within its last tile.
        rows = extent / size + 0.5 if self.domain.parents(last) else self.tiles(last, tiling)
        lanes = rows * size if self.is_held(axes, tiling) else extent
        return count / extent * max(lanes / self.lanes, rows), count / extent * max(rows, 1)

    def of_access(self, access: AccessPattern, tiling: Tiling, *, may_pack: bool = True) -> float:
        steps, nest, can_pack, size, is_packed, follows, is_stored = access
        vectors, rows = self.vectors(steps.keys(), nest, tiling)
        repeats, last = self.repeats(steps, nest, tiling), self._vector_axis(steps, tiling)
        looped = [a for a in nest if a in steps and a is not last and self.domain.extent(a) > 1]
        onward = steps[looped[-1]] if looped else 1
        if not last:
            # What is looked up is as far away for a vector.
            return vectors * (1 if follows else 2 if onward is None or onward < 16 else 2 * _FAR)
        step, dims = steps[last], tiling.dims(steps)
        each: float = _GATHERED * self.lanes * (1 if step is None else 2 if step < 16 else _FAR)
        if step is None and not self.domain.facts.is_gpu:
            each = self.lanes * _LOOKED_UP
            # Rows that are short or ragged are mostly edges, where it has masks to make.
            edges = 4 if is_stored or self.domain.parents(last) else len(dims) > 1
            each += _EDGE * edges * self.lanes / max(self.domain.extent(last), self.lanes)
        if step is not None and step <= WIDEST_STEP:
            each = 1 if step <= 1 else 1.5 * step
        elif (across := self._contiguous_lanes(steps, tiling)) >= 8:
            is_partial = across % 8 and not self.domain.facts.is_gpu
            each = 1 if tiling.products and self.domain.facts.is_gpu else _TURNED
            each *= 3 if is_partial else 1
        elif step and onward == 1 and not self.domain.facts.is_gpu:
            each *= 1 + 0.1 * (tiling.sizes[last] > _STREAMS)  # Each lane is a stream.
        if can_pack and may_pack and not is_packed and repeats >= 4:
            each = min(each, 1 + (each + 4) / repeats)
        is_held = self.is_held(nest, tiling)
        if not self.domain.facts.is_gpu and size > self._device.l1_bytes // 2:
            is_strip = (
                tiling.sizes[last] < min(self.domain.extent(last), _LONG_ROW) and nest[-1] != last
            )
            strips = 1 if is_strip and onward != 1 else self._scattering(steps, tiling)
            is_cold = size > self._device.l2_bytes
            # Only the first pass over a strip comes from memory.
            each += _STRIP * is_cold * strips / min(repeats, 4)
            each += (repeats > 1) * (1 + is_cold)
            # Only a long row is prefetched.
            each += is_cold * is_held
        if not is_held:
            # It is read again for each row of a larger tile.
            again = math.prod(tiling.sizes[a] for a in tiling.dims(nest) if a not in steps)
            again = 1 if tiling.products else again
            return vectors * (each + again - 1) + rows * again * _ROW
        return vectors * each + rows * _HELD_ROW

    def _contiguous_lanes(self, steps: Mapping[Axis, int | None], tiling: Tiling) -> int:
        """Along the axis of a tile that lies side by side in memory."""
        axes = (axis for axis in tiling.dims(steps) if steps[axis] == 1)
        return max((min(tiling.sizes[a], self.domain.extent(a)) for a in axes), default=0)

    def _scattering(self, steps: Mapping[Axis, int | None], tiling: Tiling) -> float:
        """From 0, to 1 if a tile has more short rows, far apart, than can be prefetched."""
        *outer, last = tiling.dims(steps)
        if not outer or tiling.products or (length := self.domain.extent(last)) >= _LONG_ROW:
            return 0
        rows = min(tiling.sizes[outer[-1]], self.domain.extent(outer[-1]))
        if tiling.sizes[last] < length:
            return float(rows > 1)  # Parts of rows that share a page make no stream.
        return min(rows / (2 * _STREAMS), 1) * ((steps[outer[-1]] or 0) > _STREAMS * length)

    def of_site(self, site: ValueSite, tiling: Tiling) -> float:
        """Without its accesses."""
        node, nest = site
        if isinstance(node, Variable):
            if not self._vector_axis(node.axes, tiling) and not self.domain.facts.is_gpu:
                return self.vectors(node.axes, nest, tiling)[0] * _WAIT
            return self.vectors(node.axes, nest, tiling)[0] * 4 * (not self.is_held(nest, tiling))
        if not isinstance(node, Reduce | Scan):
            lanes = (
                self.lanes // 2 if _divides(node) and self._vector_axis(node.axes, tiling) else 1
            )
            return self.vectors(node.axes, nest, tiling)[0] * own_cost(node) * lanes
        axes, inner = node.axes.union(node.binds), (*nest, *repeated_by(node))
        vectors, rows = self.vectors(axes, inner, tiling)
        if node in tiling.products:
            return vectors / 2
        if not (last := self._vector_axis(axes, tiling)):
            return vectors * 2  # Each step waits for the last.
        if isinstance(node, Scan) and not tiling.sizes.keys().isdisjoint(node.binds):
            return vectors * 8 + rows * _FOLD
        is_held = self.is_held(axes, tiling)
        each = 4 if node.kind in ("argmax", "argmin") else 1
        if last in node.binds:
            folds = self.vectors(node.axes, nest, tiling)[0] if is_held else rows
            folds = max(folds, self.domain.volume(node.axes))
            return each * (vectors + folds * _FOLD)
        return each * vectors if is_held else each * vectors * 2.5 + rows * _ROW

    def access_at(self, site: ValueSite) -> AccessPattern | None:
        if not isinstance(read := site.node, Read):
            return None
        reached, elements = self.domain.volume(read.axes), self.elements(read.array)
        can_pack = all(map(self.domain.is_rectangular, read.axes)) and reached <= 2 * elements
        size, steps = min(reached, elements) * read.dtype.size, self.steps(read.array, read.indices)
        return AccessPattern(steps, site.nest, can_pack, size, self._memory.is_kept(read.array))


class StageCost:
    """Reductions are taken not to be repeated: that is mended once the tiles are known."""

    def __init__(
        self,
        writes: Sequence[Write],
        grid: Sequence[Axis],
        products: Mapping[Reduce, Product],
        costs: Costs,
    ) -> None:
        self._costs, self._grid, self.accesses = costs, grid, list[AccessPattern]()
        sites: dict[ValueSite, None] = {}
        streams = set[object]()

        def add(array: Array, indices: Sequence[Node], access: AccessPattern) -> None:
            stream = array, access.nest, *(x for x in indices if x.axes)
            self.accesses.append(access._replace(follows=stream in streams))
            streams.add(stream)

        for write in writes:
            nest, (array, store, *_) = nest_of(write, grid), write
            sites |= dict.fromkeys(sites_of([store], nest, products))
            steps = dict.fromkeys(nest, 0) | costs.steps(array, store.indices)
            size = costs.elements(array) * array.dtype.size
            add(array, store.indices, AccessPattern(steps, nest, False, size, is_stored=True))
            self.accesses.append(self.accesses[-1])
        for site in sites:
            if isinstance(site.node, Read) and (access := costs.access_at(site)):
                add(site.node.array, site.node.indices, access)
        self._sites = [site for site in sites if not isinstance(site.node, Loop)]
        #: The axes of each tile that is computed.
        self.shapes = {node.axes for node, _ in self._sites} | {frozenset(w.axes) for w in writes}
        folded = (x for x, _ in self._sites if isinstance(x, Reduce) and x not in products)
        self.shapes |= {node.axes.union(node.binds) for node in folded}
        self._carried = [x for x, _ in self._sites if isinstance(x, Reduce | Variable)]
        # Values of one function at one place cost the same, and a stencil has hundreds.
        kinds = {site: self._kind(site) for site in self._sites}
        counts = Counter(kinds.values())
        self._weighted = [
            (site, counts[kind]) for kind, site in {k: s for s, k in kinds.items()}.items()
        ]

    @staticmethod
    def _kind(site: ValueSite) -> object:
        node, nest = site
        if isinstance(node, Apply | Read):
            return own_cost(node), _divides(node), node.axes, nest
        return site

    def __call__(self, tiling: Tiling) -> float:
        costs = self._costs
        total = sum(costs.of_site(site, tiling) * count for site, count in self._weighted)
        total += sum(costs.of_access(access, tiling) for access in self.accesses)
        return total * (1 + 0.5 * self._spills(tiling)) + self._starts(tiling)

    def _starts(self, tiling: Tiling) -> float:
        """What programs without loops spend on their masks, if no registers hold those."""
        costs, last = self._costs, next(reversed(tiling.sizes), None)
        if not last or self._carried or costs.lanes >= 16:
            return 0
        if not costs.lanes < costs.domain.extent(last) <= _SHORT_ROW:
            return 0
        programs = math.prod(costs.tiles(axis, tiling) for axis in self._grid)
        return programs * _START * min(len(self.accesses), _MOST_STARTED)

    def _spills(self, tiling: Tiling) -> bool:
        """Whether loops would want more in registers than fits."""
        costs, held = self._costs, Counter[object]()
        for node in self._carried:
            dims = tiling.dims(node.axes.union(node.binds))
            if costs.is_held(dims, tiling):
                dims = dims if dims[-1:] and dims[-1] in node.binds else tiling.dims(node.axes)
                held[node.binds] += tiling.lanes(dims) // costs.lanes
        # Each gather needs vectors of indices and masks, at any size of tile.
        gathers = [
            x
            for x in self.accesses
            if not x.is_stored and (dims := tiling.dims(x.steps)) and x.steps[dims[-1]] is None
        ]
        for access in gathers if len(gathers) >= _MANY_GATHERS else ():
            held["gathers"] += tiling.lanes(access.steps) // costs.lanes
        return not costs.domain.facts.is_gpu and max(held.values(), default=0) > costs.registers
