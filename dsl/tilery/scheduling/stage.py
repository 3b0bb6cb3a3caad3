"""A stage is what one launch does: some stores, and how their axes are cut into tiles."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tilery.declared.affine import affine
from tilery.declared.graph import Array, Axis, Node, Range, Read, Reduce, Scan, Store, nodes_in


class Write(NamedTuple):
    """A store that `adds` may reach an element many times: it is a scatter."""

    array: Array
    store: Store
    #: The write that this is a part of. Unless it adds, its parts reach different elements.
    origin: Write | None = None
    #: For a scatter: whether other programs may add to the same elements.
    is_shared: bool = False
    #: If set, nothing is stored: the value is asserted, with this message.
    message: str | None = None
    #: For a scatter: an axis whose places are known to reach different elements.
    apart: Axis | None = None

    @property
    def axes(self) -> tuple[Axis, ...]:
        return tuple(each.axis for each in self.store.ranges)


class Product(NamedTuple):
    """The axes of a sum that become the rows, the columns and the depth of a `dot`."""

    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    depth: tuple[Axis, ...]


@dataclass
class Tiling:
    #: The axes that have tiles, in the order of a tile's own axes: vectors run along the last.
    sizes: dict[Axis, int] = field(default_factory=dict)
    #: Those that one tile covers.
    whole: set[Axis] = field(default_factory=set)
    #: Those of them along which a scan's state is reduced. It is carried outside those reductions.
    of_states: set[Axis] = field(default_factory=set)
    #: The axes that programs share out, slowest first. The others are loops in each program.
    grid: list[Axis] = field(default_factory=list)
    products: dict[Reduce, Product] = field(default_factory=dict)
    #: The axes without tiles whose loops take several steps in each trip.
    unrolls: dict[Axis, int] = field(default_factory=dict)
    #: For a row that is looked up, the one that a later step will need.
    upcoming: dict[Read, Read] = field(default_factory=dict)
    options: dict[str, int] = field(default_factory=dict)

    def lanes(self, axes: Iterable[Axis]) -> int:
        """Of the tile that holds a value."""
        return math.prod(self.sizes.get(axis, 1) for axis in {*axes})

    def dims(self, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        """The axes of the tile that holds a value."""
        wanted = set(axes)
        return tuple(axis for axis in self.sizes if axis in wanted)


class Stage(NamedTuple):
    writes: Sequence[Write]
    tiling: Tiling


class Bands(NamedTuple):
    """One launch, in which each `program` runs all the stages for one `band` after another."""

    program: Axis
    band: Axis
    stages: Sequence[Stage]

    @property
    def writes(self) -> list[Write]:
        return [write for stage in self.stages for write in stage.writes]

    @property
    def tiling(self) -> Tiling:
        return Tiling(grid=[self.program])


def stores_of(writes: Iterable[Write]) -> tuple[Store, ...]:
    return tuple(write.store for write in writes)


def owning(store: Store) -> set[Axis]:
    """The axes along which a scatter's indices never meet."""
    indices = (index for index in store.indices if len(index.axes) == 1)
    return {axis for index in indices for axis in index.axes if affine(index).slope(axis)}


def owned_axes(write: Write) -> set[Axis]:
    return owning(write.store) | ({write.apart} if write.apart else set())


def common_ranges(writes: Sequence[Write]) -> list[Range]:
    first, *others = stores_of(writes)
    return [each for each in first.ranges if all(each in other.ranges for other in others)]


def repeated_by(node: Node) -> tuple[Axis, ...]:
    """The axes of its own loops. A scan that is used at its own index goes with the loop around."""
    return () if isinstance(node, Scan) and node.index in node.binds else node.binds


def exposed(parts: Iterable[object], whole: Iterable[Axis] = ()) -> Iterator[Node]:
    """The nodes that no reduction, scan or loop within `parts` has to repeat, children first.

    Nothing is repeated along the `whole` axes.
    """
    seen = set[tuple[Node, frozenset[Axis]]]()
    given = set[Node]()
    pending = [(node, frozenset[Axis](), False) for node in reversed(list(nodes_in(parts)))]
    while pending:
        node, bound, is_done = pending.pop()
        if is_done:
            if node not in given:
                given.add(node)
                yield node
        elif (key := (node, bound := bound & node.axes)) not in seen:
            seen.add(key)
            pending += [(node, bound, True)] * (not bound)
            inner = bound.union(repeated_by(node)).difference(whole)
            pending += [(child, inner, False) for child in reversed(node.children)]


def scan_alike(one: Iterable[object], other: Iterable[object]) -> bool:
    """Whether one nest of loops can carry the scans of both: it runs one way along one axis."""
    ways = [
        {(x.index, x.is_reversed) for x in exposed(parts) if isinstance(x, Scan)}
        for parts in (one, other)
    ]
    return not all(ways) or ways[0] == ways[1]
