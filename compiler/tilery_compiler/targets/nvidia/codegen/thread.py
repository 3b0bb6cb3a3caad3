"""What one thread knows and can do: its number, PTX instructions, and talking to its warp."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from tilery_compiler.ir.types import Element
from tilery_compiler.llvm.elementwise import bitcast
from tilery_compiler.llvm.emitter import Emitter, Reg
from tilery_compiler.llvm.types import from_memory, memory_type, to_memory
from tilery_compiler.targets.nvidia.layout import LANE_BITS, WARP_SIZE, TileLayout, log2

#: A thread's share of a value, by the places that thread 0 has in the same registers. A scalar is
#: at place 0.
Tile: TypeAlias = dict[int, Reg]

_CONSTRAINTS = {
    "i1": "b",
    "i16": "h",
    "i32": "r",
    "i64": "l",
    "ptr": "l",
    "float": "f",
    "double": "d",
}
_WHOLE_WARP = -1


class Address(NamedTuple):
    """The instruction adds `offset` for nothing. LLVM would spend a register on the sum."""

    base: Reg
    offset: int = 0

    def operand(self, number: int) -> str:
        return f"[${number}+{self.offset}]" if self.offset else f"[${number}]"


class Thread:
    def __init__(self, e: Emitter, *, knows_warp: bool, has_stmatrix: bool = False) -> None:
        self.e, self.has_stmatrix = e, has_stmatrix
        self.number = self.special("tid.x")
        self.warp = self.number.lshr(LANE_BITS)
        if knows_warp:
            # A shuffle shows the assembler that a whole warp has the same, for uniform registers.
            self.warp = self.shuffle("idx", self.warp, 0)
        #: The warps that run the code at hand, unless all of the block's do.
        self.role: range | None = None

    def renumber(self) -> None:
        """Reads the number anew, so that nothing that follows from it is hoisted out of a loop."""
        (self.number,) = self.instruction("mov.u32 $0, %tid.x", [], [self.number])

    def special(self, name: str) -> Reg:
        return self.e.pure(f"call i32 @llvm.nvvm.read.ptx.sreg.{name}()", "i32", 0)

    def apply(self, bases: Sequence[int], number: Reg | None = None) -> Reg:
        """The XOR of the `bases` whose bits are set in a number, by default this thread's."""
        number = self.number if number is None else number
        by_shift: defaultdict[int, int] = defaultdict(int)
        for bit, basis in enumerate(bases):
            for target in range(basis.bit_length()):
                if basis >> target & 1:
                    by_shift[target - bit] |= 1 << target
        total = self.e.const(0, "i32")
        for shift, mask in by_shift.items():
            total ^= (number << shift if shift >= 0 else number.lshr(-shift)) & mask
        return total

    def is_owner(self, layout: TileLayout) -> Reg:
        """True in one of the threads that hold each lane."""
        copies = sum(1 << bit for bit, basis in enumerate(layout.threads) if not basis)
        return (self.number & copies).eq(0)

    def instruction(
        self,
        text: str,
        inputs: Sequence[Reg],
        outputs: Sequence[Reg] = (),
        *,
        when: Reg | None = None,
        updates: bool = False,
    ) -> list[Reg]:
        """PTX that keeps its place. `$0`, `$1`, ... name the outputs and then the inputs.

        The results have the types of `outputs`, and their values too unless `when` holds. With
        `updates`, the instruction finds those values in its outputs.
        """
        e, operands = self.e, list(inputs)
        if when is not None and when.number == 0:
            return list(outputs)
        if when is not None and when.number is None:
            text = f"@${len(outputs) + len(operands)} {text}"
            operands.append(when)
            updates = True
        ties = [str(place) for place in range(len(outputs))] if updates else []
        constraints = [f"={_CONSTRAINTS[output.element]}" for output in outputs]
        constraints += [*(_CONSTRAINTS[operand.element] for operand in operands), *ties]
        listed = ", ".join(map(str, [*operands, *outputs[: len(ties)]]))
        call = f'asm sideeffect "{text};", "{",".join([*constraints, "~{memory}"])}"({listed})'
        if not outputs:
            e.line(f"call void {call} convergent")
            return []
        if len(outputs) == 1:
            return [e.effect(f"call {outputs[0].type} {call} convergent", outputs[0].element)]
        together = f"{{{', '.join(output.type for output in outputs)}}}"
        results = e.effect(f"call {together} {call} convergent", together)
        return [
            e.pure(f"extractvalue {results}, {place}", output.element, 0, results)
            for place, output in enumerate(outputs)
        ]

    def load(
        self, name: str, address: Address, others: Sequence[Reg], when: Reg | None
    ) -> list[Reg]:
        """Neighbours in memory, by one instruction such as `ld.global`; or else `others`."""
        words, count = pack(others), len(others)
        text = (
            f"{name}{_suffix(others, words)} {listed(0, len(words))}, {address.operand(len(words))}"
        )
        return unpack(self.instruction(text, [address.base], words, when=when), others[0], count)

    def store(self, name: str, address: Address, values: Sequence[Reg], when: Reg | None) -> None:
        words = pack(values)
        text = f"{name}{_suffix(values, words)} {address.operand(0)}, {listed(1, len(words))}"
        self.instruction(text, [address.base, *words], when=when)

    def barrier(self) -> None:
        if self.role is None:
            self.e.line("call void @llvm.nvvm.barrier.cta.sync.aligned.all(i32 0)")
        else:
            self.instruction(f"bar.sync 1, {WARP_SIZE * len(self.role)}", [])

    def cluster_barrier(self) -> None:
        for half in ("arrive", "wait"):
            self.instruction(f"barrier.cluster.{half}.aligned", [])

    def shuffle(self, mode: str, value: Reg, lane: Reg | int) -> Reg:
        """`value` in the lane that is this one XOR `lane` (bfly), less it (up), or it (idx)."""
        e = self.e
        bits = bitcast(value, f"i{value.bits}")
        whole = bits.to("zext", "i64" if value.bits == 64 else "i32")
        _, lane = e.match(self.number, lane)
        limit, total = 0 if mode == "up" else WARP_SIZE - 1, e.const(0, whole.element)
        for shift in range(0, whole.bits, 32):
            word = whole.lshr(shift).to("trunc", "i32")
            operands = f"i32 {_WHOLE_WARP}, {word}, {lane}, i32 {limit}"
            moved = e.effect(f"call i32 @llvm.nvvm.shfl.sync.{mode}.i32({operands})", "i32")
            total |= moved.to("zext", whole.element) << shift
        return bitcast(total.to("trunc", bits.element), value.element)


