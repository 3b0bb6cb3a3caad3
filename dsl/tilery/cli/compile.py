"""`tilery compile`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tilery.cli import arguments
from tilery_compiler.diagnostics import CallError, suggestion

if TYPE_CHECKING:
    from tilery.specfile.model import Spec
    from tilery_compiler.driver import Compilation

_SPEC_SUFFIXES = (".yaml", ".yml", ".json")


def compile_command(
    file: Annotated[
        str, typer.Argument(help="A spec, a library kernel's name, a .tile file, or a saved stage.")
    ],
    assignments: arguments.Assignments = None,
    target: arguments.Target = None,
    emit: Annotated[str, typer.Option(metavar="STAGE", help="The stage to show.")] = "optimized",
    output: Annotated[
        Path | None, typer.Option("--output", "-o", dir_okay=False, help="Save it in this file.")
    ] = None,
    kernel: Annotated[str | None, typer.Option(help="Which kernel, if there are several.")] = None,
    case: arguments.Case = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Say which lines are slow on the CPU, and why.")
    ] = False,
) -> None:
    """Show or save a stage of a kernel's compilation, for any target."""
    from tilery.files import replacing
    from tilery.runtime.saved import resume

    emit = "explanation" if explain else emit
    path, target = arguments.find_file(file), arguments.chosen_target(target)
    is_source = path.suffix.lower() in (".tile", *_SPEC_SUFFIXES)
    spec, files = _spec_of(path, kernel) if is_source else (None, [path])
    arguments.require_apart([output] if output else [], files, assignments)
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
        with replacing(output) as saved:
            saved.write(data)
    else:
        sys.stdout.buffer.write(data)
        sys.stdout.flush()


def _spec_of(path: Path, name: str | None) -> tuple[Spec, list[Path]]:
    """With the files that it was read from."""
    from tilery.frontend.tile_file import load_tile_file
    from tilery.specfile.model import Spec

    if path.suffix.lower() in _SPEC_SUFFIXES:
        spec, files = arguments.spec_and_files(path)
        _check_kernel(name, [step.kernel.name for step in spec.steps], path)
        return spec, files
    file = load_tile_file(path)
    kernels, files = file.kernels, [Path(source.name) for source in file.sources]
    _check_kernel(name, list(kernels), path)
    if name is None and len(kernels) != 1:
        hint = f"choose from {', '.join(kernels)} with --kernel" if kernels else None
        raise arguments.usage_error(f"`{path}` has {len(kernels)} kernels", hint)
    return Spec.of_kernel(kernels[name or next(iter(kernels))]), files


def _check_kernel(name: str | None, known: list[str], path: Path) -> None:
    if name is not None and name not in known:
        hint = suggestion(name, known, "it has")
        raise arguments.usage_error(f"`{path}` has no kernel `{name}`", hint)


def _from_spec(
    spec: Spec, target: str, assignments: list[str] | None, case: int | None, kernel: str | None
) -> list[Compilation]:
    """What a call would compile. It is planned from layouts alone, so no array is made."""
    from tilery.plan.dry_run import plan_sample
    from tilery.plan.samples import Sample
    from tilery.plan.variants import Variants
    from tilery_compiler.backend.target import family_of

    given = arguments.parse_assignments(spec, assignments)
    sample = Sample(spec, family_of(target).kind, given, arguments.chosen_case(spec, case))
    variants = {step.kernel: Variants(step.kernel) for step in spec.steps}
    plan, _ = plan_sample(spec, sample, variants, target)
    wanted = [v for definition, v in variants.items() if kernel in (None, definition.name)]
    launches = (launch for launch in plan.launches if launch.variants in wanted)
    compilations = list(dict.fromkeys(launch.variant().compilation for launch in launches))
    if not compilations:
        raise CallError("nothing-to-compile", "with these sizes, no kernel is launched")
    return compilations
