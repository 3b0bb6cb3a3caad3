"""Finds where a kernel's time goes, without adding an instruction to it.

listing.py   the kernel's code, with the address and the source of each instruction
sampler.py   notes, at each tick of the system's timer, the address that is running
peaks.py     the machine's best at arithmetic and at moving bytes
"""

from __future__ import annotations

import ctypes
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tilery_compiler.backend import Artifact, Options
from tilery_compiler.backend.profiles import CodeLine, Note, Peaks, Probe, Profiler, Reading
from tilery_compiler.diagnostics import Diagnostic, Span
from tilery_compiler.ir.core import Function
from tilery_compiler.ir.types import DType
from tilery_compiler.system import HOST
from tilery_compiler.targets.cpu.explain import findings, reshaping
from tilery_compiler.targets.cpu.machine import Machine
from tilery_compiler.targets.cpu.manifest import ENTRY_SYMBOL
from tilery_compiler.targets.cpu.profiling import peaks, sampler
from tilery_compiler.targets.cpu.profiling.listing import OFFSETS_SYMBOL, Listing
from tilery_compiler.targets.cpu.runtime.executable import CpuExecutable
from tilery_compiler.targets.cpu.runtime.pool import thread_count

#: A few spills are usual. They get a note from this share of a kernel's samples, and so many, on.
_SPILL_SHARE, _SPILL_SAMPLES = 0.15, 10


class CpuProfiler(Profiler):
    def __init__(self, target: str, machine: Machine) -> None:
        self.target, self._machine, self._samples = target, machine, list[int]()
        self.threads, self.obstacle = thread_count(), sampler.obstacle()

    def probe(self, artifact: Callable[[str], Artifact], options: Options) -> Probe:
        function = artifact("cpu")
        assert isinstance(function, Function)
        return _Probe(function, self._machine, options.extern_libs, self._samples)

    @contextmanager
    def watching(self) -> Iterator[None]:
        if self.obstacle:
            yield
            return
        with sampler.sampling(self._samples):
            yield

    def peaks(self, dtype: DType, read: int, written: int) -> Peaks:
        return Peaks(
            peaks.operations_per_second(self._machine, dtype),
            peaks.bytes_per_second(self._machine, read, written),
        )


class _Probe(CpuExecutable):
    def __init__(
        self, function: Function, machine: Machine, libraries: Sequence[bytes], samples: list[int]
    ) -> None:
        self._function, self._machine, self._samples = function, machine, samples
        self._listing = Listing(function, machine, libraries)
        super().__init__(self._listing.machine_code(), [OFFSETS_SYMBOL])

    def reading(self) -> Reading:
        weights = self._weights()
        code = [line._replace(weight=weights[n]) for n, line in enumerate(self._listing.lines)]
        notes = [Note(each) for each in findings(self._function, self._machine)]
        # A small product's loops spill addresses, and smaller tiles would only make that worse.
        if all(note.finding.code != "small-product" for note in notes):
            notes += self._spills(code)
        notes += self._scratch()
        reshaped = reshaping(self._function, self._machine)
        return Reading(code, notes, {"tiles": reshaped} if reshaped else {})

    def addresses(self) -> list[int]:
        """Of each instruction, and then of the end."""
        table = ctypes.c_uint32 * (len(self._listing.instructions) + 1)
        offsets = table.from_address(self._library[OFFSETS_SYMBOL])
        return [self._library[ENTRY_SYMBOL] + offset for offset in offsets]

    def _weights(self) -> Counter[int]:
        """Samples by the listing's lines."""
        places, addresses = self._listing.instructions, self.addresses()
        found = (bisect_right(addresses, sample) - 1 for sample in self._samples)
        # An interrupt waits for the instruction at hand to finish, and so shows the next one.
        sampled = (places[n] for n in found if 0 <= n < len(places))
        return Counter(map(self._listing.predecessor, sampled))

    def _spills(self, code: Sequence[CodeLine]) -> Iterator[Note]:
        spent = Counter[Span | None]()
        for line in (code[n] for n in self._listing.spills):
            spent[line.span] += line.weight
        if spent.total() >= max(_SPILL_SHARE * sum(line.weight for line in code), _SPILL_SAMPLES):
            message = "registers run out, so values are saved and loaded again, most of all here"
            hint = "keep fewer values in use at once: try smaller tiles, or two passes"
            span = spent.most_common(1)[0][0]
            yield Note(Diagnostic("spill", message, span, help=hint), spent.total())

    def _scratch(self) -> Iterator[Note]:
        size, cache = self.manifest.scratch_bytes, HOST.caches().get(2)
        if cache and size > 2 * cache.nearest:
            message = f"a program's tiles take {size / 1e6:.1f} MB, more than a core's cache"
            yield Note(Diagnostic("large-tiles", message, help="use smaller tiles"))
