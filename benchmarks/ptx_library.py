"""Assembles the library's kernels for GPUs, as their specs' test cases would launch them.

    python -m benchmarks.ptx_library [NAME ...] [--chip 80 ...]

It needs no GPU, and exits with 1 if a kernel spills, does not fit, or draws a note on `wgmma`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table

import tilery
from tilery.plan.dry_run import plan_sample
from tilery.plan.samples import Sample
from tilery.specfile.library import library_specs
from tilery.specfile.model import Formulas, Spec
from tilery_compiler.driver import Compilation
from tilery_compiler.targets.nvidia.assemble import to_cubin
from tilery_compiler.targets.nvidia.chip import Chip


def whole_call(spec: Spec, given: Mapping[str, Any], case: Formulas) -> Sample:
    """With the optional outputs that the case does not leave out."""
    sample = Sample(spec, "cuda", given, case)
    outputs = (each for each in spec.signature.parameters if each.access == "out")
    sample.random += (each for each in outputs if each.optional and each.name not in case)
    return sample


def compilations(
    name: str, capability: int, case: Formulas, given: Mapping[str, Any]
) -> list[Compilation]:
    """One for each launch of a call."""
    dispatcher = getattr(tilery.ops, name).dispatcher
    sample = whole_call(dispatcher.spec, given, case)
    plan, _ = plan_sample(dispatcher.spec, sample, dispatcher.variants, f"cuda:sm_{capability}")
    return [launch.variant().compilation for launch in plan.launches]


def _rows(name: str, capability: int) -> Iterator[tuple[Any, ...]]:
    spec, chip = getattr(tilery.ops, name).dispatcher.spec, Chip(capability)
    choices = [{"T": dtype} for dtype in spec.types.get("T", ())[:2]] or [{}]
    for (number, case), given in itertools.product(enumerate(spec.test.cases, 1), choices):
        for compilation in compilations(name, capability, case, given):
            cubin, facts = to_cubin(str(compilation.loadable), chip), compilation.metadata
            shared = int(str(facts["shared"]))
            is_good = not (cubin.spilled_bytes or cubin.notes or shared > chip.shared_bytes)
            entry = str(facts["entry"]).removeprefix("tilery_").removesuffix("_kernel")
            yield (
                *(entry, number, given.get("T", ""), compilation.options.num_warps),
                *(cubin.registers, cubin.spilled_bytes, shared, " ".join(cubin.notes), is_good),
            )


def main(
    only: Annotated[list[str] | None, typer.Argument(help="The names of specs.")] = None,
    chip: Annotated[list[int] | None, typer.Option(help="A compute capability.")] = None,
) -> None:
    columns = "Chip|Kernel|Case|Type|Warps|Registers|Spilled bytes|Shared bytes|Notes"
    table, failures = Table(*columns.split("|"), box=box.MARKDOWN), 0
    for name, capability in itertools.product(only or library_specs(), chip or (80, 90)):
        for *row, is_good in _rows(name, capability):
            table.add_row(f"sm_{capability}", *map(str, row), style=None if is_good else "red")
            failures += not is_good
    console = Console(width=200)
    console.print(table, f"{failures} of {table.row_count} fall short")
    raise typer.Exit(int(failures > 0))


if __name__ == "__main__":
    typer.run(main)
