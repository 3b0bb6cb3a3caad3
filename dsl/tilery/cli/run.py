"""`tilery run`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tilery.cli import arguments
from tilery.plan import targets
from tilery_compiler.diagnostics import CallError

if TYPE_CHECKING:
    from tilery.plan.samples import Sample
    from tilery.specfile.model import Spec
    from tilery.tuning.timing import Prepare
    from tilery_compiler.ir.types import Array


def run_command(
    spec_name: arguments.SpecName,
    assignments: arguments.Assignments = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", file_okay=False, help="Save each output here as NAME.npy."),
    ] = None,
    target: arguments.Target = None,
    case: arguments.Case = None,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the random inputs.")] = 0,
) -> None:
    """Run an op on given or random inputs, and compare it with its reference."""
    import numpy as np

    from tilery.cli.npy import save_array
    from tilery.tuning.timing import op_call, timed

    path, target = arguments.find_spec(spec_name), arguments.chosen_target(target)
    spec, files = arguments.spec_and_files(path)
    if output:
        written = (p.name for p in spec.signature.parameters if p.access != "in")
        arguments.require_apart((output / f"{name}.npy" for name in written), files, assignments)
    sample = _sample(spec, target, assignments, case)
    arrays = sample.make_arrays(np.random.default_rng(seed))
    print(f"{spec.name} on {target}")
    for name, array in arrays.items():
        _row(name, _described(array), "random" if name in sample.random_names else "given")
    if values := {n: v for n, v in sample.values.items() if n not in spec.signature.sizes}:
        _row("with", " ".join(f"{name}={value}" for name, value in values.items()))

    arrays |= sample.optional_outputs()
    with targets.target(target):
        prepare = op_call(spec, arrays, sample.values)
        outputs, seconds = _simulated(prepare) if target.startswith("sim") else timed(prepare)
    if output:
        for name, array in outputs.items():
            save_array(output / f"{name}.npy", array)
    try:
        is_right = _report(spec, sample, arrays, outputs, seconds)
    finally:
        for name in outputs if output else ():
            _row("saved", str(Path(output or "", f"{name}.npy")))
    if not is_right:
        raise typer.Exit(1)


def _sample(spec: Spec, target: str, assignments: list[str] | None, case: int | None) -> Sample:
    from tilery.plan.samples import Sample

    given = arguments.parse_assignments(spec, assignments)
    try:
        return Sample(spec, targets.device_of(target), given, arguments.chosen_case(spec, case))
    except CallError as error:
        found = error.diagnostic
        if found.code != "argument-dtype" or found.help or not spec.types:
            raise
        example = " ".join(f"{name}={types[0]}" for name, types in spec.types.items())
        hint = f"to convert the files, name a type, as in `{example}`"
        raise CallError(
            found.code, found.message, found.span, labels=found.labels, help=hint
        ) from None


def _simulated(prepare: Prepare) -> tuple[dict[str, Array], None]:
    """The simulator's time says nothing about a GPU, but its count of memory traffic does."""
    from tilery_compiler.targets.nvidia.simulator.profile import profiling

    with profiling() as profile:
        outputs = prepare()()
    for row in profile.rows():
        _row(*row)
    return outputs, None


def _report(
    spec: Spec,
    sample: Sample,
    arrays: Mapping[str, Array],
    outputs: Mapping[str, Array],
    seconds: float | None,
) -> bool:
    from tilery.tools.reference import Reference, compare
    from tilery.tuning.timing import duration, timed

    if spec.test.reference is None:
        for name, array in outputs.items():
            _row(name, _described(array), "not checked: the spec has no `test.reference`")
        if seconds is not None:
            _row("time", duration(seconds))
        return True
    reference = Reference(spec)
    expected, usual = timed(lambda: reference.prepare(arrays, sample.scope))
    comparisons = {n: compare(spec, sample.scope, a, expected[n]) for n, a in outputs.items()}
    for name, found in comparisons.items():
        verdict = f"WRONG: {found.fault}" if found.fault else "matches the reference"
        _row(name, _described(outputs[name]), f"largest error {found.largest_error:.2g}, {verdict}")
    if seconds is not None:
        ratio = f"{usual / seconds:.2f}x the speed of {reference.name}"
        _row("time", duration(seconds), f"{ratio} ({duration(usual)})")
    return not any(found.fault for found in comparisons.values())


def _row(name: str, what: str, remark: str = "") -> None:
    print(f"  {name:<7} {what:<22} {remark}".rstrip())


def _described(array: Array) -> str:
    from tilery.arrays.kinds import NUMPY

    return str(NUMPY.layout("", array))
