"""Fragments: matrices whose elements are spread over the registers of a warp.

A lane is `4 * group + quad`. Every fragment is made of blocks of 8 rows and 16 bytes, of which
one register holds the row `group` and the four bytes from `4 * quad`.
"""

from __future__ import annotations

import numpy as np

from tilery_compiler.ir.types import Array
from tilery_compiler.targets.nvidia.simulator.clocks import WARP
from tilery_compiler.targets.nvidia.simulator.instructions.rounding import canonical
from tilery_compiler.targets.nvidia.simulator.syntax import TYPES


def numbers(bits: Array, type: str) -> Array:
    """The elements in `bits`, in a type in which their products are exact."""
    if type == "tf32":
        bits = bits.view(np.uint32) & 0xFFFF_E000
    return bits.view(TYPES[type].element).astype(np.float64)


def _matrix(registers: Array, halves: int) -> Array:
    """Joins blocks, given as [register, thread * element], into [warp, row, column].

    Registers go down `halves` blocks first, and then across.
    """
    across, warps = len(registers) // halves, registers.shape[1]
    blocks = registers.reshape(across, halves, warps, 8, -1)
    return blocks.transpose(2, 1, 3, 0, 4).reshape(warps, 8 * halves, -1)


def fragment(registers: list[Array], type: str, halves: int) -> Array:
    """An operand: A if it has two `halves`, and the transpose of B if one."""
    bits = np.array(registers).reshape(len(registers), -1, WARP)
    return _matrix(numbers(bits, type), halves)


def accumulators(registers: list[Array], type: str) -> Array:
    """C as [warp, row, column]. A lane holds two neighbours of each block of 8 by 8."""
    values = np.array(registers)
    if type != "f16":
        values = values.reshape(-1, 2, values.shape[1]).transpose(0, 2, 1).copy()
    values = values.view(TYPES[type].element)
    return _matrix(values.reshape(len(values), -1, 2 * WARP), 2)


def to_registers(total: Array, type: str, *, saturate: bool = False) -> Array:
    """Rounds a result, and undoes `accumulators`."""
    if type == "s32":
        total = np.clip(total, -(2**31), 2**31 - 1) if saturate else total
        total = total.astype(np.int64).astype(np.int32)
    else:
        total = canonical(total.astype(TYPES[type].element))
    warps = len(total)
    blocks = total.reshape(warps, 2, 8, -1, 4, 2)
    order = (3, 1, 0, 2, 4, 5) if type == "f16" else (3, 1, 5, 0, 2, 4)
    return blocks.transpose(order).copy().view(np.uint32).reshape(-1, warps * WARP)
