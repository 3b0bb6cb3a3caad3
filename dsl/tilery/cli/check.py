"""`tilery check`."""

from __future__ import annotations

import enum
import gc
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from tilery.cli import arguments


class Format(enum.StrEnum):
    text = "text"
    json = "json"
    github = "github"
    sarif = "sarif"


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """At its usual pace, the garbage collector takes a tenth of the time."""
    usual = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def check_command(
    names: Annotated[
        list[str], typer.Argument(metavar="PATH...", help="Specs, .tile files, and folders.")
    ],
    targets: Annotated[
        list[str] | None,
        typer.Option("--target", "-t", help="Compile for this target. Repeatable. [default: cpu]"),
    ] = None,
    form: Annotated[Format, typer.Option("--format", help="How to print findings.")] = Format.text,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail on a claim that cannot be proved.")
    ] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="List each claim, and how it ended.")
    ] = False,
) -> None:
    """Validate specs and .tile files, compile them, and prove them safe for all sizes."""
    paths = [Path(name) if Path(name).is_dir() else arguments.find_file(name) for name in names]
    # What a Python source or `static_print` prints must not get into the report.
    with redirect_stdout(sys.stderr), _collecting_seldom():
        from tilery.tools.checking.checker import check_paths
        from tilery.tools.checking.formats import FORMATS

        chosen = [arguments.chosen_target(name) for name in targets or ["cpu"]]
        report = check_paths(paths, chosen, strict=strict)
    if not report.specs + report.tile_files:
        raise arguments.usage_error(f"there is no spec or .tile file in {', '.join(names)}")
    print(FORMATS[form](report.findings), end="")
    counts = {"spec": report.specs, ".tile file": report.tile_files}
    checked = " and ".join(arguments.counted(n, noun) for noun, n in counts.items() if n)
    summary = f"{arguments.counted(len(report.findings), 'finding')} in {checked}"
    ends = Counter(claim.end for claim in report.claims)
    if ends:
        counted = arguments.counted(ends.pop("proved", 0), "claim")
        summary += f"; {counted} proved" + "".join(
            f", {n} {end}" for end, n in sorted(ends.items())
        )
    lines = [*(report.claims if verbose else ()), summary]
    print(*lines, sep="\n", file=sys.stdout if form is Format.text else sys.stderr)
    if report.findings:
        raise typer.Exit(1)
