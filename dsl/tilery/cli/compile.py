"""`tilery compile`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tilery.cli import arguments
from tilery_compiler.diagnostics import CallError

if TYPE_CHECKING:
    from tilery.plan.plan import Plan
    from tilery.plan.samples import Sample
    from tilery.specfile.model import Spec
    from tilery_compiler.driver import Compilation

_SPEC_SUFFIXES = (".yaml", ".yml", ".json")
_TILED = "tiled"


def compile_command(
    file: Annotated[
        str, typer.Argument(help="A spec, a library kernel's name, a .tile file, or a saved stage.")
    ],
    assignments: arguments.Assignments = None,
    target: arguments.Target = None,
    emit: Annotated[
        str,
        typer.Option(
            metavar="STAGE", help="The stage to show; `tiled` for a declared kernel's schedule."
        ),
    ] = "optimized",
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Save it in this file; `tiled` in this folder."),
    ] = None,
    kernel: Annotated[str | None, typer.Option(help="Which kernel, if there are several.")] = None,
    case: arguments.Case = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Say which lines are slow on the CPU, and why.")
    ] = False,
) -> None:
    """Show or save a stage of a kernel's compilation, for any target."""
    from tilery.files import publish
    from tilery.runtime.saved import resume

    emit = "explanation" if explain else emit
    path, target = arguments.find_file(file), arguments.chosen_target(target)
    is_source = path.suffix.lower() in (".tile", *_SPEC_SUFFIXES)
    spec, files = _spec_of(path, kernel) if is_source else (None, [path])
    arguments.require_apart([output] if output else [], files, assignments)
    if emit == _TILED:
        if not (
            spec and any(s.is_declared and kernel in (None, s.kernel.name) for s in spec.steps)
        ):
            raise arguments.usage_error(f"only a declared kernel has the stage `{_TILED}`")
        texts_by_name = _tiled(spec, target, assignments, case, kernel, output or Path())
        _save_tiled(texts_by_name, output, files)
        return
    if output and output.is_dir():
        raise arguments.usage_error(f"`{output}` is a directory", "name a file")
    if spec:
        compilations = _from_spec(spec, target, assignments, case, kernel)
    elif assignments or kernel or case:
        raise arguments.usage_error(
            "a saved stage is one kernel, with its types and constants settled"
        )
    else:
        compilations = [resume(path, target)]

    if emit not in (stages := compilations[0].stage_names):
        raise arguments.usage_error(
            f"`{target}` has no stage `{emit}`", f"it has {', '.join(stages)}"
        )
    texts = [compilation.text(emit) for compilation in compilations]
    is_binary = isinstance(texts[0], bytes)
    if len(texts) > 1 and (output or is_binary):
        raise arguments.usage_error("the op launches several kernels", "choose one with --kernel")
    if is_binary and not output and sys.stdout.isatty():
        raise arguments.usage_error(f"the stage `{emit}` is not text", "save it with -o")
    data = b"\n".join(text if isinstance(text, bytes) else text.encode() for text in texts)
    if output:
        publish(output, data)
    else:
        sys.stdout.buffer.write(data)
        sys.stdout.flush()


def _spec_of(path: Path, name: str | None) -> tuple[Spec, list[Path]]:
    """With the files that it was read from."""
    from tilery.frontend.tile_file import load_tile_file
    from tilery.specfile.model import Spec

    if path.suffix.lower() in _SPEC_SUFFIXES:
        spec, files = arguments.spec_and_files(path)
        arguments.check_kernel(name, [step.kernel.name for step in spec.steps], path)
        return spec, files
    file = load_tile_file(path)
    kernels, files = file.kernels, [Path(source.name) for source in file.sources]
    arguments.check_kernel(name, list(kernels), path)
    if name is None and len(kernels) != 1:
        hint = f"choose from {', '.join(kernels)} with --kernel" if kernels else None
        raise arguments.usage_error(f"`{path}` has {len(kernels)} kernels", hint)
    kernel = kernels[name or next(iter(kernels))]
    if kernel.is_declared:
        return arguments.spec_and_files(path, kernel.name)
    return Spec.of_kernel(kernel), files


def _planned(
    spec: Spec, target: str, assignments: list[str] | None, case: int | None
) -> tuple[Sample, Plan]:
    """A call is planned from layouts alone, so no array is made."""
    from tilery.plan.dry_run import plan_sample
    from tilery.plan.samples import Sample
    from tilery.plan.variants import variants_of
    from tilery_compiler.backend.target import family_of, target_named

    if spec.is_declared and target_named(target).interprets:
        message = f"`{target}` evaluates a declared kernel directly, so there is nothing to compile"
        raise arguments.usage_error(message, "choose another target")
    given = arguments.parse_assignments(spec, assignments)
    sample = Sample(spec, family_of(target).kind, given, arguments.chosen_case(spec, case))
    return sample, plan_sample(spec, sample, variants_of(spec), target)[0]


def _from_spec(
    spec: Spec, target: str, assignments: list[str] | None, case: int | None, kernel: str | None
) -> list[Compilation]:
    """What a call would compile."""
    _, plan = _planned(spec, target, assignments, case)
    launches = (x for x in plan.launches if kernel in (None, x.variants.origin.name))
    compilations = list(dict.fromkeys(launch.variant().compilation for launch in launches))
    if not compilations:
        raise _nothing_to_compile()
    return compilations


def _nothing_to_compile() -> CallError:
    return CallError("nothing-to-compile", "with these sizes, no kernel is launched")


def _tiled(
    spec: Spec,
    target: str,
    assignments: list[str] | None,
    case: int | None,
    kernel: str | None,
    folder: Path,
) -> dict[str, str]:
    """The kernels of a call's schedule and their spec, by the names of their files."""
    from tilery.tools.tiled.kernels import kernels_text
    from tilery.tools.tiled.spec import TiledSpec

    sample, plan = _planned(spec, target, assignments, case)
    found = {x.step.kernel.name: x for x in plan.scheduled if kernel in (None, x.step.kernel.name)}
    if len(found) > 1:
        hint = f"choose from {', '.join(found)} with --kernel"
        raise arguments.usage_error("the op has several declared kernels", hint)
    if not (scheduled := next(iter(found.values()), None)) or not scheduled.schedule.launches:
        raise _nothing_to_compile()
    tiled, (source, kernels) = TiledSpec(spec, sample, scheduled), kernels_text(scheduled.schedule)
    return {f"{tiled.name}.tile": source, f"{tiled.name}.yaml": tiled.text(source, kernels, folder)}


def _save_tiled(texts: dict[str, str], folder: Path | None, read: list[Path]) -> None:
    from tilery.files import publish, require_replaceable
    from tilery.tools.tiled import MARK

    if folder is None:
        print("\n".join(f"# {name}\n{text}" for name, text in texts.items()), end="")
        return
    files = {folder / name: text for name, text in texts.items()}
    arguments.require_apart(files, read, None)
    for path in files:
        require_replaceable(path, MARK, "tilery compile")
    for path, text in files.items():
        publish(path, text)
    print(f"saved {' and '.join(map(str, files))}")
