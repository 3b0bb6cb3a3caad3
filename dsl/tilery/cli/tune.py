"""`tilery tune`."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tilery.cli import arguments
from tilery_compiler.diagnostics import SpecError

if TYPE_CHECKING:
    from tilery.runtime.tuner import Trial
    from tilery.specfile.model import Formulas, Spec, Winner
    from tilery.tuning.search import Search


def tune_command(
    spec_name: arguments.SpecName,
    assignments: arguments.Assignments = None,
    budget: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="How long to search, in all.")
    ] = 60,
    target: arguments.Target = None,
    case: Annotated[
        int | None, typer.Option(min=1, help="Only this test case. [default: each of them]")
    ] = None,
    kernel: arguments.Kernel = None,
) -> None:
    """Search a tune.space, or a declared kernel's tiles, and keep the fastest in a file."""
    from tilery.plan.tuned import model_of
    from tilery.specfile.reader import load_spec
    from tilery.specfile.tuned import tuned_as, tuning_path
    from tilery.tuning.search import Search
    from tilery.tuning.tiles import TileSearch
    from tilery_compiler.backend.target import family_of

    (path, kernel), target = arguments.find_spec(spec_name, kernel), arguments.timed_target(target)
    spec, device = replace(load_spec(path, None, kernel), tunings={}), family_of(target).kind
    file = tuning_path(tuned_as(path, kernel), model_of(target))
    tunes = {n: tune for n, step in enumerate(spec.steps) if (tune := step.launches[device].tune)}
    if not tunes:
        hint = "add, under `launch`, such as `tune: {key: [N], space: {BLOCK: [256, 1024]}}`"
        raise SpecError("nothing-to-tune", f"`{path}` has no `tune` for {device}", help=hint)
    given = arguments.call_values(spec, assignments)
    if fixed := [name for tune in tunes.values() for name in tune.names if name in given]:
        raise arguments.usage_error(f"`{fixed[0]}` is being tuned, so it cannot be given")
    is_one = case or not spec.test.cases or given.keys() - spec.signature.type_variables.keys()
    cases = [arguments.chosen_case(spec, case)] if is_one else spec.test.cases

    deadline, left = time.monotonic() + budget, len(cases) * len(tunes)
    done = []
    for formulas in cases:
        best = spec
        for step, tune in tunes.items():
            if not _is_launched(spec, step, device, given, formulas):
                left -= 1
                continue
            search = (TileSearch if tune.free else Search)(best, step, target, given, formulas)
            if (slot := _slot(search.entry({}))) not in done:
                done.append(slot)
                winner = _run(search, (deadline - time.monotonic()) / left)
                _keep(file, spec, device, search.entry(winner.candidate))
                best = best.with_settings(step, device, winner.candidate)
            left -= 1
    print(f"saved {file}")


def _is_launched(
    spec: Spec, step: int, device: str, given: Mapping[str, Any], case: Formulas
) -> bool:
    from tilery.plan.samples import Sample

    launch = spec.steps[step].launches[device]
    return launch.when is None or launch.is_made(Sample(spec, device, given, case).scope)


def _slot(entry: Winner) -> tuple[object, ...]:
    return entry.step, entry.types, entry.key


def _run(search: Search, seconds: float) -> Trial[Formulas]:
    from rich.console import Console
    from rich.progress import Progress

    from tilery.tuning.calls import duration
    from tilery.tuning.search import described

    entry = search.entry({})
    kernel = search.spec.steps[search.step].kernel.name
    print(kernel, *(f"{name}={value}" for name, value in {**entry.types, **entry.sizes}.items()))
    console = Console(stderr=True)
    # Drawing only between trials keeps another thread from disturbing them.
    with Progress(
        console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    ) as progress:
        task = progress.add_task("  tuning", total=search.count)
        winner = search.run(
            seconds, lambda: progress.update(task, total=search.count, advance=1, refresh=True)
        )

    trials, own = search.tuner.trials, search.tuner.trials[0]
    print(f"  tried    {len(trials) - 1} of {search.count - 1} candidates")
    refused = [(trial, trial.refusal.diagnostic) for trial in trials if trial.refusal]
    for code, count in Counter(reason.code for _, reason in refused).items():
        first, reason = next(pair for pair in refused if pair[1].code == code)
        print(f"  rejected {count} for {code}, such as {described(first)}: {reason.message}")
    gain = f", {own.seconds / winner.seconds:.2f}x the speed of {described(own)}"
    remark = "" if winner is own or own.refusal else gain
    print(f"  best     {described(winner)}: {duration(winner.seconds)}{remark}")
    return winner


def _keep(file: Path, spec: Spec, device: str, entry: Winner) -> None:
    """Saves after each search, so that stopping early keeps what has been found."""
    from tilery.files import publish
    from tilery.frontend.sources import read_source
    from tilery.specfile.tuned import parse_tuning, tuning_text

    earlier = parse_tuning(read_source(file)) if file.exists() else ()
    kept = [old for old in earlier if _slot(old) != _slot(entry) and spec.tune_of(old, device)]
    publish(file, tuning_text([*kept, entry]))
