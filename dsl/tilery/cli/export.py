"""`tilery export`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tilery.cli import arguments
from tilery_compiler.diagnostics import CallError

if TYPE_CHECKING:
    from tilery.export.planner import Export
    from tilery.specfile.model import Formulas, Spec
    from tilery_compiler.backend.target import Target


def export_command(
    spec_name: arguments.SpecName,
    assignments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME=VALUE]...",
            help="Fixes types (T=f16), sizes, scalars and constants; bias=none omits an array.",
        ),
    ] = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", file_okay=False, help="The folder to write to.")
    ] = Path(),
    target: Annotated[
        str,
        typer.Option(
            "--target", "-t", help="cpu (this machine), or such as cpu:x86-64-v3 or cuda:sm_90."
        ),
    ] = "cpu",
    name: Annotated[
        str | None, typer.Option(help="Names the files, and the function tilery_NAME.")
    ] = None,
    alias: Annotated[
        list[str] | None,
        typer.Option(metavar="A=B", help="Lets an input overlap an output. Repeatable."),
    ] = None,
    case: arguments.Case = None,
    kernel: arguments.Kernel = None,
) -> None:
    """Write a C header and its code, for programs without Python."""
    from tilery.export.header import c_types, header_text
    from tilery.files import publish, require_replaceable
    from tilery_compiler.backend.target import CHECKED, FAMILIES, family_of, target_named
    from tilery_compiler.terms.launcher import MARK, Header

    is_plain = target.partition(":")[0] in FAMILIES and not target.endswith(CHECKED)
    if not (is_plain and family_of(target).exports):
        hint = "use cpu, cpu:MODEL, or a GPU such as cuda:sm_90"
        raise arguments.usage_error(f"cannot export for `{target}`", hint)
    target = arguments.chosen_target(target)
    spec, _ = arguments.spec_and_files(*arguments.find_spec(spec_name, kernel))
    name = name or spec.name
    if not re.fullmatch(r"\w+", name, re.ASCII):
        raise arguments.usage_error(f"`{name}` cannot be in a C name", "give another with --name")
    given = arguments.parse_assignments(spec, assignments)
    for parameter in spec.signature.arrays:
        if given.get(parameter.name) is not None:
            raise arguments.usage_error(f"the array `{parameter.name}` comes with each call")
    header, code = output / f"{name}.h", output / f"{name}{family_of(target).export_suffix}"
    require_replaceable(header, f"/* {MARK}", "tilery export")
    require_replaceable(code, MARK, "tilery export", anywhere=True)

    aliases = [_pair(spec, text) for text in alias or ()]
    formulas = arguments.chosen_case(spec, case)
    export = _planned(spec, target_named(target), f"tilery_{name}", given, formulas, aliases)
    publish(code, export.target.exported(export.launcher, Header(header.name, c_types(export))))
    publish(header, header_text(export))
    print(export.launcher.symbol, f"for {target}", *(f"{n}={v}" for n, v in export.fixed.items()))
    print(f"saved {header} and {code}")


def _planned(
    spec: Spec,
    target: Target,
    symbol: str,
    given: dict[str, Any],
    case: Formulas,
    aliases: list[frozenset[str]],
) -> Export:
    from tilery.export.planner import Export, as_advised_for

    try:
        return Export(spec, target, symbol, given, case, aliases)
    except CallError as error:
        # Any of a heuristic's choices is right for every size, if not the fastest.
        if error.diagnostic.code != "too-many-variants":
            raise
        step, settings = as_advised_for(spec, target, given, case)
        if not settings:
            raise
    chosen = " ".join(f"{name}={value}" for name, value in settings.items())
    print(f"the heuristic has too many choices, so those for the test case are used: {chosen}")
    return Export(
        spec.with_settings(step, target.kind, settings), target, symbol, given, case, aliases
    )


def _pair(spec: Spec, text: str) -> frozenset[str]:
    arrays = [p.name for p in spec.signature.parameters if p.kind == "array"]
    pair = frozenset(text.split("="))
    if len(pair) != 2 or not pair.issubset(arrays):
        hint = f"name two of {', '.join(arrays)}, as in A=B"
        raise arguments.usage_error(f"`{text}` is no pair of arrays", hint)
    if all(spec.signature.by_name[name].access != "in" for name in pair):
        hint = "they may interleave without --alias"
        raise arguments.usage_error(f"`{text}` names two outputs, which cannot overlap", hint)
    return pair
