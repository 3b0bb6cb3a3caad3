"""The layouts of a `dot`, on tensor cores or by multiply-adds.

Either way the accumulator stays in registers, and the product goes along K a *step* at a time. For
each step a thread reads a *fragment* of each operand: the rows and columns that it accumulates.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilery_compiler.cuda import swizzle
from tilery_compiler.cuda.layout import LANE_BITS, Bases, Layout, axis_bits, log2
from tilery_compiler.ir.core import Op
from tilery_compiler.ir.types import BF16, F16, F32, I8, I32, U8, Shape

#: By the types of the operands and the accumulator.
_MMA = {
    (F16, F32): "m16n8k16.row.col.f32.f16.f16.f32",
    (BF16, F32): "m16n8k16.row.col.f32.bf16.bf16.f32",
    (F32, F32): "m16n8k8.row.col.f32.tf32.tf32.f32",
    (I8, I32): "m16n8k32.row.col.s32.s8.s8.s32",
    (U8, I32): "m16n8k32.row.col.s32.u8.u8.s32",
}
_MMA_ROWS, _MMA_COLUMNS, _MMA_STEP_BYTES = 16, 8, 32
_FMA_STEP = 4


@dataclass(frozen=True)
class Product:
    op: Op

    @property
    def depth(self) -> int:
        return self.op.args[0].shape[-1]

    @property
    def size(self) -> int:
        """The bytes of an operand's element."""
        return self.op.args[0].dtype.size

    @property
    def mma(self) -> str | None:
        """The shape and types of the tensor cores' instruction, if they can do this product."""
        dtype, (rows, columns) = self.op.args[0].dtype, self.op.result.shape[-2:]
        is_allowed = dtype is not F32 or self.op.attrs["precision"] == "tf32"
        fills = rows >= _MMA_ROWS and columns >= _MMA_COLUMNS
        fills = fills and self.depth * self.size >= _MMA_STEP_BYTES
        return _MMA.get((dtype, self.op.result.dtype)) if is_allowed and fills else None

    @property
    def step(self) -> int:
        return _MMA_STEP_BYTES // self.size if self.mma else min(_FMA_STEP, self.depth)

    def accumulator(self, warps: int, *, whole_rows: bool) -> Layout:
        """With `whole_rows`, a row stays in one warp if it can, for a reduction or another dot."""
        shape = self.op.result.shape
        rows, columns = axis_bits(shape, -2), axis_bits(shape, -1)
        batch = [bit for axis in range(len(shape) - 2) for bit in axis_bits(shape, axis)]
        if self.mma:
            lanes = [*columns[1:3], *rows[:3]]
            rows, columns = rows[4:], columns[3:]
            spare, least = [], 1
        else:
            # Four neighbours along a row are read, and stored, at once.
            spare, columns = list(reversed(columns[:2])), columns[2:]
            lanes = [*columns[:3], *rows[:2]]
            rows, columns, least = rows[2:], columns[3:], 0
        # A square part for each warp takes the fewest reads of the operands.
        left = [(len(rows) - i + least + 64 * whole_rows, bit) for i, bit in enumerate(rows)]
        left += [(len(columns) - i, bit) for i, bit in enumerate(columns)]
        shared_out = [bit for _, bit in sorted(left, key=lambda pair: -pair[0])]
        return Layout.over_threads(shape, [*lanes, *batch, *shared_out, *spare], warps)

    def depth_bits(self, side: int) -> Bases:
        """The bits along K of a place in the left operand (side 0) or the right."""
        return axis_bits(self.op.args[side].shape, -1 - side)

    def origins(self, side: int) -> list[int | None]:
        """For each axis of an operand, that of the accumulator."""
        axes: list[int | None] = list(range(len(self.op.result.shape)))
        axes[-1 - side] = None
        return axes

    def fragment(self, side: int, accumulator: Layout) -> Layout:
        """What the threads hold of an operand in the first step, in the instruction's order."""
        shape: Shape = self.op.args[side].shape
        layout, depth = accumulator.following(shape, self.origins(side)), self.depth_bits(side)
        if not self.mma:
            return replace(layout, register=(*depth[: log2(self.step)], *layout.register))
        packed = log2(4 // self.size)
        outer = axis_bits(shape, side - 2)
        first = (*depth[:packed], *(() if side else outer[3:4]), depth[packed + 2])
        lanes = (*depth[packed : packed + 2], *outer[:3])
        rest = (bit for bit in layout.register if bit not in (*first, *lanes))
        assert len(lanes) == LANE_BITS
        return replace(layout, register=(*first, *rest), lane=lanes)

    def operand(self, side: int, accumulator: Layout, home: Layout) -> Layout:
        """Where an operand that is made in the layout `home` should be."""
        fragment = self.fragment(side, accumulator)
        if self.mma and fragment.threads == home.threads:
            return home
        # Rows of shared memory run the way in which the threads of `home` do.
        axis = max(
            (-1, -2), key=lambda a: (home.run(a) > 1, home.lane[0] in axis_bits(home.shape, a))
        )
        vector = axis_bits(home.shape, axis)[: log2(swizzle.VECTOR_BYTES // self.size)]
        matrices = swizzle.as_matrices(fragment, vector, self.size)
        return swizzle.around_vector(vector, home, matrices[0] if matrices else fragment, self.size)
