"""Tries the benchmark's declared kernels and their gradients for GPUs, and needs none.

    python tests/gpu_sweep.py [FIELD_OR_KERNEL ...] [--chip 80 ...]

At the benchmark's sizes, each launch is assembled and its first program is simulated for a while.
At small sizes whole calls are simulated, which finds races, and compared with the interpreter's:
once as they are scheduled, and once with the large call's schedule wherever that is right for them.
"""

import math
import sys
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated
from unittest.mock import patch

import torch
import typer

import tilery
from tilery.launch import executor
from tilery.scheduling import facts
from tilery_compiler.targets.nvidia.assemble import to_cubin
from tilery_compiler.targets.nvidia.chip import Chip
from tilery_compiler.targets.nvidia.simulator.profile import Cost, Profile, profiling

sys.path.insert(0, str(Path(__file__).parents[1]))
from benchmarks import declared
from benchmarks.declared.command import chosen
from benchmarks.declared.gradients import is_differentiable
from benchmarks.declared.row import tensors
from benchmarks.gpu.declared import HALF_TOLERANCE, PRODUCTS

#: Of one program's instructions. A launch with longer programs should fill the device.
LONG_PROGRAM = 6000
#: Programs of one warp. Starting so many takes longer than their work does.
TOO_MANY = 30_000
GRADIENT_TOLERANCE = 2e-3


class Enough(Exception):
    pass


@dataclass
class Sample(Profile):
    """Of the start of a program."""

    steps: int = 0

    def issue(self, instructions, threads):
        self.steps += len(instructions)
        if self.steps > LONG_PROGRAM:
            raise Enough

    @property
    def sectors(self):
        total = self.total("global")
        for (_, space, *_), cost in self.recent.items():
            total.add(cost if space == "global" else Cost())
        return total


@dataclass
class Launches:
    """Stands in for those of a large call."""

    capability: int
    needs_tensor_cores: bool
    faults: list = field(default_factory=list)
    registers: list = field(default_factory=list)
    sectors: Cost = field(default_factory=Cost)
    has_tensor_cores: bool = False

    def __call__(self, launch, variant, arguments):
        compilation, programs = variant.compilation, math.prod(launch.grid)
        ptx = str(compilation.loadable)
        cubin = to_cubin(ptx, Chip(self.capability))
        with profiling(Sample()) as sample, suppress(Enough):
            variant.executable.launch((1, 1, 1), arguments)
        self.registers.append(cubin.registers)
        self.sectors.add(Cost(programs * sample.sectors.needed, programs * sample.sectors.taken))
        self.has_tensor_cores |= "mma" in ptx
        half = tilery.DeviceProperties.of(launch.target).multiprocessors // 2
        faults = {
            f"spills {cubin.spilled_bytes} bytes": cubin.spilled_bytes,
            f"makes `wgmma` wait ({' '.join(cubin.notes)})": cubin.notes,
            f"has only {programs} long programs": programs < half and sample.steps > LONG_PROGRAM,
            f"has {programs} lone warps": programs > TOO_MANY and launch.options.num_warps == 1,
            "multiplies off tensor cores": self.needs_tensor_cores
            and "unit=fma" in compilation.text("cuda").replace('"', ""),
        }
        entry = compilation.metadata["entry"]
        self.faults += [f"{entry} {text}" for text, is_found in faults.items() if is_found]


def both_passes(row, op, dtype, target, *, small):
    """The outputs, and the gradients."""
    given = tensors(row.private(row.arguments(small=small)))
    floats = [n for n, x in enumerate(given) if torch.is_tensor(x) and x.dtype == torch.float32]
    is_derived = is_differentiable(row)
    for place in floats:
        given[place] = given[place].to(dtype).clone().requires_grad_(is_derived)
    with tilery.target(target):
        returned = op(*given)
        outputs = given[: row.updated] or (returned if isinstance(returned, tuple) else [returned])
        gradients = []
        if is_derived:
            generator = torch.Generator().manual_seed(1)
            weights = [torch.randn(y.shape, generator=generator).to(y.dtype) for y in outputs]
            gradients = torch.autograd.grad(outputs, [given[n] for n in floats], weights)
    return [[x.detach().numpy() for x in each] for each in (outputs, gradients)]


def is_right_for(self, call):
    """As `Facts.hold_for`, but only of the answers that a schedule may rely on."""
    promises = facts._is_at_most, facts._if_small, facts._is_packed
    relied = [(key, x) for key, x in self._answers.items() if x and key[0] in promises]
    is_alike = replace(call, numbers=self._call.numbers, strides=self._call.strides) == self._call
    return is_alike and all(question(call, *given) == x for (question, *given), x in relied)


def examine(row, dtype, capability):
    target, is_half = f"sim:sm_{capability}", dtype == torch.float16
    # An op remembers its schedules.
    small, large = (
        getattr(tilery.loads(declared.source(row.name).read_text()), row.name) for _ in range(2)
    )
    launches = Launches(capability, is_half)
    with patch.object(executor, "execute", partial(executor.execute, stand_in=launches)):
        both_passes(row, large, dtype, target, small=False)
    launches.faults += ["has no product on tensor cores"] * (is_half > launches.has_tensor_cores)
    found = {"small": both_passes(row, small, dtype, target, small=True)}
    with patch.object(facts.Facts, "hold_for", is_right_for):
        found["large"] = both_passes(row, large, dtype, target, small=True)
    expected = both_passes(row, small, dtype, "interpreter", small=True)
    tolerances = [HALF_TOLERANCE] * 2 if is_half else [row.tolerance, GRADIENT_TOLERANCE]
    for name, results in found.items():
        parts = zip(("output", "gradient"), results, expected, tolerances, strict=True)
        for kind, result, right, tolerance in parts:
            if fault := replace(row, tolerance=tolerance).fault(result, right):
                launches.faults.append(f"with the {name} schedule, its {kind} {fault}")
    return launches


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Fields or kernels.")] = None,
    chip: Annotated[list[int] | None, typer.Option(help="A compute capability.")] = None,
):
    failures = count = 0
    for row in chosen(names or []):
        for dtype in [torch.float32, torch.float16][: 1 + (row.name in PRODUCTS)]:
            for capability in chip or (80, 90):
                found = examine(row, dtype, capability)
                print(
                    f"{row.name}{' f16' * (dtype == torch.float16)} on sm_{capability}:",
                    f"{len(found.registers)} launches, up to {max(found.registers)} registers,",
                    f"{found.sectors.needed / found.sectors.taken:.0%} coalesced",
                    *(f"\n  {fault}" for fault in found.faults),
                    flush=True,
                )
                failures, count = failures + bool(found.faults), count + 1
    print(f"{failures} of {count} fall short")
    raise typer.Exit(int(failures > 0))


if __name__ == "__main__":
    typer.run(main)
