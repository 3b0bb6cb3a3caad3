"""A compiled kernel, loaded into this process."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, c_int64, c_void_p
from operator import attrgetter
from typing import Any

from tilery_compiler.backend import Argument, Grid
from tilery_compiler.cpu.launch_code import Kernel
from tilery_compiler.cpu.manifest import ENTRY_SYMBOL, MANIFEST_SYMBOL, Manifest, Slot
from tilery_compiler.cpu.pool import the_pool
from tilery_compiler.diagnostics import CallError
from tilery_compiler.ir.types import DTYPES, DType
from tilery_compiler.llvm import jit

_Print = CFUNCTYPE(None, c_int64, c_int64, c_void_p)


class CpuExecutable:
    def __init__(self, code: bytes) -> None:
        self._library = jit.Library(code, [ENTRY_SYMBOL, MANIFEST_SYMBOL])
        self._manifest = Manifest.from_json(ctypes.string_at(self._library[MANIFEST_SYMBOL]))
        entry, manifest = self._library[ENTRY_SYMBOL], self._manifest
        self.kernel = Kernel(entry, manifest.scratch_bytes, manifest.may_wait)
        dtypes = [DTYPES.get(name) for name in self._manifest.parameters]
        self._format = struct.Struct(f"={Slot.ARGUMENTS}q{''.join(map(_slot_format, dtypes))}")
        self._record = c_int64 * (Slot.ARGUMENTS + len(dtypes))
        self._conversions = [(i, f) for i, dtype in enumerate(dtypes) if (f := _conversion(dtype))]

    def launch(self, grid: Grid, arguments: Sequence[Argument]) -> None:
        manifest, programs = self._manifest, grid[0] * grid[1] * grid[2]
        if programs == 0:
            return
        if programs >= 2**63:
            raise CallError("grid-limit", f"the grid {grid} has 2**63 programs or more")
        values = list(arguments)
        for place, convert in self._conversions:
            values[place] = convert(values[place])
        printer = self._printer(grid) if manifest.prints else None
        callback = ctypes.cast(printer, c_void_p).value if printer else 0
        record = self._record.from_buffer_copy(self._format.pack(*grid, 0, 0, callback, *values))
        the_pool().launch(self.kernel, ctypes.addressof(record), programs)
        if record[Slot.FAILURE]:
            program = _coordinates(record[Slot.FAILED_PROGRAM], grid)
            raise manifest.failure(record[Slot.FAILURE], program)

    def _printer(self, grid: Grid) -> Any:
        def print_tiles(number: int, program: int, scratch: int) -> None:
            memory = (ctypes.c_char * self._manifest.scratch_bytes).from_address(scratch)
            self._manifest.show(number, memoryview(memory), _coordinates(program, grid))

        return _Print(print_tiles)


def _coordinates(program: int, grid: Grid) -> Grid:
    return program % grid[0], program // grid[0] % grid[1], program // (grid[0] * grid[1])


def _slot_format(dtype: DType | None) -> str:
    """Integers take their whole slot: every machine here keeps the low bytes first."""
    if dtype is None or not dtype.is_float:
        return "q" if dtype and dtype.kind == "signed" else "Q"
    return "8s"


def _conversion(dtype: DType | None) -> Callable[[Any], Any] | None:
    if dtype is None:
        return attrgetter("address")
    if dtype.is_float:
        return lambda number: dtype.numpy.type(number).tobytes()
    return None
