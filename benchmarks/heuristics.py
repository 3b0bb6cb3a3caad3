"""Times each launch heuristic's choice beside the best that `tilery tune` finds, on the CPU.

python -m benchmarks.heuristics [NAME...]
"""

from __future__ import annotations

from typing import Annotated, Any

import numpy as np
import typer
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

from benchmarks.timing import keep_freed_memory, median_seconds
from tilery.plan.samples import Sample
from tilery.specfile.library import library_specs
from tilery.specfile.reader import load_spec
from tilery.tuning.calls import duration, op_call
from tilery.tuning.search import Search
from tilery_compiler.backend.target import DeviceProperties

CALLS: list[tuple[str, dict[str, Any]]] = [
    ("add", {"N": 4_000_000}),
    ("swiglu", {"M": 512, "N": 2816}),
    ("transpose", {"B": 1, "M": 3000, "N": 2000}),
    ("layer_norm", {"M": 4096, "N": 768}),
    ("row_sum", {"M": 60_000, "N": 24}),
    ("column_sum", {"M": 4000, "N": 1000}),
    ("histogram", {"N": 1_000_000, "BINS": 256}),
    ("softmax", {"M": 4096, "N": 1000}),
    ("cumsum", {"M": 2048, "N": 1000}),
    ("cumsum", {"M": 1, "N": 2_000_000}),
    ("matmul", {"M": 1024, "N": 1024, "K": 1024}),
    ("matmul", {"M": 200, "N": 200, "K": 200}),
    ("matmul", {"M": 1, "N": 3072, "K": 768}),
    ("linear", {"M": 8, "N": 3072, "K": 768}),
    ("attention", {"B": 1, "H": 4, "G": 4, "S": 512, "L": 512, "D": 64, "E": 64, "bias": None}),
]
COLUMNS = ("Op", "Sizes", "Heuristic", "Chooses", "Tuned", "Tried", "Takes", "Over tuned")


def measure(name: str, sizes: dict[str, Any], budget: float, rounds: int) -> list[str]:
    spec = tuned = load_spec(library_specs()[name])
    kinds, chosen, found, tried = list[str](), list[str](), list[str](), 0
    for number, step in enumerate(spec.steps):
        launch = step.launches["cpu"]
        if launch.advised and launch.tune:
            search = Search(tuned, number, "cpu", sizes, {})
            winner = search.run(budget / len(spec.steps), lambda: None)
            tuned = tuned.with_settings(number, "cpu", winner.candidate)
            heuristic = launch.advised.heuristic
            kinds.append(f"{heuristic.kind} {heuristic.hint}".removesuffix(" default"))
            for shown, trial in ((chosen, search.tuner.trials[0]), (found, winner)):
                shown.append("x".join(map(str, search.values_of(trial).values())))
            tried += len(search.tuner.trials) - 1

    sample = Sample(spec, "cpu", sizes, {})
    arrays = sample.make_arrays(np.random.default_rng(0))
    specs = {"heuristic": spec, "tuned": tuned}
    calls = {label: op_call(each, arrays, sample.values)() for label, each in specs.items()}
    for call in calls.values():
        call()
    seconds = median_seconds(calls, rounds)
    return [
        name,
        " ".join(f"{size}={value}" for size, value in sizes.items() if value),
        *("; ".join(dict.fromkeys(kinds)), "; ".join(chosen), "; ".join(found)),
        str(tried),
        duration(seconds["heuristic"]),
        f"{seconds['heuristic'] / seconds['tuned']:.2f}",
    ]


def main(
    only: Annotated[list[str] | None, typer.Argument(help="The names of ops.")] = None,
    budget: Annotated[float, typer.Option(help="Seconds of tuning for each call.", min=0)] = 5,
    rounds: Annotated[int, typer.Option(help="Turns that each contender gets.", min=1)] = 5,
) -> None:
    if unknown := {*(only or ())} - {name for name, _ in CALLS}:
        raise typer.BadParameter(f"there is no {', '.join(sorted(unknown))}")
    keep_freed_memory()
    console, device = Console(width=200), DeviceProperties.of("cpu")
    console.print(f"{device.model}, {device.cores} threads")
    table = Table(*COLUMNS, box=box.MARKDOWN)
    calls = [(name, sizes) for name, sizes in CALLS if not only or name in only]
    for name, sizes in track(calls, "tuning", console=Console(stderr=True), auto_refresh=False):
        table.add_row(*measure(name, sizes, budget, rounds))
    console.print(table)


if __name__ == "__main__":
    typer.run(main)
