"""`mma`, `ldmatrix` and `stmatrix`: matrices whose elements are spread over a warp.

A lane is `4 * group + quad`. Every fragment is made of blocks of 8 rows and 16 bytes, of which
one register holds the row `group` and the four bytes from `4 * quad`.
"""

from __future__ import annotations

import numpy as np

from tilery_compiler.ir.types import Array
from tilery_compiler.simulator.clocks import WARP
from tilery_compiler.simulator.faults import BadPtx
from tilery_compiler.simulator.instructions.accesses import count
from tilery_compiler.simulator.instructions.forms import SHARED, Gated, Meaning, form
from tilery_compiler.simulator.instructions.rounding import canonical
from tilery_compiler.simulator.instructions.warps import aligned
from tilery_compiler.simulator.machine import Machine
from tilery_compiler.simulator.memory import ITEMS
from tilery_compiler.simulator.operands import Operands
from tilery_compiler.simulator.syntax import TYPES


def numbers(bits: Array, type: str) -> Array:
    """The elements in `bits`, in a type in which their products are exact."""
    if type == "tf32":
        bits = bits.view(np.uint32) & 0xFFFF_E000
    return bits.view(TYPES[type].element).astype(np.float64)


def matrix(registers: Array, halves: int) -> Array:
    """Joins blocks, given as [register, thread * element], into [warp, row, column].

    Registers go down `halves` blocks first, and then across.
    """
    across, warps = len(registers) // halves, registers.shape[1]
    blocks = registers.reshape(across, halves, warps, 8, -1)
    return blocks.transpose(2, 1, 3, 0, 4).reshape(warps, 8 * halves, -1)


def fragment(registers: list[Array], type: str, halves: int) -> Array:
    """An operand: A if it has two `halves`, and the transpose of B if one."""
    bits = np.array(registers).reshape(len(registers), -1, WARP)
    return matrix(numbers(bits, type), halves)


def accumulators(registers: list[Array], type: str) -> Array:
    """C as [warp, row, column]. A lane holds two neighbours of each block of 8 by 8."""
    values = np.array(registers)
    if type != "f16":
        values = values.reshape(-1, 2, values.shape[1]).transpose(0, 2, 1).copy()
    values = values.view(TYPES[type].element)
    return matrix(values.reshape(len(values), -1, 2 * WARP), 2)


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


_MMA = "mma sync aligned row col"


@form(f"{_MMA} m16n8k8|m16n8k16 f32|f16 f16|bf16 f16|bf16 f32|f16")
@form(f"{_MMA} m16n8k4|m16n8k8 f32|f32 tf32|tf32 tf32|tf32 f32|f32")
@form(f"{_MMA} m16n8k16|m16n8k32 s32|s32 s8|u8 s8|u8 s32|s32 satfinite?")
@form(f"{_MMA} m16n8k16|m16n8k32 f32|f16 e4m3|e5m2 e4m3|e5m2 f32|f16", since="sm_89")
def _multiply(shape: str, d: str, a: str, b: str, c: str, satfinite: str = "") -> Meaning:
    """Sums exactly and rounds once. The chip's order and width of summing are not documented."""
    if c != d or TYPES[a].size != TYPES[b].size:
        raise BadPtx("`mma` is not simulated with these types")
    depth = int(shape.partition("k")[2]) * TYPES[a].size // 16
    sums = TYPES[d].size

    def bind(operands: Operands) -> Gated:
        results, *sources = operands.take(4)
        writers = [operands.writer(name, "b32") for name in operands.parts(results, sums)]
        reads = [
            [operands.reader(name, "b32") for name in operands.parts(source, size)]
            for source, size in zip(sources, (2 * depth, depth, sums), strict=True)
        ]

        def run(machine: Machine) -> None:
            left, right, addend = ([read(machine) for read in group] for group in reads)
            total = fragment(left, a, 2) @ fragment(right, b, 1).transpose(0, 2, 1)
            total += accumulators(addend, c)
            values = to_registers(total, d, saturate=bool(satfinite))
            for write, value in zip(writers, values, strict=True):
                write(machine, value)

        return aligned(run)

    return bind


@form(f"ldmatrix sync aligned m8n8 x1|x2|x4 trans? {SHARED}? b16")
def _load_matrices(number: str, transposed: str, space_name: str) -> Meaning:
    """Lanes `8r` to `8r + 7` give the addresses of the rows of the matrix for register `r`."""
    blocks = int(number[1:])

    def bind(operands: Operands) -> Gated:
        results, source = operands.take(2)
        writers = [operands.writer(name, "b32") for name in operands.parts(results, blocks)]
        address = operands.address(source)

        def run(machine: Machine) -> None:
            threads = _row_givers(machine.threads, blocks)
            space, addresses = machine.resolve(space_name, _row_givers(address(machine), blocks))
            rows = space.load(threads, addresses, 16).view(np.uint16).reshape(-1, blocks, 8, 8)
            count(machine, space, "load", threads, addresses, 16)
            order = (1, 0, 3, 2) if transposed else (1, 0, 2, 3)
            values = rows.transpose(order).copy().view(np.uint32).reshape(blocks, -1)
            for write, value in zip(writers, values, strict=True):
                write(machine, machine.spread(value))

        return aligned(run)

    return bind


@form(f"stmatrix sync aligned m8n8 x1|x2|x4 trans? {SHARED}? b16", since="sm_90")
def _store_matrices(number: str, transposed: str, space_name: str) -> Meaning:
    blocks = int(number[1:])

    def bind(operands: Operands) -> Gated:
        target, values = operands.take(2)
        reads = [operands.reader(name, "b32") for name in operands.parts(values, blocks)]
        address = operands.address(target)

        def run(machine: Machine) -> None:
            threads = _row_givers(machine.threads, blocks)
            space, addresses = machine.resolve(space_name, _row_givers(address(machine), blocks))
            held = np.array([machine.pick(read(machine)) for read in reads]).view(np.uint16)
            order = (1, 0, 3, 2) if transposed else (1, 0, 2, 3)
            rows = held.reshape(blocks, -1, 8, 8).transpose(order).ravel()
            space.store(threads, addresses, rows.view(ITEMS[16]))
            count(machine, space, "store", threads, addresses, 16)

        return aligned(run)

    return bind


def _row_givers(values: Array, blocks: int) -> Array:
    return values.reshape(-1, WARP)[:, : 8 * blocks].ravel()
