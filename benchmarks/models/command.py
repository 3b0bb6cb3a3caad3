"""`python -m benchmarks models`: checks each case, times it, and prints tables as Markdown."""

from __future__ import annotations

import os
import statistics
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Annotated, Any

import torch
import typer
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.timing import keep_freed_memory, median_seconds, peak_megabytes
from tilery.inductor import compile_graph
from tilery_compiler.llvm import jit
from tilery_compiler.targets.cpu.runtime.pool import thread_count

if TYPE_CHECKING:
    from benchmarks.models.cases import Case

_EAGER, _THEIRS, _OURS = "Eager", "Inductor", "Tilery"
_BACKENDS: dict[str, Any] = {_THEIRS: "inductor", _OURS: compile_graph}
#: Of the largest value.
_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Result:
    seconds: Mapping[str, float]
    first_calls: Mapping[str, float]
    megabytes: Mapping[str, float | None]

    @property
    def speedup(self) -> float:
        return min(self.seconds[_EAGER], self.seconds[_THEIRS]) / self.seconds[_OURS]


def measure(case: Case, rounds: int) -> Result:
    torch.compiler.reset()
    calls, first_calls = {_EAGER: partial(case.run, case.function)}, {}
    expected = calls[_EAGER]()
    with torch._inductor.config.patch(freezing=case.is_frozen):
        for name, backend in _BACKENDS.items():
            compiled = torch.compile(case.function, backend=backend, dynamic=False)
            calls[name], start = partial(case.run, compiled), time.perf_counter()
            result = calls[name]()
            first_calls[name] = time.perf_counter() - start
            allowed = _TOLERANCE * float(expected.abs().max())
            torch.testing.assert_close(result, expected, atol=allowed, rtol=0)
        megabytes = {name: peak_megabytes(call) for name, call in calls.items()}
        return Result(median_seconds(calls, rounds), first_calls, megabytes)


def table(title: str, results: Mapping[str, Result]) -> Table:
    contenders = _EAGER, *_BACKENDS
    filled = Table(title, box=box.MARKDOWN)
    for heading in (*(f"{name} ms" for name in contenders), "Ratio", "First calls s", "MB"):
        filled.add_column(heading, justify="right")
    for name, r in results.items():
        times = (f"{r.seconds[contender] * 1e3:.2f}" for contender in contenders)
        peaks = " / ".join(f"{peak:.0f}" for peak in r.megabytes.values() if peak is not None)
        filled.add_row(name, *times, f"{r.speedup:.2f}x", _first_calls(r), peaks)
    mean = statistics.geometric_mean(r.speedup for r in results.values())
    filled.add_row("geometric mean", "", "", "", f"{mean:.2f}x")
    return filled


def _first_calls(result: Result) -> str:
    return " / ".join(f"{seconds:.1f}" for seconds in result.first_calls.values())


def main(
    names: Annotated[
        list[str] | None, typer.Argument(help="models, held_out, functions, or the names of some.")
    ] = None,
    rounds: Annotated[int, typer.Option(help="Turns that each contender gets.", min=1)] = 7,
) -> None:
    """Times the back end `tilery` beside eager PyTorch and Inductor's C++, from empty caches."""
    from benchmarks.models import cases, held_out

    groups = {"models": cases.MODELS, "held_out": held_out.MODELS, "functions": cases.FUNCTIONS}
    wanted = set(names or groups)
    if unknown := wanted - {*groups, *chain(*groups.values())}:
        raise typer.BadParameter(f"there is no {', '.join(sorted(unknown))}")
    keep_freed_memory()
    console = Console(width=200, highlight=False)
    console.print(f"{jit.host().cpu}, {thread_count()} threads, PyTorch {torch.__version__}")
    with tempfile.TemporaryDirectory() as empty:
        os.environ.update(TILERY_CACHE_DIR=empty, TORCHINDUCTOR_CACHE_DIR=empty)
        # What a process pays once is kept out of the rows: imports, and C++'s probes and header.
        start = measure(cases.Case(lambda x: x + 1, (torch.ones(8),)), rounds=1)
        console.print(f"First calls of `x + 1`, {' / '.join(_BACKENDS)}: {_first_calls(start)} s")
        for group, members in groups.items():
            torch.manual_seed(0)
            chosen = {name: make for name, make in members.items() if wanted & {group, name}}
            if results := {name: measure(make(), rounds) for name, make in chosen.items()}:
                console.print(table(group.capitalize(), results))
