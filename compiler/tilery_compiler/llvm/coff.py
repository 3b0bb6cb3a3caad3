"""Links a COFF object for x86-64 into one block of memory, since llvmlite has no JITLink for it.

Within the block every distance fits a relocation's 32 bits. What lies outside is reached through a
stub in the block: a jump, then the 64-bit address, which also serves as the symbol's `__imp_` slot.

    code and constants | stubs | to the end of the page | data that may be written
"""

from __future__ import annotations

import mmap
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

_HEADER = struct.Struct("<2xH4xII4x")
_SECTION = struct.Struct("<8s8xIII4xH2xI")
_SYMBOL = struct.Struct("<8sIh2xBB")
_RELOCATION = struct.Struct("<IIH")

_NOT_LOADED, _MANY_RELOCATIONS, _WRITABLE = 0x0200_0800, 0x0100_0000, 0x8000_0000
_EXTERNAL = 2
#: Kinds of relocations. From `_REL32` on, each has one more byte of its instruction after it.
_ADDR64, _ADDR32NB, _REL32, _REL32_5 = 1, 3, 4, 9
#: `jmp [rip + 2]`, and padding.
_JUMP = b"\xff\x25\x02\x00\x00\x00\xcc\xcc"
_STUB_BYTES, _UNWIND_ENTRY_BYTES = 16, 12
_IMPORT = "__imp_"

Finder: TypeAlias = Callable[[str], int | None]


class _Section(NamedTuple):
    name: bytes
    size: int
    start: int
    relocations: int
    relocation_count: int
    flags: int


class _Symbol(NamedTuple):
    name: str
    value: int
    #: Counts from 1. It is 0 for an import.
    section: int
    is_external: bool


class Image:
    """Places count bytes from the block's start. A bad object raises `RuntimeError`."""

    def __init__(self, code: bytes) -> None:
        self._code, self.size = code, 0
        count, table, symbol_count = self._read(_HEADER, 0)
        headers = (self._read(_SECTION, _HEADER.size + n * _SECTION.size) for n in range(count))
        sections = enumerate((_Section(*header) for header in headers), 1)
        self._sections = {n: section for n, section in sections if not section.flags & _NOT_LOADED}
        self._symbols = dict(self._read_symbols(table, symbol_count))

        self._places = self._place_sections(writable=False)
        imports = (symbol.name for symbol in self._symbols.values() if symbol.section == 0)
        self._stubs = {name: self._take(_STUB_BYTES, _STUB_BYTES) for name in imports}
        #: The whole pages that are to be executable.
        self.code_size = self._take(0, mmap.PAGESIZE)
        self._places |= self._place_sections(writable=True)
        if self.size >= 2**31:
            raise RuntimeError("it takes 2 GB or more")
        self.exports = {
            symbol.name: self._places[symbol.section] + symbol.value
            for symbol in self._symbols.values()
            if symbol.is_external and symbol.section in self._places
        }
        #: The place of each, and its number of entries.
        self.unwind_tables = [
            (self._places[number], section.size // _UNWIND_ENTRY_BYTES)
            for number, section in self._sections.items()
            if section.name.startswith(b".pdata")
        ]

    def linked_at(self, base: int, address_of: Finder) -> bytes:
        block = bytearray(self.size)
        for number, section in self._sections.items():
            if section.start:  # The others hold zeros.
                (contents,) = self._read(struct.Struct(f"{section.size}s"), section.start)
                block[self._places[number] : self._places[number] + section.size] = contents
        for number, section in self._sections.items():
            for offset, index, kind in self._relocations(section):
                if index not in self._symbols or offset + 4 > section.size:
                    raise RuntimeError("it has a damaged relocation")
                place, symbol = self._places[number] + offset, self._symbols[index]
                if symbol.section in self._places:
                    target = self._places[symbol.section] + symbol.value
                else:
                    target = self._import(block, place, kind, symbol, base, address_of)
                _relocate(block, place, kind, target, base)
        return bytes(block)

    def _import(
        self, block: bytearray, place: int, kind: int, symbol: _Symbol, base: int, find: Finder
    ) -> int:
        name = symbol.name
        if symbol.section or not (address := find(name.removeprefix(_IMPORT))):
            raise RuntimeError(f"it needs `{name}`, which nothing here defines")
        stub = self._stubs[name]
        block[stub : stub + _STUB_BYTES] = _JUMP + address.to_bytes(8, "little")
        if name.startswith(_IMPORT):
            return stub + len(_JUMP)
        if kind == _ADDR64:
            return address - base
        if block[place - 1] & 0xC7 == 0x05:  # An operand in memory, which would read the stub.
            raise RuntimeError(f"it does more than call `{name}`, which is not `dllimport`")
        return stub

    def _take(self, size: int, alignment: int) -> int:
        place = self.size + -self.size % alignment
        self.size = place + size
        return place

    def _place_sections(self, *, writable: bool) -> dict[int, int]:
        return {
            number: self._take(section.size, 1 << ((section.flags >> 20 & 15) or 5) - 1)
            for number, section in self._sections.items()
            if bool(section.flags & _WRITABLE) == writable
        }

    def _read(self, layout: struct.Struct, place: int) -> tuple[Any, ...]:
        if place + layout.size > len(self._code):
            raise RuntimeError("it is cut short")
        return layout.unpack_from(self._code, place)

    def _read_symbols(self, table: int, count: int) -> Iterator[tuple[int, _Symbol]]:
        long_names, index = table + count * _SYMBOL.size, 0
        while index < count:
            name, value, section, kind, extra = self._read(_SYMBOL, table + index * _SYMBOL.size)
            if name.startswith(bytes(4)):
                start = long_names + int.from_bytes(name[4:], "little")
                name = self._code[start : self._code.find(0, start)]
            yield (
                index,
                _Symbol(
                    name.rstrip(b"\0").decode(errors="replace"), value, section, kind == _EXTERNAL
                ),
            )
            index += 1 + extra

    def _relocations(self, section: _Section) -> Iterator[tuple[int, int, int]]:
        numbers = range(section.relocation_count)
        if section.flags & _MANY_RELOCATIONS:
            numbers = range(1, self._read(_RELOCATION, section.relocations)[0])
        for number in numbers:
            yield self._read(_RELOCATION, section.relocations + number * _RELOCATION.size)


def _relocate(block: bytearray, place: int, kind: int, target: int, base: int) -> None:
    """Adds to what the field holds."""
    if kind == _ADDR64:
        size, value = 8, base + target
    elif kind == _ADDR32NB:
        size, value = 4, target
    elif _REL32 <= kind <= _REL32_5:
        size, value = 4, target - (place + 4 + kind - _REL32)
    else:
        raise RuntimeError(f"it has a relocation of kind {kind}, which is not supported")
    value += int.from_bytes(block[place : place + size], "little")
    block[place : place + size] = (value % 256**size).to_bytes(size, "little")
