"""Moves tiles between registers and shared memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tilery_compiler.ir.types import Element
from tilery_compiler.llvm.emitter import Reg
from tilery_compiler.targets.nvidia import swizzle
from tilery_compiler.targets.nvidia.codegen.thread import (
    Address,
    Thread,
    Tile,
    listed,
    pack,
    unpack,
    zero,
)
from tilery_compiler.targets.nvidia.exchange import ALIGNMENT, Exchange
from tilery_compiler.targets.nvidia.layout import Bases, TileLayout, combinations, log2, union

SYMBOL = "tilery_shared"
DECLARATION = f"@{SYMBOL} = external addrspace(3) global [0 x i8], align {ALIGNMENT}\n"


def shared_address(thread: Thread, offset: int) -> Reg:
    return thread.e.pure(f"ptrtoint ptr addrspace(3) @{SYMBOL} to i32", "i32", 0) + offset


@dataclass(frozen=True)
class SharedTile:
    """A tile in shared memory."""

    thread: Thread
    start: Reg
    layout: TileLayout
    element: Element
    #: Offsets, and a number whose bits say which of them every offset is XORed with.
    shift: tuple[Bases, Reg] | None = None

    @property
    def size(self) -> int:
        return self.element.size << len(self.layout.offset)

    def slot(self, number: Reg) -> SharedTile:
        """One slot of the pipeline's buffer that starts here."""
        return replace(self, start=self.start + number * self.size)

    def write(self, side: TileLayout, tile: Tile) -> None:
        if (matrices := self._as_matrices(side)) and self._can_write(matrices):
            self._write_matrices(matrices, tile)
            return
        is_owner = self.thread.is_owner(side)
        for address, places in self.vectors(side):
            self.thread.store("st.shared", address, [tile[place] for place in places], is_owner)

    def moved(self, bits: Bases, number: Reg) -> SharedTile:
        """With every place XORed by those of `bits` that a run-time `number` selects."""
        return replace(self, shift=(tuple(map(self.layout.offset_of, bits)), number))

    def read(self, side: TileLayout, origin: int = 0) -> Tile:
        """The places of `side`, each XORed by `origin`."""
        if matrices := self._as_matrices(side, origin):
            return self._read_matrices(matrices, origin)
        blank = zero(self.thread.e, self.element)
        tile: Tile = {}
        for address, places in self.vectors(side, origin):
            values = self.thread.load("ld.shared", address, [blank] * len(places), None)
            tile.update(zip(places, values, strict=True))
        return tile

    def vectors(self, side: TileLayout, origin: int = 0) -> Iterator[tuple[Address, list[int]]]:
        """The address of each run that a thread can move at once, and the places in it."""
        layout = self.layout
        bits = swizzle.vector_bits(layout, side, self.element.size)
        offsets = combinations(map(layout.offset_of, side.register))
        moved = layout.offset_of(origin)
        ordered = sorted(zip((offset ^ moved for offset in offsets), side.places, strict=True))
        for first in range(0, len(ordered), 1 << bits):
            run = ordered[first : first + (1 << bits)]
            yield self.address(side, run[0][0]), [place for _, place in run]

    @property
    def _shifted(self) -> int:
        return union(self.shift[0]) if self.shift else 0

    def address(self, side: TileLayout, offset: int) -> Address:
        """Where this thread has the lane that thread 0 has at `offset`."""
        thread, size = self.thread, self.element.size
        bases = list(map(self.layout.offset_of, side.threads))
        own = thread.apply([basis * size for basis in bases])
        if self.shift:
            own ^= thread.apply([basis * size for basis in self.shift[0]], self.shift[1])
        # Where nothing else sets a bit, XOR is a sum.
        mixed = offset & (union(bases) | self._shifted)
        return Address(self.start + (own ^ mixed * size), (offset - mixed) * size)

    def _as_matrices(self, side: TileLayout, origin: int = 0) -> swizzle.Matrices | None:
        """None unless each of their rows lies here in order."""
        size = self.element.size
        vector = self.layout.offset[: log2(swizzle.VECTOR_BYTES // size)]
        if not (matrices := swizzle.as_matrices(side, vector, size)):
            return None
        others = (*matrices.rows.threads, *matrices.rows.register[len(vector) :], origin)
        moved = union([*map(self.layout.offset_of, others), self._shifted])
        return None if moved % (1 << len(vector)) else matrices

    def _can_write(self, matrices: swizzle.Matrices) -> bool:
        """Four plain matrices of halves: Triton's code confirms that form of `stmatrix`."""
        is_plain = not (matrices.transposed or matrices.rows.has_copies)
        return self.thread.has_stmatrix and self.element.size == 2 and is_plain

    def _write_matrices(self, matrices: swizzle.Matrices, tile: Tile) -> None:
        own, others = matrices.register[:3], matrices.register[3:]
        for first in combinations(others):
            address = self.address(matrices.rows, self.layout.offset_of(first))
            words = pack([tile[first ^ place] for place in combinations(own)])
            text = f"stmatrix.sync.aligned.m8n8.x4.shared.b16 {address.operand(0)}, {listed(1, 4)}"
            self.thread.instruction(text, [address.base, *words])

    def _read_matrices(self, matrices: swizzle.Matrices, origin: int) -> Tile:
        e, packed = self.thread.e, log2(4 // self.element.size)
        places = combinations(matrices.register[: packed + 2])
        count = len(places) >> packed
        name = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * matrices.transposed}.shared.b16"
        tile: Tile = {}
        for first in combinations(matrices.register[packed + 2 :]):
            address = self.address(matrices.rows, self.layout.offset_of(first ^ origin))
            text = f"{name} {{{listed(0, count).strip('{}')}}}, {address.operand(count)}"
            words = self.thread.instruction(text, [address.base], [e.const(0, "i32")] * count)
            values = unpack(words, zero(e, self.element), len(places))
            tile.update(zip((first ^ place for place in places), values, strict=True))
        return tile

    def pick(self, offset: Reg, when: Reg) -> Reg:
        """The element at a run-time offset, or else zero."""
        address = Address(self.start + offset * self.element.size)
        return self.thread.load("ld.shared", address, [zero(self.thread.e, self.element)], when)[0]


def exchange(thread: Thread, plan: Exchange, scratch: int, tiles: Sequence[Tile]) -> list[Tile]:
    """`tiles` in the plan's target layout. `scratch` is free to be written."""
    source, target = (
        replace(side, register=tuple(bit for bit in side.register if bit not in plan.rounds))
        for side in (plan.source, plan.target)
    )
    buffers = [
        SharedTile(thread, shared_address(thread, scratch + start), layout, element)
        for start, layout, element in zip(plan.starts, plan.buffers, plan.elements, strict=False)
    ]
    results: list[Tile] = [{} for _ in tiles]
    for part in combinations(plan.rounds):
        if part:
            thread.barrier()
        for buffer, tile in zip(buffers, tiles, strict=True):
            buffer.write(source, {place: tile[part ^ place] for place in source.places})
        thread.barrier()
        for buffer, result in zip(buffers, results, strict=True):
            result.update((part ^ place, value) for place, value in buffer.read(target).items())
    return results
