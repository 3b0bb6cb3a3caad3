"""`python -m benchmarks declared`: checks each row, times it, and prints a table as Markdown."""

from __future__ import annotations

import json
import os
import statistics
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from rich import box
from rich.console import Console
from rich.markup import escape
from rich.table import Table

import tilery
from benchmarks import declared
from benchmarks.declared.row import Row
from benchmarks.timing import Call, keep_freed_memory, median_seconds
from tilery_compiler.llvm import jit
from tilery_compiler.targets.cpu.runtime.pool import thread_count

_OURS = "Tilery"


@dataclass(frozen=True)
class Result:
    """Times are in milliseconds. A row that Tilery fails has a `fault`, and no time of its own."""

    row: Row
    peers: Mapping[str, float]
    ours: float = 0
    first_call: float = 0
    fault: str | None = None

    @property
    def fastest_peer(self) -> str:
        return min(self.peers, key=self.peers.__getitem__)

    @property
    def speedup(self) -> float:
        return self.peers[self.fastest_peer] / self.ours


def measure(row: Row, rounds: int, saved: Mapping[str, float] | None = None) -> Result:
    """Times the peers too, unless their `saved` times are given."""
    arguments = row.arguments()
    expected = row.expected(arguments)
    calls: dict[str, Call] = {}
    own, first_call = row.private(arguments), 0.0
    try:
        start = time.perf_counter()
        results = row.results(op := declared.op(row.name), own)
        first_call = (time.perf_counter() - start) * 1e3
        if not (fault := row.fault(results, expected)):
            calls[_OURS] = partial(op, *own)
    except Exception as error:  # One kernel must not cost the other rows their figures.
        fault = f"raises {type(error).__name__}: {error}"
    if saved is None:
        from benchmarks.declared import peers

        for name, (function, given) in peers.of(row, arguments).items():
            if wrong := row.fault(row.results(function, given), expected):
                raise SystemExit(f"{row.name}: {name} {wrong}")
            calls[name] = partial(function, *given)
    times = {name: seconds * 1e3 for name, seconds in median_seconds(calls, rounds).items()}
    ours = times.pop(_OURS, 0)
    return Result(row, saved or times, ours, first_call, fault)


def table(results: Sequence[Result]) -> Table:
    filled = Table("Kernel", "Sizes", box=box.MARKDOWN)
    for heading in ("First call ms", "Tilery ms", "Fastest peer", "ms", "Ratio"):
        filled.add_column(heading, justify="left" if heading == "Fastest peer" else "right")
    for r in results:
        ours = ("", "failed") if r.fault else (f"{r.first_call:.0f}", f"{r.ours:.2f}")
        filled.add_row(
            r.row.name,
            ", ".join(map(str, r.row.sizes)),
            *ours,
            r.fastest_peer,
            f"{r.peers[r.fastest_peer]:.2f}",
            "" if r.fault else f"{r.speedup:.2f}x",
        )
    if timed := [r for r in results if not r.fault]:
        mean = statistics.geometric_mean(r.speedup for r in timed)
        worst = min(timed, key=lambda r: r.speedup)
        filled.add_row(
            "geometric mean", f"{len(timed)} of {len(results)}", *[""] * 4, f"{mean:.2f}x"
        )
        filled.add_row("worst", worst.row.name, *[""] * 4, f"{worst.speedup:.2f}x")
    return filled


def chosen(names: Sequence[str]) -> list[Row]:
    if unknown := set(names) - {*declared.FIELDS, *declared.ROWS}:
        known = ", ".join([*declared.FIELDS, *declared.ROWS])
        raise typer.BadParameter(f"there is no {', '.join(sorted(unknown))}; choose from {known}")
    return [
        row
        for field, rows in declared.FIELDS.items()
        for row in rows
        if not names or field in names or row.name in names
    ]


def _read(path: Path) -> dict[str, dict[str, float]]:
    saved: dict[str, dict[str, float]] = json.loads(path.read_text()) if path.exists() else {}
    return saved


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Fields or kernels.")] = None,
    rounds: Annotated[int, typer.Option(help="Turns that each contender gets.", min=1)] = 7,
    save: Annotated[
        Path | None, typer.Option(help="Add the peers' times to this JSON file.")
    ] = None,
    peers_from: Annotated[
        Path | None, typer.Option(help="Run no peers, and take their times from this file.")
    ] = None,
) -> None:
    """Times declared kernels, with no spec, beside the fastest peer of each."""
    rows, saved = chosen(names or []), _read(peers_from) if peers_from else {}
    if peers_from and (missing := [row.name for row in rows if row.name not in saved]):
        raise typer.BadParameter(f"{peers_from} lacks {', '.join(missing)}; add them with --save")
    keep_freed_memory()
    console, progress = Console(width=200), Console(stderr=True, soft_wrap=True, highlight=False)
    console.print(f"{jit.host().cpu}, {thread_count()} threads")
    results = []
    with tempfile.TemporaryDirectory() as empty:
        # So that a first call compiles its kernel, but does not import the compiler.
        os.environ["TILERY_CACHE_DIR"] = empty
        tilery.ops.add(*np.ones((2, 8), np.float32))
        for row in rows:
            results.append(result := measure(row, rounds, saved.get(row.name)))
            times = ", ".join(f"{name} {ms:.2f}" for name, ms in result.peers.items())
            ours = escape(result.fault or f"{result.ours:.2f}")
            progress.print(f"{row.name}, in ms: {times}, {_OURS} {ours}")
            if save:
                save.write_text(
                    json.dumps({**_read(save), row.name: result.peers}, indent=2) + "\n"
                )
    console.print(table(results))
    if any(result.fault for result in results):
        raise typer.Exit(1)
