"""A compiled kernel, loaded into this process."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, c_int64, c_void_p
from operator import attrgetter
from typing import Any

from tilery_compiler.backend import Argument, Grid
from tilery_compiler.backend.devices import Device
from tilery_compiler.backend.native import NativeExecutable, NativeLaunch, NeedsPython
from tilery_compiler.diagnostics import CallError
from tilery_compiler.ir.types import DTYPES, DType
from tilery_compiler.llvm import jit
from tilery_compiler.targets.cpu.machine import machine_for
from tilery_compiler.targets.cpu.manifest import ENTRY_SYMBOL, MANIFEST_SYMBOL, CpuManifest, Slot
from tilery_compiler.targets.cpu.runtime.interrupts import INTERRUPTED
from tilery_compiler.targets.cpu.runtime.launch_code import KernelInfo, LaunchStatus
from tilery_compiler.targets.cpu.runtime.pool import the_pool

_Print = CFUNCTYPE(None, c_int64, c_int64, c_void_p)


class CpuExecutable(NativeExecutable):
    def __init__(self, code: bytes, exports: Sequence[str] = ()) -> None:
        self._library = jit.Library(code, [ENTRY_SYMBOL, MANIFEST_SYMBOL, *exports])
        self.manifest = CpuManifest.from_json(ctypes.string_at(self._library[MANIFEST_SYMBOL]))
        entry, manifest = self._library[ENTRY_SYMBOL], self.manifest
        if missing := set(manifest.instructions).difference(machine_for(None).instructions):
            message = f"this code is for a processor with {', '.join(sorted(missing))}"
            raise CallError("wrong-machine", message, help="compile it again from an earlier stage")
        self.kernel = KernelInfo(entry, manifest.scratch_bytes, manifest.merges, manifest.may_wait)
        #: None for a pointer.
        self.parameters = dtypes = [DTYPES.get(name) for name in manifest.parameters]
        self._format = struct.Struct(f"={Slot.ARGUMENTS}q{''.join(map(_slot_format, dtypes))}")
        self._record = c_int64 * (Slot.ARGUMENTS + len(dtypes))
        self._conversions = [(i, f) for i, dtype in enumerate(dtypes) if (f := _conversion(dtype))]

    def launch(self, grid: Grid, arguments: Sequence[Argument]) -> None:
        programs = math.prod(grid)
        if programs == 0:
            return
        if programs >= 2**63:
            raise CallError("grid-limit", f"the grid {grid} has 2**63 programs or more")
        record = self._record.from_buffer_copy(self.record(grid, arguments))
        if self.manifest.prints:
            printer = self._printer(grid)
            record[Slot.PRINT] = ctypes.cast(printer, c_void_p).value or 0
        the_pool().launch(self.kernel, ctypes.addressof(record), programs)
        self._check(record)

    def record(self, grid: Grid, arguments: Sequence[Argument]) -> bytes:
        """A launch's record, laid out as `Slot` says."""
        values = list(arguments)
        for place, convert in self._conversions:
            values[place] = convert(values[place])
        return self._format.pack(*grid, 0, 0, 0, 0, *values)

    def native(self, device: Device | None) -> NativeLaunch:
        if self.manifest.prints:
            raise NeedsPython("its kernel prints")
        addresses = the_pool().entry, the_pool().threads, ctypes.addressof(self.kernel)
        return NativeLaunch(*addresses, self.parameters, self.record, self._conclude)

    def _conclude(self, address: int, status: int) -> None:
        record = self._record.from_address(address)
        if status != LaunchStatus.DONE:
            the_pool().launch(self.kernel, address, math.prod(record[: Slot.FAILURE]))
        self._check(record)

    def _check(self, record: Any) -> None:
        if record[Slot.FAILURE] == INTERRUPTED:
            the_pool().watch.reraise()
        if record[Slot.FAILURE]:
            program = _coordinates(record[Slot.FAILED_PROGRAM], record[: Slot.FAILURE])
            raise self.manifest.failure(record[Slot.FAILURE], program)

    def _printer(self, grid: Grid) -> Any:
        def print_tiles(number: int, program: int, scratch: int) -> None:
            memory = (ctypes.c_char * self.manifest.scratch_bytes).from_address(scratch)
            self.manifest.show(number, memoryview(memory), _coordinates(program, grid))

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