def computed(text: str, element: str, *inputs: Reg) -> Reg:
    """PTX that only computes `$0` from its inputs, and so may be moved, merged or dropped."""
    constraints = ",".join(
        [f"={_CONSTRAINTS[element]}", *(_CONSTRAINTS[x.element] for x in inputs)]
    )
    call = f'call {element} asm "{text};", "{constraints}"({", ".join(map(str, inputs))})'
    return inputs[0].emitter.pure(f"{call} memory(none) nounwind willreturn", element, 0, *inputs)


def zero(e: Emitter, element: Element) -> Reg:
    return from_memory(e.const(0, memory_type(element)), element)


def listed(start: int, count: int) -> str:
    """A vector of operands."""
    names = ", ".join(f"${start + place}" for place in range(count))
    return f"{{{names}}}" if count > 1 else names


def pack(values: Sequence[Reg]) -> list[Reg]:
    """The registers that hold neighbours in memory. None is narrower than 16 bits."""
    e = values[0].emitter
    parts = [bitcast(value, f"i{value.bits}") for value in map(to_memory, values)]
    count = min(len(parts), max(1, 32 // parts[0].bits))
    words = []
    for start in range(0, len(parts), count):
        word = parts[start]
        if count > 1:
            word = e.gather(parts[start : start + count]).reinterpreted(f"i{count * word.bits}")
        words.append(word.to("zext", "i16") if word.bits == 8 else word)
    return words


def unpack(words: Sequence[Reg], like: Reg, count: int) -> list[Reg]:
    e, each, element = like.emitter, count // len(words), f"i{max(8, like.bits)}"
    if each == 1:
        parts = [word.to("trunc", element) for word in words]
    else:
        vectors = [word.reinterpreted(element, each) for word in words]
        parts = [e.lane(vector, lane) for vector in vectors for lane in range(each)]
    return [part.ne(0) if like.bits == 1 else bitcast(part, like.element) for part in parts]


def _suffix(values: Sequence[Reg], words: Sequence[Reg]) -> str:
    bits = max(8, values[0].bits) << log2(len(values) // len(words))
    return f".v{len(words)}.b{bits}" if len(words) > 1 else f".b{bits}"
