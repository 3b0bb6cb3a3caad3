"""What a target can find out about its code as it runs.

profiler = target.profiler()
probe = profiler.probe(compilation.artifact, compilation.options)
with profiler.watching():
    probe.launch(grid, arguments)
reading = probe.reading()
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from tilery_compiler.backend import Artifact, Executable, Options
from tilery_compiler.diagnostics import Diagnostic, Span
from tilery_compiler.ir.types import DType


class CodeLine(NamedTuple):
    text: str
    #: None for a label, or for an instruction that serves the whole kernel.
    span: Span | None = None
    #: How often it was sampled, or simulated.
    weight: int = 0


class Note(NamedTuple):
    """What costs, and what to try. It concerns the code in its span or, without one, all."""

    finding: Diagnostic
    #: The weight of what it concerns, if that is spread over other spans too.
    weight: int | None = None


@dataclass
class Reading:
    """What one kernel's launches have shown."""

    code: list[CodeLine]
    notes: list[Note]
    #: Figures for the whole kernel, by their titles.
    facts: dict[str, str] = field(default_factory=dict)
    #: Counts for each place, by their titles.
    counts: dict[str, Counter[Span]] = field(default_factory=dict)


class Peaks(NamedTuple):
    """In each second."""

    operations: float
    bytes: float


class Probe(Executable, Protocol):
    """A kernel's code, made so that it can be watched."""

    def reading(self) -> Reading: ...


class Profiler(ABC):
    #: The name of the target whose kernels it takes.
    target: str
    #: Those that a launch may use, if it is timed.
    threads: int = 0
    #: Why its weights are all 0 on this system, if they are.
    obstacle: str | None = None

    @abstractmethod
    def probe(self, artifact: Callable[[str], Artifact], options: Options) -> Probe:
        """`artifact` gives a stage of the kernel's compilation."""

    def watching(self) -> AbstractContextManager[None]:
        """Surrounds the launches that are to count."""
        return nullcontext()

    def peaks(self, dtype: DType, read: int, written: int) -> Peaks | None:
        """Measures the machine's best at arithmetic, and at moving as many bytes as these."""
        return None
