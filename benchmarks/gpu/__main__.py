"""The command for a real GPU: runs the tests of GPU code on it, and then times.

    python -m benchmarks.gpu [WORD ...] [--no-tests] [--small]

A word is a table (`kernels`, `library` or `launches`) or a word of a row's title. Triton and
PyTorch are left out unless PyTorch was built with CUDA.
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

import tilery
from benchmarks.gpu import kernels, library
from benchmarks.gpu.contest import DEVICE, Contest, seconds
from benchmarks.gpu.launches import launch_seconds
from tilery_compiler.targets.nvidia.runtime.device import CudaDevice

_TABLES = {"kernels": (kernels.contests, "Triton"), "library": (library.contests, "PyTorch")}
_CONSOLE = Console(width=200)


def _tests_pass() -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "-k", "cuda"]
    environment = os.environ | {"TILERY_TEST_GPUS": "cuda"}
    return subprocess.run(command, cwd=Path(__file__).parents[2], env=environment).returncode == 0


def _cell(taken: float | None) -> str:
    return "WRONG" if taken is None else f"{1e6 * taken:,.1f}"


def _show(contests: Sequence[Contest], peer: str, rounds: int) -> bool:
    """Whether every result was right."""
    table = Table("Work", "Tilery, us", f"{peer}, us", "Speed", box=box.MARKDOWN)
    speeds, is_right = [], True
    for contest in contests:
        taken = seconds(contest.checked(), rounds)
        is_right &= None not in taken.values()
        cells = [_cell(each) for each in taken.values()]
        if (ours := taken["Tilery"]) and (theirs := taken.get(peer)):
            speeds.append(theirs / ours)
            cells.append(f"{speeds[-1]:.2f}")
        table.add_row(contest.title, *cells)
    if speeds:
        table.add_row("Geometric mean", "", "", f"{statistics.geometric_mean(speeds):.2f}")
    _CONSOLE.print(table)
    return is_right


def main(
    words: Annotated[list[str] | None, typer.Argument(help="Tables, or words of rows.")] = None,
    tests: Annotated[bool, typer.Option(help="Run the tests first.")] = True,
    small: Annotated[bool, typer.Option(help="Use sizes that only show that it works.")] = False,
    rounds: Annotated[int, typer.Option(help="Turns that each contender gets.", min=1)] = 25,
) -> None:
    wanted = set(words or [*_TABLES, "launches"])
    rows = {name: list(contests(128 if small else 4096)) for name, (contests, _) in _TABLES.items()}
    known = {word for table in rows.values() for row in table for word in row.title.split()}
    if unknown := wanted - known - {*_TABLES, "launches"}:
        raise typer.BadParameter(f"there is no {', '.join(sorted(unknown))}")
    try:
        device = CudaDevice.numbered(0)
    except tilery.TileryError as error:
        sys.exit(str(error))
    is_right = not tests or _tests_pass()
    _CONSOLE.print(f"{device.name}; Triton {version('triton')}, PyTorch {version('torch')}")
    for name, (_, peer) in _TABLES.items():
        if chosen := [row for row in rows[name] if wanted & {name, *row.title.split()}]:
            with tilery.target("cuda"):
                is_right &= _show(chosen, peer, rounds)
    if DEVICE != "cuda":
        _CONSOLE.print("This PyTorch has no CUDA, so neither it nor Triton was timed.")
    elif "launches" in wanted:
        table = Table("Launch", "us", box=box.MARKDOWN)
        for name, taken in launch_seconds(rounds).items():
            table.add_row(name, _cell(taken))
        _CONSOLE.print(table)
    sys.exit(0 if is_right else 1)


if __name__ == "__main__":
    typer.run(main)
