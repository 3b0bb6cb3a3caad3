"""Places tiles and scratch in shared memory. Two that are never needed at once may overlap."""

from __future__ import annotations

from dataclasses import dataclass

from tilery_compiler.ir.core import Block, Function, Operation, Value
from tilery_compiler.ir.rewrite import use_counts
from tilery_compiler.targets.nvidia.exchange import ALIGNMENT, is_done_by_owners, shared_size
from tilery_compiler.targets.nvidia.ops import SLOT, Layouts

#: Reusing memory takes a barrier, so small pieces get their own until they come to this much.
_SPARE_BYTES = 2048


@dataclass
class _Allocation:
    op: Operation
    size: int
    #: The first and the last moment at which it is needed.
    first: int
    last: int


def allocate(function: Function, warps: int) -> None:
    pieces = _Lifetimes(function, Layouts(function, warps)).pieces
    spare, end = _SPARE_BYTES, max((piece.last for piece in pieces), default=0)
    for piece in sorted(pieces, key=lambda piece: piece.size):
        if (spare := spare - piece.size) >= 0:
            piece.first, piece.last = 0, end
    placed: list[tuple[int, _Allocation]] = []
    for piece in sorted(pieces, key=lambda piece: -piece.size):
        start, alignment = 0, min(ALIGNMENT, 1 << (piece.size - 1).bit_length())
        for taken, other in sorted(placed, key=lambda pair: pair[0]):
            at_once = other.first <= piece.last and piece.first <= other.last
            if at_once and taken < start + piece.size:
                start = max(start, -(-(taken + other.size) // alignment) * alignment)
        piece.op.attrs["shared"] = start
        placed.append((start, piece))


class _Lifetimes:
    def __init__(self, function: Function, layouts: Layouts) -> None:
        self.pieces: list[_Allocation] = []
        self._layouts, self._uses = layouts, use_counts(function)
        self._holding: dict[Value, _Allocation] = {}
        self._now = 0
        self._visit(function.body)

    def _visit(self, block: Block) -> set[Value]:
        """Gives the tiles in shared memory that the block uses."""
        used: set[Value] = set()
        for op in block.ops:
            self._now += 1
            start, inner = self._now, {arg for arg in op.args if arg in self._holding}
            for region in op.regions:
                inner |= self._visit(region)
            # A loop's next trip may need what was made before the loop.
            for piece in map(self._holding.__getitem__, inner):
                if piece.first < start:
                    piece.last = self._now
            used |= inner
            if op.kind is SLOT:
                self._holding[op.result] = self._holding[op.args[0]]
            is_needless = is_done_by_owners(op) and not self._uses[op.result]
            if not is_needless and (size := shared_size(op, self._layouts)):
                self.pieces.append(_Allocation(op, size, start, self._now))
                if op.results and self._layouts[op.results[0]].is_shared:
                    self._holding[op.result] = self.pieces[-1]
        return used
