"""What a stage's meaning leaves open to its tiling."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from tilery.declared.graph import Axis, Loop, Range, Reduce, Scan, axes_of, walk
from tilery.language.constant_arithmetic import next_power_of_2
from tilery.language.limits import TILE_ELEMENTS
from tilery.scheduling.domain import Domain
from tilery.scheduling.sites import slope_of
from tilery.scheduling.slicing import coupled_axes, within
from tilery.scheduling.stage import Write, common_ranges, exposed, owned_axes, stores_of
from tilery_compiler.diagnostics import CompileError

#: The longest row that a CPU holds whole, where it has the choice.
LONGEST_ROW = 16384
#: How far the end of a range may move with each lane of its parent.
_STEEPEST = 8
#: The most lanes that a GPU's scan carries for the reductions around it.
_GPU_STATE = 4096


class Constraints:
    def __init__(self, writes: Sequence[Write], domain: Domain) -> None:
        self.writes, self._domain = writes, domain
        self.nodes = list(walk(stores_of(writes)))
        self.loops = [node for node in self.nodes if isinstance(node, Loop)]
        passes = Counter(a for x in self.nodes if isinstance(x, Reduce | Scan) for a in x.binds)
        passes.update({axis for write in writes for axis in write.axes})
        self.axes = domain.ordered([*passes, *(x.axis for loop in self.loops for x in loop.ranges)])
        #: Those along which a reduction, a scan or a store needs the result of another.
        self.revisited = {axis for axis, count in passes.items() if count > 1}
        siblings = (x for x in self.nodes if isinstance(x, Reduce))
        needed = {x for node in siblings for x in walk(node.children) if x.binds}
        stored = {axis for write in writes for axis in write.axes}
        self.revisited &= stored.union(*(node.binds for node in needed))
        #: Those that must take one index at a time.
        self.untiled = self._untiled()
        #: Those that one tile must cover, with its size.
        self.pinned: dict[Axis, int] = {}
        for loop in self.loops:
            inside = [within(write.store, loop) for write in writes if loop in write.store.loops]
            coupled = coupled_axes(loop, inside)
            self.pinned |= {x.axis: self._pin(x, loop) for x in loop.ranges if x.axis in coupled}
        self._pin_scans()
        #: As `Tiling.of_states`.
        self.of_states = self._pin_states()
        #: Those that programs can share out.
        self.parallel = self._parallel()

    def _untiled(self) -> set[Axis]:
        found = set[Axis]()
        for axis in self.axes:
            # A tile of such parents would have to go through the ranges of all of its lanes.
            _, start, stop = self._domain.ranges[axis]
            slopes = {parent: slope_of(start, parent, self._domain) for parent in start.axes}
            found |= {parent for parent, slope in slopes.items() if slope is None or abs(slope) > 1}
            found |= {x for x in stop.axes if abs(slope_of(stop, x, self._domain) or 0) > _STEEPEST}
        for write in self.writes:
            if not write.store.adds:
                found |= {*write.axes} - axes_of(write.store.indices)
            elif not write.store.indices or (self._domain.facts.is_gpu and not write.is_shared):
                found |= {*write.axes} - owned_axes(write)
        return found

    def _pin(self, each: Range, loop: Loop) -> int:
        axis, most = each.axis, TILE_ELEMENTS
        size = self._domain.covering(axis, most)
        if size is None or self._domain.ranges[axis] != each or axis in self.untiled:
            message = f"each trip of this loop needs all of `{axis.name}`, and no tile can hold it"
            hint = f"give the axis a fixed range of up to {most:,}, or call the op for each trip"
            span = loop.span or self.writes[0].store.span
            raise CompileError("unschedulable", message, span, help=hint)
        self.untiled |= each.start.axes
        return size

    def _pin_scans(self) -> None:
        """Loops carry scans along one axis only, and none that a kernel's own loop repeats."""
        domain, outside = self._domain, exposed(stores_of(self.writes))
        scans = [x for x in self.nodes if isinstance(x, Scan) and x.index in x.binds]
        longest = {x.range.axis: LONGEST_ROW for x in outside if x in scans and isinstance(x, Scan)}
        longest = dict([*longest.items()][:-1])
        inside = (scan for scan in scans if not scan.axes <= domain.ranges.keys())
        longest |= {scan.range.axis: TILE_ELEMENTS for scan in inside}
        for axis, most in longest.items():
            is_free = axis not in self.untiled and axis not in self.pinned
            if is_free and domain.is_rectangular(axis) and (size := domain.covering(axis, most)):
                self.pinned[axis] = size

    def _pin_states(self) -> set[Axis]:
        """A scan inside a short reduction, as in linear attention, carries all of that axis."""
        domain, stores = self._domain, stores_of(self.writes)
        if any(store.loops or store.adds or store.ranges != stores[0].ranges for store in stores):
            return set()
        stored, outside = {*self.writes[0].axes}, {*exposed(stores)}
        scans = [x for x in self.nodes if isinstance(x, Scan)]
        if len({(x.index, x.is_reversed) for x in scans}) != 1 or self.loops:
            return set()
        inside = [x for x in scans if x not in outside and x.index in stored.intersection(x.binds)]
        axes = domain.ordered(axes_of(inside) - stored)
        is_free = self.untiled.isdisjoint(axes) and all(map(domain.is_rectangular, axes))
        most = _GPU_STATE if domain.facts.is_gpu else LONGEST_ROW
        if (
            not is_free
            or math.prod(next_power_of_2(max(domain.extent(x), 16)) for x in axes) > most
        ):
            return set()
        sizes = {axis: size for axis in axes if (size := domain.covering(axis, most))}
        self.pinned |= sizes
        return {*sizes}

    def _parallel(self) -> list[Axis]:
        nodes = exposed(stores_of(self.writes), self.of_states)
        scanned = {x.index for x in nodes if isinstance(x, Scan)}
        axes = [each.axis for each in common_ranges(self.writes)]
        for write in (w for w in self.writes if w.store.adds and not w.is_shared):
            axes = [axis for axis in axes if axis in owned_axes(write)]
        usable = (axis for axis in axes if axis not in scanned and axis not in self.pinned)
        return [axis for axis in usable if self._domain.is_rectangular(axis)]
