"""Decides what an earlier launch should leave in scratch: repeated work, and partial reductions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tilery.declared.graph import (
    ONE, TRUE, ZERO, Array, Axis,
    Final,
    Loop,
    Node,
    Range,
    Read,
    Reduce,
    Scan,
    Store,
    Variable,
    apply,
    const,
    replace_part,
    substituted,
    walk,
)
from tilery.scheduling.costs import LEAST_WORK, Access, Costs
from tilery.scheduling.sites import Site, nest_of, sites_of
from tilery.scheduling.domain import Domain, ceiling, minus, plus, times
from tilery.scheduling.parameters import Memory
from tilery.scheduling.stage import Stage, Write, exposed, stores_of

from tilery.tiling.problem import MOST_SPLITS, power_within
from tilery_compiler.diagnostics import CompileError, Span

#: A value is kept if that saves this share of a stage's work, and more than a launch costs.
_LEAST_SHARE, _LAUNCH = 0.03, 4 * LEAST_WORK
#: Any array of this many elements is small.
_SMALL = 1 << 16
_LONG_ROW = 256
#: Rounding errors grow with the number of terms that are added one after another.
_LONGEST_SUM = 1 << 14


class Keeper:
    """Each method gives nodes with what is to replace them, and adds to `writes`."""

    def __init__(self, domain: Domain, memory: Memory, costs: Costs, largest: int) -> None:
        """`largest` is the number of elements in the kernel's largest array."""
        self._domain, self._memory, self._costs = domain, memory, costs
        self.room = max(2 * largest, _SMALL)
        self.writes: list[Write] = []
        self._made: set[Array] = set()

    def can_keep(self, node: Node) -> bool:
        domain, axes = self._domain, self._domain.with_parents(node.axes)
        hulls = [domain.hull(axis) for axis in node.axes]
        if not all(hulls) or not axes <= domain.ranges.keys():
            return False
        # Outside its guards and ragged bounds, a `while` might not end.
        if any(isinstance(x, Loop) and not x.bounds for x in walk([node])):
            return False
        size = 1
        for start, stop in filter(None, hulls):
            size *= domain.facts.about(minus(stop, start)) or 1
        return size <= self.room

    def keep(self, node: Node, order: Sequence[Axis], span: Span) -> Node:
        """Its axes lie in the scratch array as they do in `order`, after any others."""
        domain = self._domain
        axes = [
            *(a for a in domain.ordered(node.axes) if a not in order),
            *(a for a in order if a in node.axes),
        ]
        ranges = [self._rectangular(axis) for axis in axes]
        shape = [self._size(each) for each in ranges]
        if order and shape[1:] and domain.extent(ranges[-1].axis) >= _LONG_ROW:
            # With rows a power of two apart, a column would fall in a few sets of the cache.
            line = 64 // node.dtype.size
            shape[-1] = times(apply("|", ceiling(shape[-1], line), ONE), line)
        hint = f"{node.array.name}_packed" if isinstance(node, Read) else "kept"
        array = self._memory.scratch(hint, node.dtype, shape)
        value = substituted(
            node, {a: x.axis for a, x in zip(axes, ranges, strict=True) if a is not x.axis}
        )
        indices = tuple(minus(each.axis, each.start) for each in ranges)
        store = Store(indices, value, (*ranges,), TRUE, False, (), node.span or span)
        self.writes.append(Write(array, store))
        self._made.add(array)
        return Read(array, tuple(minus(a, x.start) for a, x in zip(axes, ranges, strict=True)))

    def _rectangular(self, axis: Axis) -> Range:
        hull = self._domain.hull(axis)
        assert hull
        is_own = hull == self._domain.ranges[axis][1:]
        return self._domain.ranges[axis] if is_own else self._domain.derived(axis, axis.name, *hull)

    def _size(self, each: Range) -> Node:
        size = minus(each.stop, each.start)
        return size if self._domain.proves(ZERO, size) else apply("maximum", size, ZERO)

    # Repeated work

    def repeated(self, stage: Stage, work: float, later: Sequence[Write]) -> dict[Node, Node]:
        """The innermost reductions first, since they are part of what the others cost."""
        (writes, tiling), costs = stage, self._costs
        elsewhere = {x for x in exposed(stores_of(later)) if isinstance(x, Reduce | Final)}
        found: dict[Node, None] = {}
        covered = set[Node]()
        for write in writes:
            nest, fixed = nest_of(write, tiling.grid), len(tiling.grid)
            for site in sites_of([write.store], nest, tiling.products, fixed):
                node = site.node
                if (
                    node in covered
                    or node in found
                    or isinstance(node, Loop | Variable)
                    or not node.is_loaded
                ):
                    continue
                repeats = costs.repeats(node.axes, site.nest, tiling) * (1 + (node in elsewhere))
                if isinstance(node, Read) and node.array in self._made:
                    continue
                if repeats < (2 if isinstance(node, Reduce | Final) else 4) or not self.can_keep(
                    node
                ):
                    continue
                if self._saving(site, stage, repeats) > max(_LEAST_SHARE * work, _LAUNCH):
                    found[node] = None
                    covered.update(x for x in walk(node.children) if x.axes == node.axes)
        span = writes[0].store.span
        chosen = [x for x in found if found.keys().isdisjoint(walk(x.children))]
        return {node: self.keep(node, self._order(node, stage), span) for node in chosen}

    def _saving(self, site: Site, stage: Stage, repeats: int) -> float:
        costs, tiling, total = self._costs, stage.tiling, 0.0
        fixed = len(tiling.grid)
        for part in sites_of([site.node], site.nest, tiling.products, fixed):
            total += costs.of_site(part, tiling) if not isinstance(part.node, Loop) else 0
            if access := costs.access_at(part):
                total += costs.of_access(access, tiling, may_pack=False)
        
        is_shared = repeats > costs.repeats(site.node.axes, site.nest, tiling)
        size = self._domain.volume(site.node.axes) * site.node.dtype.size
        axes = tiling.dims(site.node.axes) or self._domain.ordered(site.node.axes)
        steps = {axis: 1 if axis in axes[-1:] else size for axis in site.node.axes}
        after = costs.of_access(Access(steps, site.nest, False, size), tiling)
        return total * (1 + is_shared) * (1 - 1 / repeats) - 1.5 * after

    def _order(self, node: Node, stage: Stage) -> Sequence[Axis]:
        """Vectors run along the last. A `dot` takes its operands row by row."""
        return stage.tiling.dims(node.axes)

    # Scans

    def stray_scans(self, stage: Stage) -> dict[Node, Node]:
        """Those that no loop of the stage can carry along."""
        (writes, tiling), found = stage, dict[Node, Node]()
        span = writes[0].store.span
        strays = (self._strays([w.store], w.axes, tiling.whole, is_outermost=True) for w in writes)
        for scan in dict.fromkeys(scan for some in strays for scan in some):
            axis = scan.range.axis
            own = replace_part(scan, index=axis)
            if (
                self.can_keep(own)
                and self._domain.is_rectangular(axis)
                and all(w.store.value is not own for w in writes)
            ):
                found[scan] = substituted(self.keep(own, (), span), {axis: scan.index})
            elif isinstance(scan.kind, str):
                start, stop = scan.range[1:]
                bounds = (scan.index, stop) if scan.is_reversed else (start, plus(scan.index, 1))
                part = self._domain.new(axis.name, *bounds)
                operands, guard = substituted((scan.operands, scan.guard), {axis: part.axis})
                inside = apply("&", apply("<=", start, part.axis), apply("<", part.axis, stop))
                found[scan] = Reduce(scan.kind, operands, (part,), apply("&", guard, inside))
            else:
                message = f"this scan along `{axis.name}` is used at other indices than its own"
                hint = "store it to an array, and use that in another kernel"
                raise CompileError("unschedulable", message, scan.span or span, help=hint)
        return found

    def _strays(
        self,
        parts: Sequence[object],
        axes: Sequence[Axis],
        whole: set[Axis],
        *,
        is_outermost: bool = False,
    ) -> Iterator[Scan]:
        """A nest carries scans along one of its axes, in one direction, in its innermost loop."""
        carried, domain = None, self._domain
        free = {*axes} - {parent for axis in axes for parent in domain.parents(axis)}
        for node in reversed([*exposed(parts)]):
            if not is_outermost and node.axes.isdisjoint(axes):
                continue
            if isinstance(node, Scan):
                is_own, way = node.index in node.binds, (node.index, node.is_reversed)
                if is_own and node.index in whole:
                    continue
                can_carry = is_own and node.index in free and node.axes <= domain.ranges.keys()
                if can_carry and (carried := carried or way) == way:
                    continue
                yield node
            elif node.binds:
                yield from self._strays(node.children, node.binds, whole)

    # Long reductions

    def split(self, stage: Stage, pieces: int) -> dict[Node, Node]:
        """Programs each reduce a piece of an axis, where they would otherwise be too few."""
        domain, (writes, tiling), found = self._domain, stage, dict[Node, Node]()
        nodes = [x for x in exposed(stores_of(writes)) if isinstance(x, Reduce)]
        long = [
            x
            for x in nodes
            if self._trips(x, stage) >= 4 and self.can_keep(x) and isinstance(x.kind, str)
        ]
        for node in (x for x in long if {*long}.isdisjoint(walk(x.children))):
            if any(isinstance(x, Scan | Loop) for x in walk(node.children)):
                continue
            count = pieces
            if node.kind == "sum" and node.dtype.is_float and node not in tiling.products:
                count = max(count, self._trips(node, stage) // _LONGEST_SUM)
            count = min(
                count,
                self._trips(node, stage) // 2,
                self.room // domain.volume(node.axes),
                MOST_SPLITS,
            )
            count = min(count, domain.volume(node.axes.union(node.binds)) // (4 * LEAST_WORK))
            if (count := power_within(count)) > 1 and not any(x.name.endswith("_piece") for x in node.binds):
                found[node] = self._in_pieces(node, count, stage)
        return found

    def _trips(self, node: Reduce, stage: Stage) -> int:
        trips = 1
        for axis in node.binds:
            trips *= self._costs.tiles(axis, stage.tiling)
        return trips

    def _in_pieces(self, node: Reduce, count: int, stage: Stage) -> Node:
        domain, span = self._domain, stage.writes[0].store.span
        tiles = [self._costs.tiles(axis, stage.tiling) for axis in node.binds]
        usable = [
            n for n, axis in enumerate(node.binds) if domain.parents(axis).isdisjoint(node.binds)
        ]
        place = next((n for n in usable if tiles[n] >= count), max(usable, key=tiles.__getitem__))
        axis = node.binds[place]
        piece, part = domain.pieces(axis, count, stage.tiling.sizes.get(axis, 1))
        operands, ranges, guard = substituted(
            (node.operands, node.ranges, node.guard), {axis: part.axis}
        )
        ranges = (*ranges[:place], part, *ranges[place + 1 :])
        partial = replace_part(node, operands=operands, ranges=ranges, guard=guard)
        order = [
            piece.axis,
            *(a for a in domain.ordered(node.axes) if a not in stage.tiling.sizes),
            *stage.tiling.dims(node.axes),
        ]
        kept = self.keep(partial, order, span)
        if node.kind not in ("argmax", "argmin"):
            return Reduce(node.kind, (kept,), (piece,), TRUE)
        # The piece whose best is best, among those that have an index. With none, the place is -1.
        best = substituted(node.operands, {axis: kept})
        winner = Reduce(node.kind, best, (piece,), apply("<=", ZERO, kept))
        index = substituted(kept, {piece.axis: winner})
        return apply("where", apply("<", winner, ZERO), const(-1), index)
