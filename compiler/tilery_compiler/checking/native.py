"""Launches code that has bounds checks in it, and explains one that fails."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilery_compiler.backend import Argument, Executable, Grid, Memory
from tilery_compiler.checking.arrays import access_name, footprint, out_of_bounds
from tilery_compiler.checking.bounds import FAULT_ROWS, MARK, Fault, Site, bounds_arguments
from tilery_compiler.diagnostics import KernelError, Span
from tilery_compiler.ir.types import Array


class CheckedExecutable:
    def __init__(self, inner: Executable) -> None:
        self._inner = inner

    def launch(self, grid: Grid, arguments: Sequence[Argument]) -> None:
        areas = [footprint(argument) for argument in arguments if isinstance(argument, Memory)]
        bounds = [number for area in areas for number in bounds_arguments(area)]
        faults = np.zeros((FAULT_ROWS, len(Fault._fields)), np.int64)
        address = faults.ctypes.data
        table = Memory(address, address, address + faults.nbytes)
        try:
            self._inner.launch(grid, [*arguments, *bounds, table])
        except KernelError as error:
            _, is_check, text = error.diagnostic.message.partition(MARK)
            if not is_check:
                raise
            site = Site(*json.loads(text))
            raise _explained(site, faults, arguments, error.diagnostic.span) from None


def _explained(
    site: Site, faults: Array, arguments: Sequence[Any], span: Span | None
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
