"""What the parts of the code generator share while they write one kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property

from tilery_compiler.ir.core import Operation, Value
from tilery_compiler.llvm.emitter import Emitter, Reg
from tilery_compiler.llvm.lines import Lines
from tilery_compiler.llvm.types import from_memory, memory_type, to_memory
from tilery_compiler.targets.cpu.codegen.storage import Storage
from tilery_compiler.targets.cpu.layout import CACHE_LINE, ScratchBuffer, vector_axis
from tilery_compiler.targets.cpu.machine import Machine
from tilery_compiler.targets.cpu.tuning import Tuning

#: How many bytes `CpuContext.zeros` has.
ZEROS = 1024


@dataclass
class CpuContext:
    e: Emitter
    machine: Machine
    storage: Storage
    scratch: Reg
    #: Set if instructions are to name their source.
    lines: Lines | None = None
    #: The scalars computed so far.
    scalars: dict[Value, Reg] = field(default_factory=dict)
    #: The results of the `cpu.extent`s in scope, rounded up to whole steps.
    extents: dict[Value, Reg] = field(default_factory=dict)
    #: The module's definitions of constants.
    constants: list[str] = field(default_factory=list)
    uses_amx: bool = False
    _stack: dict[range, Reg] = field(default_factory=dict)

    @property
    def tuning(self) -> Tuning:
        return self.machine.tuning

    @cached_property
    def zeros(self) -> Reg:
        self.constants.append(f"@zeros = private constant [{ZEROS} x i8] zeroinitializer, align 64")
        return self.e.named("@zeros", "ptr")

    def at(self, origin: Operation | str) -> AbstractContextManager[None]:
        """What the block writes comes from an op, or from where the emitter had this `suffix`."""
        if self.lines is None:
            return nullcontext()
        return self._marking(origin if isinstance(origin, str) else self.lines.suffix(origin.span))

    @contextmanager
    def _marking(self, suffix: str) -> Iterator[None]:
        outer, self.e.suffix = self.e.suffix, suffix
        yield
        self.e.suffix = outer

    def counts(self, subject: Operation | Value) -> list[Reg]:
        """How far loops must go along each axis of a tile, or of an op's first operand."""
        tile = subject if isinstance(subject, Value) else subject.args[0]
        counts, cuts = [self.e.const(n, "i64") for n in tile.shape], self.storage.cuts(subject)
        for extent, count in self.extents.items():
            for axis in (axis for axis in range(len(counts)) if (axis, extent) in cuts):
                counts[axis] = count
        return counts

    def address(self, buffer: ScratchBuffer, index: Sequence[Reg]) -> Reg:
        """Of one element, or of a vector of them if a part of `index` is a vector."""
        pointer, axis = self._start(buffer), vector_axis(buffer.type.shape)
        if buffer.table is not None and axis is not None:
            row = [*index[:axis], self.e.const(0, "i64"), *index[axis + 1 :]]
            start = self.read(buffer.table, row, 0)
            return self.e.address(start, index[axis], buffer.type.element.size)
        for place, stride in zip(index, buffer.strides, strict=True):
            pointer = self.e.address(pointer, place, stride * buffer.type.element.size)
        return pointer

    def _start(self, buffer: ScratchBuffer) -> Reg:
        if (room := buffer.on_stack) is None:
            return self.e.address(self.scratch, buffer.offset)
        if room not in self._stack:
            self._stack[room] = self.e.allocate(f"[{len(room)} x i8], align {CACHE_LINE}")
        return self.e.address(self._stack[room], buffer.offset - room.start)

    def read(
        self, buffer: ScratchBuffer, index: Sequence[Reg], lanes: int, *, movable: bool = True
    ) -> Reg:
        """Neighbouring lanes. Unless `movable`, the running loops may be writing them."""
        element = buffer.type.element
        pointer = self.address(buffer, index)
        return from_memory(
            self.e.load(pointer, memory_type(element), lanes, movable=movable), element
        )

    def write(self, buffer: ScratchBuffer, index: Sequence[Reg], value: Reg) -> None:
        self.e.store(self.address(buffer, index), to_memory(value))


def whole_steps(length: Reg, step: int) -> Reg:
    """`length`, rounded up to a multiple of a power of two."""
    return (length + (step - 1)) & -step


def count_steps(length: Reg, step: int) -> Reg:
    """How many steps of a power of two cover `length`."""
    if length.number is not None:
        return length.emitter.const(-(-int(length.number) // step), length.element)
    return (length + (step - 1)).lshr(step.bit_length() - 1)
