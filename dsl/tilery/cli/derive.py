"""`tilery derive`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from tilery.cli import arguments


def derive_command(
    name: arguments.SpecName,
    assignments: arguments.Assignments = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            file_okay=False,
            help="A folder for both files. [default: print the kernels]",
        ),
    ] = None,
    wrt: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="An input that gets a gradient. [default: all floats]"),
    ] = None,
    kernel: arguments.Kernel = None,
    case: arguments.Case = None,
) -> None:
    """Write the gradient of a declared kernel as declared kernels, with a spec."""
    from tilery.files import publish, require_replaceable
    from tilery.plan.samples import Sample
    from tilery.tools.deriving import MARK, DerivedFiles
    from tilery_compiler.diagnostics import suggestion

    spec, _ = arguments.spec_and_files(*arguments.find_spec(name, kernel))
    if not spec.is_derivable:
        hint = "give a declared kernel with no `params`, `bind` or `steps`, or set `declared`"
        raise arguments.usage_error(f"no gradient can be derived for `{spec.name}`", hint)
    inputs = [p.name for p in spec.signature.parameters if p.kind == "array" and p.access == "in"]
    for unknown in (each for each in wrt or () if each not in inputs):
        hint = suggestion(unknown, inputs, "it reads")
        raise arguments.usage_error(f"`{spec.name}` has no input array `{unknown}`", hint)
    given = arguments.parse_assignments(spec, assignments)
    sample = Sample(spec, "cpu", given, arguments.chosen_case(spec, case))
    files = DerivedFiles(replace(spec, backward=None), sample, [*given], wrt or ())
    if output is None:
        print(files.source(), end="")
        return
    texts = {
        output / f"{files.name}.tile": files.source(),
        output / f"{files.name}.yaml": files.spec(),
    }
    for path in texts:
        require_replaceable(path, MARK, "tilery derive")
    for path, text in texts.items():
        publish(path, text)
        print(f"wrote {path}")
