"""`tilery bench`."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tilery.cli import arguments
from tilery_compiler.diagnostics import suggestion

if TYPE_CHECKING:
    from tilery.specfile.model import Formulas, Spec
    from tilery.tuning.sweep import Point

_PLOT_FORMATS = ("png", "svg", "pdf")
_USUAL_POINTS = 6
#: The length of the bar of an op that is as fast as its reference, and of the longest bar.
_BAR_UNIT, _BAR_MOST = 5, 30


def bench_command(
    spec_name: arguments.SpecName,
    assignments: arguments.Assignments = None,
    sweep: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE[=VALUES]",
            help="The size to vary: N, N=100,300,1000, or N=256..8192, which doubles.",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", dir_okay=False, help="Save a plot: .png, .svg or .pdf."),
    ] = None,
    target: arguments.Target = None,
    case: arguments.Case = None,
    kernel: arguments.Kernel = None,
) -> None:
    """Time an op beside its reference as one size varies."""
    from tilery.files import publish
    from tilery.tuning.sweep import measure, plot

    found, target = arguments.find_spec(spec_name, kernel), arguments.timed_target(target)
    file_format = output.suffix[1:].lower() if output else None
    if output and file_format not in _PLOT_FORMATS:
        raise arguments.usage_error(f"cannot save a plot as `{output}`", "use .png, .svg or .pdf")
    if output and not importlib.util.find_spec("matplotlib"):
        raise arguments.usage_error("a plot needs matplotlib", "install `tilery[plot]`")
    spec, files = arguments.spec_and_files(*found)
    arguments.require_apart([output] if output else [], files, assignments)
    given = arguments.call_values(spec, assignments)
    formulas = arguments.chosen_case(spec, case)
    name, sizes = _sweep(spec, target, given, formulas, sweep)

    print(f"{spec.name} on {target}, beside {spec.test.reference or 'no reference'}")
    print(f"{name:>12} {'time':>11} {'GB/s':>7} {'reference':>11} {'speed':>7}")
    points = []
    for size in sizes:
        points.append(measure(spec, target, given, formulas, name, size))
        print(_row(points[-1]), flush=True)
    if output and file_format:
        publish(output, plot(spec, target, name, points, file_format))
        print(f"saved {output}")
    if any(point.fault for point in points):
        raise typer.Exit(1)


def _sweep(
    spec: Spec, target: str, given: Mapping[str, Any], case: Formulas, text: str | None
) -> tuple[str, list[int]]:
    from tilery.plan.samples import Sample
    from tilery_compiler.backend.target import family_of

    derived = spec.signature.derived_sizes
    free = [name for name in spec.signature.sizes if name not in derived and name not in given]
    name, _, values = (text or next(iter(free), "")).partition("=")
    if name not in free:
        hint = suggestion(name, free, "the sizes left open are:")
        raise arguments.usage_error(f"there is no size `{name}` to sweep", hint)
    if not values:
        last = Sample(spec, family_of(target).kind, given, case).scope[name]
        return name, sorted({max(last >> halvings, 1) for halvings in range(_USUAL_POINTS)})
    if re.fullmatch(r"[1-9][0-9]{0,17}(,[1-9][0-9]{0,17})*", values):
        return name, sorted(set(map(int, values.split(","))))
    if ends := re.fullmatch(r"([1-9][0-9]{0,17})\.\.([1-9][0-9]{0,17})", values):
        first, last = sorted(map(int, ends.groups()))
        return name, sorted({min(first << doublings, last) for doublings in range(64)})
    hint = f"give positive sizes, as in {name}=100,300,1000 or {name}=256..8192"
    raise arguments.usage_error(f"cannot sweep `{values}`", hint)


def _row(point: Point) -> str:
    from tilery.tuning.calls import duration

    rate = point.bytes / point.seconds / 1e9
    row = f"{point.size:>12,} {duration(point.seconds):>11} {rate:>7.2f}"
    if point.reference_seconds is None:
        return row
    speed = point.reference_seconds / point.seconds
    bar = "#" * min(max(round(speed * _BAR_UNIT), 1), _BAR_MOST)
    remark = f"WRONG: {point.fault}" if point.fault else bar
    return f"{row} {duration(point.reference_seconds):>11} {speed:>6.2f}x  {remark}"
