"""Run-time loops. A body is walked again for as long as that gives a variable more axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tilery.declared.affine import affine
from tilery.declared.building.domain import parents_of
from tilery.declared.building.integers import as_index
from tilery.declared.building.local import Local
from tilery.declared.building.site import PendingWrite, Site
from tilery.declared.graph import (
    TRUE,
    ZERO,
    Axes,
    Axis,
    Final,
    Loop,
    Node,
    Range,
    Variable,
    all_of,
    apply,
    axes_of,
)

#: Gives what a body ends with, from what it starts with. Local arrays may be among both.
Trip = Callable[[Sequence[Any]], Sequence[Any]]


class LoopBuilder:
    """One for each loop of the source, so that what it has learnt serves when it is met again."""

    def __init__(self, site: Site, index_name: str) -> None:
        self._site, self._index = site, site.new_axis(index_name)
        self._along: dict[int, Axes] = {}

    def counted(
        self, bounds: Sequence[Node], names: Sequence[str], firsts: Sequence[Any], trip: Trip
    ) -> list[Any]:
        """A `for`, whose trip takes the index first."""
        site, index = self._site, self._index
        start, stop, step = map(as_index, bounds)
        if site.domain.declared(axes_of(bounds)):

            def stepping(state: Sequence[Any]) -> list[Any]:
                following = apply("+", state[0], step)
                return [_is_before(following, stop, step), following, *trip(state)]

            first = _is_before(start, stop, step)
            return self.conditional(first, [index.name, *names], [start, *firsts], stepping)[1:]
        # Where it is not reached, its bounds may be anything.
        reached = all_of(x for x in site.conditions if x not in site.uneven_conditions)
        site.loop_bounds[index] = start, stop, step
        stop = stop if reached is TRUE else apply("where", reached, stop, start)
        return self._build((start, stop, step), names, firsts, lambda state: trip([index, *state]))

    def conditional(
        self, condition: Node, names: Sequence[str], firsts: Sequence[Any], trip: Trip
    ) -> list[Any]:
        """A `while`, whose trip gives the next condition first."""
        site = self._site

        def guarded(state: Sequence[Any]) -> Sequence[Any]:
            outer = site.conditions
            site.conditions = (*outer, state[0]) if site.domain.declared(state[0].axes) else outer
            site.uneven[self._index] = site.uneven_conditions
            results = trip(state[1:])
            site.conditions = outer
            return results

        # Where it is not reached, it might never end.
        return self._build((), ["again", *names], [site.guard(condition), *firsts], guarded)[1:]

    def _build(
        self, bounds: tuple[Node, ...], names: Sequence[str], given: Sequence[Any], trip: Trip
    ) -> list[Any]:
        site, index, outer = self._site, self._index, self._site.loops
        arrays = {n: _Carried(site, x, n) for n, x in enumerate(given) if isinstance(x, Local)}
        firsts = [arrays[n].first if n in arrays else self._node(x) for n, x in enumerate(given)]
        versions = [site.version(name, ("variable", n)) for n, name in enumerate(names)]
        writes, doubts = len(site.writes), len(site.doubts)
        site.loops = (*outer, index)
        self._widen(firsts, is_while=not bounds)
        while True:
            del site.writes[writes:], site.doubts[doubts:]
            variables = [
                Variable(first.dtype, name, version, (*self._ordered(self._along[n]), *site.loops))
                for n, (first, name, version) in enumerate(
                    zip(firsts, names, versions, strict=True)
                )
            ]
            state = [arrays[n].holding(x) if n in arrays else x for n, x in enumerate(variables)]
            span, results = site.span, trip(state)
            site.span = span
            nexts = [
                arrays[n].following(x, index) if n in arrays else self._node(x)
                for n, x in enumerate(results)
            ]
            if not self._widen(nexts, is_while=not bounds):
                break
        site.loops = outer
        if site.doubts and not outer:
            raise site.doubts[0]
        if arrays and (site.uneven_conditions or site.uneven.get(index)):
            name = next(iter(arrays.values())).name
            message = f"`{name}` is stored to in a loop that runs for only some indices"
            hint = "give the loop bounds and conditions without axes, and put the `if` inside it"
            raise site.error("unsupported", message, hint)
        loop = Loop(index, bounds, tuple(variables), tuple(firsts), tuple(nexts), self._ranges())
        site.writes[writes:] = [
            (array, write._replace(loops=(loop, *write.loops)))
            for array, write in site.writes[writes:]
        ]
        finals = [Final(loop, n) for n in range(len(variables))]
        return [arrays[n].holding(x) if n in arrays else x for n, x in enumerate(finals)]

    def _node(self, value: object) -> Node:
        if not isinstance(value, Node):
            message = "a local array that a loop makes cannot leave it"
            raise self._site.error("unsupported", message, "store to it before the loop")
        return value

    def _ordered(self, axes: Axes) -> list[Axis]:
        return [each.axis for each in self._site.domain.ordered(axes)]

    def _widen(self, values: Sequence[Node], *, is_while: bool) -> bool:
        """Gives each variable the axes of its value. Tells whether any are new."""
        before = dict(self._along)
        for n, value in enumerate(values):
            shared = self._along[0] if is_while and n else frozenset()
            own = self._site.domain.declared(value.axes)
            self._along[n] = before.get(n, frozenset()) | own | shared
        return self._along != before

    def _ranges(self) -> tuple[Range, ...]:
        site = self._site
        ranges, _ = site.domain.projected(frozenset().union(*self._along.values()), lambda _: True)
        for each in ranges:
            if self._index in parents_of([each]):
                name = each.axis.name
                message = f"this loop carries a value along `{name}`, whose bounds it changes"
                hint = f"reduce along `{name}` in each trip, or declare it before the loop"
                raise site.error("bad-axis", message, hint)
        return tuple(ranges)


class _Carried:
    """A local array that a loop stores to, as a variable with an axis for each of its own."""

    def __init__(self, site: Site, local: Local, which: int) -> None:
        self._site, self._local, self.name = site, local, local.name
        axes: list[Axis] = []
        sides = zip(local.writes[0].indices, local.extents, strict=True)
        for place, (index, extent) in enumerate(sides):
            whole = (extent.start, extent.stop)
            own = site.domain.ranges.get(index) if isinstance(index, Axis) else None
            if own is None or own.axis in axes or [*map(affine, own[1:])] != [*map(affine, whole)]:
                axis = site.new_axis(f"{local.name}_{place}", which)
                own = site.domain.ranges[axis] = Range(axis, *whole)
            axes.append(own.axis)
        self._axes = tuple(axes)
        self.first = local.at(self._axes)

    def holding(self, value: Node) -> Local:
        site = self._site
        write = PendingWrite(self._axes, value, TRUE, False, site.span)
        return replace(self._local, dtype=value.dtype, writes=(write,), axes=frozenset(site.loops))

    def following(self, local: object, index: Axis) -> Node:
        site, name = self._site, self.name
        assert isinstance(local, Local)
        for write in local.writes:
            if any(index in x.axes and not x.is_loaded for x in write.indices):
                site.span = write.span
                message = f"each trip stores to other places of `{name}`, which is a local array"
                hint = "carry what the next trip needs in a variable, and store to an `out` array"
                raise site.error("unsupported", message, hint)
        for old, new in zip(self._local.extents, local.extents, strict=True):
            if not (old.holds(new, site.signs) and new.holds(old, site.signs)):
                message = f"this loop may change the extent of the local array `{name}`"
                hint = f"before the loop, store to all of `{name}` that it stores to"
                raise site.error("local-extent", message, hint)
        return replace(local, extents=self._local.extents).at(self._axes)


def _is_before(x: Node, y: Node, step: Node) -> Node:
    if known := affine(step).number:
        return apply("<", x, y) if known > 0 else apply("<", y, x)
    falls = all_of([apply("<", step, ZERO), apply("<", y, x)])
    return apply("where", apply("<", ZERO, step), apply("<", x, y), falls)
