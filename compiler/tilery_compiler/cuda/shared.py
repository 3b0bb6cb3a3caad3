"""Moves tiles between registers and shared memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tilery_compiler.cuda import swizzle
from tilery_compiler.cuda.exchange import Exchange
from tilery_compiler.cuda.layout import Layout, combinations, log2, union
from tilery_compiler.cuda.thread import Thread, Tile, listed, unpack, zero
from tilery_compiler.ir.types import Element
from tilery_compiler.llvm.emitter import Reg

SYMBOL = "tilery_shared"
DECLARATION = f"@{SYMBOL} = external addrspace(3) global [0 x i8], align 128\n"


def shared_address(thread: Thread, offset: int) -> Reg:
    return thread.e.pure(f"ptrtoint ptr addrspace(3) @{SYMBOL} to i32", "i32", 0) + offset


@dataclass(frozen=True)
class Buffer:
    """A tile in shared memory."""

    thread: Thread
    start: Reg
    layout: Layout
    element: Element

    def write(self, side: Layout, tile: Tile) -> None:
        is_owner = self.thread.is_owner(side)
        for address, places in self.vectors(side):
            self.thread.store("st.shared", address, [tile[place] for place in places], is_owner)

    def read(self, side: Layout, origin: int = 0, shift: Reg | None = None) -> Tile:
        """The places of `side`, each moved by `origin` and by the byte offset `shift`, with XOR."""
        blank, size = zero(self.thread.e, self.element), self.element.size
        vector = self.layout.offset[: log2(swizzle.VECTOR_BYTES // size)]
        if shift is None and (matrices := swizzle.as_matrices(side, vector, size)):
            rows, transposed = matrices
            others = (*rows.threads, *rows.register[len(vector) :], origin)
            if union(map(self.layout.offset_of, others)) % (1 << len(vector)) == 0:
                return self._read_matrices(side, rows, origin, transposed=transposed)
        tile: Tile = {}
        for address, places in self.vectors(side, origin, shift):
            values = self.thread.load("ld.shared", address, [blank] * len(places), None)
            tile.update(zip(places, values, strict=True))
        return tile

    def vectors(
        self, side: Layout, origin: int = 0, shift: Reg | None = None
    ) -> Iterator[tuple[Reg, list[int]]]:
        """The address of each run that a thread can move at once, and the places in it."""
        layout = self.layout
        bits = swizzle.vector_bits(layout, side, self.element.size)
        offsets = combinations(map(layout.offset_of, side.register))
        moved = layout.offset_of(origin)
        ordered = sorted(zip((offset ^ moved for offset in offsets), side.places, strict=True))
        for first in range(0, len(ordered), 1 << bits):
            run = ordered[first : first + (1 << bits)]
            yield self._address(side, run[0][0], shift), [place for _, place in run]

    def _address(self, side: Layout, offset: int, shift: Reg | None = None) -> Reg:
        size = self.element.size
        bases = [self.layout.offset_of(basis) * size for basis in side.threads]
        if shift is not None:
            return self.start + (self.thread.apply(bases) ^ offset * size ^ shift)
        # Where no thread sets a bit, XOR is a sum, which the instruction does for nothing.
        mixed = offset * size & union(bases)
        return self.start + (self.thread.apply(bases) ^ mixed) + (offset * size - mixed)

    def _read_matrices(self, side: Layout, rows: Layout, origin: int, *, transposed: bool) -> Tile:
        e, size = self.thread.e, self.element.size
        packed = log2(4 // size)
        places = combinations(side.register[: packed + 2])
        count = len(places) >> packed
        name = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16"
        text = f"{name} {{{listed(0, count).strip('{}')}}}, [${count}]"
        tile: Tile = {}
        for first in combinations(side.register[packed + 2 :]):
            address = self._address(rows, self.layout.offset_of(first ^ origin))
            words = self.thread.instruction(text, [address], [e.const(0, "i32")] * count)
            values = unpack(words, zero(e, self.element), len(places))
            tile.update(zip((first ^ place for place in places), values, strict=True))
        return tile

    def pick(self, offset: Reg, when: Reg) -> Reg:
        """The element at a run-time offset, or else zero."""
        address = self.start + offset * self.element.size
        return self.thread.load("ld.shared", address, [zero(self.thread.e, self.element)], when)[0]


def exchange(thread: Thread, plan: Exchange, scratch: int, tiles: Sequence[Tile]) -> list[Tile]:
    """`tiles` in the plan's target layout. `scratch` is free to be written."""
    source, target = (
        replace(side, register=tuple(bit for bit in side.register if bit not in plan.rounds))
        for side in (plan.source, plan.target)
    )
    buffers = [
        Buffer(thread, shared_address(thread, scratch + start), layout, element)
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
