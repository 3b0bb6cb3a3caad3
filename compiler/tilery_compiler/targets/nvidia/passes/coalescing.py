"""Which layouts suit a load, a store or an atomic."""

from __future__ import annotations

from dataclasses import dataclass

from tilery_compiler.analysis.access import AccessAnalysis
from tilery_compiler.analysis.alignment import AlignmentAnalysis
from tilery_compiler.analysis.simplify import Simplifier
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.core import Block, Function, Operation
from tilery_compiler.ir.types import Shape, long_axes
from tilery_compiler.targets.nvidia.chip import Chip
from tilery_compiler.targets.nvidia.layout import LANE_BITS, TileLayout, axis_bits, blocked, log2
from tilery_compiler.targets.nvidia.ops import TMA_LOAD, atomic_bytes
from tilery_compiler.targets.nvidia.swizzle import VECTOR_BYTES

#: The narrowest asynchronous copy.
LEAST_COPY_BYTES = 4
#: Global memory is moved in pieces of this size.
_SECTOR_BYTES = 32
#: An instruction that moves a whole line of the cache is wide enough.
_LINE_SECTORS = 4


@dataclass(frozen=True)
class TileAccess:
    op: Operation
    shape: Shape
    #: The bytes of an element.
    size: int
    #: The axis along which addresses count up by one element, if there is one.
    axis: int | None
    #: How many lanes along it one instruction may move.
    width: int

    @classmethod
    def of(cls, op: Operation) -> TileAccess | None:
        """None unless `op` accesses a tile."""
        if op.kind is TMA_LOAD:
            size = op.result.element.size
            return cls(op, op.result.shape, size, op.attrs["axis"], VECTOR_BYTES // size)
        if op.kind not in ops.ACCESSES or not (pointers := op.args[0]).shape:
            return None
        axis, width = op.attrs.get("axis"), op.attrs.get("width", 1)
        return cls(op, pointers.shape, pointers.pointee.size, axis, width)

    def best(self, warps: int) -> TileLayout:
        layout = blocked(self.shape, warps, -1 if self.axis is None else self.axis, self.width)
        if self.axis is None or self.width * self.size == VECTOR_BYTES:
            return layout
        # Narrow accesses would line all warps up along a row, and leave each thread a pointer and
        # a mask for every row. So warps take rows until a thread's share is about square.
        along, warp = axis_bits(self.shape, self.axis), list(layout.warp)
        rows = [bit for bit in layout.register if bit not in along]
        spare = (2 * len(rows) - len(layout.register)) // 2
        places = [place for place, bit in enumerate(warp) if bit in along][::-1]
        for place, bit in zip(places, rows[: max(0, spare)], strict=False):
            warp[place] = bit
        return TileLayout.over_threads(self.shape, [*layout.lane, *warp], warps)

    def best_after(self, source: TileLayout) -> TileLayout:
        """For a tile that is converted from `source`, such as a product that is stored.

        If each warp can keep its part and still move whole lines, the two layouts share registers.
        A large tile then goes through shared memory in rounds that split no word.
        """
        best = self.best(source.warps)
        if self.op.kind is not ops.STORE or self.axis is None or source.has_copies:
            return best
        along = axis_bits(self.shape, self.axis)
        line = along[: log2(_LINE_SECTORS * _SECTOR_BYTES // self.size)]
        is_alike = source.run(self.axis) > 1 and self.width_in(best) * self.size == VECTOR_BYTES
        if not is_alike or not {*line}.isdisjoint(source.warp):
            return best
        lanes = dict.fromkeys([*line[log2(self.width) :], *source.lane, *source.register[::-1]])
        spread = [bit for bit in lanes if bit not in along[: log2(self.width)]][:LANE_BITS]
        return TileLayout.over_threads(self.shape, [*spread, *source.warp], source.warps)

    def width_in(self, layout: TileLayout) -> int:
        return 1 if self.axis is None else min(self.width, layout.run(self.axis))

    def accepts(self, layout: TileLayout) -> bool:
        """Whether working in `layout` is likely to be quicker than converting to the best one."""
        is_copied = self.op.attrs.get("ahead") and self.width * self.size >= LEAST_COPY_BYTES
        if is_copied or self.op.kind is TMA_LOAD:
            return False  # it passes through shared memory, from which any layout is read alike
        if self.axis is None or (self.op.kind is ops.LOAD and layout.has_copies):
            return True
        (instructions, sectors), least = self._costs(layout), self._costs(self.best(layout.warps))
        is_wide = instructions <= 2 * least[0] or sectors >= _LINE_SECTORS * instructions
        # Where a thread has whole sectors, its next load finds the rest of them cached. Stores go
        # to the second cache as they come, where half sectors cost a tenth of the bandwidth.
        is_cached = self.op.kind is ops.LOAD and layout.run(self.axis) * self.size >= _SECTOR_BYTES
        return is_wide and sectors <= least[1] << is_cached

    def _costs(self, layout: TileLayout) -> tuple[int, int]:
        """A warp's instructions, and the sectors that they touch."""
        assert self.axis is not None
        in_sector = log2(_SECTOR_BYTES // self.size)
        near = (0, *axis_bits(layout.shape, self.axis)[:in_sector])
        instructions = len(layout.places) // self.width_in(layout)
        return instructions, instructions << sum(basis not in near for basis in layout.lane)


def describe_accesses(function: Function, chip: Chip) -> None:
    """Gives accesses to tiles the `axis` and `width` of an `TileAccess`, where they have an axis.

    Later passes may then rewrite addresses and masks beyond what the analyses understand.
    """
    b = Simplifier(function)
    b.block = Block()  # only what folds to a constant is of use, so the analysis's ops are dropped
    strides, alignment = AccessAnalysis(b), AlignmentAnalysis(b.facts)

    def describe(op: Operation) -> dict[str, int]:
        pointers, mask = op.args[:2]
        axes = long_axes(pointers.shape)[::-1]
        most = VECTOR_BYTES if op.kind in (ops.LOAD, ops.STORE) else atomic_bytes(op, chip)
        for axis in axes:
            hinted = op.attrs["widths"][axis] if "widths" in op.attrs else 1
            if (width := max(hinted, alignment.width(pointers, mask, axis, most))) > 1:
                return {"axis": axis, "width": width}
        for axis in axes:
            stride = strides.affine(pointers, axis).stride_along(axis)
            if stride is not None and constant(stride) == 1:
                return {"axis": axis, "width": 1}
        return {}

    for op in function.body.walk():
        if op.kind in ops.ACCESSES:
            op.attrs.update(describe(op))
