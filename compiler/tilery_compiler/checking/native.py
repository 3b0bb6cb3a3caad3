"""Launches code that has bounds checks in it, and explains one that fails."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tilery_compiler.backend import Argument, BoundedPointer, Executable, Grid
from tilery_compiler.backend.devices import Device, DeviceBuffer, DeviceExecutable, Stream
from tilery_compiler.checking.arrays import access_name, footprint, out_of_bounds
from tilery_compiler.checking.bounds import FAULT_ROWS, MARK, CheckedAccess, Fault, bounds_arguments
from tilery_compiler.diagnostics import KernelError, Span
from tilery_compiler.ir.types import Array

_TABLE_SHAPE = FAULT_ROWS, len(Fault._fields)
_TABLE_BYTES = 8 * math.prod(_TABLE_SHAPE)


def checked(inner: Executable) -> Executable:
    return _OnDevice(inner) if isinstance(inner, DeviceExecutable) else _OnHost(inner)


class _OnHost:
    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def launch(self, grid: Grid, arguments: Sequence[Argument]) -> None:
        faults = np.zeros(_TABLE_SHAPE, np.int64)
        with _explaining(arguments, lambda: faults):
            self._inner.launch(grid, _with_bounds(arguments, faults.ctypes.data))


class _OnDevice(_OnHost, DeviceExecutable):
    """A check is an assertion, so a launch waits for its kernel."""

    def on(self, device: Device) -> object:
        return self._inner.on(device)

    def prepare(
        self, stream: Stream, grid: Grid, arguments: Sequence[Argument]
    ) -> Callable[[], None]:
        table = DeviceBuffer(stream.device, _TABLE_BYTES)
        enqueue = self._inner.prepare(stream, grid, _with_bounds(arguments, table.address))

        def faults() -> Array:
            return stream.download(table.address, _TABLE_BYTES).view(np.int64).reshape(_TABLE_SHAPE)

        def launch() -> None:
            stream.clear(table.address, _TABLE_BYTES)
            with _explaining(arguments, faults):
                enqueue()

        return launch


def _with_bounds(arguments: Sequence[Argument], table: int) -> list[Argument]:
    areas = [footprint(argument) for argument in arguments if isinstance(argument, BoundedPointer)]
    bounds = [number for area in areas for number in bounds_arguments(area)]
    return [*arguments, *bounds, BoundedPointer(table, table, table + _TABLE_BYTES)]


@contextmanager
def _explaining(arguments: Sequence[Argument], faults: Callable[[], Array]) -> Iterator[None]:
    try:
        yield
    except KernelError as error:
        _, is_check, text = error.diagnostic.message.partition(MARK)
        if not is_check:
            raise
        site = CheckedAccess(*json.loads(text))
        raise _explained(site, faults(), arguments, error.diagnostic.span) from None


def _explained(
    site: CheckedAccess, faults: Array, arguments: Sequence[Any], span: Span | None
) -> KernelError:
    fault = Fault(*faults[site.number % FAULT_ROWS].tolist())
    if fault.site != site.number:
        names = " and ".join(f"`{name}`" for name in site.origins)
        hint = "the interpreter tells the program and the element"
        return KernelError(
            "out-of-bounds", f"`{site.kind}` reaches outside {names}", span, help=hint
        )
    memories = {name: arguments[place] for name, place in site.origins.items()}
    lane = list(map(int, np.unravel_index(fault.lane, site.shape)))
    access = access_name(site.kind, (fault.x, fault.y, fault.z), lane)
    address = next(iter(memories.values())).address + fault.offset
    return out_of_bounds(access, span, address, site.size, memories)
