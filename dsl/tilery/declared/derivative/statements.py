"""Writes the bodies of a gradient's kernels: for residuals, each recurrence, and the rest.

A local array cannot get a row in each trip of a loop, so a trace is an output of its own kernel.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from tilery.declared.affine import affine
from tilery.declared.building.integers import length
from tilery.declared.derivative.expressions import VariableNames, Writer
from tilery.declared.derivative.gradient import Gradient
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
    arrays_in,
    const,
    rewritten,
)

_WIDTH = 96


class Body(NamedTuple):
    lines: list[str]
    helpers: list[str]
    #: The parameters, sizes and scratch arrays that it reads, by name.
    reads: list[str]
    #: The traces or residuals that it writes. The last body has none.
    scratch: Mapping[str, Array]


def bodies_of(
    gradient: Gradient, prefix: str, taken: Collection[str]
) -> tuple[list[Body], Body | None]:
    """Those of the backward pass, and one for the forward pass if that is to write residuals.

    `taken` has every name that a parameter may have.
    """
    lower, names = Lowerer(gradient.space), VariableNames(taken)
    arrays = [*gradient.residuals, *(x for each in gradient.recurrences for x in each.arrays)]
    scratch = {array: names.fresh(array.name) for array in arrays}
    taken = [*taken, *scratch.values()]

    def storing(given: Mapping[str, Sequence[Store]], written: Iterable[Array] = ()) -> Body:
        stores = {name: lower.stores(own) for name, own in given.items()}
        writer = _BodyWriter(lower, taken, names, scratch, stores.values())
        for name, own in stores.items():
            writer.stores(name, own)
        return writer.body({scratch[array]: array for array in written})

    def is_read(array: Array) -> bool:
        return any(scratch[array] in body.reads for body in bodies)

    bodies = [storing({prefix + name: own for name, own in gradient.stores.items()})]
    for recurrence in reversed(gradient.recurrences):
        if any(map(is_read, recurrence.arrays)):
            firsts, nexts = lower.each(recurrence.firsts, {}), lower.each(recurrence.nexts, {})
            writer = _BodyWriter(lower, taken, names, scratch, [firsts, nexts])
            writer.recurrence(recurrence, firsts, nexts)
            bodies.insert(0, writer.body({scratch[x]: x for x in recurrence.arrays}))
    if not (needed := [*filter(is_read, gradient.residuals)]):
        return bodies, None
    residuals = {scratch[array]: gradient.residuals[array] for array in needed}
    if gradient.forward is None:
        return [storing(residuals, needed), *bodies], None
    outputs = {array.name: own for array, own in gradient.forward.items()}
    return bodies, storing(outputs | residuals, needed)


class _BodyWriter:
    """Starts with the local arrays that `parts` read."""

    def __init__(
        self,
        lower: Lowerer,
        taken: Collection[str],
        file: VariableNames,
        scratch: Mapping[Array, str],
        parts: Iterable[object],
    ) -> None:
        self._space, self._scratch, parts = lower.space, scratch, list(parts)
        self._write = write = Writer(lower.space, VariableNames(taken), taken, file)
        write.arrays.update(scratch)
        arrays = arrays_in(parts)
        self._reads = [scratch.get(x, x.name) for x in arrays if not x.stores]
        write.count_uses([*parts, *(array.stores for array in arrays)])
        for array in (array for array in arrays if array.stores):
            self._local(array)

    def body(self, scratch: Mapping[str, Array]) -> Body:
        write, heads = self._write, list[str]()
        if not write.axes:
            write.axes.append(f"{write.names.fresh('once')} < 1")
        for axis in write.axes:
            if heads and len(heads[-1] + axis) < _WIDTH:
                heads[-1] += f", {axis}"
            else:
                heads.append(f"axis {axis}")
        reads = [name for name in (*self._reads, *write.scalars) if name not in scratch]
        return Body([*heads, *write.lines], write.helpers, reads, scratch)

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
            stores.insert(0, Store.plain(axes, const(0, array.dtype), (), first.span))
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
                    self.stores(name, [Store.plain(axes, index, ranges, store.span)])
                    indices[place] = Read(table, axes)
        return tuple(indices)

    def _shows_extent(self, index: Node) -> bool:
        for term in (term for term in affine(index).terms if term.axes):
            match term:
                case Axis():
                    continue
                case Apply(_, "//", (x, Const(_, by))) if by > 0 and self._shows_extent(x):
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
                store = Store.plain(axes, value, (), own.span)
                self.stores(write.arrays[states[array]], [store])
                self.stores(self._scratch[array], [store._replace(indices=(row, *axes))])

        advance(own.first_row, firsts)
        write.known[own.trip] = trip = write.names.fresh(own.trip.name)
        bounds = write.index(own.count)
        if own.is_reversed:
            bounds = f"{write.index((affine(own.count) - 1).node)}, -1, -1"
        write.lines.append(f"for {trip} in range({bounds}) {{")
        write.count_uses(nexts := rewritten(tuple(nexts), present))
        advance(own.after, nexts)
        write.lines.append("}")
