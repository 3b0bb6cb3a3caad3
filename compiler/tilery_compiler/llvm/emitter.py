"""Writes the instructions of one LLVM function.

A `Reg` is a scalar or a vector. Operations accept any mix of vectors, scalars and Python numbers,
so the same code serves every width:

    with e.loop(0, count, 16, hoist=True) as i:
        x = e.load(e.address(source, i, 4), "float", 16)
        e.store(e.address(target, i, 4), x * (scale + 1.0))

Pure instructions are folded, written once, and placed outside every `hoist` loop on which they do
not depend (`scale + 1.0` above), so LLVM's own optimiser has little left to do.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial, reduce
from typing import TypeAlias

from tilery_compiler.llvm.blocks import (
    FLOATS,
    BlockWriter,
    LineScope,
    LlvmValue,
    bit_width,
    type_text,
)
from tilery_compiler.llvm.features import Features

_FOLDS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul,
    "and": operator.and_, "or": operator.or_, "xor": operator.xor,
    "icmp eq": operator.eq, "icmp ne": operator.ne,
    "icmp slt": operator.lt, "icmp sle": operator.le,
    "llvm.smin": min, "llvm.smax": max,
}  # fmt: skip


def _operator(
    usual: str, on_floats: str = "", *, swapped: bool = False
) -> Callable[[Reg, Operand], Reg]:
    """A method of `Reg` that writes one instruction."""

    def apply(x: Reg, y: Operand) -> Reg:
        instruction = on_floats if on_floats and x.is_float else usual
        return x.emitter.binary(instruction, *((y, x) if swapped else (x, y)))

    return apply


@dataclass(eq=False, slots=True)
class Reg(LlvmValue):
    """On integers, `>>` and the comparisons are signed."""

    emitter: Emitter = field(kw_only=True)

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swapped=True)
    __truediv__, __rtruediv__ = _operator("fdiv"), _operator("fdiv", swapped=True)
    __and__ = _operator("and")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("ashr")
    lshr = _operator("lshr")
    __lt__ = _operator("icmp slt", "fcmp olt")
    __le__ = _operator("icmp sle", "fcmp ole")
    __gt__ = _operator("icmp slt", "fcmp olt", swapped=True)
    __ge__ = _operator("icmp sle", "fcmp ole", swapped=True)
    eq = _operator("icmp eq", "fcmp oeq")
    ne = _operator("icmp ne", "fcmp une")
    #: Unsigned `<`.
    below = _operator("icmp ult")

    def __or__(self, other: Operand) -> Reg:
        # Among those above, mypy would take `Reg.__or__` for the `|` that joins types.
        return self.emitter.binary("or", self, other)

    def __neg__(self) -> Reg:
        if self.is_float:
            return self.emitter.pure(f"fneg {self}", self.element, self.lanes, self)
        return 0 - self

    def __invert__(self) -> Reg:
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a Reg has no truth value while compiling")

    def to(self, instruction: str, element: str) -> Reg:
        """A conversion such as `sext`, `sitofp` or `bitcast`, lane by lane."""
        if element == self.element:
            return self
        if self.number is not None and instruction in ("sext", "trunc") and self.bits > 1:
            return self.emitter.const(self.number, element, self.lanes)
        if (parts := self.emitter.combined.get(self)) and bit_width(element) >= 32:
            return self.emitter.join([part.to(instruction, element) for part in parts])
        text = f"{instruction} {self} to {type_text(element, self.lanes)}"
        return self.emitter.pure(text, element, self.lanes, self)

    def frozen(self) -> Reg:
        """Lanes outside a tile hold anything, and branching on poison is undefined."""
        return self.emitter.pure(f"freeze {self}", self.element, self.lanes, self)

    def reinterpreted(self, element: str, lanes: int = 0) -> Reg:
        """The same bits, cut into another number of lanes."""
        text = f"bitcast {self} to {type_text(element, lanes)}"
        return self.emitter.pure(text, element, lanes, self)

    def resized(self, element: str, *, signed: bool) -> Reg:
        """An integer at another width."""
        widen = "sext" if signed else "zext"
        return self.to(widen if bit_width(element) > self.bits else "trunc", element)


Operand: TypeAlias = Reg | int | float


def _float(number: float, element: str) -> tuple[str, float]:
    """As LLVM spells it, and as the type holds it."""
    if element == "float":
        (number,) = struct.unpack("f", struct.pack("f", number))
    return f"0x{struct.pack('>d', number).hex().upper()}", float(number)


@lru_cache(maxsize=1024)
def _integer(number: float, element: str) -> tuple[str, int]:
    assert element != "ptr" or number == 0
    bits = bit_width(element)
    low = -(1 << (bits - 1)) if bits > 1 else 0
    number = (int(number) - low) % (1 << bits) + low
    return "null" if element == "ptr" else str(number), number


class StackVariable:
    """A mutable local, which LLVM turns back into registers."""

    def __init__(self, emitter: Emitter, first: Reg) -> None:
        self._emitter = emitter
        self._like = first
        self._slot = emitter.allocate(first.type)
        self.set(first)

    def get(self) -> Reg:
        like = self._like
        return self._emitter.effect(f"load {like.type}, {self._slot}", like.element, like.lanes)

    def set(self, value: Operand) -> None:
        self._emitter.line(f"store {self._emitter.match(self._like, value)[1]}, {self._slot}")


class Emitter(BlockWriter):
    def __init__(self, features: Features) -> None:
        super().__init__()
        self.features = features
        self._written: dict[str, Reg] = {}
        #: The comparisons of 32-bit lanes that take several registers. LLVM would pack their masks
        #: into bytes to combine them, so what is made from them is also written in parts.
        self._comparisons: dict[Reg, tuple[str, Reg, Reg]] = {}
        self.combined: dict[Reg, list[Reg]] = {}

    # Values

    def named(self, text: str, element: str, lanes: int = 0) -> Reg:
        """A value that is visible everywhere: a parameter, a global or a literal."""
        return Reg(text, element, lanes, self._scopes[0], emitter=self)

    def const(self, number: int | float, element: str, lanes: int = 0) -> Reg:
        text, number = (_float if element in FLOATS else _integer)(number, element)
        text = f"splat ({element} {text})" if lanes else text
        return Reg(text, element, lanes, self._scopes[0], number, emitter=self)

    def vector(self, numbers: Sequence[int | float], element: str) -> Reg:
        items = ", ".join(str(self.const(number, element)) for number in numbers)
        return self.named(f"<{items}>", element, len(numbers))

    def splat(self, value: Reg, lanes: int) -> Reg:
        if value.lanes == lanes:
            return value
        assert not value.lanes, f"{value} does not have {lanes} lanes"
        if value.number is not None:
            return self.const(value.number, value.element, lanes)
        text = f"insertelement <1 x {value.element}> poison, {value}, i64 0"
        return self.shuffle(self.pure(text, value.element, 1, value), [0] * lanes)

    def match(self, *operands: Operand) -> list[Reg]:
        """`operands` at one width, with numbers in the type of the first `Reg`."""
        element, lanes = "", 0
        for operand in operands:
            if isinstance(operand, Reg):
                element, lanes = element or operand.element, operand.lanes or lanes
        return [
            self.splat(operand, lanes)
            if isinstance(operand, Reg)
            else self.const(operand, element, lanes)
            for operand in operands
        ]

    # Instructions

    def effect(self, text: str, element: str, lanes: int = 0) -> Reg:
        """An instruction with a result, written here."""
        return self._define(self._scopes[-1], text, element, lanes)

    def pure(self, text: str, element: str, lanes: int, *operands: Reg) -> Reg:
        """An instruction that cannot trap and whose result depends on `operands` alone."""
        known = self._written.get(text)
        if known is None or not known.scope.is_open:
            known = self._written[text] = self.movable(text, element, lanes, *operands)
        return known

    def movable(self, text: str, element: str, lanes: int, *operands: Reg) -> Reg:
        """An instruction that may leave `hoist` loops, such as a load of what they do not write."""
        depth = max([self._scopes[-1].floor] + [operand.scope.depth for operand in operands])
        return self._define(self._scopes[depth], text, element, lanes)

    def _define(self, scope: LineScope, text: str, element: str, lanes: int) -> Reg:
        name = self._name()
        scope.lines.append(f"{name} = {text}{self.suffix}")
        return Reg(name, element, lanes, scope, emitter=self)

    def binary(self, instruction: str, *operands: Operand) -> Reg:
        """A two-operand instruction, comparison or intrinsic."""
        x, y = self.match(*operands)
        element = "i1" if " " in instruction else x.element
        if instruction in _FOLDS and (folded := self._fold(instruction, x, y, element)) is not None:
            return folded
        if instruction.startswith("llvm."):
            return self.intrinsic(instruction, x, y)
        result = self.pure(f"{instruction} {x}, {y.text}", element, x.lanes, x, y)
        if instruction == "and" and result.type == "i1":
            self._conjunctions[result] = x, y
        if element == "i1" and x.lanes > self.features.mask_lanes > 0 and x.lanes.bit_count() == 1:
            if x.bits >= 32:
                self._comparisons[result] = instruction, x, y
            elif any(mask in self._comparisons or mask in self.combined for mask in (x, y)):
                self.combined[result] = self._in_parts(instruction, x, y)
        return result

    def _in_parts(self, instruction: str, x: Reg, y: Reg) -> list[Reg]:
        return [*map(partial(self.binary, instruction), self._parts(x), self._parts(y))]

    def _parts(self, vector: Reg) -> list[Reg]:
        """A register's lanes each."""
        if vector in self.combined:
            return self.combined[vector]
        if vector in self._comparisons:
            return self._in_parts(*self._comparisons[vector])
        if vector.number is not None:
            part = self.const(vector.number, vector.element, self.features.mask_lanes)
            return [part] * (vector.lanes // part.lanes)
        return self.split(vector, self.features.mask_lanes)

    def _fold(self, instruction: str, x: Reg, y: Reg, element: str) -> Reg | None:
        if x.number is not None and y.number is not None:
            return self.const(_FOLDS[instruction](int(x.number), int(y.number)), element, x.lanes)
        if x.number is not None and instruction != "sub":
            x, y = y, x
        if y.number is None:
            return x if x is y and instruction.startswith("llvm.") else None
        ones = 1 if x.element == "i1" else -1
        neutral = {"add": 0, "sub": 0, "or": 0, "xor": 0, "mul": 1, "and": ones}
        absorbing = {"mul": 0, "and": 0, "or": ones}
        if y.number == neutral.get(instruction):
            return x
        return y if y.number == absorbing.get(instruction) else None

    def intrinsic(self, name: str, *operands: Operand, element: str = "", flag: str = "") -> Reg:
        """A pure lanewise intrinsic, named without type suffixes, with any last literal `flag`."""
        regs = self.match(*operands)
        element, lanes = element or regs[0].element, regs[0].lanes
        listed = ", ".join(filter(None, [*map(str, regs), flag]))
        return self.pure(
            f"call {type_text(element, lanes)} @{name}({listed})", element, lanes, *regs
        )

    def min(self, x: Operand, y: Operand) -> Reg:
        """Of signed integers."""
        return self.binary("llvm.smin", x, y)

    def max(self, x: Operand, y: Operand) -> Reg:
        """Of signed integers."""
        return self.binary("llvm.smax", x, y)

    def multiply_add(self, x: Operand, y: Operand, z: Operand) -> Reg:
        """`x * y + z`, rounded once where the machine has the instruction."""
        x, y, z = self.match(x, y, z)
        return (
            self.intrinsic("llvm.fma", x, y, z) if x.is_float and self.features.fma else x * y + z
        )

    def select(self, condition: Reg, yes: Operand, no: Operand) -> Reg:
        """At least one of `yes` and `no` is a `Reg`."""
        yes, no = self.match(yes, no)
        lanes = max(condition.lanes, yes.lanes)
        yes, no = self.splat(yes, lanes), self.splat(no, lanes)
        if condition.number is not None or yes.text == no.text:
            return no if condition.number == 0 else yes
        if condition in self.combined and yes.bits >= 32:
            return self.join([*map(self.select, *map(self._parts, (condition, yes, no)))])
        return self.pure(f"select {condition}, {yes}, {no}", yes.element, lanes, condition, yes, no)

    def shuffle(self, first: Reg, picks: Sequence[int], second: Reg | None = None) -> Reg:
        """The lanes `picks` of two vectors laid end to end."""
        if list(picks) == list(range(first.lanes)):
            return first
        second = first if second is None else second
        text = f"shufflevector {first}, {second}, {self.vector(picks, 'i32')}"
        return self.pure(text, first.element, len(picks), first, second)

    def split(self, vector: Reg, lanes: int) -> list[Reg]:
        return [self.shuffle(vector, range(n, n + lanes)) for n in range(0, vector.lanes, lanes)]

    def join(self, parts: Sequence[Reg]) -> Reg:
        """Vectors of one width, whose number is a power of two, laid end to end."""
        if len(parts) == 1:
            return parts[0]
        low, high = self.join(parts[: len(parts) // 2]), self.join(parts[len(parts) // 2 :])
        return self.shuffle(low, range(2 * low.lanes), high)

    def lane(self, value: Reg, index: Reg | int) -> Reg:
        if value.number is not None:
            return self.const(value.number, value.element)
        if not value.lanes:
            return value
        index = index if isinstance(index, Reg) else self.const(index, "i64")
        return self.pure(f"extractelement {value}, {index}", value.element, 0, value, index)

    def with_lane(self, vector: Reg, index: Reg, value: Reg) -> Reg:
        text = f"insertelement {vector}, {value}, {index}"
        return self.pure(text, vector.element, vector.lanes, vector, value, index)

    def gather(self, scalars: Sequence[Reg]) -> Reg:
        """A vector of them."""
        vector = self.named("poison", scalars[0].element, len(scalars))
        for lane, scalar in enumerate(scalars):
            vector = self.with_lane(vector, self.const(lane, "i64"), scalar)
        return vector

    def any(self, mask: Reg) -> Reg:
        if not mask.lanes or mask.number is not None:
            return self.lane(mask, 0)
        if mask in self.combined or mask in self._comparisons:
            return self.any(reduce(operator.or_, self._parts(mask)))
        return self.pure(f"call i1 @llvm.vector.reduce.or({mask})", "i1", 0, mask)

    # Memory

    def allocate(self, type_: str) -> Reg:
        """Room on the stack, for the whole call."""
        name = self._name()
        self._allocations.append(f"{name} = alloca {type_}")
        return self.named(name, "ptr")

    def address(self, base: Reg, count: Reg | int, size: int = 1) -> Reg:
        """`base` moved by `count` items of `size` bytes. Either may be a vector."""
        count = count if isinstance(count, Reg) else self.const(count, "i64")
        if count.number == 0 and not count.lanes:
            return base
        text = f"getelementptr [{size} x i8], {base}, {count}"
        return self.pure(text, "ptr", max(base.lanes, count.lanes), base, count)

    def load(self, pointer: Reg, element: str, lanes: int = 0, *, movable: bool = False) -> Reg:
        text = f"load {type_text(element, lanes)}, {pointer}, align {bit_width(element) // 8}"
        if movable:
            return self.movable(text, element, lanes, pointer)
        return self.effect(text, element, lanes)

    def store(self, pointer: Reg, value: Reg) -> None:
        self.line(f"store {self._fenced(value)}, {pointer}, align {value.bits // 8}")

    def masked_store(self, pointer: Reg, value: Reg, mask: Reg) -> None:
        aligned = f"ptr align {value.bits // 8} {pointer.text}"
        self.line(f"call void @llvm.masked.store({self._fenced(value)}, {aligned}, {mask})")

    def _fenced(self, value: Reg) -> Reg:
        """A vector that is about to be stored.

        LLVM 22.1 folds a truncation into a masked store, and if the mask then turns out to have one
        lane, stores that lane untruncated (llvm-project 179489). Plain stores are at risk too,
        since it makes masked ones of those that blend into what they overwrite.
        """
        if not self.features.truncating_stores or not value.lanes or value.bits == 64:
            return value
        return self.opaque(value)

    def opaque(self, value: Reg) -> Reg:
        """Hides from LLVM how a vector was made, at no cost."""
        words = -(-value.lanes * value.bits // 32)
        lanes = words * 32 // value.bits
        padded = self.shuffle(value, [lane % value.lanes for lane in range(lanes)])
        fence = self.intrinsic("llvm.arithmetic.fence", padded.reinterpreted("float", words))
        return self.shuffle(fence.reinterpreted(value.element, lanes), range(value.lanes))

    # Control flow that gives values

    def choose(
        self,
        condition: Reg,
        yes: Callable[[], Reg],
        no: Callable[[], Reg],
        *,
        rarely: bool = False,
        usually: bool = False,
    ) -> Reg:
        """Like `select` on a scalar condition, but computes only the side that is taken."""
        if condition.number is not None:
            return yes() if condition.number else no()
        first, second, end = self._label(), self._label(), self._label()
        incoming = []
        with self._nested(hoist=False):
            self._branch(condition, first, second, rarely, usually)
            for start, side in ((first, yes), (second, no)):
                with self._nested(hoist=False) as lines:
                    lines.append(f"{start}:")
                    value, last = side(), self._label()
                    lines += [f"br label %{last}", f"{last}:", f"br label %{end}"]
                    incoming.append(f"[{value.text}, %{last}]")
            self.line(f"{end}:")
        return self.effect(f"phi {value.type} {', '.join(incoming)}", value.element, value.lanes)

    @contextmanager
    def loop(
        self, start: Reg | int, stop: Reg | int, step: int = 1, *, hoist: bool = False
    ) -> Iterator[Reg]:
        """A 64-bit index over `range(start, stop, step)`, for a positive step."""
        _, start, stop = self.match(self.const(0, "i64"), start, stop)
        known = start.number is not None and stop.number is not None
        if known and len(range(int(start.number or 0), int(stop.number or 0), step)) == 1:
            yield start
            return
        enter, body, latch, end = (self._label() for _ in range(4))
        guard, following = start < stop, self._name()
        with self._nested(hoist=hoist) as lines:
            lines += [f"br {guard}, label %{enter}, label %{end}", f"{enter}:"]
            lines += [f"br label %{body}", f"{body}:"]
            index = self.effect(f"phi i64 [{start.text}, %{enter}], [{following}, %{latch}]", "i64")
            yield index
            lines += [f"br label %{latch}", f"{latch}:", f"{following} = add nsw {index}, {step}"]
            again = self.effect(f"icmp slt i64 {following}, {stop.text}", "i1")
            lines += [f"br {again}, label %{body}, label %{end}", f"{end}:"]

    def lane_by_lane(
        self,
        compute: Callable[[Reg], Sequence[Reg]],
        others: Sequence[Reg],
        mask: Reg | None = None,
    ) -> list[Reg]:
        """Runs long or rare code on scalars in a loop, given each lane's number.

        The results are `others` with the lanes replaced where `mask` holds.
        """
        results, lanes = [StackVariable(self, other) for other in others], others[0].lanes
        mask = self.const(1, "i1") if mask is None else mask
        with self.loop(0, lanes or 1) as lane, self.when(self.lane(mask, lane)):
            for result, scalar in zip(results, compute(lane), strict=True):
                result.set(self.with_lane(result.get(), lane, scalar) if lanes else scalar)
        return [result.get() for result in results]
