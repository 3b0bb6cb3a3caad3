"""The code of a `dot` by multiply-adds or by `mma`, in the layouts of `products.py`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tilery_compiler.llvm.convert import cast
from tilery_compiler.llvm.emitter import Reg, StackVariable
from tilery_compiler.targets.nvidia.codegen.shared import SharedTile
from tilery_compiler.targets.nvidia.codegen.thread import Thread, Tile, listed, pack
from tilery_compiler.targets.nvidia.layout import TileLayout, combinations, follow, log2
from tilery_compiler.targets.nvidia.products import MatrixProduct

#: The most multiply-adds that are written out. More go in a loop.
_UNROLLED = 256


class DotWriter:
    def __init__(self, thread: Thread, product: MatrixProduct, layout: TileLayout) -> None:
        self._thread, self._product, self._layout = thread, product, layout
        self._fragments = [product.fragment(side, layout) for side in (0, 1)]
        #: For each of the accumulator's places, that of its row in A and that of its column in B.
        self._sources = [
            {
                place: follow(layout.shape, fragment.shape, product.origins(side), place)
                for place in layout.places
            }
            for side, fragment in enumerate(self._fragments)
        ]

    def emit(self, operands: Sequence[Tile | SharedTile], total: Tile) -> Tile:
        product = self._product
        if product.unit == "fma" and product.depth * len(total) > _UNROLLED:
            return self._in_a_loop(
                [each for each in operands if isinstance(each, SharedTile)], total
            )
        return self._steps(operands, total, product.depth)

    def _steps(self, operands: Sequence[Tile | SharedTile], total: Tile, length: int) -> Tile:
        for depth in range(0, length, self._product.step):
            a, b = map(partial(self._part, depth), (0, 1), operands)
            total = (self._mma if self._product.unit == "mma" else self._multiply_add)(a, b, total)
        return total

    def _part(self, depth: int, side: int, operand: Tile | SharedTile) -> Tile:
        fragment, origin = self._fragments[side], depth * self._depth_stride(side)
        if isinstance(operand, SharedTile):
            return operand.read(fragment, origin)
        return {place: operand[origin ^ place] for place in fragment.places}

    def _depth_stride(self, side: int) -> int:
        """How far apart the places of neighbours along K are."""
        return self._layout.shape[-1] if side else 1

    def _in_a_loop(self, operands: Sequence[SharedTile], total: Tile) -> Tile:
        e, product = self._thread.e, self._product
        length = max(product.step, _UNROLLED // len(total))
        variables = {place: StackVariable(e, value) for place, value in total.items()}
        with e.loop(0, product.depth // length, hoist=True) as trip:
            # Unrolled, it would have the assembler keep every address in a register.
            self._thread.instruction(r".pragma \22nounroll\22", [])
            moved = [
                buffer.moved(product.depth_bits(side)[log2(length) :], trip.to("trunc", "i32"))
                for side, buffer in enumerate(operands)
            ]
            total = {place: variable.get() for place, variable in variables.items()}
            for place, value in self._steps(moved, total, length).items():
                variables[place].set(value)
        return {place: variable.get() for place, variable in variables.items()}

    def _multiply_add(self, a: Tile, b: Tile, total: Tile) -> Tile:
        op, (rows, columns), total = self._product.op, self._sources, dict(total)
        a, b = (
            {p: cast(x, op.args[0].dtype, op.result.dtype) for p, x in t.items()} for t in (a, b)
        )
        for depth in range(self._product.step):
            for place, value in total.items():
                x, y = a[rows[place] + depth], b[columns[place] + depth * self._depth_stride(1)]
                total[place] = self._thread.e.multiply_add(x, y, value)
        return total

    def _mma(self, a: Tile, b: Tile, total: Tile) -> Tile:
        product = self._product
        rows, columns = (product.outer_bits(side, product.op.result) for side in (0, 1))
        own, (narrow, wide) = (columns[0], rows[3]), product.types
        name = f"mma.sync.aligned.m16n8k{product.step}.row.col.{wide}.{narrow}.{narrow}.{wide}"
        operands = ", ".join(listed(*part) for part in ((0, 4), (4, 4), (8, 2), (10, 4)))
        text, result = f"{name} {operands}", Tile()
        for first in combinations(bit for bit in self._layout.register if bit not in own):
            inputs: list[Reg] = []
            for side, tile in enumerate((a, b)):
                within = combinations(product.instruction_bits(side))
                inputs += pack([tile[self._sources[side][first] ^ place] for place in within])
            places = [first ^ place for place in combinations(own)]
            old = [total[place] for place in places]
            result.update(
                zip(places, self._thread.instruction(text, inputs + old, old), strict=True)
            )
        return result
