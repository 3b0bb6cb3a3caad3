"""How a tile is cut into vectors, and how it lies in a thread's scratch memory.

Vectors run along a tile's last axis that is longer than 1. Rows are padded to whole vectors, so
scratch is read and written without masks; the lanes past a row's end hold anything.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilery_compiler.ir.types import Shape, Type, long_axes

CACHE_LINE = 64
#: Room around each buffer, since a vector may start at its last lane or end at its first.
_SLACK = 128
#: The most rows of a small tile, the most vectors in each, and the most in all.
_SMALL_ROWS, _LONGEST_SMALL_ROW, _SMALL = 4, 8, 16


def vector_axis(shape: Shape) -> int | None:
    return next(reversed(long_axes(shape)), None)


def row_shape(shape: Shape) -> Shape:
    """The shape with one lane for each row."""
    axis = vector_axis(shape)
    return tuple(1 if other == axis else size for other, size in enumerate(shape))


def vector_width(shape: Shape, lanes: int) -> int:
    """The lanes that loops over this shape take at a time; 0 means that they take scalars."""
    axis = vector_axis(shape)
    return 0 if axis is None else min(lanes, 1 << (shape[axis] - 1).bit_length())


def is_small(shape: Shape, lanes: int) -> bool:
    """Whether one step takes all of it, with no loop."""
    *rows, length = 1, *(size for size in shape if size > 1)
    is_short = 1 < length <= _LONGEST_SMALL_ROW * lanes and length.bit_count() == 1
    return is_short and math.prod(rows) <= _SMALL_ROWS and math.prod(shape) <= _SMALL * lanes


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def row_major(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class ScratchBuffer:
    type: Type
    #: In bytes, from the start of scratch.
    offset: int
    #: In elements.
    strides: Shape
    #: For a tile that is read in place, the address of each row: where it was loaded from, or in
    #: this buffer if it had to be copied.
    table: ScratchBuffer | None = None
    #: The start and the length of a buffer that is moved from scratch to the stack.
    on_stack: range | None = None

    def reshaped(self, tile: Type) -> ScratchBuffer:
        """The same lanes in another shape. There must be no padding."""
        return replace(self, type=tile, strides=row_major(tile.shape), table=None)

    def part(self, tile: Type, axis: int, start: int) -> ScratchBuffer:
        offset = self.offset + start * self.strides[axis] * tile.element.size
        return replace(self, type=tile, offset=offset, table=None)


class Scratch:
    """Hands out buffers. A freed one goes only to a tile of the same type and layout."""

    def __init__(self, lanes: int, stacked: int = 0) -> None:
        """Up to `stacked` small tiles go on the stack, from where LLVM moves them to registers."""
        self._stacked = stacked
        self.size = _SLACK
        self._lanes = lanes
        self._free: defaultdict[tuple[Type, Shape], list[ScratchBuffer]] = defaultdict(list)

    def take(self, tile: Type, *, padded: bool = True) -> ScratchBuffer:
        free = self._free[tile, row_major(self._sizes(tile, padded))]
        return free.pop() if free else self.fresh(tile, padded=padded)

    def fresh(self, tile: Type, *, padded: bool = True) -> ScratchBuffer:
        """A buffer that nothing has used before."""
        sizes = self._sizes(tile, padded)
        buffer = ScratchBuffer(tile, self.size, row_major(sizes))
        self.size += round_up(math.prod(sizes) * tile.element.size, CACHE_LINE) + _SLACK
        if self._stacked and is_small(tile.shape, self._lanes):
            self._stacked -= 1
            return replace(buffer, on_stack=range(buffer.offset - _SLACK, self.size))
        return buffer

    def give_back(self, buffer: ScratchBuffer) -> None:
        self._free[buffer.type, buffer.strides].append(buffer)

    def _sizes(self, tile: Type, padded: bool) -> list[int]:
        sizes, axis = list(tile.shape), vector_axis(tile.shape)
        if padded and axis is not None:
            sizes[axis] = round_up(sizes[axis], vector_width(tile.shape, self._lanes))
            row_bytes = sizes[axis] * tile.element.size
            # With rows a power of two apart, a column would fall in a few sets of the cache.
            if tile.count > tile.shape[axis] and row_bytes >= 512 and row_bytes % 256 == 0:
                sizes[axis] += CACHE_LINE // tile.element.size
        return sizes
