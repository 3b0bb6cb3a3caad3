"""The instructions that multiply narrow integers and sum neighbouring products, all exactly.

Each takes two vectors of 32-bit *words*. A word holds a `group` of narrow elements, and a lane of
the result is the dot product of two words.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilery_compiler.ir.types import I8, I16, U8, DType
from tilery_compiler.targets.cpu.machine import Machine

#: The types of operands that some instruction takes, narrowest first.
NARROW_TYPES = (I8, U8, I16)
#: No word holds more elements.
LARGEST_GROUP = 4


@dataclass(frozen=True)
class DotInstruction:
    #: What a machine must have among its `instructions`, and its `lanes`.
    feature: str
    lanes: int
    types: tuple[DType, DType]
    intrinsic: str
    #: Whether its first operand is the sum so far.
    accumulates: bool = True

    @property
    def group(self) -> int:
        return 4 // self.types[0].size


#: Quickest first. `vpmaddubsw` is not here, since it saturates.
TABLE = (
    DotInstruction("avx512vnni", 16, (U8, I8), "llvm.x86.avx512.vpdpbusd.512"),
    DotInstruction("avx512vnni", 16, (I16, I16), "llvm.x86.avx512.vpdpwssd.512"),
    DotInstruction("avx512bw", 16, (I16, I16), "llvm.x86.avx512.pmaddw.d.512", accumulates=False),
    DotInstruction("avx2", 8, (I16, I16), "llvm.x86.avx2.pmadd.wd", accumulates=False),
    DotInstruction("x86-64", 4, (I16, I16), "llvm.x86.sse2.pmadd.wd", accumulates=False),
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


def choose(machine: Machine, a: DType, b: DType) -> DotChoice | None:
    """The quickest way to multiply tiles of these types, if the machine has one."""
    choices = _choices(machine, a, b)
    return min(choices, key=lambda c: (-c.instruction.group, c.is_flipped), default=None)


def _choices(machine: Machine, a: DType, b: DType) -> Iterator[DotChoice]:
    for row in TABLE:
        if row.feature in machine.instructions and row.lanes == machine.lanes:
            for is_swapped, (left, right) in ((False, row.types), (True, row.types[::-1])):
                if _holds(right, b) and (_holds(left, a) or left.bits == a.bits == 8):
                    yield DotChoice(row, is_swapped, not _holds(left, a))


def _holds(wide: DType, narrow: DType) -> bool:
    return wide.limits[0] <= narrow.limits[0] and narrow.limits[1] <= wide.limits[1]
