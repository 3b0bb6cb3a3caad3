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

from tilery_compiler.cuda.layout import LANE_BITS, Bases, Layout, combinations, leading, log2, union

VECTOR_BYTES = 16
_ROW_BYTES = 128
_WORD_BYTES = 4


@lru_cache(maxsize=256)
def for_exchange(writer: Layout, reader: Layout, size: int, ignored: int = 0) -> Layout:
    """The cheapest layout between two others, for elements of `size` bytes.

    It has no room for the register bits `ignored`: the tile passes through it a part at a time.
    """
    writer, reader = (
        replace(side, register=tuple(bit for bit in side.register if not bit & ignored))
        for side in (writer, reader)
    )
    common = [bit for bit in writer.register if bit in reader.register]
    vectors = {
        tuple(dict.fromkeys([*common, *side.register]))[:length]: None
        for side in (reader, writer)
        for length in range(log2(VECTOR_BYTES // size) + 1)
    }
    options = [_arranged(vector, writer, reader, size, rigid=False) for vector in vectors]
    return min(options, key=lambda each: _cost(each, writer, size) + _cost(each, reader, size))


def around_vector(vector: Bases, writer: Layout, reader: Layout, size: int) -> Layout:
    """A layout in which the bits `vector` are the lowest, and nothing else reorders them."""
    return _arranged(vector, writer, reader, size, rigid=True)


def vector_bits(shared: Layout, side: Layout, size: int) -> int:
    """The log2 of how many elements a thread of `side` can move at once."""
    moved = union(map(shared.offset_of, side.threads)) | VECTOR_BYTES // size
    return min(leading(shared.offset, side.register), log2(moved & -moved))


def conflicts(shared: Layout, side: Layout, size: int) -> int:
    """The passes that a wavefront takes. 1 is the best."""
    lanes = _wavefront(side, size << vector_bits(shared, side, size))
    words = {offset * size // _WORD_BYTES for offset in combinations(map(shared.offset_of, lanes))}
    return max(Counter(word % (_ROW_BYTES // _WORD_BYTES) for word in words).values())


def _wavefront(side: Layout, vector_bytes: int) -> Bases:
    return side.lane[: log2(_ROW_BYTES // max(vector_bytes, _WORD_BYTES))]


def _cost(shared: Layout, side: Layout, size: int) -> int:
    """Instructions, and passes at twice their weight."""
    bits = vector_bits(shared, side, size)
    wavefronts = 1 << LANE_BITS - len(_wavefront(side, size << bits))
    return (len(side.places) >> bits) * (1 + 2 * wavefronts * conflicts(shared, side, size))


def _arranged(vector: Bases, writer: Layout, reader: Layout, size: int, *, rigid: bool) -> Layout:
    bits = sorted(filter(None, (*writer.register, *writer.threads)))
    word = log2(max(1, _WORD_BYTES // size))
    low = list(dict.fromkeys([*vector, *writer.lane, *bits]))
    low = list(filter(None, low))[: max(len(vector), word)]

    def varying(side: Layout) -> list[int]:
        moved = leading(low, side.register)
        return [*low[: max(moved, word)], *filter(None, _wavefront(side, size << moved))]

    def alone(side: Layout, other: Layout) -> list[int]:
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
    return Layout(writer.shape, offset=tuple(bit ^ partners.get(bit, 0) for bit in order))


def as_matrices(side: Layout, vector: Bases, size: int) -> tuple[Layout, bool] | None:
    """Whether `ldmatrix` can fill `side` from rows of 16 bytes whose bits are `vector`.

    If so, gives the rows that the lanes point at, and whether the matrices are transposed. A 32-bit
    register gets the first of `side.register`, and an instruction the next two as well.
    """
    if size > _WORD_BYTES or len(vector) != log2(VECTOR_BYTES // size) or 0 in side.lane:
        return None
    packed = log2(_WORD_BYTES // size)
    within, across = side.register[:packed], side.register[packed:]
    quad, group = (*within, *side.lane[:2]), side.lane[2:]
    transposed = size == 2 and vector == group and len(within) == packed
    if vector != quad and not transposed:
        return None
    lanes = (*(quad if transposed else group), *across[:2], 0, 0)[:LANE_BITS]
    return replace(side, register=(*vector, *across[2:]), lane=lanes), transposed
