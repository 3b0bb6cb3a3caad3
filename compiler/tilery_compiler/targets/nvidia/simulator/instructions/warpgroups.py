"""`wgmma`: four warps start a product of 64 rows, whose operands are theirs again after a wait.

Warp `w` holds rows `16w` onward, as it would for `mma`. An operand in shared memory is named by a
descriptor: its start, the width of its swizzled rows, and the steps between blocks of 8 rows.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from tilery_compiler.ir.types import Array
from tilery_compiler.targets.nvidia.simulator.batch import Batch
from tilery_compiler.targets.nvidia.simulator.clocks import WARP
from tilery_compiler.targets.nvidia.simulator.faults import BadPtx, ThreadFault
from tilery_compiler.targets.nvidia.simulator.forms import Action, Gated, form
from tilery_compiler.targets.nvidia.simulator.instructions.fragments import (
    accumulators,
    fragment,
    numbers,
    to_registers,
)
from tilery_compiler.targets.nvidia.simulator.instructions.in_flight import WgmmaGroups
from tilery_compiler.targets.nvidia.simulator.instructions.warps import aligned
from tilery_compiler.targets.nvidia.simulator.operands import Operands, write_each
from tilery_compiler.targets.nvidia.simulator.shared import swizzled
from tilery_compiler.targets.nvidia.simulator.syntax import TYPES, Operand, VectorOperand

GROUP = 4 * WARP
#: Every product is 32 bytes deep.
_DEPTH_BYTES = 32
_ROW_BYTES = {1: 128, 2: 64, 3: 32}


@lru_cache(maxsize=1024)
def _pieces(descriptor: int, rows: int, *, transposed: bool) -> Array:
    """The addresses of an operand's pieces of 16 bytes: [row, k], or if transposed [k, row]."""
    start, leading, stride = ((descriptor >> bit & 0x3FFF) << 4 for bit in (0, 16, 32))
    if descriptor >> 62 not in _ROW_BYTES or descriptor >> 49 & 7:
        message = "gives a descriptor without a swizzle, or with a base offset"
        raise ThreadFault("unconfirmed", message, help="no oracle confirms what a GPU makes of it")
    width = _ROW_BYTES[descriptor >> 62]
    lines, length = (_DEPTH_BYTES // 2, 2 * rows) if transposed else (rows, _DEPTH_BYTES)
    line, byte = np.arange(lines)[:, None], np.arange(0, length, 16)
    offsets = line // 8 * stride + line % 8 * width + byte // width * leading + byte % width
    return swizzled(start + offsets, width)


def _from_shared(
    operands: Operands, operand: Operand, type: str, rows: int, *, transposed: bool, is_split: bool
) -> Callable[[Batch], Array]:
    """Reads [warp, row, k]. Every warp reads all rows, or if it `is_split` its quarter of them."""
    read = operands.reader(operand, "b64")

    def pieces_by_warp(descriptor: int) -> list[Array]:
        pieces = _pieces(descriptor, rows, transposed=transposed)
        return np.split(pieces, 4, axis=int(transposed)) if is_split else [pieces] * 4

    def fetch(batch: Batch) -> Array:
        descriptors, shared = batch.pick(read(batch)).reshape(-1, GROUP), batch.shared
        if (differs := descriptors != descriptors[:, :1]).any():
            message = "gives another descriptor than the first thread of its four warps"
            raise ThreadFault("divergent-warp", message, batch.threads[differs.argmax()])
        pieces = np.array([pieces_by_warp(each) for each in descriptors[:, 0].tolist()])
        leaders, each = batch.threads[::WARP], pieces[0, 0].size
        readers = leaders.repeat(each)
        data, offsets = shared.begin_read(readers, pieces.ravel(), 16)

        def release(done: Array) -> None:
            ended = done.repeat(each)
            shared.end_read(readers[ended], offsets[ended], 16)

        batch.unit(WgmmaGroups).start(leaders, release)
        values = data.reshape(len(leaders), pieces.shape[2], -1)
        values = numbers(values if is_split else values[::4], type)
        return values.transpose(0, 2, 1) if transposed else values

    return fetch


def _from_registers(operands: Operands, operand: Operand, type: str) -> Callable[[Batch], Array]:
    reads = operands.readers(operand, 4, "b32")
    return lambda batch: fragment([batch.pick(read(batch)) for read in reads], type, 2)


def _shapes(depth: int) -> str:
    return "|".join(f"m64n{columns}k{depth}" for columns in range(8, 257, 8))


_MMA = "wgmma mma_async sync aligned"


@form(f"{_MMA} {_shapes(16)} f32|f16 f16|bf16 f16|bf16", since="sm_90a")
@form(f"{_MMA} {_shapes(8)} f32|f32 tf32|tf32 tf32|tf32", since="sm_90a")
@form(f"{_MMA} {_shapes(32)} f32|f16 e4m3|e5m2 e4m3|e5m2", since="sm_90a")
@form(f"{_MMA} {_shapes(32)} s32|s32 s8|u8 s8|u8 satfinite?", since="sm_90a")
def _multiply(operands: Operands, shape: str, d: str, a: str, b: str, satfinite: str = "") -> Gated:
    columns = int(shape[4:].partition("k")[0])

    given = operands.instruction.operands
    is_held = len(given) > 1 and isinstance(given[1], VectorOperand)
    options = 0 if d == "s32" else 2 if TYPES[a].size != 2 else 3 if is_held else 4
    results, left, right, keep, *rest = operands.take(4 + options)
    sign_a, sign_b, *flips = [operands.number(option) for option in rest] or [1, 1]
    if {sign_a, sign_b} - {1, -1} or set(flips) - {0, 1}:
        raise BadPtx("`wgmma` scales by 1 or -1, and its flags are 0 or 1")
    *_, flip_a, flip_b = map(bool, [0, 0, *flips])
    names = operands.parts(results, columns * TYPES[d].size // 8)
    sums, factors = operands.hold(names), operands.hold(operands.parts(left) * is_held)
    reads = [operands.reader(name, "b32") for name in names]
    writers = [operands.writer(name, "b32") for name in names]
    keeps = operands.reader(keep, "pred")
    read_b = _from_shared(operands, right, b, columns, transposed=flip_b, is_split=False)
    if is_held:
        read_a = _from_registers(operands, left, a)
    else:
        read_a = _from_shared(operands, left, a, 64, transposed=flip_a, is_split=True)

    def run(batch: Batch) -> None:
        batch.unit(WgmmaGroups).hold(sums, factors)
        total = read_a(batch).reshape(-1, 64, _DEPTH_BYTES // TYPES[a].size)
        total = (total * (sign_a * sign_b) @ read_b(batch).mT).reshape(-1, 16, columns)
        old = accumulators([batch.pick(read(batch)) for read in reads], d)
        np.add(total, old, out=total, where=batch.pick(keeps(batch))[::WARP, None, None])
        values = to_registers(total, d, saturate=bool(satfinite))
        write_each(batch, writers, map(batch.spread, values))

    return aligned(run, GROUP)


@form("wgmma fence sync aligned", since="sm_90a")
def _fence(operands: Operands) -> Action:
    return aligned(lambda batch: batch.unit(WgmmaGroups).fence())


@form("wgmma commit_group sync aligned", since="sm_90a")
def _commit(operands: Operands) -> Action:
    return aligned(lambda batch: batch.unit(WgmmaGroups).commit())


@form("wgmma wait_group sync aligned", since="sm_90a")
def _wait(operands: Operands) -> Gated:
    newest = operands.number(operands.take(1)[0])
    return aligned(lambda batch: batch.unit(WgmmaGroups).wait(newest))
