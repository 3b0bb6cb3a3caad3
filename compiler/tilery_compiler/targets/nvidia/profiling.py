"""What a kernel takes of a GPU: registers, shared memory, occupancy, and the simulator's counts."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from tilery_compiler.backend import Argument, Artifact, Grid, Options, OutOfResources
from tilery_compiler.backend.profiles import CodeLine, Note, Probe, Profiler, Reading
from tilery_compiler.backend.target import DeviceProperties
from tilery_compiler.diagnostics import CallError, Diagnostic, Span
from tilery_compiler.targets.nvidia.assemble import Cubin, to_cubin
from tilery_compiler.targets.nvidia.chip import Chip
from tilery_compiler.targets.nvidia.ptx.manifest import Manifest
from tilery_compiler.targets.nvidia.simulator.executable import SimulatedExecutable
from tilery_compiler.targets.nvidia.simulator.profile import Cost, Profile, profiling

#: The system keeps this much shared memory for each block.
_RESERVED_BYTES = 1024
#: A multiprocessor's registers are in so many files, and a thread gets a multiple of so many.
_REGISTER_FILES, _REGISTER_STEP = 4, 8
#: An access gets a note if it takes this many times what it needs, and this share of all.
_WASTE_NOTED, _SHARE_NOTED = 1.5, 0.05

_UNITS = {"global": "sectors", "shared": "shared passes"}


class SimulatorProfiler(Profiler):
    def __init__(self, chip: Chip, device: DeviceProperties) -> None:
        self.target, self._chip, self._device = f"sim:{device.model}", chip, device

    def probe(self, artifact: Callable[[str], Artifact], options: Options) -> Probe:
        return _Probe(str(artifact("ptx")), self._chip, self._device)


def resident_blocks(
    chip: Chip, device: DeviceProperties, threads: int, shared_bytes: int, registers: int | None
) -> tuple[int, str]:
    """How many blocks a multiprocessor holds at once, and what limits that."""
    limits = {
        "threads": device.threads_per_multiprocessor // threads,
        "the number of blocks": chip.resident_blocks,
        "shared memory": (chip.shared_bytes + _RESERVED_BYTES) // (shared_bytes + _RESERVED_BYTES),
    }
    if registers:
        for_warp = -(-registers // _REGISTER_STEP) * _REGISTER_STEP * device.warp_size
        warps = device.registers_per_multiprocessor // _REGISTER_FILES // for_warp * _REGISTER_FILES
        limits["registers"] = warps // (threads // device.warp_size)
    cause = min(limits, key=limits.__getitem__)
    return limits[cause], cause


class _Probe:
    def __init__(self, ptx: str, chip: Chip, device: DeviceProperties) -> None:
        self._ptx, self._chip, self._device = ptx, chip, device
        self._manifest, self._profile, self._blocks = Manifest.from_ptx(ptx), Profile(), 0
        if self._manifest.shared_bytes > chip.shared_bytes:
            raise OutOfResources(self._manifest.shared_bytes, chip.shared_bytes, "shared memory")
        self._executable = SimulatedExecutable(ptx)

    def launch(self, grid: Grid, arguments: Sequence[Argument]) -> None:
        self._blocks = math.prod(self._manifest.blocks(grid, self._device.multiprocessors))
        with profiling(self._profile):
            self._executable.launch(grid, arguments)

    def reading(self) -> Reading:
        try:
            cubin = to_cubin(self._ptx, self._chip)
        except CallError:  # there is no assembler
            cubin = None
        counts: dict[str, Counter[Span]] = {unit: Counter() for unit in _UNITS.values()}
        for site, cost in self._profile.costs.items():
            counts[_UNITS[site.space]][site.span] += cost.taken
        notes = [Note(each) for each in (*self._wasteful_accesses(), *self._spills(cubin))]
        return Reading(list(self._code()), notes, self._facts(cubin), counts)

    def _code(self) -> Iterator[CodeLine]:
        spans, lines, span = self._executable.spans(), self._ptx.split("\n"), None
        for number in range(min(spans), max(spans) + 1):
            words = lines[number - 1].partition("//")[0].split()
            if number in spans:
                # An instruction without a source line is charged to the last that had one.
                span = own if (own := spans[number]) and own.line else span
                yield CodeLine(f"  {' '.join(words)}", span, self._profile.issued[number])
            elif words and words[0].startswith("$L__BB"):
                yield CodeLine(words[0])

    def _facts(self, cubin: Cubin | None) -> dict[str, str]:
        threads, shared = self._manifest.threads, self._manifest.shared_bytes
        registers = cubin.registers if cubin else None
        blocks, cause = resident_blocks(self._chip, self._device, threads, shared, registers)
        share = blocks * threads / self._device.threads_per_multiprocessor
        unknown = "not known without `pip install 'tilery[nvjitlink]'`"
        facts = {
            "registers": f"{registers} for each of {threads} threads" if registers else unknown,
            "shared": f"{shared:,} bytes",
            "occupancy": f"{'' if registers else 'at most '}{share:.0%}: "
            f"a multiprocessor holds {blocks}, limited by {cause}",
        }
        if self._blocks < (count := self._device.multiprocessors):
            facts["grid"] = f"at these sizes, only {self._blocks} of {count} multiprocessors work"
        for title, figure, remark in filter(lambda row: row[0], self._profile.rows()):
            summary = f"{figure}: {remark}"
            facts[title] = f"{facts[title]}; {summary}" if title in facts else summary
        return facts

    def _wasteful_accesses(self) -> Iterator[Diagnostic]:
        merged: dict[tuple[Span, str, str], Cost] = defaultdict(Cost)
        for site, cost in self._profile.costs.items():
            merged[site.span, site.space, site.verb].add(cost)
        for (span, space, verb), cost in merged.items():
            if cost.taken < _SHARE_NOTED * self._profile.total(space).taken:
                continue
            ratio = cost.taken / max(cost.needed, 1)
            if verb == "atomic" and space == "global":
                message = "atomics on one address wait for each other"
                hint = "combine within a program first, or write partial results for a second step"
                yield Diagnostic("atomic", message, span, help=hint)
            elif ratio >= _WASTE_NOTED and space == "global":
                message = f"this {verb} moves {ratio:.1f}x the sectors that its bytes need"
                hint = (
                    "let neighbouring lanes reach neighbouring elements, 32 bytes or more in a row"
                )
                yield Diagnostic("uncoalesced", message, span, help=hint)
            elif ratio >= _WASTE_NOTED:
                message = (
                    f"this {verb} takes {ratio:.1f}x the passes over shared memory that it needs"
                )
                hint = "try another shape of tile, or another `num_warps`"
                yield Diagnostic("bank-conflict", message, span, help=hint)

    def _spills(self, cubin: Cubin | None) -> Iterator[Diagnostic]:
        if cubin and cubin.spilled_bytes:
            message = f"registers run out, and each thread spills {cubin.spilled_bytes:,} bytes"
            yield Diagnostic("spill", message, help="use smaller tiles, or a higher `num_warps`")
