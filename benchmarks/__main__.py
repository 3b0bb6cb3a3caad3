"""Runs the CPU benchmarks, and prints their tables as Markdown.

`python -m benchmarks declared` runs those of declared kernels, and `python -m benchmarks gradients`
those of their gradients. `python -m benchmarks explicit` times untuned explicit kernels,
and `python -m benchmarks models` the back end of `torch.compile`. Each has options of its own.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

from benchmarks import overheads, peaks, quantized, throughput, workloads
from benchmarks.declared import command, gradients
from benchmarks.explicit import command as explicit
from benchmarks.models import command as models
from benchmarks.timing import keep_freed_memory
from tilery_compiler.llvm import jit
from tilery_compiler.targets.cpu.runtime.pool import thread_count

GROUPS = {
    "main": workloads.MAIN,
    "narrow": workloads.NARROW,
    "skinny": workloads.SKINNY,
    "other": workloads.OTHER,
}


def main(
    only: Annotated[
        list[str] | None,
        typer.Argument(
            help="main, narrow, skinny, other, quantized, overheads, or a workload's name."
        ),
    ] = None,
    rounds: Annotated[int, typer.Option(help="Turns that each contender gets.", min=1)] = 7,
    plot: Annotated[str | None, typer.Option(help="Where to save a chart.")] = None,
) -> None:
    """Times the library. For declared kernels, see `python -m benchmarks declared --help`."""
    wanted = set(only or [*GROUPS, "quantized", "overheads"])
    if unknown := wanted - {*GROUPS, "quantized", "overheads", *(w.name for w in workloads.MAIN)}:
        raise typer.BadParameter(f"there is no {', '.join(sorted(unknown))}")
    keep_freed_memory()
    console, progress = Console(width=200), Console(stderr=True)
    flops, bandwidth = peaks.flops_per_second(), peaks.bytes_per_second()
    peak = f"{flops / 1e9:.0f} GFLOP/s by FMA, {bandwidth / 1e9:.1f} GB/s by copy"
    console.print(f"{jit.host().cpu}, {thread_count()} threads: {peak}")
    everything = []
    for group, members in GROUPS.items():
        chosen = [w for w in members if group in wanted or (group == "main" and w.name in wanted)]
        if chosen:
            steps = track(chosen, group, console=progress, transient=True, auto_refresh=False)
            results = [throughput.measure(w, rounds, all_peers=group == "main") for w in steps]
            console.print(throughput.table(results, flops, bandwidth, Table(box=box.MARKDOWN)))
            everything += results
    if "quantized" in wanted:
        table = Table(*quantized.HEADINGS, box=box.MARKDOWN)
        for cells in quantized.measure(rounds):
            table.add_row(*cells)
        console.print(table)
    if "overheads" in wanted:
        table = Table("What", "Takes", "Beside", box=box.MARKDOWN)
        for row in overheads.measure(rounds):
            table.add_row(*(cell.replace("[", r"\[") for cell in row))
        console.print(table)
    if plot and everything:
        throughput.plot(everything, plot)


if __name__ == "__main__":
    commands: dict[str, Callable[..., None]] = {
        "declared": command.main,
        "explicit": explicit.main,
        "gradients": gradients.main,
        "models": models.main,
    }
    typer.run(commands[sys.argv.pop(1)] if set(sys.argv[1:2]) & set(commands) else main)
