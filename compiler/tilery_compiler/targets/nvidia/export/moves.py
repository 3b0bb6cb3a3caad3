"""An exported function's fills and copies, as launches. A thread moves one element at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

from tilery_compiler.ir.types import DTYPES, DType
from tilery_compiler.llvm.emitter import Emitter, Reg
from tilery_compiler.llvm.types import memory_type
from tilery_compiler.targets.nvidia.assemble import to_ptx
from tilery_compiler.targets.nvidia.chip import Chip
from tilery_compiler.targets.nvidia.codegen.thread import Address, Thread
from tilery_compiler.targets.nvidia.ptx.manifest import Manifest
from tilery_compiler.terms import all_of
from tilery_compiler.terms.launcher import FillArray, PackArray, RunKernel

#: A block's threads, and the elements that they move.
_THREADS, _BLOCK = 256, 1024


def as_launch(move: FillArray | PackArray, chip: Chip) -> RunKernel:
    count, is_fill = math.prod(move.shape), isinstance(move, FillArray)
    if isinstance(move, FillArray):
        ends, runs = (move.address, move.value), count > 0
    else:
        ends, runs = (move.source, move.target), all_of([move.condition, count > 0])
    grid = (count + (_BLOCK - 1)) // _BLOCK, 1, 1
    ptx = _kernel(move.dtype, len(move.shape), is_fill, chip)
    return RunKernel(grid, [*ends, count, *move.shape, *move.strides], {ptx: runs})


@cache
def _kernel(dtype: DType, rank: int, is_fill: bool, chip: Chip) -> str:
    """It takes the strided array, then the value or the contiguous target, and then the sizes."""
    types = [f"*{dtype}", str(dtype) if is_fill else f"*{dtype}", *["i64"] * (1 + 2 * rank)]
    manifest, e = Manifest("fill" if is_fill else "pack", types, _THREADS), Emitter(chip.features)
    thread = Thread(e, knows_warp=False)
    parameters = [
        e.named(f"%p{place}", memory_type(DTYPES[name]) if name in DTYPES else "ptr")
        for place, name in enumerate(types)
    ]
    strided, other, count, *axes = parameters
    own, block = (thread.special(name).to("zext", "i64") for name in ("tid.x", "ctaid.x"))
    with e.loop(block * _BLOCK + own, e.min((block + 1) * _BLOCK, count), _THREADS) as index:
        place = Address(e.address(strided, _offset(index, axes[:rank], axes[rank:]), dtype.size))
        if is_fill:
            thread.store("st.global", place, [other], None)
        else:
            value = thread.load("ld.global", place, [e.const(0, memory_type(dtype))], None)
            thread.store("st.global", Address(e.address(other, index, dtype.size)), value, None)
    header = f"define ptx_kernel void @{manifest.entry}({', '.join(map(str, parameters))}) nounwind"
    return to_ptx(f"; {manifest.to_comment()}{e.finish(header, 'ret void')}", chip)


def _offset(index: Reg, shape: Sequence[Reg], strides: Sequence[Reg]) -> Reg:
    """Of the element that has this place in row-major order."""
    e = index.emitter
    offset = e.const(0, "i64")
    for size, stride in zip(shape[:0:-1], strides[:0:-1], strict=True):
        outer = e.binary("udiv", index, size)
        offset, index = offset + (index - outer * size) * stride, outer
    return offset + index * strides[0] if strides else offset
