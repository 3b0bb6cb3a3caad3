"""Writes the bodies of a gradient's kernels: one for each recurrence, and one for the rest.

A local array cannot get a row in each trip of a loop, so a trace is an output of its own kernel.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from tilery.declared.affine import affine
from tilery.declared.building.integers import length
from tilery.declared.derivative.expressions import Names, Writer
from tilery.declared.derivative.gradient import Gradient, arrays_in
from tilery.declared.derivative.lowering import Lowerer
from tilery.declared.derivative.settling import Recurrence
from tilery.declared.derivative.transposing import element_axes
from tilery.declared.graph import (
    TRUE,
    Apply,
    Array,
    Axis,
    Const,
    Node,
    Read,
    Store,
    const,
    rewritten,
)

_WIDTH = 96


class Body(NamedTuple):
    lines: list[str]
    helpers: list[str]
    #: The parameters, sizes and traces that it reads, by name.
    reads: list[str]
    #: The traces that it writes. The last body has none.
    traces: Mapping[str, Array]


def bodies_of(gradient: Gradient, prefix: str, taken: Collection[str]) -> list[Body]:
    """`taken` has every name that a parameter may have."""
    lower, names = Lowerer(gradient.space), Names(taken)
    traces = {x: names.fresh(x.name) for each in gradient.recurrences for x in each.arrays}
    taken = [*taken, *traces.values()]
    stores = {prefix + name: lower.stores(own) for name, own in gradient.stores.items()}
    last = _BodyWriter(lower, taken, traces, stores.values())
    for name, own in stores.items():
        last.stores(name, own)
    bodies = [last.body({})]
    for recurrence in reversed(gradient.recurrences):
        own_traces = {traces[array]: array for array in recurrence.arrays}
        if any(name in body.reads for body in bodies for name in own_traces):
            firsts, nexts = lower.each(recurrence.firsts, {}), lower.each(recurrence.nexts, {})
            writer = _BodyWriter(lower, taken, traces, [firsts, nexts])
            writer.recurrence(recurrence, firsts, nexts)
            bodies.insert(0, writer.body(own_traces))
    return bodies


class _BodyWriter:
    """Starts with the local arrays that `parts` read."""

    def __init__(
        self,
        lower: Lowerer,
        taken: Collection[str],
        traces: Mapping[Array, str],
        parts: Iterable[object],
    ) -> None:
        self._space, self._traces, parts = lower.space, traces, list(parts)
        self._write = write = Writer(lower.space, Names(taken), taken)
        write.arrays.update(traces)
        arrays = arrays_in(parts)
        self._reads = [traces.get(x, x.name) for x in arrays if not x.stores]
        write.count_uses([*parts, *(array.stores for array in arrays)])
        for array in (array for array in arrays if array.stores):
            self._local(array)

    def body(self, traces: Mapping[str, Array]) -> Body:
        write, heads = self._write, list[str]()
        if not write.axes:
            write.axes.append(f"{write.names.fresh('once')} < 1")
        for axis in write.axes:
            if heads and len(heads[-1] + axis) < _WIDTH:
                heads[-1] += f", {axis}"
            else:
                heads.append(f"axis {axis}")
        reads = [name for name in (*self._reads, *write.scalars) if name not in traces]
        return Body([*heads, *write.lines], write.helpers, reads, traces)

    def stores(self, name: str, stores: Iterable[Store]) -> None:
        write = self._write
        for store in stores:
            value = write(store.value)
            mask = [] if store.guard is TRUE else [f"mask={write(store.guard, 1)}"]
            place = ", ".join([*map(write.index, store.indices), *mask])
            write.lines.append(f"{name}[{place}] {'+' * store.adds}= {value}")

    def _local(self, array: Array) -> None:
        space, write, first = self._space, self._write, array.stores[0]
        write.arrays[array] = name = write.names.fresh(array.name)
        stores = [store._replace(indices=self._sized(store)) for store in array.stores]
        is_plain = (
            first.guard is TRUE and not first.adds and len({*first.indices}) == len(array.shape)
        )
        if is_plain and all(map(self._covers, first.indices, array.shape)):
            write.exact.update([array] if len(stores) == 1 else [])
        else:
            axes = element_axes(space, array.shape, stores)
            stores.insert(0, Store(axes, const(0, array.dtype), (), TRUE, False, (), first.span))
        self.stores(name, stores)

    def _covers(self, index: Node, size: Node) -> bool:
        if len(index.axes) != 1 or not self._space.is_box(index.axes):
            return False
        (axis,) = index.axes
        is_first = length(length(self._space.ranges[axis].start, axis).node, index).number == 0
        return is_first and size in (self._space.extent(axis), self._space.ranges[axis].stop)

    def _sized(self, store: Store) -> tuple[Node, ...]:
        """An index must show how far it reaches, unless it is read from an array."""
        space, indices = self._space, list(store.indices)
        for place, index in enumerate(indices):
            if not (index.is_loaded or self._shows_extent(index)):
                ranges = space.ordered(space.closure(index.axes))
                axes = tuple(each.axis for each in ranges)
                if not any(x.is_loaded for each in ranges for x in each[1:]):
                    table = Array("places", index.dtype, (), "local")
                    self._write.arrays[table] = name = self._write.names.fresh(table.name)
                    self.stores(name, [Store(axes, index, ranges, TRUE, False, (), store.span)])
                    indices[place] = Read(table, axes)
        return tuple(indices)

    def _shows_extent(self, index: Node) -> bool:
        for term in (term for term in affine(index).terms if term.axes):
            match term:
                case Axis():
                    continue
                case Apply(_, "//", (x, Const(_, divisor))) if divisor > 0 and self._shows_extent(
                    x
                ):
                    continue
            return False
        return True

    def recurrence(self, own: Recurrence, firsts: Sequence[Node], nexts: Sequence[Node]) -> None:
        """The present row of each trace is a local array, which the loop carries."""
        write, states = self._write, dict[Array, Array]()
        for array in own.arrays:
            states[array] = state = Array("", array.dtype, array.shape[1:], "local")
            write.arrays[state] = write.names.fresh(array.name.removesuffix("_trace"))
            write.exact.add(state)

        def present(node: Node) -> Node:
            if isinstance(node, Read) and node.array in states:
                return Read(states[node.array], node.indices[1:])
            return node

        def advance(row: Node, values: Sequence[Node]) -> None:
            # All are computed before any is stored.
            for value in values:
                write.named(value)
            for array, axes, value in zip(own.arrays, own.axes, values, strict=True):
                store = Store(axes, value, (), TRUE, False, (), own.span)
                self.stores(write.arrays[states[array]], [store])
                self.stores(self._traces[array], [store._replace(indices=(row, *axes))])

        advance(own.first_row, firsts)
        write.known[own.trip] = trip = write.names.fresh(own.trip.name)
        bounds = write.index(own.count)
        if own.is_reversed:
            bounds = f"{write.index((affine(own.count) - 1).node)}, -1, -1"
        write.lines.append(f"for {trip} in range({bounds}) {{")
        write.count_uses(nexts := rewritten(tuple(nexts), present))
        advance(own.after, nexts)
        write.lines.append("}")
