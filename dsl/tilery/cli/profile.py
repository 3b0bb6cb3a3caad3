"""`tilery profile`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from tilery.cli import arguments

_MOST_SECONDS = 60


def profile_command(
    spec_name: arguments.SpecName,
    assignments: arguments.Assignments = None,
    html: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="Also save a page with a roofline and the machine code."),
    ] = None,
    seconds: Annotated[float, typer.Option(help="How long to repeat the call.")] = 2.0,
    target: arguments.Target = None,
    case: arguments.Case = None,
    seed: arguments.Seed = 0,
    kernel: arguments.Kernel = None,
) -> None:
    """Show which lines of an op take its time, why, and what to try."""
    import numpy as np

    from tilery.files import publish
    from tilery.profiling.measuring import measure
    from tilery.profiling.page import as_page
    from tilery.profiling.report import Report
    from tilery.profiling.text import as_text
    from tilery.tools.inputs import made_inputs
    from tilery_compiler.backend.target import CHECKED, target_named

    if not 0 <= seconds <= _MOST_SECONDS:
        raise arguments.usage_error(f"--seconds must be from 0 to {_MOST_SECONDS}")
    found, target = arguments.find_spec(spec_name, kernel), arguments.chosen_target(target)
    profiler = target_named(target.removesuffix(CHECKED)).profiler()
    spec, files = arguments.spec_and_files(*found)
    arguments.require_apart([html] if html else [], files, assignments)
    sample = arguments.call_sample(spec, profiler.target, assignments, case)
    arrays = made_inputs(spec, sample, np.random.default_rng(seed)) | sample.optional_outputs()
    report = Report(measure(spec, arrays, sample.values, profiler, seconds))
    print(as_text(report))
    if html:
        publish(html, as_page(report))
        print(f"saved {html}")
