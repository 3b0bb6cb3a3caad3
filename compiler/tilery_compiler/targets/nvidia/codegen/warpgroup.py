"""The code of a `dot` by `wgmma`: four warps at a time, reading shared memory by themselves."""

from __future__ import annotations

from collections.abc import Sequence

from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Function, Operation
from tilery_compiler.llvm.emitter import Reg
from tilery_compiler.targets.nvidia import swizzle
from tilery_compiler.targets.nvidia.codegen.shared import SharedTile
from tilery_compiler.targets.nvidia.codegen.thread import Thread, Tile, computed, listed, pack
from tilery_compiler.targets.nvidia.layout import (
    TileLayout,
    axis_bits,
    combinations,
    follow,
    leading,
)
from tilery_compiler.targets.nvidia.products import MatrixProduct

#: The bits of a warp's number that count within its warpgroup.
_GROUP_BITS = 2
#: An instruction takes up to 256 columns.
_COLUMN_BITS = 8
#: A descriptor's fields have 14 bits, and count units of 16 bytes.
_FIELD, _UNIT_BITS = 0x3FFF, 4
_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}
_MOST_HOISTED = 3


def crowded_dots(function: Function) -> set[Operation]:
    """Those of loops with so many that their descriptors must not be hoisted.

    They would overflow a warp's 63 uniform registers, and then take those of its threads.
    """
    loops = (op.regions[0] for op in function.body.walk() if op.kind in ops.LOOPS)
    found = ([op for op in body.ops if op.attrs.get("unit") == "wgmma"] for body in loops)
    return {op for dots in found if len(dots) > _MOST_HOISTED for op in dots}


class WgmmaWriter:
    def __init__(
        self, thread: Thread, product: MatrixProduct, layout: TileLayout, *, is_crowded: bool
    ) -> None:
        self._thread, self._product, self._layout = thread, product, layout
        self._is_crowded = is_crowded
        rows, columns = axis_bits(layout.shape, -2), axis_bits(layout.shape, -1)
        more = columns[3 : 3 + leading(columns[3:_COLUMN_BITS], layout.register)]
        #: The accumulator's register bits that one instruction covers, in its order.
        self._own, self._columns = (columns[0], rows[3], *more), 8 << len(more)

    def emit(self, operands: Sequence[Tile | SharedTile], total: Tile, *, is_zero: bool) -> Tile:
        thread, product = self._thread, self._product
        blocks = combinations(bit for bit in self._layout.register if bit not in self._own)
        steps = [
            (first, depth, [self._operand(*each, first, depth) for each in enumerate(operands)])
            for depth in range(0, product.depth, product.step)
            for first in blocks
        ]
        # Whatever writes the instructions' registers must do so before the fence.
        words = [word for *_, (a, _) in steps if isinstance(operands[0], dict) for word in a]
        held = [*words, *(() if is_zero else total.values())]
        held = thread.instruction("wgmma.fence.sync.aligned", [], held, updates=True)
        pinned, total = iter(held), dict(total)
        total.update(() if is_zero else zip(total, held[len(words) :], strict=True))
        for first, depth, (a, b) in steps:
            places, adds = [first ^ each for each in combinations(self._own)], depth or not is_zero
            inputs = [*([next(pinned) for _ in a] if words else a), *b]
            text = self._text(operands, len(places), len(a), adds=bool(adds))
            old = [total[place] for place in places]
            new = thread.instruction(text, inputs, old, updates=bool(adds))
            total.update(zip(places, new, strict=True))
        thread.instruction("wgmma.commit_group.sync.aligned", [])
        return total if product.op.attrs.get("in_flight") else finish(thread, 0, total)

    def _text(
        self, operands: Sequence[Tile | SharedTile], count: int, words: int, *, adds: bool
    ) -> str:
        product, (narrow, wide) = self._product, self._product.types
        flags = [adds, *([1, 1] if wide == "f32" else [])]
        if product.size == 2:
            buffers = ((s, each) for s, each in enumerate(operands) if isinstance(each, SharedTile))
            flags += [self._axis(buffer) != -1 - side for side, buffer in buffers]
        shape = f"m64n{self._columns}k{product.step}"
        listing = [listed(0, count), listed(count, words), f"${count + words}"]
        listing += (str(int(flag)) for flag in flags)
        return f"wgmma.mma_async.sync.aligned.{shape}.{wide}.{narrow}.{narrow} {', '.join(listing)}"

    @staticmethod
    def _axis(buffer: SharedTile) -> int:
        """The one along which its bands are cut."""
        return -1 if buffer.layout.offset[0] == 1 else -2

    def _operand(self, side: int, operand: Tile | SharedTile, first: int, depth: int) -> list[Reg]:
        """A descriptor, or the words of a fragment, for the accumulator's block at `first`."""
        product, shape = self._product, self._product.op.args[side].shape
        origin = follow(self._layout.shape, shape, product.origins(side), first)
        origin ^= depth * product.depth_bits(side)[0]
        if isinstance(operand, SharedTile):
            return [self._descriptor(side, operand, origin)]
        within = combinations(product.instruction_bits(side))
        return pack([operand[origin ^ place] for place in within])

    def _descriptor(self, side: int, buffer: SharedTile, origin: int) -> Reg:
        thread, layout, size = self._thread, buffer.layout, self._product.size
        axis = self._axis(buffer)
        band = swizzle.band_bytes(layout.shape, axis, size)
        warps = self._layout.following(layout.shape, self._product.origins(side)).warp
        groups = [layout.offset_of(basis) * size for basis in warps[_GROUP_BITS:]]
        start = buffer.start + thread.apply(groups, thread.warp.lshr(_GROUP_BITS))
        # The leading offset is that between bands, and the stride that between eight rows.
        between_bands = buffer.size // (layout.shape[axis] * size) * band
        # In a cluster, an address has the block's rank in its upper bits.
        first = start.lshr(_UNIT_BITS) & _FIELD
        rest = layout.offset_of(origin) * size >> _UNIT_BITS
        rest |= (between_bands >> _UNIT_BITS & _FIELD) << 16
        if self._is_crowded:
            (low,) = thread.instruction(f"add.u32 $0, $1, {rest}", [first], [first])
        else:
            low = first + rest
        high = thread.e.const(8 * band >> _UNIT_BITS | _SWIZZLE_CODES[band] << 30, "i32")
        return computed("mov.b64 $0, {$1, $2}", "i64", low, high)


def finish(thread: Thread, pending: int, total: Tile) -> Tile:
    """LLVM does not know that `wgmma` is asynchronous, so the accumulator goes through its wait."""
    text = f"wgmma.wait_group.sync.aligned {pending}"
    done = thread.instruction(text, [], list(total.values()), updates=True)
    return dict(zip(total, done, strict=True))
