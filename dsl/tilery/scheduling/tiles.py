"""Chooses a stage's tiling: the axes that have tiles, their order and sizes, and the grid."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilery.declared.affine import affine
from tilery.declared.graph import Axis, Final, Loop, Reduce, Scan, axes_of, walk
from tilery.language import limits
from tilery.language.constant_arithmetic import next_power_of_2
from tilery.scheduling.costs import Access, Costs, Site, nest_of, own_cost, sites_of
from tilery.scheduling.domain import Domain
from tilery.scheduling.loops import coupled_axes, within
from tilery.scheduling.products import ProductFinder
from tilery.scheduling.stage import Tiling, Write, common_ranges, exposed, stores_of
from tilery.tiling.problem import LARGEST_TILE
from tilery_compiler.diagnostics import CompileError

#: A change of tiling must save this share of the cost.
_LEAST_GAIN = 0.02
#: A program with fewer instructions takes less time than handing it to another core.
LEAST_WORK = 4000
#: The sizes of tiles on a CPU. Each further one would be a further compilation.
_LADDER = (16, 64, 256, 1024, 4096, 16384)


class Tiler:
    def __init__(self, writes: Sequence[Write], domain: Domain, costs: Costs) -> None:
        self._writes, self._domain, self._costs = writes, domain, costs
        self._is_gpu, device = domain.facts.is_gpu, domain.facts.device
        #: As many programs keep the device busy to the end.
        self.wanted = 4 * (device.multiprocessors or device.cores)
        self._nodes = list(walk(stores_of(writes)))
        bound = Counter(
            axis for node in self._nodes if isinstance(node, Reduce) for axis in node.binds
        )
        bound.update({axis for write in writes for axis in write.axes})
        bound.update(
            {x.axis for n in self._nodes if isinstance(n, Loop) for x in n.ranges} - {*bound}
        )
        self._axes = domain.ordered(bound)
        self._revisited = {axis for axis, count in bound.items() if count > 1}
        self._revisited |= {node.range.axis for node in self._nodes if isinstance(node, Scan)}
        self._has_while = any(isinstance(x, Loop) and not x.bounds for x in self._nodes)
        self._untiled = self._find_untiled()
        self._pinned = self._find_pinned()
        base = ProductFinder(writes, domain, costs, self._untiled | {*self._pinned}).find()
        self._base = base
        self._parallel = self._find_parallel()
        self._gather_sites(self._parallel)

    # What may not be chosen

    def _find_untiled(self) -> set[Axis]:
        domain, found = self._domain, set[Axis]()
        for axis in self._axes:
            _, start, stop = domain.ranges[axis]
            # Lanes would each need a range of their own.
            slopes = {a: affine(start).slope(a) for a in start.axes}
            found |= {a for a, slope in slopes.items() if slope is None or abs(slope) > 1}
            found |= stop.axes if stop.is_loaded and start.is_loaded else set()
        for write in self._writes:
            if not write.store.adds:
                found |= {*write.axes} - axes_of(write.store.indices)
            elif self._is_gpu and not write.is_shared:
                found |= {*write.axes} - owned_axes(write)
        return found

    def _find_pinned(self) -> dict[Axis, int]:
        """The axes that one tile must cover, with its size."""
        pinned = {}
        for loop in (node for node in self._nodes if isinstance(node, Loop)):
            inside = [within(w.store, loop) for w in self._writes if loop in w.store.loops]
            for each in (x for x in loop.ranges if x.axis in coupled_axes(loop, inside)):
                size = self._domain.covering(each.axis, limits.TILE_ELEMENTS)
                if (
                    size is None
                    or self._domain.ranges[each.axis] != each
                    or each.axis in self._untiled
                ):
                    message = (
                        f"each trip of this loop needs all of the axis `{each.axis.name}` at once, "
                        "and no tile is known to hold it"
                    )
                    hint = (
                        "give the axis a fixed range of at most "
                        f"{limits.TILE_ELEMENTS:,}, or call the op once for each trip"
                    )
                    span = loop.span or self._writes[0].store.span
                    raise CompileError("unschedulable", message, span, help=hint)
                pinned[each.axis] = size
                self._untiled |= self._domain.ranges[each.axis].start.axes
        return pinned

    def _find_parallel(self) -> list[Axis]:
        """The axes that programs could share out."""
        scanned = {x.index for x in exposed(stores_of(self._writes)) if isinstance(x, Scan)}
        axes = [each.axis for each in common_ranges(self._writes)]
        for write in (w for w in self._writes if w.store.adds and not w.is_shared):
            axes = [axis for axis in axes if axis in owned_axes(write)]
        usable = (a for a in axes if a not in scanned and a not in self._pinned)
        return [axis for axis in usable if self._domain.is_rectangular(axis)]

    # Costs

    def _gather_sites(self, grid: Sequence[Axis]) -> None:
        """Reductions are taken not to be repeated: that is mended once the tiles are known."""
        self._sites: list[Site] = []
        self._accesses: list[Access] = []
        for write in self._writes:
            nest = nest_of(write, grid)
            self._sites += sites_of([write.store], nest, self._base.products)
            steps = self._costs.steps(write.array, write.store.indices)
            steps |= {axis: 0 for axis in nest if axis not in steps}
            self._accesses += [Access(steps, nest, False)] * 2
        self._sites = [*dict.fromkeys(self._sites)]
        self._accesses += filter(None, map(self._costs.access_at, self._sites))
        self._shapes = {site.node.axes for site in self._sites if not isinstance(site.node, Loop)}
        self._shapes |= {frozenset(write.axes) for write in self._writes}
        self._shapes |= {
            x.axes.union(x.binds)
            for x, _ in self._sites
            if isinstance(x, Reduce) and x not in self._base.products
        }
        self._plain = Counter[tuple[frozenset[Axis], tuple[Axis, ...]]]()
        self._folds = []
        for site in self._sites:
            if isinstance(site.node, Reduce | Scan):
                self._folds.append(site)
            elif not isinstance(site.node, Loop | Final):
                self._plain[site.node.axes, site.nest] += own_cost(site.node)

    def cost(self, tiling: Tiling) -> float:
        costs = self._costs
        return (
            sum(costs.vectors(axes, nest, tiling)[0] * n for (axes, nest), n in self._plain.items())
            + sum(costs.of_site(site, tiling) for site in self._folds)
            + sum(costs.of_access(access, tiling) for access in self._accesses)
        )

    # The choice

    def choose(self) -> Tiling:
        """Gives tiles to one more axis for as long as that pays."""
        order = [*self._pinned, *self._base.sizes]
        orders = [
            order,
            *([*order[:n], *order[n + 1 :], order[n]] for n in range(len(self._pinned))),
        ]
        best = min((x for each in orders for x in self._sized(each)), key=self.cost)
        while candidates := [
            x for each in self._extended(list(best.sizes)) for x in self._sized(each)
        ]:
            better = min(candidates, key=self.cost)
            if self.cost(better) > (1 - _LEAST_GAIN) * self.cost(best):
                break
            best = better
        best = self._with_stated_sizes(self._filled_out(best))
        self._share_out(best)
        self._fit(best)
        self._mark_whole(best)
        if self._is_gpu and not best.options:
            largest = max(math.prod(best.sizes.get(a, 1) for a in axes) for axes in self._shapes)
            best.options = {"num_warps": min(max(next_power_of_2(largest) // 256, 1), 16)}
        return best

    def _is_free(self, axis: Axis) -> bool:
        in_products = any(axis in x.axes.union(x.binds) for x in self._base.products)
        return axis not in self._untiled and not in_products

    def _extended(self, order: list[Axis]) -> Iterator[list[Axis]]:
        for axis in reversed(self._axes):
            if axis not in order and self._is_free(axis) and self._domain.extent(axis) > 1:
                yield from ([*order[:n], axis, *order[n:]] for n in {0, len(order)})

    def _sized(self, order: Sequence[Axis]) -> Iterator[Tiling]:
        """With long rows, and with square tiles, which suit arrays that lie across each other."""
        is_flat = all(len({*order} & axes) < 2 for axes in self._shapes)
        for longest in (1024,) if is_flat else (1024, 64):
            longest = min(longest, 128) if self._has_while else longest
            sizes = {**self._base.sizes, **self._pinned}
            for axis in (axis for axis in reversed(order) if axis not in sizes):
                beside = (
                    max(math.prod(sizes.get(a, 1) for a in x) for x in self._shapes if axis in x)
                    if any(axis in x for x in self._shapes)
                    else 1
                )
                room = max((2048 if self._is_gpu else 4096) // beside, 4)
                sizes[axis] = self._size(axis, min(room, longest), is_row=beside == 1)
            yield replace(self._base, sizes={axis: sizes[axis] for axis in order}, whole=set())

    def _size(self, axis: Axis, most: int, *, is_row: bool) -> int:
        extent, exact = self._domain.extent(axis), self._domain.exact_length(axis)
        # What one pass computes from a row that is held whole, the next can use.
        longest = 8192 if self._is_gpu else _LADDER[-1]
        if is_row and axis in self._revisited and most >= 1024 and extent <= longest:
            most = longest
        if self._is_gpu:
            return min(next_power_of_2(extent), most)
        if exact is not None and exact <= most:
            return max(exact, 1)
        return min(next((size for size in _LADDER if size >= extent), most), most)

    def _filled_out(self, tiling: Tiling) -> Tiling:
        """A GPU's program has many threads, so short rows share one."""
        for axis in reversed(self._parallel) if self._is_gpu and not tiling.products else ():
            largest = max(math.prod(tiling.sizes.get(a, 1) for a in x) for x in self._shapes)
            if axis not in tiling.sizes and self._is_free(axis) and largest <= 256:
                size = min(1024 // largest, next_power_of_2(self._domain.extent(axis)))
                tiling.sizes = {axis: size, **tiling.sizes} if size > 1 else tiling.sizes
        return tiling

    def _with_stated_sizes(self, tiling: Tiling) -> Tiling:
        self._stated = set[Axis]()
        for axis in self._axes:
            size = self._domain.facts.tiles.get(axis.name)
            if (
                size is None
                or axis in self._pinned
                or not (axis in tiling.sizes or self._is_free(axis))
            ):
                continue
            self._stated.add(axis)
            if axis in tiling.sizes and (size > 1 or axis in self._base.sizes):
                tiling.sizes[axis] = size
            elif size > 1:
                tiling.sizes = {axis: size, **tiling.sizes}
            else:
                tiling.sizes.pop(axis, None)
        return tiling

    def programs(self, tiling: Tiling, axes: Sequence[Axis] | None = None) -> int:
        return math.prod(
            self._costs.tiles(a, tiling) for a in (tiling.grid if axes is None else axes)
        )

    def _share_out(self, tiling: Tiling) -> None:
        """An axis that a reduction lacks stays within programs, if the others make enough."""
        self.work = work = self.cost(tiling)
        self.wanted = wanted = min(self.wanted, max(int(work / LEAST_WORK), 1))
        grid = list(self._parallel)
        heavy = (x for x in exposed(stores_of(self._writes)) if isinstance(x, Reduce | Final))
        for node in sorted(heavy, key=lambda node: -len(node.axes)):
            rest = [
                axis for axis in grid if axis in node.axes or self._costs.tiles(axis, tiling) == 1
            ]
            if (
                self._domain.volume(a for a in rest if a in node.axes) >= wanted
                and not tiling.products
            ):
                grid = rest
        # Programs that follow each other move along the axis that is quickest in memory.
        steps = self._costs.steps(self._writes[0].array, self._writes[0].store.indices)
        tiling.grid = sorted(grid, key=lambda axis: -(steps.get(axis) or 0))
        for product in tiling.products.values():
            tiling.grid.sort(key=lambda axis, p=product: (axis in p.rows, axis in p.columns))  # type: ignore[misc]
        free = [a for a in tiling.sizes if a in grid and a not in self._stated and self._is_free(a)]
        has_folds = any(
            isinstance(x, Reduce) and self._domain.volume(x.binds) >= 64 * wanted
            for x in self._nodes
        )
        for axis in free:
            is_row = (
                any(tiling.dims(x)[-1:] == (axis,) and len(x) > 1 for x in self._shapes)
                or len(tiling.sizes) == 1
            )
            least = (
                4
                if not is_row
                else 64
                if self._is_gpu or not has_folds or self._is_reused(axis)
                else 1024
            )
            while self.programs(tiling) < wanted and tiling.sizes[axis] > least:
                tiling.sizes[axis] = max(next_power_of_2(tiling.sizes[axis]) // 2, least)

    def _is_reused(self, axis: Axis) -> bool:
        """Whether what lies along it is small beside the work, so that long rows gain nothing."""
        volume = self._domain.volume
        largest = max(volume(axes) for axes in self._shapes)
        return all(
            4 * volume(x.steps) <= largest for x in self._accesses if x.can_pack and axis in x.steps
        )

    def _fit(self, tiling: Tiling) -> None:
        sizes = tiling.sizes
        for axes in sorted(
            self._shapes, key=lambda axes: [*map(self._axes.index, tiling.dims(axes))]
        ):
            while math.prod(sizes.get(axis, 1) for axis in axes) > 4 * LARGEST_TILE:
                loose = [a for a in tiling.dims(axes) if a not in self._pinned and sizes[a] > 1]
                if not loose:
                    break
                axis = max(loose, key=sizes.__getitem__)
                sizes[axis] = next_power_of_2(sizes[axis]) // 2

    def _mark_whole(self, tiling: Tiling) -> None:
        tiling.whole = set(self._pinned)
        for axis, size in tiling.sizes.items():
            start = self._domain.ranges[axis].start
            if start.axes.isdisjoint(tiling.sizes) and self._domain.extent(axis) <= size * 2:
                is_looped = axis in self._revisited or axis not in tiling.grid
                if is_looped and self._domain.is_at_most(axis, size):
                    tiling.whole.add(axis)
        tiling.grid = [axis for axis in tiling.grid if axis not in tiling.whole]


def owned_axes(write: Write) -> set[Axis]:
    """Those along which a scatter's indices never meet."""
    indices = (index for index in write.store.indices if len(index.axes) == 1)
    return {axis for index in indices for axis in index.axes if affine(index).slope(axis)}
