"""`tilery run`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tilery.cli import arguments
from tilery.plan import targets

if TYPE_CHECKING:
    from tilery.plan.samples import Sample
    from tilery.specfile.model import Spec
    from tilery_compiler.ir.types import Array

_SECONDS = 0.5


def run_command(
    spec_name: arguments.SpecName,
    assignments: arguments.Assignments = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", file_okay=False, help="Save each output here as NAME.npy."),
    ] = None,
    target: arguments.Target = None,
    case: arguments.Case = None,
    seed: arguments.Seed = 0,
    kernel: arguments.Kernel = None,
) -> None:
    """Run an op on given or random inputs, and compare it with its reference."""
    import numpy as np

    from tilery.tools.inputs import made_inputs
    from tilery.tools.npy import save_array
    from tilery.tuning.calls import best_time, op_call
    from tilery_compiler.backend.target import target_named

    found, target = arguments.find_spec(spec_name, kernel), arguments.chosen_target(target)
    spec, files = arguments.spec_and_files(*found)
    if output:
        written = (p.name for p in spec.signature.parameters if p.access != "in")
        arguments.require_apart((output / f"{name}.npy" for name in written), files, assignments)
    sample = arguments.call_sample(spec, target, assignments, case)
    arrays = made_inputs(spec, sample, np.random.default_rng(seed))
    print(f"{spec.name} on {target}")
    for name, array in arrays.items():
        made = "from `test.inputs`" if name in spec.test.input_files else "random"
        _row(name, _described(array), made if name in sample.random_names else "given")
    if values := {n: v for n, v in sample.values.items() if n not in spec.signature.sizes}:
        _row("with", " ".join(f"{name}={value}" for name, value in values.items()))

    arrays |= sample.optional_outputs()
    with targets.target(target):
        prepare = op_call(spec, arrays, sample.values)
        outputs: dict[str, Array] = {}
        counts = list(target_named(target).profile(lambda: outputs.update(prepare()())))
        # A simulator's time says nothing about a GPU, but its counts do.
        seconds = None if counts else best_time(prepare, _SECONDS)
    for row in counts:
        _row(*row)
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


def _report(
    spec: Spec,
    sample: Sample,
    arrays: Mapping[str, Array],
    outputs: Mapping[str, Array],
    seconds: float | None,
) -> bool:
    from tilery.tuning.calls import against_reference, duration

    if spec.test.reference is None:
        why = "the spec has no `test.reference`"
        if spec.is_declared:
            why = "with no `test.reference`, use `tilery test`"
        for name, array in outputs.items():
            _row(name, _described(array), f"not checked: {why}")
        if seconds is not None:
            _row("time", duration(seconds))
        return True
    comparisons, usual = against_reference(spec, sample.scope, arrays, outputs, _SECONDS)
    for name, found in comparisons.items():
        verdict = f"WRONG: {found.fault}" if found.fault else "matches the reference"
        _row(name, _described(outputs[name]), f"largest error {found.largest_error:.2g}, {verdict}")
    if seconds is not None:
        ratio = f"{usual / seconds:.2f}x the speed of {spec.test.reference}"
        _row("time", duration(seconds), f"{ratio} ({duration(usual)})")
    return not any(found.fault for found in comparisons.values())


def _row(name: str, what: str, remark: str = "") -> None:
    print(f"  {name:<7} {what:<22} {remark}".rstrip())


def _described(array: Array) -> str:
    from tilery.arrays.kinds import NUMPY

    return str(NUMPY.layout("", array))
