"""The command for a real GPU: runs the tests of GPU code on it, and then times.

    python -m benchmarks.gpu [WORD ...] [--no-tests] [--small]

A word is a part (`tests`, `kernels`, `library`, `launches`, `declared`, `gradients` or `hopper`),
or else picks the rows that have it in their title. Triton and PyTorch are left out unless PyTorch
was built with CUDA.

The exit status is 1 if a test fails or a result is wrong. `make gpu` runs `declared` and
`gradients` a field at a time, to keep a part under ten minutes, which has not been timed.
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

import tilery
from benchmarks.gpu import declared, hopper, kernels, library
from benchmarks.gpu.contest import DEVICE, TableRow, seconds
from benchmarks.gpu.launches import launch_seconds
from tilery_compiler.targets.nvidia.runtime.device import CudaDevice

#: Each table's rows, for large or small sizes, and its peers. Speeds are relative to the first.
_TABLES: dict[str, tuple[Callable[[bool], Iterable[TableRow]], list[str]]] = {
    "kernels": (lambda small: kernels.contests(128 if small else 4096), ["Triton"]),
    "library": (lambda small: library.contests(128 if small else 4096), ["PyTorch"]),
    "hopper": (lambda small: hopper.contests(128 if small else 4096), ["Default", "PyTorch"]),
    "declared": (declared.contests, ["torch.compile", "PyTorch"]),
    "gradients": (declared.gradients, ["torch.compile", "PyTorch"]),
}
_PARTS = {"tests", *_TABLES, "launches"}
_CONSOLE = Console(width=200)


def _tests_pass() -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "-k", "cuda"]
    environment = os.environ | {"TILERY_TEST_GPUS": "cuda"}
    return subprocess.run(command, cwd=Path(__file__).parents[2], env=environment).returncode == 0


def _cell(taken: float | None) -> str:
    return "WRONG" if taken is None else f"{1e6 * taken:,.1f}"


def _show(name: str, rows: Sequence[TableRow], peers: Sequence[str], rounds: int) -> bool:
    """Whether every result was right."""
    contenders = ["Tilery", *peers]
    headings = (f"{each}, us" for each in contenders)
    table = Table(name.capitalize(), *headings, "Speed", box=box.MARKDOWN)
    speeds, is_right = [], True
    for row in rows:
        taken = seconds(row.checked(), rounds)
        is_right &= None not in taken.values()
        cells = [_cell(taken[each]) if each in taken else "" for each in contenders]
        if (ours := taken["Tilery"]) and (theirs := taken.get(peers[0])):
            speeds.append(theirs / ours)
            cells.append(f"{speeds[-1]:.2f}")
        table.add_row(row.title, *cells)
    if speeds:
        mean = statistics.geometric_mean(speeds)
        table.add_row("Geometric mean", *[""] * len(contenders), f"{mean:.2f}")
    _CONSOLE.print(table)
    return is_right


def main(
    words: Annotated[list[str] | None, typer.Argument(help="Parts, and words of rows.")] = None,
    tests: Annotated[bool, typer.Option(help="Whether the tests are among the parts.")] = True,
    small: Annotated[bool, typer.Option(help="Use sizes that only show that it works.")] = False,
    rounds: Annotated[int, typer.Option(help="Turns that each contender gets.", min=1)] = 25,
) -> None:
    parts, picks = _PARTS.intersection(words or ()), set(words or ()) - _PARTS
    parts = parts or (set(_TABLES) if picks else _PARTS)
    rows = {name: list(make(small)) for name, (make, _) in _TABLES.items() if name in parts}
    known = {word for table in rows.values() for row in table for word in row.title.split()}
    if unknown := picks - known:
        raise typer.BadParameter(f"no row has {', '.join(sorted(unknown))} in its title")
    try:
        device = CudaDevice.numbered(0)
    except tilery.TileryError as error:
        sys.exit(str(error))
    is_right = not (tests and "tests" in parts) or _tests_pass()
    _CONSOLE.print(f"{device.name}; Triton {version('triton')}, PyTorch {version('torch')}")
    for name, listed in rows.items():
        if chosen := [row for row in listed if not picks or picks & set(row.title.split())]:
            with tilery.target("cuda"):
                is_right &= _show(name, chosen, _TABLES[name][1], rounds)
    if DEVICE != "cuda":
        _CONSOLE.print("This PyTorch has no CUDA, so neither it nor Triton was timed.")
    elif "launches" in parts:
        table = Table("Launch", "us", box=box.MARKDOWN)
        for name, taken in launch_seconds(rounds).items():
            table.add_row(name, _cell(taken))
        _CONSOLE.print(table)
    sys.exit(0 if is_right else 1)


if __name__ == "__main__":
    typer.run(main)
