"""`tilery bindgen`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from tilery.cli import arguments


def bindgen_command(
    names: Annotated[
        list[str],
        typer.Argument(
            metavar="SPEC...",
            help="Specs, folders of them, .tile files with declared kernels, or library kernels.",
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", file_okay=False, help="The package's folder.")
    ],
    check: Annotated[
        bool, typer.Option("--check", help="Change nothing; fail if the package is out of date.")
    ] = False,
    kernel: arguments.Kernel = None,
) -> None:
    """Write a typed Python package with one function for each spec."""
    from tilery.bindings.package import differences, package_files, update
    from tilery.specfile.discovery import specs_under

    folders = [Path(name) for name in names if Path(name).is_dir()]
    named = [f for n in names if Path(n) not in folders for f in arguments.find_specs(n, kernel)]
    specs = specs_under([*folders, *(found.path for found in named if not found.kernel)])
    paths = [*map(arguments.Found, specs), *dict.fromkeys(f for f in named if f.kernel)]
    if not paths:
        raise arguments.usage_error(f"there is no spec in {', '.join(names)}")
    files = package_files(paths)
    changes = differences(output, files)
    if not check:
        update(changes, files)
    for path, change in changes.items():
        done = "removed" if change == "obsolete" else "wrote"
        print(f"{path} is {change}" if check else f"{done} {path}")
    if not changes:
        print(f"{output} is up to date")
    elif check:
        print("run the same command without --check")
        raise typer.Exit(1)
