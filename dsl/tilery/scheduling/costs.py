"""The cost model: roughly the instructions that a stage takes under a tiling."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tilery.declared.affine import affine
from tilery.declared.graph import (
    Apply,
    Array,
    Axis,
    Final,
    Loop,
    Node,
    Read,
    Reduce,
    Scan,
    Variable,
    axes_of,
    nodes_in,
)
from tilery.scheduling.domain import Domain
from tilery.scheduling.parameters import Memory
from tilery.scheduling.patterns import narrowed, sides
from tilery.scheduling.source import INFIX
from tilery.scheduling.stage import Product, Tiling, Write, repeated_by
from tilery_compiler.ir.core import OP_DEFS
from tilery_compiler.ir.types import I64

#: For a vector: lanes that are fetched one by one, and those of a tile that is read across its
#: rows and then turned. To a scalar, such a read costs a line of the cache.
_GATHER, _TURNED, _FAR = 1.5, 4, 3
#: The longest step that the back end takes by shuffling whole vectors.
WIDEST_STEP = 4
#: For each row of a tile: finding where an access starts and stops, and folding a vector.
_ROW, _FOLD = 10, 14
_CHEAP = INFIX - {"/", "//", "%", "**"} | {"neg", "~", "cast", "bitcast", "where", "normalized"}
_OP_NAMES = {"/": "div", "//": "quot", "%": "rem", "minimum": "min", "maximum": "max"}
_OP_NAMES |= {"clamped": "min", "wrapped": "rem", "mirrored": "rem"}
_BUILT_IN = 30
_KEEP_STEP = ("clamped", "wrapped", "mirrored", "%", "minimum", "maximum")


def own_cost(node: Node) -> int:
    """For a vector of lanes, or for a scalar. Indices go into the cost of accesses."""
    if not isinstance(node, Apply):
        return int(isinstance(node, Read | Reduce | Scan | Variable))
    if node.function in _CHEAP:
        return int(node.dtype is not I64 or node.is_loaded)
    kind = OP_DEFS.get(_OP_NAMES.get(node.function, node.function))
    return min(kind.cost, _BUILT_IN) if kind else _BUILT_IN


class Site(NamedTuple):
    """A value where it is computed. `nest` has the axes of the loops and the grid around it."""

    node: Node
    nest: tuple[Axis, ...]


class Access(NamedTuple):
    #: In elements, for a step along each of its axes. None if there is no such constant.
    steps: Mapping[Axis, int | None]
    nest: tuple[Axis, ...]
    #: Whether an earlier launch could copy it to a layout that suits.
    can_pack: bool


class Costs:
    def __init__(self, domain: Domain, memory: Memory) -> None:
        self._domain, self._memory, device = domain, memory, domain.facts.device
        self.lanes = device.warp_size or max(device.vector_bytes // 4, 1)

    def steps(self, array: Array, indices: Sequence[Node]) -> dict[Axis, int | None]:
        strides, found = self._memory.strides(array), {}
        for axis in self._domain.ordered(axes_of(indices)):
            slopes = [self._slope(index, axis) for index in indices]
            parts = [n * stride for n, stride in zip(slopes, strides, strict=True) if n is not None]
            found[axis] = abs(sum(parts)) if len(parts) == len(slopes) else None
        return found

    def _slope(self, index: Node, axis: Axis) -> int | None:
        total = 0
        for term, factor in affine(index).terms.items():
            slope: int | None = int(term is axis)
            if term is not axis and axis in term.axes:
                slope = None
                match term:
                    case Apply(_, "*", (x, y)) if axis not in x.axes & y.axes:
                        moving, fixed = (x, y) if axis in x.axes else (y, x)
                        inner, about = self._slope(moving, axis), self._domain.facts.about(fixed)
                        slope = inner * about if inner and about else None
                    case Apply(_, function, (x, y)) if function in _KEEP_STEP:
                        slope = self._slope(x, axis) if axis not in y.axes else None
            if slope is None:
                return None
            total += slope * factor
        return total

    def tiles(self, axis: Axis, tiling: Tiling) -> int:
        return -(-self._domain.extent(axis) // tiling.sizes.get(axis, 1))

    def repeats(self, axes: Iterable[Axis], nest: Sequence[Axis], tiling: Tiling) -> int:
        """How often a value is computed again, in the loops along which it does not vary."""
        lacked = list(nest)
        for axis in {*axes} & {*nest}:
            lacked.remove(axis)
        return math.prod(self.tiles(axis, tiling) for axis in lacked)

    def vectors(
        self, axes: Iterable[Axis], nest: Sequence[Axis], tiling: Tiling
    ) -> tuple[float, float]:
        """How many vectors or scalars are computed, and in how many rows of tiles."""
        count = self._domain.volume(axes := {*axes}) * self.repeats(axes, nest, tiling)
        if not (dims := tiling.dims(axes)):
            return count, 0
        length = min(self._domain.extent(dims[-1]), tiling.sizes[dims[-1]])
        return count / length * math.ceil(length / self.lanes), count / length

    def of_access(self, access: Access, tiling: Tiling, *, may_pack: bool = True) -> float:
        steps, nest, can_pack = access
        (vectors, rows), dims = self.vectors(steps, nest, tiling), tiling.dims(steps)
        if not dims:
            inner = next((steps[axis] for axis in reversed(nest) if axis in steps), 1)
            return vectors * (1 if inner is not None and inner < 16 else _FAR)
        step = steps[dims[-1]]
        each: float = _GATHER * self.lanes * (1 if step is None or step < 16 else _FAR)
        if step is not None and step <= WIDEST_STEP:
            each = 1 if step <= 1 else 1.5 * step
        elif any(steps[a] == 1 and min(tiling.sizes[a], self._domain.extent(a)) >= 8 for a in dims):
            each = _TURNED
        if can_pack and may_pack and self.repeats(steps, nest, tiling) >= 4:
            each = min(each, 1 + (each + 4) / self.repeats(steps, nest, tiling))
        return vectors * each + rows * _ROW

    def of_site(self, site: Site, tiling: Tiling) -> float:
        """Without its accesses."""
        node, nest = site
        if not isinstance(node, Reduce | Scan):
            return self.vectors(node.axes, nest, tiling)[0] * own_cost(node)
        axes = node.axes.union(node.binds)
        (vectors, rows), dims = self.vectors(axes, (*nest, *node.binds), tiling), tiling.dims(axes)
        if node in tiling.products:
            return vectors / 2
        if not dims:
            return vectors * 2  # Each step waits for the last.
        if dims[-1] in node.binds:
            return vectors * (8 if isinstance(node, Scan) else 1) + rows * _FOLD
        return vectors * 2 + rows * _ROW / 2

    def access_at(self, site: Site) -> Access | None:
        if not isinstance(read := site.node, Read):
            return None
        can_pack = all(map(self._domain.is_rectangular, read.axes))
        can_pack &= self._domain.volume(read.axes) <= 2 * self.elements(read.array)
        return Access(self.steps(read.array, read.indices), site.nest, can_pack)

    def elements(self, array: Array) -> int:
        return math.prod(self._domain.facts.about(size) or 1 for size in array.shape)


def sites_of(
    parts: Iterable[object],
    nest: tuple[Axis, ...],
    products: Mapping[Reduce, Product],
    fixed: int = 0,
) -> Iterator[Site]:
    """Parents first. A value leaves the loops that it does not need, but not the `fixed` first."""
    seen, pending = set[Site](), [(node, nest) for node in nodes_in(parts)]
    while pending:
        node, around = pending.pop()
        depth = max((place + 1 for place, a in enumerate(around) if a in node.axes), default=0)
        if (site := Site(node, around[: max(depth, fixed)])) not in seen and node.children:
            seen.add(site)
            yield site
            inner = (*site.nest, *_opened_by(node, site.nest))
            pending += ((child, inner) for child in operands_of(node, products))


def _opened_by(node: Node, nest: Sequence[Axis]) -> Sequence[Axis]:
    if isinstance(node, Final):
        return [each.axis for each in node.loop.ranges if each.axis not in nest]
    return repeated_by(node)


def operands_of(node: Node, products: Mapping[Reduce, Product]) -> Iterable[Node]:
    """A `dot` never computes the terms of its sum."""
    if isinstance(node, Reduce) and (product := products.get(node)):
        found = sides(node.operands[0], node.guard, product.rows, product.columns)
        assert found
        return nodes_in([narrowed(*found), node.guard, node.ranges])
    return (
        nodes_in([node.firsts, node.nexts, node.bounds])
        if isinstance(node, Loop)
        else node.children
    )


def nest_of(write: Write, grid: Sequence[Axis]) -> tuple[Axis, ...]:
    counters = [loop.index for loop in write.store.loops]
    return (*grid, *(axis for axis in write.axes if axis not in grid), *counters)
