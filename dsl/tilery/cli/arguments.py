"""The arguments that several commands share. A wrong one is a usage error."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from tilery.plan.targets import current_target
from tilery.specfile.library import library_specs
from tilery_compiler.diagnostics import CallError, Source, Span, TileryError, as_error, suggestion

if TYPE_CHECKING:
    from tilery.plan.samples import Sample
    from tilery.specfile.model import Formulas, Spec

SpecName = Annotated[
    str,
    typer.Argument(
        metavar="SPEC", help="A spec, a .tile file with a declared kernel, or a library kernel."
    ),
]
Kernel = Annotated[str | None, typer.Option(help="Which kernel, if a .tile file has several.")]
Assignments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[NAME=VALUE]...",
        help="Inputs (x=in.npy), sizes (N=1000), types (T=f16), scalars and constants.",
    ),
]
Target = Annotated[
    str | None,
    typer.Option(
        "--target",
        "-t",
        help="cpu, interpreter, cuda, sim:sm_80 or sim:sm_90. [default: TILERY_TARGET, else cpu]",
    ),
]
Case = Annotated[
    int | None,
    typer.Option(min=1, help="Which of the spec's test cases gives the rest. [default: 1]"),
]
Seed = Annotated[int, typer.Option(min=0, help="Seeds the random inputs.")]


def usage_error(message: str, hint: str | None = None) -> typer.BadParameter:
    return typer.BadParameter(f"{message}; {hint}" if hint else message)


def find_file(name: str) -> Path:
    """A path, or the spec of a library kernel."""
    library = library_specs()
    if Path(name).is_file():
        return Path(name)
    if name in library:
        return library[name]
    hint = suggestion(name, library, "the library has")
    raise usage_error(f"`{name}` is neither a file nor a library kernel", hint)


class Found(NamedTuple):
    """A spec, or a `.tile` file and one of its declared kernels."""

    path: Path
    kernel: str | None = None


def find_specs(name: str, kernel: str | None) -> list[Found]:
    """A `.tile` file stands for each of its declared kernels, unless one is chosen."""
    from tilery.frontend.tile_file import load_tile_file

    path, known = find_file(name), []
    if path.suffix.lower() not in (".tile", ".py"):
        if kernel is not None:
            raise usage_error(f"`{name}` is a spec, and --kernel chooses within a .tile file")
        return [Found(path)]
    if path.suffix.lower() == ".tile":
        kernels = load_tile_file(path).kernels
        check_kernel(kernel, list(kernels), path)
        known = [n for n, each in kernels.items() if each.is_declared and kernel in (None, n)]
    if not known:
        raise usage_error(f"`{kernel or path}` has no grid", "give the spec that names it")
    return [Found(path, each) for each in known]


def find_spec(name: str, kernel: str | None) -> Found:
    first, *others = found = find_specs(name, kernel)
    if others:
        hint = f"choose from {', '.join(str(each.kernel) for each in found)} with --kernel"
        raise usage_error(f"`{first.path}` has {len(found)} declared kernels", hint)
    return first


def check_kernel(name: str | None, known: list[str], path: Path) -> None:
    if name is not None and name not in known:
        raise usage_error(f"`{path}` has no kernel `{name}`", suggestion(name, known, "it has"))


def require_apart(
    outputs: Iterable[Path], read: Iterable[Path], assignments: list[str] | None
) -> None:
    """Refuses an output that is, by any name or link, a file that the command reads or is given."""
    given = (Path(os.path.expanduser(text.partition("=")[2])) for text in assignments or ())
    for output, source in product(outputs, (*read, *given)):
        with suppress(OSError):
            if output.is_file() and output.samefile(source):
                message = f"the output `{output}` would replace the input `{source}`"
                raise usage_error(message, "save it elsewhere")


def spec_and_files(path: Path, kernel: str | None = None) -> tuple[Spec, list[Path]]:
    """The files are those that it consists of, and those that its `test` names."""
    from tilery.specfile.origins import Origin, beside
    from tilery.specfile.reader import load_spec
    from tilery.tools.inputs import input_files

    spec = load_spec(path, origin := Origin(), kernel)
    functions = filter(None, (spec.test.reference, spec.test.inputs))
    code = (beside(path.parent, name.rpartition(":")[0]) for name in functions)
    return spec, [*map(Path, origin.texts), *code, *input_files(spec).values()]


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def timed_target(name: str | None) -> str:
    from tilery_compiler.backend.target import family_of

    name = chosen_target(name)
    if family_of(name).is_emulated:
        raise usage_error(f"times on `{name}` say nothing about a device", "use cpu or cuda")
    return name


def chosen_target(name: str | None) -> str:
    from tilery_compiler.backend.target import target_named

    name = name or current_target()
    try:
        target_named(name)
    except TileryError as error:
        raise usage_error(error.diagnostic.message, error.diagnostic.help) from None
    return name


def chosen_case(spec: Spec, number: int | None) -> Formulas:
    cases = spec.test.cases
    if number and number > len(cases):
        raise usage_error(f"there is no test case {number}", f"`{spec.name}` has {len(cases)}")
    return cases[(number or 1) - 1] if cases else {}


def call_sample(spec: Spec, target: str, assignments: list[str] | None, case: int | None) -> Sample:
    """The call that a command runs."""
    from tilery.plan.samples import Sample
    from tilery_compiler.backend.target import family_of

    given = call_values(spec, assignments)
    try:
        return Sample(spec, family_of(target).kind, given, chosen_case(spec, case))
    except CallError as error:
        found = error.diagnostic
        if found.code != "argument-dtype" or found.help or not spec.types:
            raise
        example = " ".join(f"{name}={types[0]}" for name, types in spec.types.items())
        hint = f"to convert the files, name a type, as in `{example}`"
        raise as_error(replace(found, help=hint), CallError) from None


def call_values(spec: Spec, assignments: list[str] | None) -> dict[str, Any]:
    """For a command that runs the op: those given, and the sizes of the files in `test.inputs`."""
    from tilery.tools.inputs import with_sizes_of_files

    return with_sizes_of_files(spec, parse_assignments(spec, assignments))


def parse_assignments(spec: Spec, assignments: list[str] | None) -> dict[str, Any]:
    """Values by name, with arrays read from their files and converted to the types asked for."""
    from tilery.arrays.values import as_dtype
    from tilery.tools.npy import load_array

    texts: dict[str, str] = {}
    for assignment in assignments or []:
        name, _, text = assignment.partition("=")
        if not text:
            raise usage_error(f"`{assignment}` is not of the form NAME=VALUE")
        if name not in spec.keywords:
            hint = suggestion(name, spec.keywords, "it takes")
            raise usage_error(f"`{spec.name}` takes no `{name}`", hint)
        if name in texts:
            raise usage_error(f"`{name}` is given twice")
        texts[name] = text
    arrays = {p.name: p for p in spec.signature.arrays if p.name in texts}
    given = {name: _value(name, text) for name, text in texts.items() if name not in arrays}
    for name, parameter in arrays.items():
        variable = parameter.element if isinstance(parameter.element, str) else ""
        dtype = as_dtype(variable, given[variable], None) if variable in given else None
        is_absent = texts[name].lower() == "none"
        if is_absent and not parameter.optional:
            raise usage_error(f"`{name}` is not optional", "only an array with `= none` is")
        given[name] = None if is_absent else load_array(Path(texts[name]).expanduser(), dtype)
    return given


def _value(name: str, text: str) -> object:
    """An expression without names, such as `2**20` or `f16`; a lone word is text."""
    from tilery.frontend.fragments import parse_expression

    if text in ("True", "False", "None"):
        text = text.lower()
    try:
        expression = parse_expression(text, Span(Source(name, text), 1, 1))
        return text if list(expression.names) == [text] else expression.evaluate({})
    except TileryError as error:
        raise usage_error(f"`{name}={text}` has no value", error.diagnostic.message) from None
