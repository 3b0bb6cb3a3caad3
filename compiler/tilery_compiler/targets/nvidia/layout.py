"""Where each lane of a tile lives: in which register of which thread, or where in shared memory.

A tile's sides are powers of two, so a lane's row-major *place* is a string of bits. A layout gives,
for each bit of a register's number, a thread's lane and warp, or an offset in shared memory, the
place that this bit alone leads to: its *basis*. The bases of several bits combine by XOR. For a
16 x 32 tile and two warps,

    register 0,1 0,2 8,0 | lane 0,4 0,8 0,16 1,0 2,0 | warp 4,0

gives each thread four neighbours in each of two rows. Register 5 (bits 0 and 2) of lane 9 (bits 0
and 3) of warp 1 holds (0,1) ^ (8,0) ^ (0,4) ^ (1,0) ^ (4,0), which is row 13, column 5.

In registers a basis is one bit of the place, or 0 where threads hold copies. In shared memory it
may be several bits, which is a swizzle.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import takewhile
from typing import TypeAlias

from tilery_compiler.ir import ops
from tilery_compiler.ir.axes import axis_origins
from tilery_compiler.ir.core import Operation
from tilery_compiler.ir.types import Shape

Bases: TypeAlias = tuple[int, ...]

LANE_BITS = 5
WARP_SIZE = 1 << LANE_BITS
_PARTS = ("register", "lane", "warp", "offset")


def log2(power: int) -> int:
    return power.bit_length() - 1


def axis_bits(shape: Shape, axis: int) -> Bases:
    """The bits of a place that count along `axis`, lowest first."""
    step = math.prod(shape[axis:][1:])
    return tuple(step << bit for bit in range(log2(shape[axis])))


def coordinates(shape: Shape, place: int) -> tuple[int, ...]:
    return tuple(place // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))


def place_of(shape: Shape, index: Sequence[int]) -> int:
    return sum(i * math.prod(shape[axis + 1 :]) for axis, i in enumerate(index))


def follow(shape: Shape, new: Shape, origins: Sequence[int | None], place: int) -> int:
    """The place in a tile whose axis i runs as axis `origins[i]` does here, or stands at 0."""
    index = coordinates(shape, place)
    return place_of(new, [0 if origin is None else index[origin] for origin in origins])


def result_axes(op: Operation) -> list[int | None]:
    """For each axis of the operand of a `permute` or a `broadcast`, that of the result."""
    origins = axis_origins(op) or []
    return [origins.index(axis) if axis in origins else None for axis in range(len(op["x"].shape))]


def combinations(bases: Iterable[int]) -> list[int]:
    """Where the numbers 0, 1, 2, ... lead."""
    places = [0]
    for basis in bases:
        places += [place ^ basis for place in places]
    return places


def union(bases: Iterable[int]) -> int:
    return reduce(operator.or_, bases, 0)


@dataclass(frozen=True)
class TileLayout:
    """In shared memory only `offset` has bases; in registers all but `offset` do."""

    shape: Shape
    register: Bases = ()
    lane: Bases = ()
    warp: Bases = ()
    offset: Bases = ()

    @classmethod
    def over_threads(cls, shape: Shape, threads: Sequence[int], warps: int) -> TileLayout:
        """The first of `threads` go to the lanes, then the warps. All other bits are registers."""
        count = LANE_BITS + log2(warps)
        bases = (*threads, *[0] * count)[:count]
        rest = tuple(bit for bit in axis_bits((math.prod(shape),), 0) if bit not in bases)
        return cls(shape, rest, bases[:LANE_BITS], bases[LANE_BITS:])

    @property
    def is_shared(self) -> bool:
        return not self.lane

    @property
    def threads(self) -> Bases:
        """The bases of the bits of a thread's number."""
        return self.lane + self.warp

    @property
    def warps(self) -> int:
        return 1 << len(self.warp)

    @property
    def has_copies(self) -> bool:
        return 0 in self.threads

    @cached_property
    def places(self) -> list[int]:
        """What thread 0 holds, by register. Another thread's places differ by one XOR."""
        return combinations(self.register)

    def run(self, axis: int) -> int:
        """How many neighbours along `axis` a thread holds."""
        return 1 << leading(axis_bits(self.shape, axis), self.register)

    # Layouts of rearranged tiles in which no lane moves to another thread

    def following(self, shape: Shape, origins: Sequence[int | None]) -> TileLayout:
        """For a tile whose axes are those of this one, as `follow` takes them."""
        move = partial(follow, self.shape, shape, origins)
        register, lane, warp, offset = (tuple(map(move, getattr(self, part))) for part in _PARTS)
        return TileLayout(shape, tuple(sorted(filter(None, register))), lane, warp, offset)

    def without_axis(self, axis: int) -> TileLayout:
        kept = [other for other in range(len(self.shape)) if other != axis]
        return self.following(tuple(self.shape[other] for other in kept), kept)

    def after(self, op: Operation) -> TileLayout:
        """For the result of a `permute` or a `reshape` of a tile in this layout."""
        if op.kind is ops.PERMUTE:
            return self.following(op.result.shape, op.attrs["order"])
        return replace(self, shape=op.result.shape)

    def before(self, op: Operation) -> TileLayout:
        """For the operand of such an op, or of a `broadcast`, whose result has this layout."""
        if op.kind in (ops.PERMUTE, ops.BROADCAST):
            return self.following(op["x"].shape, result_axes(op))
        return replace(self, shape=op["x"].shape)

    # Shared memory

    def offset_of(self, place: int) -> int:
        """In elements. A bit of the place that no offset leads to is ignored."""
        offset = 0
        for bit, part in self._inverse.items():
            offset ^= part if place & bit else 0
        return offset

    @cached_property
    def _inverse(self) -> dict[int, int]:
        """Gauss-Jordan elimination, on pairs of a place and its offset."""
        rows = [(basis, 1 << bit) for bit, basis in enumerate(self.offset)]
        for number in range(len(rows)):
            place, offset = rows[number]
            pivot = place & -place
            rows = [
                (p ^ place, o ^ offset) if p & pivot and other != number else (p, o)
                for other, (p, o) in enumerate(rows)
            ]
        return dict(rows)

    # Text

    def __str__(self) -> str:
        def text(basis: int) -> str:
            return ",".join(map(str, coordinates(self.shape, basis)))

        parts = _PARTS[3:] if self.is_shared else _PARTS[:3]
        return " | ".join(" ".join([part, *map(text, getattr(self, part))]) for part in parts)

    @classmethod
    def parse(cls, text: str, shape: Shape) -> TileLayout:
        """Raises ValueError unless `text` gives each lane of `shape` one home."""
        parts = {}
        for name, *bases in map(str.split, text.split("|")):
            indices = [tuple(map(int, basis.split(","))) for basis in bases]
            parts[name] = tuple(place_of(shape, index) for index in indices)
            if name not in _PARTS or [coordinates(shape, p) for p in parts[name]] != indices:
                raise ValueError(text)
        layout = cls(shape, **parts)
        bits = list(axis_bits((math.prod(shape),), 0))
        if layout.is_shared:
            homes = sorted(layout._inverse) if len(layout.offset) == len(bits) else None
        else:
            homes = sorted([*layout.register, *filter(None, layout.threads)])
        is_whole = math.prod(shape) == 1 << len(bits) and len(layout.lane) in (0, LANE_BITS)
        if homes != bits or not is_whole:
            raise ValueError(text)
        return layout


def leading(bits: Iterable[int], among: Sequence[int]) -> int:
    """How many of the first `bits` are `among` the others."""
    return len(list(takewhile(among.__contains__, bits)))


def blocked(shape: Shape, warps: int, axis: int = -1, run: int = 1) -> TileLayout:
    """Each thread takes `run` neighbours along `axis`, and the next thread those after them.

    Runs are shorter where they would leave threads without work.
    """
    if not shape:
        return TileLayout.over_threads(shape, (), warps)
    axis %= len(shape)
    order = [axis, *(other for other in reversed(range(len(shape))) if other != axis)]
    bits = [bit for each in order for bit in axis_bits(shape, each)]
    run = min(run, shape[axis], max(1, math.prod(shape) // (WARP_SIZE * warps)))
    return TileLayout.over_threads(shape, bits[log2(run) :], warps)


def row_major(shape: Shape) -> TileLayout:
    """In shared memory."""
    return TileLayout(shape, offset=axis_bits((math.prod(shape),), 0))
