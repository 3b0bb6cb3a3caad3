"""The code of `cuda.strided`, and of other offsets that LLVM should not look into."""

from __future__ import annotations

from collections.abc import Sequence

from tilery_compiler.ir.core import Operation
from tilery_compiler.ir.types import I32, I64
from tilery_compiler.llvm.emitter import Reg
from tilery_compiler.targets.nvidia.codegen.thread import Thread, Tile, computed
from tilery_compiler.targets.nvidia.layout import TileLayout, coordinates
from tilery_compiler.targets.nvidia.ops import MOST_VISIBLE_POINTERS


def strided(
    thread: Thread, layout: TileLayout, size: int, base: Reg, strides: Sequence[Reg]
) -> Tile:
    """The code of `cuda.strided`, for elements of `size` bytes."""
    e, own = thread.e, thread.e.const(0, "i64")
    for axis, stride in enumerate(strides):
        along = thread.apply([coordinates(layout.shape, basis)[axis] for basis in layout.threads])
        own += along.to("zext", "i64") * stride.to("sext", "i64")
    first, tile = e.address(base, own, size), {}
    # Constant strides come last, since an access adds a constant for nothing.
    order = sorted(range(len(strides)), key=lambda axis: strides[axis].number is not None)
    is_hidden = len(layout.places) > MOST_VISIBLE_POINTERS
    for place in layout.places:
        index, tile[place] = coordinates(layout.shape, place), first
        for axis in (axis for axis in order if index[axis]):
            tile[place] = _advanced(tile[place], strides[axis], index[axis] * size, is_hidden)
    return tile


def _advanced(pointer: Reg, stride: Reg, factor: int, is_hidden: bool) -> Reg:
    if stride.number is None:
        name = "mad.wide.s32" if stride.bits == 32 else "mad.lo.s64"
        return computed(f"{name} $0, $1, {factor}, $2", "ptr", stride, pointer)
    distance = I64.wrap(int(stride.number) * factor)
    if is_hidden:  # the assembler still makes it the access's own constant
        return computed(f"add.s64 $0, $1, {distance}", "ptr", pointer)
    return pointer.emitter.address(pointer, distance)


def hidden_offset(op: Operation, pointer: Reg, count: Reg) -> Reg:
    """One lane of `offset`."""
    if op["count"].element is not I32:
        count = count.resized("i64", signed=op["count"].element.kind == "signed")
    return _advanced(pointer, count, op.result.pointee.size, is_hidden=True)
