"""Copies the operands of a narrow product into the words that a dot instruction takes.

A word holds neighbours along the inner dimension, so `a[M, K] @ b[K, N]` becomes a product of
`[M, K / group]` and `[K / group, N]` words. Past K, those of `b` hold zeros and those of `a`
anything.

The instruction for bf16 takes subnormal numbers for zeros. So packing notes each operand's least
exponent, and a tile that could meet one is multiplied by ordinary instructions.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tilery_compiler.diagnostics import CallError
from tilery_compiler.ir.core import Operation
from tilery_compiler.ir.types import Type
from tilery_compiler.llvm.emitter import Reg, StackVariable
from tilery_compiler.llvm.types import register_type
from tilery_compiler.targets.cpu.codegen.context import CpuContext
from tilery_compiler.targets.cpu.codegen.transpose import turn
from tilery_compiler.targets.cpu.dot_instructions import choose
from tilery_compiler.targets.cpu.layout import ScratchBuffer, round_up, vector_width
from tilery_compiler.targets.cpu.machine import AMX

#: The top bit of each byte.
_FLIPPED_ZEROS = 0x8080808080808080
#: If the biased exponents of two bf16 reach this sum, their product is a multiple of the least
#: normal f32, and so is any sum of such products.
_SAFE_EXPONENTS = 2 * (127 + 7) - 126


class PackedOperands:
    def __init__(self, ctx: CpuContext, op: Operation) -> None:
        self._ctx, self._e, self._op = ctx, ctx.e, op
        a, b = op.args[:2]
        if (choice := choose(ctx.machine, a.type, b.dtype)) is None:
            message = f"this machine has no instruction for a product of {a.dtype} and {b.dtype}"
            raise CallError("wrong-machine", message, help="compile it again from an earlier stage")
        self._choice, self.is_flipped, instruction = choice, choice.is_flipped, choice.instruction
        self.group, self.rows, self._lanes = instruction.group, instruction.rows, instruction.lanes
        self.intrinsic, self.takes_amx = instruction.intrinsic, instruction.feature == AMX
        self._element, self._word = map(register_type, (instruction.types[0], instruction.word))
        self.flipped_zeros = ctx.e.const(_FLIPPED_ZEROS, self._word)
        self._sources = ctx.storage.buffers[a], ctx.storage.buffers[b]
        self._depth, self.is_float = a.shape[-1], a.dtype.is_float
        #: Along the inner dimension.
        self.words = -(-self._depth // self.group)
        *_, rows, columns = op.result.shape
        words, columns = (round_up(size, self._lanes) for size in (self.words, columns))
        #: They hold one matrix of a batch at a time.
        self.a = ctx.storage.scratch.fresh(Type(instruction.word, (rows, words)))
        self.b = ctx.storage.scratch.fresh(Type(instruction.word, (words, columns)))

    def pack(self, outer: Sequence[Reg], rows: Reg, columns: Reg, words: Reg) -> Reg:
        """Only so many of each are needed. Gives whether a subnormal number may arise."""
        e, exponents = self._e, []
        pack_right = self._pack_transposed if self._op.attrs.get("transposed") else self._pack_right
        for pack, count in ((self._pack_left, rows), (pack_right, columns)):
            least = StackVariable(e, e.const(-1, "i16", 2 * self._lanes)) if self.is_float else None
            with e.section():
                for packed in pack(outer, count, words):
                    if least:
                        least.set(e.binary("llvm.umin", least.get(), self._magnitudes(packed)))
            if least:
                exponents.append(
                    e.effect(f"call i16 @llvm.vector.reduce.umin({least.get()})", "i16").lshr(8)
                )
        if not exponents:
            return e.const(0, "i1")
        return e.min(*exponents).eq(0) | (exponents[0] + exponents[1] < _SAFE_EXPONENTS)

    def _magnitudes(self, words: Reg) -> Reg:
        """A register of halves in their order of size, with the exponent on top and zeros last."""
        halves = words.reinterpreted("i16", 2 * words.lanes)
        halves = self._e.shuffle(halves, [n % halves.lanes for n in range(2 * self._lanes)])
        return (halves << 1) - 1

    def widened(self, words: Reg) -> tuple[Reg, Reg]:
        """The two floats in each word of bf16, in the order in which the instruction takes them."""
        return (words & -(1 << 16)).to("bitcast", "float"), (words << 16).to("bitcast", "float")

    def multiply_add(self, a: Sequence[Reg], b: Reg, sums: Sequence[Reg]) -> list[Reg]:
        """For a word from each of some rows of `a`, a vector of `b`, and the `arranged` sums."""
        e = self._e
        left = e.splat(a[0], self._lanes) if self.rows == 1 else e.gather(a)
        parts = [b] if self.rows == 1 else e.split(b, self.rows)
        return [self._apply(left, part, total) for part, total in zip(parts, sums, strict=True)]

    def arranged(self, sums: Sequence[Reg]) -> Sequence[Reg]:
        """Turns a vector from each row into the instruction's accumulators, or back again."""
        if self.rows == 1:
            return sums
        # Each holds a square of two rows by two columns.
        return [self._e.shuffle(sums[0], picks, sums[1]) for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]

    def _apply(self, a: Reg, b: Reg, total: Reg) -> Reg:
        instruction, lanes = self._choice.instruction, self._lanes
        pair = (b, a) if self._choice.is_swapped else (a, b)
        element = "bfloat" if self.is_float else self._element
        args = [x.reinterpreted(element, x.lanes * self.group) for x in pair]
        args = [total, *args] if instruction.accumulates else args
        call = f"call {total.type} @{instruction.intrinsic}({', '.join(map(str, args))})"
        result = self._e.effect(call, total.element, lanes)
        return result if instruction.accumulates else total + result

    # Each of these gives the vectors that it writes, while it is inside its loops.

    def _pack_left(self, outer: Sequence[Reg], rows: Reg, words: Reg) -> Iterator[Reg]:
        e, source = self._e, self._sources[0]
        step = self._words_at_once(source)
        with e.loop(0, rows, hoist=True) as row, e.loop(0, words, step, hoist=True) as word:
            elements = self._read(source, (*outer, row, word * self.group), step * self.group)
            packed = elements.reinterpreted(self._word, step)
            packed = packed ^ self.flipped_zeros if self.is_flipped else packed
            self._ctx.write(self.a, (row, word), packed)
            yield packed

    def _pack_right(self, outer: Sequence[Reg], columns: Reg, words: Reg) -> Iterator[Reg]:
        """Interleaves each group of rows."""
        e, source, group = self._e, self._sources[1], self.group
        step = vector_width(source.type.shape, self._lanes)
        picks = [place % group * step + place // group for place in range(step * group)]

        def line(k: Reg, column: Reg) -> Reg:
            if self._depth % group == 0:
                return self._read(source, (*outer, k, column), step)
            elements = self._read(source, (*outer, e.min(k, self._depth - 1), column), step)
            return e.select(k < self._depth, elements, 0)

        with e.loop(0, words, hoist=True) as word, e.loop(0, columns, step, hoist=True) as column:
            lines = e.join([line(word * group + k, column) for k in range(group)])
            packed = e.shuffle(lines, picks).reinterpreted(self._word, step)
            self._ctx.write(self.b, (word, column), packed)
            yield packed

    def _pack_transposed(self, outer: Sequence[Reg], columns: Reg, words: Reg) -> Iterator[Reg]:
        """Its rows are already words, which are turned in square blocks."""
        e, source, group = self._e, self._sources[1], self.group
        side = self._words_at_once(source)

        def line(column: Reg, word: Reg) -> Reg:
            k = word * group
            elements = self._read(source, (*outer, e.min(column, columns - 1), k), side * group)
            if self._depth % group:
                places = k.to("trunc", "i32") + e.vector(range(side * group), "i32")
                elements = e.select(places < self._depth, elements, 0)
            return elements.reinterpreted(self._word, side)

        with e.loop(0, columns, side, hoist=True) as first, e.loop(0, words, side, hoist=True) as w:
            for down, packed in enumerate(turn([line(first + n, w) for n in range(side)])):
                self._ctx.write(self.b, (w + down, first), packed)
                yield packed

    def _words_at_once(self, source: ScratchBuffer) -> int:
        """Of a row along the inner dimension. Nothing past the end of a borrowed one is read."""
        if source.table is None:
            return vector_width((self.words,), self._lanes) or 1
        return min(self._lanes, self.words & -self.words)

    def _read(self, source: ScratchBuffer, index: Sequence[Reg], count: int) -> Reg:
        elements = self._ctx.read(source, index, count)
        return elements.resized(self._element, signed=source.type.element.kind == "signed")
