"""PTX that we compiled, run on host arrays as a driver would run it on a device."""

from __future__ import annotations

from collections.abc import Sequence

from tilery_compiler.backend import Argument, BoundedPointer, Grid
from tilery_compiler.diagnostics import Span
from tilery_compiler.targets.nvidia.ptx.manifest import Manifest
from tilery_compiler.targets.nvidia.simulator.kernel import DecodedKernel
from tilery_compiler.targets.nvidia.simulator.memory import Region, aligned_zeros
from tilery_compiler.targets.nvidia.simulator.parser import parse
from tilery_compiler.targets.nvidia.simulator.syntax import Location
from tilery_compiler.targets.nvidia.simulator.tensor_maps import pack_map

#: So few that persistent blocks run several programs each, even of a small grid.
_MULTIPROCESSORS = 2


class SimulatedExecutable:
    def __init__(self, ptx: str, is_cooperative: bool = False) -> None:
        """Every launch is as good as cooperative: programs start when others wait for them."""
        self._manifest, self._module = Manifest.from_ptx(ptx), parse(ptx)
        self._kernel = DecodedKernel(self._module, self._manifest.entry, self._locate)

    def launch(self, grid: Grid, arguments: Sequence[Argument]) -> None:
        if 0 in grid:
            return
        manifest = self._manifest
        regions = [
            Region(argument.start, argument.stop, f"argument {place + 1}", argument.address)
            for place, argument in enumerate(arguments)
            if isinstance(argument, BoundedPointer)
        ]
        report = aligned_zeros(manifest.report_bytes, 16)
        if report.size:
            regions.append(Region.of(report, "the launch's report"))
        parameters = manifest.encode(grid, arguments, report.ctypes.data, pack_map)
        try:
            self._kernel.launch(
                manifest.blocks(grid, _MULTIPROCESSORS),
                parameters,
                regions,
                threads=manifest.threads,
                cluster=manifest.cluster,
                keeps_order=True,
                shared_bytes=manifest.shared_bytes,
            )
        finally:
            if report.size:
                manifest.deliver(report.data)

    def spans(self) -> dict[int, Span | None]:
        """The source of each instruction, by its line of PTX."""
        code = self._kernel.entry.instructions
        return {each.line: each.location and self._locate(each.location) for each in code}

    def _locate(self, location: Location) -> Span | None:
        name = self._module.files.get(location.file)
        if name is None:
            return None
        return self._manifest.span(name, location.line, max(1, location.column))
