"""Run-time loops.

A loop runs within one block of its surroundings. But its body may bind a variable's axis anew, as
`v / sum(v, n)` does, and so along such `inner` axes the variables are tables of the whole range.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from itertools import count

import numpy as np

from tilery.declared import graph as g
from tilery.declared.oracle.scopes import LookupTable, NodeScope, whole
from tilery_compiler.ir.types import Array


def current(scope: NodeScope, variable: g.Variable) -> Array:
    return scope.variables[variable.key].at(scope, variable.along)


def final(scope: NodeScope, node: g.Final) -> Array:
    loop = node.loop
    rebound = scope.home(frozenset()).kept(loop, lambda: _bound_in([loop.nexts]))
    inner = frozenset(x.axis for x in loop.ranges if x.axis in rebound or x.axis not in node.axes)
    home = scope.home(node.axes - inner)
    run = home.kept((loop, inner), lambda: Run(home, loop, inner).finished())
    variable = loop.variables[node.item]
    return run.tables[variable.key].at(scope, variable.along)


class Run:
    def __init__(self, scope: NodeScope, loop: g.Loop, inner: g.Axes) -> None:
        self._scope, self._loop = scope, loop
        ranges = [each for each in loop.ranges if each.axis in inner]
        self._ranges = [_ranges_of(variable, ranges) for variable in loop.variables]
        self.tables = self._tables(scope, loop.firsts)

    def trips(self) -> Iterator[NodeScope]:
        loop, outer, nexts = self._loop, self._scope, self._loop.nexts
        indices: Iterable[int] = count()
        if loop.bounds:
            start, stop, step = (outer.value(bound).item() for bound in loop.bounds)
            indices = range(start, stop, step) if step else ()
        else:
            nexts = tuple(map(partial(g.apply, "where", loop.variables[0]), nexts, loop.variables))
        for index in indices:
            if not loop.bounds and not self.tables[loop.variables[0].key].values.any():
                return
            trip = NodeScope(
                outer.compute, outer.shape, {loop.index: np.array(index, np.int64)}, outer
            )
            trip.variables = {**outer.variables, **self.tables}
            yield trip
            self.tables = self._tables(trip, nexts)

    def finished(self) -> Run:
        for _ in self.trips():
            pass
        return self

    def _tables(self, scope: NodeScope, nodes: Iterable[g.Node]) -> dict[Hashable, LookupTable]:
        tables: dict[Hashable, LookupTable] = {}
        for variable, ranges, node in zip(self._loop.variables, self._ranges, nodes, strict=True):
            table = LookupTable(self._scope, [], np.zeros((), node.dtype.numpy))
            if blocks := whole(scope, ranges):
                levels = [(variable.along.index(x.pairs.axis), x.pairs.offsets) for x in blocks]
                table = LookupTable(self._scope, levels, blocks[-1].value(node))
            elif not ranges:
                table = LookupTable(self._scope, [], scope.value(node))
            tables[variable.key] = table
        return tables


def _ranges_of(variable: g.Variable, ranges: list[g.Range]) -> list[g.Range]:
    """Where bounds use an axis that the variable lacks, it covers their range for any index."""
    own = []
    for place, (axis, start, stop) in enumerate(ranges):
        if axis in variable.axes:
            needed, lacked = start.axes | stop.axes, list[g.Range]()
            for earlier in reversed(ranges[:place]):
                if earlier.axis in needed - variable.axes:
                    lacked.insert(0, earlier)
                    needed |= g.axes_of([earlier])
            if lacked:
                start = g.Reduce("min", (start,), tuple(lacked), g.TRUE)
                stop = g.Reduce("max", (stop,), tuple(lacked), g.TRUE)
            own.append(g.Range(axis, start, stop))
    return own


def _bound_in(parts: Iterable[object]) -> set[g.Axis]:
    """The axes that anything in a loop binds, with the local arrays that its trips make."""
    bound, arrays, pending = set[g.Axis](), set[g.Array](), list(parts)
    while pending:
        for node in g.walk([pending.pop()]):
            bound.update(node.binds)
            if isinstance(node, g.Read) and node.array.axes and node.array not in arrays:
                arrays.add(node.array)
                bound.update(each.axis for store in node.array.stores for each in store.ranges)
                pending.append(node.array.stores)
    return bound
