"""The instructions that multiply narrow numbers and sum neighbouring products.

Each takes two vectors of *words*. A word holds a `group` of narrow elements, and a lane of the
result is the dot product of two words. Most pair up 32-bit words lane by lane. Arm's matrix
instructions take two 64-bit words a side, and give all four products, and Intel's AMX takes 16 by
16 words. Integers come out exact.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilery_compiler.ir.types import BF16, I8, I16, I32, I64, U8, DType, Type
from tilery_compiler.targets.cpu.machine import AMX, Machine

#: The integers that some instruction takes, narrowest first.
NARROW_INTEGERS = (I8, U8, I16)
#: A shallower product would not fill a 32-bit word.
LEAST_DEPTH = 4
#: The rows of one of Intel's tile registers, and the words in each.
AMX_SIDE = 16


@dataclass(frozen=True)
class DotInstruction:
    #: What a machine must have among its `instructions`, and its `lanes`.
    feature: str
    lanes: int
    types: tuple[DType, DType]
    intrinsic: str
    #: Whether its first operand is the sum so far.
    accumulates: bool = True
    #: How many rows of the left operand it takes at once.
    rows: int = 1

    @property
    def word(self) -> DType:
        return I32 if self.rows == 1 else I64

    @property
    def group(self) -> int:
        return self.word.size // self.types[0].size


#: Quickest first. `vpmaddubsw` is not here, since it saturates.
TABLE = (
    DotInstruction(AMX, 16, (I8, I8), "llvm.x86.tdpbssd"),
    DotInstruction(AMX, 16, (I8, U8), "llvm.x86.tdpbsud"),
    DotInstruction(AMX, 16, (U8, I8), "llvm.x86.tdpbusd"),
    DotInstruction(AMX, 16, (U8, U8), "llvm.x86.tdpbuud"),
    DotInstruction(AMX, 16, (BF16, BF16), "llvm.x86.tdpbf16ps"),
    DotInstruction("avx512vnni", 16, (U8, I8), "llvm.x86.avx512.vpdpbusd.512"),
    DotInstruction("avx512vnni", 16, (I16, I16), "llvm.x86.avx512.vpdpwssd.512"),
    DotInstruction("avx512bf16", 16, (BF16, BF16), "llvm.x86.avx512bf16.dpbf16ps.512"),
    DotInstruction("avx512bw", 16, (I16, I16), "llvm.x86.avx512.pmaddw.d.512", accumulates=False),
    DotInstruction("avxvnni", 8, (U8, I8), "llvm.x86.avx512.vpdpbusd.256"),
    DotInstruction("avxvnni", 8, (I16, I16), "llvm.x86.avx512.vpdpwssd.256"),
    DotInstruction("avx2", 8, (I16, I16), "llvm.x86.avx2.pmadd.wd", accumulates=False),
    DotInstruction("x86-64", 4, (I16, I16), "llvm.x86.sse2.pmadd.wd", accumulates=False),
    DotInstruction("i8mm", 4, (I8, I8), "llvm.aarch64.neon.smmla", rows=2),
    DotInstruction("i8mm", 4, (U8, U8), "llvm.aarch64.neon.ummla", rows=2),
    DotInstruction("dotprod", 4, (I8, I8), "llvm.aarch64.neon.sdot"),
    DotInstruction("dotprod", 4, (U8, U8), "llvm.aarch64.neon.udot"),
)


@dataclass(frozen=True)
class DotChoice:
    """How an instruction computes `a @ b`."""

    instruction: DotInstruction
    #: Whether it takes `b` before `a`.
    is_swapped: bool
    #: Whether `a` has the wrong sign for it. Flipping the top bit moves each element by 128, and
    #: the product of a row of flipped zeros with `b` is what that adds to every row of the result.
    is_flipped: bool


def choose(machine: Machine, a: Type, b: DType) -> DotChoice | None:
    """The quickest way to multiply such tiles, if the machine has one."""
    choices = _choices(machine, a, b)
    return min(choices, key=lambda c: (-c.instruction.group, c.is_flipped), default=None)


def _choices(machine: Machine, tile: Type, b: DType) -> Iterator[DotChoice]:
    a, (rows, depth) = tile.element, tile.shape[-2:]
    assert isinstance(a, DType)
    for row in TABLE:
        # A row that is read in place holds whole 32-bit words, but perhaps not wider ones.
        fits = row.rows == 1 or (rows >= row.rows and depth % row.group == 0)
        is_quick = row.types[0] is not BF16 or machine.tuning.pairs_bfloats
        if row.feature not in machine.instructions or row.lanes != machine.lanes:
            continue
        if row.feature == AMX:
            # One register's worth of rows would not repay configuring them.
            is_whole = rows % AMX_SIDE == depth % (AMX_SIDE * row.group) == 0
            if is_whole and rows > AMX_SIDE and row.types == (a, b):
                yield DotChoice(row, is_swapped=False, is_flipped=False)
        elif fits and is_quick:
            for is_swapped, (left, right) in ((False, row.types), (True, row.types[::-1])):
                if _holds(right, b) and (_holds(left, a) or left.bits == a.bits == 8):
                    yield DotChoice(row, is_swapped, not _holds(left, a))


def _holds(wide: DType, narrow: DType) -> bool:
    if wide.is_float or narrow.is_float:
        return wide is narrow
    return wide.limits[0] <= narrow.limits[0] and narrow.limits[1] <= wide.limits[1]
