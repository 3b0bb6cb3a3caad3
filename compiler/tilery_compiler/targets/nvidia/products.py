"""The units that can do a `dot`, and the layouts that each takes.

    fma     multiply-adds, for any types and sizes
    mma     tensor cores, a warp at a time, on operands in registers
    wgmma   tensor cores, four warps at a time, on operands in shared memory

The accumulator stays in registers, and the product goes along K a *step* at a time. For each step a
thread needs a *fragment* of each operand: the rows and columns that it accumulates.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilery_compiler.ir.axes import operand_axes
from tilery_compiler.ir.core import Operation, Value
from tilery_compiler.ir.types import BF16, F8E4M3, F8E5M2, F16, F32, I8, I32, U8
from tilery_compiler.targets.nvidia import swizzle
from tilery_compiler.targets.nvidia.layout import Bases, TileLayout, axis_bits, log2

#: The names in PTX, by the types of the operands and the accumulator.
_TYPES = {
    (F16, F32): ("f16", "f32"),
    (BF16, F32): ("bf16", "f32"),
    (F32, F32): ("tf32", "f32"),
    (F8E4M3, F32): ("e4m3", "f32"),
    (F8E5M2, F32): ("e5m2", "f32"),
    (I8, I32): ("s8", "s32"),
    (U8, I32): ("u8", "s32"),
}
MMA_ROWS, MMA_COLUMNS, _MMA_STEP_BYTES = 16, 8, 32
_FMA_STEP = 4


def fits_tensor_cores(op: Operation) -> bool:
    a, (rows, columns) = op.args[0], op.result.shape[-2:]
    return (
        (a.dtype, op.result.dtype) in _TYPES
        and (a.dtype is not F32 or op.attrs["precision"] == "tf32")
        and (rows >= MMA_ROWS or columns >= MMA_COLUMNS)
        and a.shape[-1] * a.dtype.size >= _MMA_STEP_BYTES
    )


@dataclass(frozen=True)
class MatrixProduct:
    op: Operation

    @property
    def unit(self) -> str:
        return str(self.op.attrs.get("unit", "fma"))

    @property
    def types(self) -> tuple[str, str]:
        return _TYPES[self.op.args[0].dtype, self.op.result.dtype]

    @property
    def depth(self) -> int:
        return self.op.args[0].shape[-1]

    @property
    def size(self) -> int:
        """The bytes of an operand's element."""
        return self.op.args[0].dtype.size

    @property
    def step(self) -> int:
        return min(_FMA_STEP, self.depth) if self.unit == "fma" else _MMA_STEP_BYTES // self.size

    def depth_bits(self, side: int) -> Bases:
        """The bits along K of a place in the left operand (side 0) or the right."""
        return axis_bits(self.op.args[side].shape, -1 - side)

    def outer_bits(self, side: int, tile: Value) -> Bases:
        """The bits along M (side 0) or N of a place in `tile`, as the instruction counts them.

        `ldmatrix` transposes bytes only in pairs. So where it must, a thread takes two neighbouring
        rows or columns, which count as if they were eight apart. A tile that is smaller than the
        instruction is repeated.
        """
        bits = axis_bits(tile.shape, side - 2)
        if self.unit != "fma":
            bits += (0,) * (log2(MMA_COLUMNS if side else MMA_ROWS) - len(bits))
        is_paired = side in self.op.attrs.get("paired", ())
        return (*bits[1:4], bits[0], *bits[4:]) if is_paired else bits

    def origins(self, side: int) -> list[int | None]:
        """For each axis of an operand, that of the accumulator."""
        axes = range(len(self.op.result.shape))
        return [(operand_axes(self.op, axis) or axes)[side] for axis in axes]

    def accumulator(self, warps: int, *, whole_rows: bool) -> TileLayout:
        """With `whole_rows`, a row stays in one warp if it can, for a reduction or another dot."""
        shape = self.op.result.shape
        rows, columns = (self.outer_bits(side, self.op.result) for side in (0, 1))
        batch = [bit for axis in range(len(shape) - 2) for bit in axis_bits(shape, axis)]
        if self.unit == "wgmma":
            threads = [*columns[1:3], *rows[:3], *rows[4:], *batch, *columns[:2:-1]]
            return TileLayout.over_threads(shape, threads, warps)
        if self.unit == "mma":
            lanes, spare = [*columns[1:3], *rows[:3]], [bit for bit in columns[3:] if bit == 1]
            rows, columns, least = rows[4:], columns[3 + len(spare) :], 1 - len(spare)
        else:
            # Four neighbours along a row are read, and stored, at once.
            spare, columns = list(reversed(columns[:2])), columns[2:]
            # Each four lanes form a square, so they read only two vectors of either operand.
            lanes = [*columns[:1], *rows[:1], *columns[1:3], *rows[1:2]]
            rows, columns, least = rows[2:], columns[3:], 0
        # A square part for each warp takes the fewest reads of the operands.
        left = [(len(rows) - i + least + 64 * whole_rows, bit) for i, bit in enumerate(rows)]
        left += [(len(columns) - i, bit) for i, bit in enumerate(columns)]
        shared_out = [bit for _, bit in sorted(left, key=lambda pair: -pair[0])]
        return TileLayout.over_threads(shape, [*lanes, *batch, *shared_out, *spare], warps)

    def instruction_bits(self, side: int) -> Bases:
        """Those that count the elements which a thread gives the tensor cores at once."""
        depth, packed = self.depth_bits(side), log2(4 // self.size)
        rows = () if side else self.outer_bits(0, self.op.args[0])[3:4]
        return *depth[:packed], *rows, depth[packed + 2]

    def fragment(self, side: int, accumulator: TileLayout) -> TileLayout:
        """What the threads hold of an operand in the first step, in the instruction's order."""
        operand, depth = self.op.args[side], self.depth_bits(side)
        layout = accumulator.following(operand.shape, self.origins(side))
        if self.unit == "fma":
            return replace(layout, register=(*depth[: log2(self.step)], *layout.register))
        packed, outer = log2(4 // self.size), self.outer_bits(side, operand)
        first = tuple(filter(None, self.instruction_bits(side)))
        lanes = (*depth[packed : packed + 2], *outer[:3])
        rest = (bit for bit in layout.register if bit not in (*first, *lanes))
        return replace(layout, register=(*first, *rest), lane=lanes)

    def operand(self, side: int, accumulator: TileLayout, home: TileLayout) -> TileLayout:
        """Where an operand that is made in the layout `home` should be."""
        fragment, shape, size = self.fragment(side, accumulator), home.shape, self.size
        takes_registers = self.unit == "mma" or (self.unit, side, size) == ("wgmma", 0, 2)
        if takes_registers and fragment.threads == home.threads:
            return home
        # Rows of shared memory run the way in which the threads of `home` do.
        axis = max((-1, -2), key=lambda a: (home.run(a) > 1, home.lane[0] in axis_bits(shape, a)))
        banded = swizzle.banded(shape, axis, size) if size == 2 or axis == -1 - side else None
        if self.unit == "wgmma" and (banded := banded or swizzle.banded(shape, -1 - side, size)):
            return banded
        # `ldmatrix` reads bands without conflicts too, and TMA can fill them.
        is_plain = self.unit == "mma" and side not in self.op.attrs.get("paired", ())
        if is_plain and banded and swizzle.conflicts(banded, home, size) == 1:
            return banded
        return swizzle.between(home, fragment, axis, size)
