"""Checks each explicit kernel and its peers, and times them in turns."""

from __future__ import annotations

import statistics
from functools import partial
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.declared.row import Function, Row, tensors
from benchmarks.explicit import tile_style, triton_style
from benchmarks.explicit.rows import ROWS
from benchmarks.timing import keep_freed_memory, median_seconds


def launcher(name: str) -> Function:
    function: Function = getattr(tile_style, name, None) or getattr(triton_style, name)
    return function


def _measure(row: Row, rounds: int) -> dict[str, float]:
    arrays = row.arguments()
    forms = {"Tilery": (launcher(row.name), arrays), "PyTorch": (row.pytorch, tensors(arrays))}
    if row.numpy:
        forms["NumPy"] = row.numpy, arrays
    if row.numba:
        import numba

        compiler = numba.njit(parallel=True, fastmath=True, error_model="numpy", cache=True)
        forms["Numba"] = compiler(row.numba), arrays
    expected = row.expected(arrays)
    for name, form in forms.items():
        if fault := row.fault(row.results(*form), expected):
            raise SystemExit(f"{row.name}: {name} {fault}")
    return median_seconds({name: partial(f, *args) for name, (f, args) in forms.items()}, rounds)


def main(
    only: Annotated[list[str] | None, typer.Argument(help="The names of kernels.")] = None,
    rounds: Annotated[int, typer.Option(help="Turns that each contender gets.", min=1)] = 7,
) -> None:
    """Times explicit kernels that have no tuning, beside the fastest of their peers."""
    if unknown := set(only or ()) - set(ROWS):
        raise typer.BadParameter(f"there is no {', '.join(sorted(unknown))}")
    keep_freed_memory()
    table, ratios = Table("Kernel", "ms", "Fastest peer", "Its ms", "Speed", box=box.MARKDOWN), []
    for name in only or ROWS:
        seconds = _measure(ROWS[name], rounds)
        ours = seconds.pop("Tilery")
        theirs, peer = min((time, peer) for peer, time in seconds.items())
        ratios.append(theirs / ours)
        table.add_row(name, f"{ours * 1e3:.2f}", peer, f"{theirs * 1e3:.2f}", f"{ratios[-1]:.2f}x")
    table.add_row("geometric mean", "", "", "", f"{statistics.geometric_mean(ratios):.2f}x")
    Console(width=200).print(table)
