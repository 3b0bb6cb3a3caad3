"""What a launch must know about a compiled kernel. It travels inside the machine code, as JSON."""

from __future__ import annotations

import enum
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

from tilery_compiler.backend.native import Word
from tilery_compiler.diagnostics import KernelError
from tilery_compiler.progress import deadlock
from tilery_compiler.reports import Reports

#: `void run(i64 *record, void *scratch, i64 begin, i64 end)` runs a range of programs, numbered
#: with the grid's first axis fastest, or the axis along which they are merged.
ENTRY_SYMBOL = "tilery_run"
MANIFEST_SYMBOL = "tilery_manifest"
#: Marks a failure of a spin loop, whose place is listed among the assertions.
DEADLOCK = 2**32


class Slot(enum.IntEnum):
    """The 8-byte slots of a launch's record. Each argument starts its slot."""

    GRID = Word.GRID
    #: 0, the number of the first assertion that failed, that plus `DEADLOCK`, or `INTERRUPTED`.
    FAILURE = Word.FAILURE
    FAILED_PROGRAM = 4
    #: `void print(i64 number, i64 program, void *scratch)`
    PRINT = 5
    #: Null, the `SignalWatch` of interrupts.py, or the `CooperativeGrid` of cooperative.py.
    WATCH = 6
    ARGUMENTS = Word.ARGUMENTS


@dataclass
class CpuManifest(Reports):
    #: Element types by name.
    parameters: list[str]
    scratch_bytes: int = 0
    #: Roughly the instructions that a program takes, or None if it has loops.
    work: int | None = None
    #: How many neighbouring programs a thread runs as one, if it is given them together.
    merges: int = 1
    #: Whether a program may wait for another, so that they must be run by a `CooperativeGrid`.
    may_wait: bool = False
    #: What a processor must have, as `Machine` names it.
    instructions: list[str] = field(default_factory=list)

    def failure(self, number: int, program: Sequence[int]) -> KernelError:
        error = super().failure(number & ~DEADLOCK, program)
        return deadlock(error.diagnostic.span, program) if number & DEADLOCK else error

    def to_llvm(self) -> str:
        text = json.dumps(asdict(self))
        escaped = text.replace("\\", "\\5C").replace('"', "\\22")
        return f'@{MANIFEST_SYMBOL} = constant [{len(text) + 1} x i8] c"{escaped}\\00"\n'
