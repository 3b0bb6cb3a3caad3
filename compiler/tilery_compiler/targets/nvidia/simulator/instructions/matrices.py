"""`mma`, `ldmatrix` and `stmatrix`, which work on the fragments of `fragments.py`."""

from __future__ import annotations

import numpy as np

from tilery_compiler.ir.types import Array
from tilery_compiler.targets.nvidia.simulator.batch import Batch
from tilery_compiler.targets.nvidia.simulator.clocks import WARP
from tilery_compiler.targets.nvidia.simulator.faults import BadPtx
from tilery_compiler.targets.nvidia.simulator.forms import SHARED, Gated, form
from tilery_compiler.targets.nvidia.simulator.instructions.accesses import count
from tilery_compiler.targets.nvidia.simulator.instructions.fragments import (
    accumulators,
    fragment,
    to_registers,
)
from tilery_compiler.targets.nvidia.simulator.instructions.warps import aligned
from tilery_compiler.targets.nvidia.simulator.memory import ITEMS, StateSpace
from tilery_compiler.targets.nvidia.simulator.operands import Operands, write_each
from tilery_compiler.targets.nvidia.simulator.syntax import TYPES

_MMA = "mma sync aligned row col"


@form(f"{_MMA} m16n8k8|m16n8k16 f32|f16 f16|bf16 f16|bf16 f32|f16")
@form(f"{_MMA} m16n8k4|m16n8k8 f32|f32 tf32|tf32 tf32|tf32 f32|f32")
@form(f"{_MMA} m16n8k16|m16n8k32 s32|s32 s8|u8 s8|u8 s32|s32 satfinite?")
@form(f"{_MMA} m16n8k16|m16n8k32 f32|f16 e4m3|e5m2 e4m3|e5m2 f32|f16", since="sm_89")
def _multiply(
    operands: Operands, shape: str, d: str, a: str, b: str, c: str, satfinite: str = ""
) -> Gated:
    """Sums exactly and rounds once. The chip's order and width of summing are not documented."""
    if c != d or TYPES[a].size != TYPES[b].size:
        raise BadPtx("`mma` is not simulated with these types")
    depth = int(shape.partition("k")[2]) * TYPES[a].size // 16
    sums = TYPES[d].size

    results, *sources = operands.take(4)
    writers, counts = operands.writers(results, sums, "b32"), (2 * depth, depth, sums)
    reads = [operands.readers(*each, "b32") for each in zip(sources, counts, strict=True)]

    def run(batch: Batch) -> None:
        left, right, addend = ([read(batch) for read in group] for group in reads)
        total = fragment(left, a, 2) @ fragment(right, b, 1).transpose(0, 2, 1)
        total += accumulators(addend, c)
        write_each(batch, writers, to_registers(total, d, saturate=bool(satfinite)))

    return aligned(run)


@form(f"ldmatrix sync aligned m8n8 x1|x2|x4 trans? {SHARED}? b16")
def _load_matrices(operands: Operands, number: str, transposed: str, space_name: str) -> Gated:
    blocks = int(number[1:])

    results, source = operands.take(2)
    writers, address = operands.writers(results, blocks, "b32"), operands.address(source)

    def run(batch: Batch) -> None:
        space, threads, rows = _rows(batch, "load", space_name, address(batch), blocks)
        found = space.load(threads, rows, 16).view(np.uint16).reshape(-1, blocks, 8, 8)
        values = _regrouped(found, transposed).view(np.uint32).reshape(blocks, -1)
        write_each(batch, writers, map(batch.spread, values))

    return aligned(run)


@form(f"stmatrix sync aligned m8n8 x1|x2|x4 trans? {SHARED}? b16", since="sm_90")
def _store_matrices(operands: Operands, number: str, transposed: str, space_name: str) -> Gated:
    blocks = int(number[1:])

    target, values = operands.take(2)
    reads, address = operands.readers(values, blocks, "b32"), operands.address(target)

    def run(batch: Batch) -> None:
        space, threads, rows = _rows(batch, "store", space_name, address(batch), blocks)
        held = np.array([batch.pick(read(batch)) for read in reads]).view(np.uint16)
        data = _regrouped(held.reshape(blocks, -1, 8, 8), transposed)
        space.store(threads, rows, data.view(ITEMS[16]))

    return aligned(run)


def _rows(
    batch: Batch, verb: str, space_name: str, addresses: Array, blocks: int
) -> tuple[StateSpace, Array, Array]:
    """Enters an access in the profile, and gives its space, its threads and their addresses.

    Lanes `8r` to `8r + 7` give the addresses of the rows of the matrix for register `r`.
    """
    both = batch.threads, addresses
    threads, given = (each.reshape(-1, WARP)[:, : 8 * blocks].ravel() for each in both)
    space, rows = batch.resolve(space_name, given)
    count(batch, space, verb, threads, rows, 16)
    return space, threads, rows


def _regrouped(matrices: Array, transposed: str) -> Array:
    """From [warp, register, row, column] in memory to [register, warp, ...], or back. Flat."""
    return matrices.transpose((1, 0, 3, 2) if transposed else (1, 0, 2, 3)).ravel()
