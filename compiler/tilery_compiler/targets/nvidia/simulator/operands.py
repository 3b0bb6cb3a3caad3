"""Resolves operands once, into functions that read and write a batch's registers.

Literals, variables' addresses and special registers get places in the register file too, so that
every read is alike.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from tilery_compiler.ir.types import Array
from tilery_compiler.targets.nvidia.simulator.batch import SPECIAL_REGISTERS, Batch
from tilery_compiler.targets.nvidia.simulator.faults import BadPtx
from tilery_compiler.targets.nvidia.simulator.memory import ITEMS, poison
from tilery_compiler.targets.nvidia.simulator.parser import integer, literal
from tilery_compiler.targets.nvidia.simulator.syntax import (
    TYPES,
    AddressOperand,
    Instruction,
    Operand,
    PtxType,
    VectorOperand,
)

Reader: TypeAlias = Callable[[Batch], Array]
Writer: TypeAlias = Callable[[Batch, Array], None]

_PREDICATE = TYPES["pred"].element


def _storage(type: PtxType) -> np.dtype[Any]:
    return _PREDICATE if type.element == _PREDICATE else ITEMS[type.size]


class RegisterFile:
    """The slots that a kernel uses, and what each holds at first."""

    def __init__(self, symbols: Mapping[str, int]) -> None:
        #: The address of each variable in its own space.
        self.symbols = symbols
        self.slots: dict[Hashable, int] = {}
        self.dtypes: list[np.dtype[Any]] = []
        #: The slots that some asynchronous instruction keeps until its wait.
        self.held: set[int] = set()
        self._initial: dict[int, Callable[[Batch], Array | int]] = {}

    def slot(
        self,
        key: Hashable,
        dtype: np.dtype[Any],
        initial: Callable[[Batch], Array | int] | None = None,
    ) -> int:
        if key not in self.slots:
            self.slots[key] = len(self.dtypes)
            self.dtypes.append(dtype)
            if initial:
                self._initial[self.slots[key]] = initial
        return self.slots[key]

    def fill(self, batch: Batch) -> None:
        unwritten = {dtype: poison(batch.size, dtype) for dtype in set(self.dtypes)}
        batch.registers = [unwritten[dtype] for dtype in self.dtypes]
        for slot, initial in self._initial.items():
            values = np.asarray(initial(batch)).astype(self.dtypes[slot])
            batch.registers[slot] = values if values.ndim else values.repeat(batch.size)


class Operands:
    """The operands of one instruction. Types are given by their PTX names."""

    def __init__(self, instruction: Instruction, file: RegisterFile) -> None:
        self.instruction, self._file, self.held = instruction, file, file.held
        #: The slots for which readers and writers have been made.
        self.read: set[int] = set()
        self.written: set[int] = set()
        self.are_taken = False

    def take(self, count: int, optional: int = 0) -> list[Operand]:
        operands, self.are_taken = self.instruction.operands, True
        if not count <= len(operands) <= count + optional:
            raise BadPtx(f"`{self.instruction.opcode}` takes {count} operands, not {len(operands)}")
        return operands

    def parts(self, operand: Operand, count: int | None = None) -> tuple[str, ...]:
        """The elements of a vector, of which a single name may stand for one."""
        if isinstance(operand, AddressOperand):
            raise BadPtx("an address stands where a value should")
        parts = operand.parts if isinstance(operand, VectorOperand) else (operand,)
        if count is not None and len(parts) != count:
            raise BadPtx(f"expected {count} registers here, not {len(parts)}")
        return parts

    def number(self, operand: Operand) -> int:
        return integer(self.parts(operand, 1)[0])

    def label(self, operand: Operand) -> int:
        (name,) = self.parts(operand, 1)
        for scope in self.instruction.scope.outwards():
            if name in scope.labels:
                return scope.labels[name]
        raise BadPtx(f"there is no label `{name}`")

    def register(self, name: str) -> int | None:
        """The slot of a declared register."""
        if (slot := self._file.slots.get((self.instruction.scope, name))) is not None:
            return slot
        for scope in self.instruction.scope.outwards():
            if type_name := scope.register_type(name):
                return self._file.slot((scope, name), _storage(TYPES[type_name]))
        return None

    def hold(self, names: Iterable[str]) -> frozenset[int]:
        slots = frozenset(slot for slot in map(self.register, names) if slot is not None)
        self.held |= slots
        return slots

    def reader(self, operand: Operand, type_name: str, *, wider: bool = False) -> Reader:
        """With `wider`, the register may be wider than the type, and its low bits are read."""
        type, parts = TYPES[type_name], self.parts(operand)
        if len(parts) > 1:
            return self._packer(parts, type)
        if parts[0].startswith("!"):
            plain = self.reader(parts[0][1:], "pred")
            return lambda batch: ~plain(batch)
        slot, element, bits = self._source(parts[0], type), type.element, _storage(type)
        if self._is_wider(parts[0], slot, type, allowed=wider):
            return lambda batch: batch.registers[slot].astype(bits).view(element)
        return lambda batch: batch.registers[slot].view(element)

    def writer(self, operand: Operand, type_name: str, *, wider: bool = False) -> Writer:
        """With `wider`, the register may be wider than the type, and the value is extended."""
        type, parts = TYPES[type_name], self.parts(operand)
        if len(parts) > 1:
            return self._unpacker(parts, type)
        if parts[0] == "_":
            return lambda batch, value: None
        if (slot := self.register(parts[0])) is None:
            raise BadPtx(f"`{parts[0]}` is not a register")
        bits = self._file.dtypes[slot]
        self.written.add(slot)

        def write(batch: Batch, value: Array) -> None:
            value = value.view(bits)
            if batch.writing is not None:
                value = np.where(batch.writing, value, batch.registers[slot].view(bits))
            batch.registers[slot] = value

        if self._is_wider(parts[0], slot, type, allowed=wider):
            narrow = type.element if type.element.kind == "i" else _storage(type)
            return lambda batch, value: write(batch, value.view(narrow).astype(bits))
        return write

    def readers(
        self, operand: Operand, count: int, type_name: str, *, wider: bool = False
    ) -> list[Reader]:
        """One for each of the `count` elements of a vector."""
        return [self.reader(part, type_name, wider=wider) for part in self.parts(operand, count)]

    def writers(
        self, operand: Operand, count: int, type_name: str, *, wider: bool = False
    ) -> list[Writer]:
        return [self.writer(part, type_name, wider=wider) for part in self.parts(operand, count)]

    def address(self, operand: Operand) -> Reader:
        """Reads the active threads' addresses, as signed 64-bit numbers."""
        if not isinstance(operand, AddressOperand):
            raise BadPtx("a value stands where an address should")
        slot = self._source(operand.base, TYPES["b64"])
        bits = self._file.dtypes[slot]
        if bits.itemsize < 4:
            raise BadPtx(f"`{operand.base}` is too narrow for an address")
        offset = bits.type(operand.offset % (1 << 8 * bits.itemsize))
        return lambda b: (b.pick(b.registers[slot].view(bits)) + offset).astype(np.int64)

    def _source(self, name: str, type: PtxType) -> int:
        if (slot := self.register(name)) is not None:
            self.read.add(slot)
            return slot
        if name in SPECIAL_REGISTERS:
            return self._file.slot((name, type.size), _storage(type), SPECIAL_REGISTERS[name])
        symbol, _, offset = (part.strip() for part in name.partition("+"))
        if symbol in self._file.symbols:
            bits = self._file.symbols[symbol] + integer(offset or "0")
        elif name[:1].isdigit() or name[:1] in ("-", "."):
            bits = literal(name, type)
        else:
            raise BadPtx(f"`{name}` is not declared")
        return self._file.slot((bits, _storage(type)), _storage(type), lambda batch: bits)

    def _is_wider(self, name: str, slot: int, type: PtxType, *, allowed: bool) -> bool:
        held, wanted = self._file.dtypes[slot], _storage(type)
        if held != wanted and not (allowed and held.itemsize > wanted.itemsize):
            raise BadPtx(f"`{name}` is not of the size that `{self.instruction.opcode}` needs")
        return held != wanted

    def _part_type(self, parts: tuple[str, ...], type: PtxType) -> str:
        name = f"b{8 * type.size // len(parts)}"
        if name not in TYPES:
            raise BadPtx(f"{len(parts)} registers cannot make {type.size} bytes")
        return name

    def _packer(self, parts: tuple[str, ...], type: PtxType) -> Reader:
        readers = [self.reader(part, self._part_type(parts, type)) for part in parts]
        return lambda b: interleave([read(b) for read in readers]).view(type.element)

    def _unpacker(self, parts: tuple[str, ...], type: PtxType) -> Writer:
        writers = [self.writer(part, self._part_type(parts, type)) for part in parts]
        return lambda batch, value: scatter(batch, writers, value)


def interleave(parts: list[Array]) -> Array:
    """One array in which each thread's parts follow one another."""
    return parts[0] if len(parts) == 1 else np.array(parts).T.ravel()


def scatter(batch: Batch, writers: list[Writer], values: Array) -> None:
    """Undoes `interleave`, writing each part with its writer."""
    bits = values.view(ITEMS[values.nbytes // batch.size // len(writers)])
    write_each(batch, writers, np.ascontiguousarray(bits.reshape(batch.size, -1).T))


def write_each(batch: Batch, writers: list[Writer], rows: Iterable[Array]) -> None:
    for write, row in zip(writers, rows, strict=True):
        write(batch, row)
