"""Lays a tile out in shared memory so that writing and reading it are wide and free of conflicts.

Shared memory serves 128 bytes at a time, one word from each of 32 banks. So an offset's bits are,
from the lowest: the *vector* that one thread moves at once, the bank, and the row. The lanes that
are served together (a *wavefront*) conflict if some of them differ in the row alone.

Each bit in which the writer's or the reader's wavefront varies should therefore choose the bank.
Where there are too many, two share one: if the writer varies in `a` and the reader in `b`, then `a`
is a bank's basis and `a ^ b` a row's, so that `b` changes both.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from tilery_compiler.ir.types import Shape
from tilery_compiler.targets.nvidia.layout import (
    LANE_BITS,
    Bases,
    TileLayout,
    axis_bits,
    combinations,
    leading,
    log2,
    union,
)

VECTOR_BYTES = 16
_ROW_BYTES = 128
_WORD_BYTES = 4


@lru_cache(maxsize=256)
def for_exchange(writer: TileLayout, reader: TileLayout, size: int, ignored: int = 0) -> TileLayout:
    """The cheapest layout between two others, for elements of `size` bytes.

    It has no room for the register bits `ignored`: the tile passes through it a part at a time.
    """
    writer, reader = (
        replace(side, register=tuple(bit for bit in side.register if not bit & ignored))
        for side in (writer, reader)
    )
    row = reader.register[: log2(VECTOR_BYTES // size)]
    if size == 2 and (matrices := as_matrices(writer, row, size)) and not matrices.transposed:
        # A product that is stored. Wider writes would have to regroup the registers of both sides.
        return _arranged(row, matrices.rows, reader, size, rigid=True)
    common = [bit for bit in writer.register if bit in reader.register]
    vectors = {
        tuple(dict.fromkeys([*common, *side.register]))[:length]: None
        for side in (reader, writer)
        for length in range(log2(VECTOR_BYTES // size) + 1)
    }
    options = [_arranged(vector, writer, reader, size, rigid=False) for vector in vectors]
    return min(options, key=lambda each: _cost(each, writer, size) + _cost(each, reader, size))


def between(writer: TileLayout, reader: TileLayout, axis: int, size: int) -> TileLayout:
    """A layout in which 16 bytes along `axis` stay side by side and in order."""
    vector = axis_bits(writer.shape, axis)[: log2(VECTOR_BYTES // size)]
    matrices = as_matrices(reader, vector, size)
    return _arranged(vector, writer, matrices.rows if matrices else reader, size, rigid=True)


def band_bytes(shape: Shape, axis: int, size: int) -> int:
    return min(_ROW_BYTES, shape[axis] * size)


def banded(shape: Shape, axis: int, size: int) -> TileLayout | None:
    """The layout that warpgroups read and TMA writes, if the tile is large enough.

    The tile is cut along `axis` into bands of 32, 64 or 128 bytes, which are stored row by row. In
    a byte's offset, bits 7 and up then flip as many of the bits 4 and up as lie within a row.
    """
    width, axis = band_bytes(shape, axis, size), axis % len(shape)
    along, count = axis_bits(shape, axis), log2(width // size)
    rows = [bit for a in reversed(range(len(shape))) if a != axis for bit in axis_bits(shape, a)]
    if width < 2 * VECTOR_BYTES or len(rows) < 3:
        return None
    bits = [*along[:count], *rows, *along[count:]]
    for flipped in range(log2(VECTOR_BYTES // size), count):
        bits[flipped + 3] ^= bits[flipped]
    return TileLayout(shape, offset=tuple(bits))


def keeps_whole(shared: TileLayout, vector: Bases) -> bool:
    """Whether the lanes that differ only in the bits `vector` are side by side and in order."""
    count = len(vector)
    return shared.offset[:count] == vector and not union(shared.offset[count:]) & union(vector)


def vector_bits(shared: TileLayout, side: TileLayout, size: int) -> int:
    """The log2 of how many elements a thread of `side` can move at once."""
    moved = union(map(shared.offset_of, side.threads)) | VECTOR_BYTES // size
    return min(leading(shared.offset, side.register), log2(moved & -moved))


def conflicts(shared: TileLayout, side: TileLayout, size: int) -> int:
    """The passes that a wavefront takes. 1 is the best."""
    lanes = _wavefront(side, size << vector_bits(shared, side, size))
    words = {offset * size // _WORD_BYTES for offset in combinations(map(shared.offset_of, lanes))}
    return max(Counter(word % (_ROW_BYTES // _WORD_BYTES) for word in words).values())


def _wavefront(side: TileLayout, vector_bytes: int) -> Bases:
    return side.lane[: log2(_ROW_BYTES // max(vector_bytes, _WORD_BYTES))]


def _cost(shared: TileLayout, side: TileLayout, size: int) -> int:
    """Instructions, and passes at twice their weight."""
    bits = vector_bits(shared, side, size)
    wavefronts = 1 << LANE_BITS - len(_wavefront(side, size << bits))
    return (len(side.places) >> bits) * (1 + 2 * wavefronts * conflicts(shared, side, size))


def _arranged(
    vector: Bases, writer: TileLayout, reader: TileLayout, size: int, *, rigid: bool
) -> TileLayout:
    bits = sorted(filter(None, (*writer.register, *writer.threads)))
    word = log2(max(1, _WORD_BYTES // size))
    low = list(dict.fromkeys([*vector, *writer.lane, *bits]))
    low = list(filter(None, low))[: max(len(vector), word)]

    def varying(side: TileLayout) -> list[int]:
        moved = leading(low, side.register)
        return [*low[: max(moved, word)], *filter(None, _wavefront(side, size << moved))]

    def alone(side: TileLayout, other: TileLayout) -> list[int]:
        """Last come those that may reorder the other side's vector, since it knows them."""
        found = [bit for bit in varying(side) if bit not in (*low, *varying(other))]
        return sorted(found, key=lambda bit: bit in other.register)

    both = [bit for bit in varying(writer) if bit in varying(reader) and bit not in low]
    longer, shorter = alone(writer, reader), alone(reader, writer)
    unused = [bit for bit in low if bit not in varying(writer)]
    if len(longer) < len(shorter):
        longer, shorter = shorter, longer
        unused = [bit for bit in low if bit not in varying(reader)]

    room = log2(_ROW_BYTES // size) - len(low)
    sharing = max(0, min(len(both) + len(longer) + len(shorter) - room, len(shorter)))
    wanted = [*both, *shorter, *longer[sharing:]]
    partners = dict(zip(longer[:sharing], shorter, strict=False))
    if not rigid:
        partners.update(zip(wanted[room:], unused, strict=False))
    others = [bit for bit in bits if bit not in (*low, *wanted, *partners)]
    order = dict.fromkeys([*low, *sorted(wanted[:room]), *others, *wanted[room:], *partners])
    return TileLayout(writer.shape, offset=tuple(bit ^ partners.get(bit, 0) for bit in order))


class Matrices(NamedTuple):
    """How `ldmatrix` fills a thread's registers."""

    #: The register bits: those within a word, then two that count an instruction's words.
    register: Bases
    #: The rows of 16 bytes that the lanes point at.
    rows: TileLayout
    transposed: bool


def as_matrices(side: TileLayout, vector: Bases, size: int) -> Matrices | None:
    """None unless `ldmatrix` can fill `side` from rows of 16 bytes whose bits are `vector`."""
    if size > _WORD_BYTES or len(vector) != log2(VECTOR_BYTES // size) or 0 in side.lane:
        return None
    quad, group = side.lane[:2], side.lane[2:]
    transposed = size < _WORD_BYTES and vector[-3:] == group
    within = vector[:-3] if transposed else vector[:-2]
    across = tuple(bit for bit in side.register if bit not in within)
    if len(within) + len(across) > len(side.register):
        return None
    if transposed and across:
        within, across, group = (*within, across[0]), across[1:], (across[0], *quad)
    elif vector[-2:] != quad:
        return None
    lanes = (*group, *across[:2], 0, 0)[:LANE_BITS]
    rows = replace(side, register=(*vector, *across[2:]), lane=lanes)
    return Matrices((*within, *across), rows, transposed)
