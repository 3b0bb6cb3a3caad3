"""The product of packed operands in Intel's tile registers, each of 16 rows of 16 words.

Four hold a block of sums, two the block's rows of A, and two its columns of B.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilery_compiler.ir.types import Type
from tilery_compiler.llvm.emitter import Reg
from tilery_compiler.targets.cpu.codegen.context import CpuContext
from tilery_compiler.targets.cpu.codegen.packing import PackedOperands
from tilery_compiler.targets.cpu.dot_instructions import AMX_SIDE
from tilery_compiler.targets.cpu.layout import ScratchBuffer

#: The registers along each side of a block.
BLOCK = 2
#: Its rows, and the vectors in each.
BLOCK_SHAPE = BLOCK * AMX_SIDE, BLOCK
_FIRST_OF_A, _FIRST_OF_B = BLOCK * BLOCK, BLOCK * BLOCK + BLOCK
#: In 16-bit fields: palette 1, the bytes in a row of each register, and then its rows in a byte.
_CONFIGURATION = [1, *[0] * 7, *[4 * AMX_SIDE] * 8, *[0] * 8, *[AMX_SIDE * 0x101] * 4, *[0] * 4]


class TileRegisters:
    """Other libraries configure them too, so each product does that anew, and `release`s them."""

    def __init__(self, ctx: CpuContext, packed: PackedOperands, result: Type) -> None:
        self._ctx, self._e, self._packed = ctx, ctx.e, packed
        #: Where `store` leaves a block's sums.
        self.sums = ctx.storage.scratch.fresh(Type(result.element, (BLOCK * AMX_SIDE,) * 2))
        ctx.uses_amx = True
        settings = self._e.vector(_CONFIGURATION, "i16")
        self._e.store(room := self._e.allocate(settings.type), settings)
        self._call("ldtilecfg", room)

    def release(self) -> None:
        self._call("tilerelease")

    def clear(self, down: int, across: int) -> None:
        for register in _registers(down, across):
            self._call("tilezero", register)

    def multiply_add(self, rows: Sequence[Reg], word: Reg, columns: Sequence[Reg]) -> None:
        """For the registers' worth of rows, words and columns that start at these."""
        packed = self._packed
        for i, row in enumerate(rows):
            self._move("tileloadd64", _FIRST_OF_A + i, packed.a, (row, word))
            for j, column in enumerate(columns):
                if i == 0:
                    self._move("tileloadd64", _FIRST_OF_B + j, packed.b, (word, column))
                self._call(packed.intrinsic, i * BLOCK + j, _FIRST_OF_A + i, _FIRST_OF_B + j)

    def store(self, down: int, across: int) -> None:
        for register in _registers(down, across):
            corner = [self._e.const(n * AMX_SIDE, "i64") for n in divmod(register, BLOCK)]
            self._move("tilestored64", register, self.sums, corner)

    def _move(self, name: str, register: int, buffer: ScratchBuffer, at: Sequence[Reg]) -> None:
        pitch = self._e.const(4 * buffer.strides[0], "i64")
        self._call(name, register, self._ctx.address(buffer, at), pitch)

    def _call(self, name: str, *operands: Reg | int) -> None:
        """A number names a register."""
        listed = (f"i8 {x}" if isinstance(x, int) else str(x) for x in operands)
        self._e.line(f"call void @llvm.x86.{name.removeprefix('llvm.x86.')}({', '.join(listed)})")


def _registers(down: int, across: int) -> list[int]:
    return [i * BLOCK + j for i in range(down) for j in range(across)]
