"""A measurement by source line, in the words and figures that the terminal and the page share."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import NamedTuple

from tilery.profiling.measuring import KernelRun, Measurement
from tilery.tuning.calls import duration
from tilery_compiler.backend.profiles import Note
from tilery_compiler.backend.target import target_named
from tilery_compiler.diagnostics import Diagnostic, Source, Span

#: Notes on code that takes less are left out.
LEAST_SHARE = 0.03
#: With fewer samples than this, a share is too uncertain to hide a note.
_ENOUGH_SAMPLES = 30
#: Threads get a note if they can be busy for less than this share of a launch of these seconds.
_BUSY_ENOUGH, _WORTH_SPREADING = 0.8, 1e-4

#: The notes that other tiles may mend, and how a declared kernel gets those.
_OF_TILES = ("large-tiles", "small-product", "spill")
_RETILING = "`tilery tune` tries other tiles, and `launch.tiles` in a spec sets them"
_HEADER = re.compile(r"\s*(kernel|fn|def)\s+\w+\s*\(")


class FileLine(NamedTuple):
    file: str
    line: int

    @staticmethod
    def of(span: Span) -> FileLine:
        return FileLine(span.source.name, span.line)


@dataclass
class SourceLine:
    text: str
    #: Of the time or, on a simulator, of the instructions.
    share: float = 0.0
    counts: Counter[str] = field(default_factory=Counter)


class Report:
    def __init__(self, measurement: Measurement) -> None:
        self.measurement, self.kernels = measurement, measurement.kernels
        self.title = f"{measurement.name} on {measurement.target}"
        self.is_timed = not target_named(measurement.target).is_emulated
        self._threads = measurement.threads
        self.seconds = sum(kernel.seconds for kernel in self.kernels)
        self.operations = sum(kernel.work.operations.total() for kernel in self.kernels)
        self.bytes = sum(sum(kernel.work.traffic) for kernel in self.kernels)
        self.weight = sum(map(_weight, self.kernels))
        #: What shares are of.
        self.unit = "time" if self.is_timed else "instructions"
        #: Those of every kernel and helper that ran, in order.
        self.lines: dict[FileLine, SourceLine] = {}
        spans = (op.span for kernel in self.kernels for op in kernel.optimized.body.walk())
        # Simulated code names only a file, a line and a column.
        self._spans = {str(each): each for span in spans for each in (span, *span.callers())}
        for span in (span for kernel in self.kernels for span in self._busy_spans(kernel)):
            for each in (span, *span.callers()):
                self._add_definition(each.source, each.line)
        files = list(dict.fromkeys(place.file for place in self.lines))
        order = sorted(self.lines, key=lambda place: (files.index(place.file), place.line))
        self.lines = {place: self.lines[place] for place in order}
        for kernel in self.kernels:
            self._add_figures(kernel)
        #: The titles of the lines' counts.
        self.columns = [*dict.fromkeys(name for k in self.kernels for name in self._counts(k))]
        notes = self._ranked_notes()
        hides = self.is_timed and self.weight >= _ENOUGH_SAMPLES
        #: With the share that each concerns, largest first.
        self.notes = [(share, note) for share, note in notes if share >= LEAST_SHARE or not hides]
        self.hidden_notes = len(notes) - len(self.notes)

    def share_of(self, kernel: KernelRun) -> float:
        if self.is_timed:
            return kernel.seconds / self.seconds
        return _weight(kernel) / max(self.weight, 1)

    def code_shares(self, kernel: KernelRun) -> list[float]:
        """For each line of its machine code."""
        each = self.share_of(kernel) / max(_weight(kernel), 1)
        return [line.weight * each for line in kernel.reading.code]

    def summary(self) -> Iterator[tuple[str, str]]:
        measurement, peaks = self.measurement, self.measurement.peaks
        yield "with", ", ".join(f"{name}={text}" for name, text in measurement.arguments.items())
        if self.is_timed:
            how = f"the shares are from {self.weight:,} samples"
            if measurement.obstacle:
                how = f"lines have no shares: {measurement.obstacle}"
            elif self.weight < _ENOUGH_SAMPLES:
                how += ", which is too few: give larger sizes, or more --seconds"
            yield "time", f"{duration(self.seconds)} at best, with {self._threads} threads; {how}"
        else:
            yield "simulated", f"{self.weight:,} instructions of warps; a simulator has no time"
        if peaks:
            done = self._rate(self.operations, peaks.operations, "op")
            yield "arithmetic", f"{done} of {measurement.dtype} multiply-adds"
            moved = self._rate(self.bytes, peaks.bytes, "B")
            yield "memory", f"{moved} of a loop that only moves as much"
        if measurement.copied:
            names = ", ".join(measurement.copied)
            yield "copies", f"{names}, for strides that the kernel cannot take; that is not timed"
        for kernel in self.kernels:
            share = f", {self.share_of(kernel):.0%} of the {self.unit}" * (len(self.kernels) > 1)
            yield "launch", f"{kernel.name}: {_programs(kernel.programs)}{share}"
            yield from ((f"  {title}", text) for title, text in kernel.reading.facts.items())

    def _rate(self, amount: int, peak: float, unit: str) -> str:
        rate = amount / self.seconds
        done = f"{scaled(amount, unit)} at {scaled(rate, f'{unit}/s')}"
        return f"{done}: {rate / peak:.0%} of the {scaled(peak, f'{unit}/s')}"

    def _busy_spans(self, kernel: KernelRun) -> Iterator[Span]:
        sampled = (line.span for line in kernel.reading.code if line.span and line.weight)
        counted = (span for counts in self._counts(kernel).values() for span in counts)
        yield kernel.span
        for name in dict.fromkeys(map(str, (*counted, *sampled))):
            if name in self._spans:
                yield self._spans[name]

    def _add_definition(self, source: Source, number: int) -> None:
        """Adds the lines of the kernel or helper in which a line stands."""
        if FileLine(source.name, number) in self.lines:
            return
        headers = (n for n in range(number, 0, -1) if _HEADER.match(source.line(n) or ""))
        first = next(headers, number)
        depth, last = _indent(source.line(first) or ""), first
        while (text := source.line(last + 1)) is not None and (
            _indent(text) > depth or text.strip()[:1] in ("", ")", "}")
        ):
            last += 1
        while last > first and not (source.line(last) or "").strip():
            last -= 1
        for n in range(first, last + 1) if number <= last else (number,):
            self.lines.setdefault(FileLine(source.name, n), SourceLine(source.line(n) or ""))

    def _line_at(self, span: Span | None, kernel: KernelRun) -> SourceLine:
        """What belongs to no line goes to the kernel's first."""
        return (
            self.lines.get(FileLine.of(span or kernel.span)) or self.lines[FileLine.of(kernel.span)]
        )

    def _counts(self, kernel: KernelRun) -> Mapping[str, Counter[Span]]:
        work = {"operations": kernel.work.operations, "bytes": kernel.work.accessed}
        return work if self.is_timed else kernel.reading.counts

    def _add_figures(self, kernel: KernelRun) -> None:
        for line, share in zip(kernel.reading.code, self.code_shares(kernel), strict=True):
            self._line_at(line.span, kernel).share += share
        if self.weight and not _weight(kernel):
            self._line_at(None, kernel).share += self.share_of(kernel)
        for title, counts in self._counts(kernel).items():
            for span, count in counts.items():
                self._line_at(span, kernel).counts[title] += count

    def _ranked_notes(self) -> list[tuple[float, Diagnostic]]:
        """Those that say the same of one line become one, at the span that takes most."""
        alike: dict[tuple[str, str, FileLine], list[tuple[float, Diagnostic]]] = defaultdict(list)
        for kernel in self.kernels:
            weights = Counter[Span | None]()
            for line in kernel.reading.code:
                weights[line.span] += line.weight
            whole, each = self.share_of(kernel), self.share_of(kernel) / max(_weight(kernel), 1)
            for note, weight in (*map(Note, self._idle_threads(kernel)), *kernel.reading.notes):
                span = note.span or kernel.span
                span = span if self.is_timed else self._spans.get(str(span), span)
                if kernel.schedule and note.code in _OF_TILES:
                    note = replace(note, help=f"{note.help}; {_RETILING}")
                if weight is None:
                    weight = sum(n for inner, n in weights.items() if _lies_in(inner, span))
                found = weight * each if note.span else whole, replace(note, span=span)
                alike[note.code, note.message, FileLine.of(span)].append(found)
        merged = (
            (min(sum(share for share, _ in notes), 1), max(notes, key=itemgetter(0))[1])
            for notes in alike.values()
        )
        return sorted(merged, key=itemgetter(0), reverse=True)

    def _idle_threads(self, kernel: KernelRun) -> Iterator[Diagnostic]:
        if kernel.seconds < _WORTH_SPREADING:
            return
        threads, programs, longest = self._threads, kernel.programs, kernel.work.longest_program
        turns = math.ceil(programs / threads)
        if programs / (turns * threads) < _BUSY_ENOUGH:
            cause = f"{_programs(programs)} cannot keep {threads} threads busy"
            hint = "spread the work over more programs: smaller tiles, or a grid axis for a loop"
        elif longest * threads * _BUSY_ENOUGH > 1:
            cause = f"one program does {longest:.0%} of the work, while other threads have none"
            hint = "cut the longest loops into parts that programs share"
        else:
            return
        if kernel.schedule:
            hint = "set smaller `launch.tiles` in a spec, or give the call more independent rows"
        yield Diagnostic("idle-threads", cause, help=hint)


def scaled(amount: float, unit: str = "") -> str:
    """Such as `12.3 MB`."""
    rounded = float(f"{amount:.3g}")
    power = min(int(math.log10(max(rounded, 1))) // 3, 5)
    return f"{rounded / 1000**power:.3g} {' kMGTP'[power].strip()}{unit}".rstrip()


def _lies_in(inner: Span | None, outer: Span) -> bool:
    if inner is None or FileLine.of(inner) != FileLine.of(outer):
        return False
    return outer.column <= inner.column <= outer.column + outer.length - inner.length


def _programs(count: int) -> str:
    return f"{count:,} program{'s' * (count != 1)}"


def _weight(kernel: KernelRun) -> int:
    return sum(line.weight for line in kernel.reading.code)


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip())
