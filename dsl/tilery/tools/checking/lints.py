"""Mistakes that do not stop an op from loading: unused names, a lost reference, stale tuning."""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from tilery.frontend.expressions import Expression
from tilery.frontend.signature import Parameter, Signature
from tilery.frontend.tile_file import TileKernel
from tilery.specfile.model import Spec, Step
from tilery.specfile.origins import beside
from tilery.specfile.tuned import tuning_path
from tilery.tools.inputs import input_files
from tilery_compiler.diagnostics import Diagnostic, Source, Span, did_you_mean


def spec_lints(spec: Spec, path: Path) -> Iterator[Diagnostic]:
    yield from kernel_lints(spec)
    yield from _lone_broadcasts(spec.signature)
    test = spec.test
    yield from _check_function("spec-reference", test.reference, test.reference_span, path.parent)
    yield from _check_function("spec-inputs", test.inputs, test.inputs_span, path.parent)
    for name, file in input_files(spec).items():
        if not file.is_file():
            yield Diagnostic("spec-inputs", f"there is no file `{file}`", test.input_files[name][1])
    for model, winners in spec.tunings.items():
        if not all(spec.tune_of(winner, model.partition("-")[0]) for winner in winners):
            span = Span(Source(str(tuning_path(path, model))), 1, 1)
            message = f"`tune` in `{path}` has changed since this was written, so it is not used"
            hint = "run `tilery tune` on that device again, or delete the file"
            yield Diagnostic("tuning-stale", message, span, help=hint)


def kernel_lints(spec: Spec) -> Iterator[Diagnostic]:
    """Those that also apply to a kernel without a spec."""
    yield from _unused_parameters(spec)
    for step in spec.steps:
        if isinstance(step.kernel, TileKernel) and step.is_declared:
            yield from _declared_lints(step.kernel)


def without_misspelt(findings: Sequence[Diagnostic]) -> Iterator[Diagnostic]:
    """A name that is unused only because its use is misspelt should not be removed."""
    meant = {
        (found.span.source.name, name)
        for found in findings
        if found.code == "unknown-name" and found.span
        for name in re.findall(r"did you mean `(\w+)`", found.help or "")
    }
    for found in findings:
        is_unused = found.code in ("unused-parameter", "unused-axis")
        if not (is_unused and found.span and (found.span.source.name, _named(found)) in meant):
            yield found


def _named(found: Diagnostic) -> str:
    return found.message.split("`")[1]


def _declared_lints(kernel: TileKernel) -> Iterator[Diagnostic]:
    used = kernel.used_names
    for name, span in kernel.axes.items():
        if name not in used and name[0] != "_":
            hint = f"remove it, or call it `_{name}`"
            yield Diagnostic("unused-axis", f"nothing uses the axis `{name}`", span, help=hint)
    # A plan cannot tell, since it fills with 0 what no store reaches.
    for parameter in (p for p in kernel.parameters if p.access == "out" and not p.default):
        if parameter.name not in used:
            message, hint = f"nothing writes the output `{parameter.name}`", "store to it"
            yield Diagnostic("unwritten-output", message, parameter.span, help=hint)


def _unused_parameters(spec: Spec) -> Iterator[Diagnostic]:
    """A parameter is used if a body or an expression names it, or a size that only it has."""
    for_op = {name for formula in spec.require for name in formula.names}
    for_op.update(p.name for p in spec.signature.parameters if _steers_gradient(spec, p))
    for step in spec.steps:
        used = {name for formula in _formulas_of(step) for name in formula.names}
        if isinstance(step.kernel, TileKernel):
            body = {node.id for node in ast.walk(step.kernel.node) if isinstance(node, ast.Name)}
            yield from _unused(step.kernel.signature, used | body | for_op, spec.is_bare)
        signature = step.kernel.signature
        for_op |= used | {*signature.by_name, *signature.sizes, *signature.type_variables}
    if spec.signature is not spec.steps[0].kernel.signature:
        yield from _unused(spec.signature, for_op, False)


def _steers_gradient(spec: Spec, parameter: Parameter) -> bool:
    return parameter.kind == "const" and parameter.name in spec.saved_for_backward


def _formulas_of(step: Step) -> Iterator[Expression]:
    yield from step.bind.values()
    for launch in step.launches.values():
        yield from (*launch.grid, *launch.constants.values(), *launch.options.values())
        yield from (*launch.tiles.values(), *filter(None, [launch.when]))


def _unused(signature: Signature, used: set[str], is_bare: bool) -> Iterator[Diagnostic]:
    formulas = [axis.expression for p in signature.parameters for axis in p.shape]
    formulas += (p.default for p in signature.parameters)
    used = used | {name for formula in formulas if formula for name in formula.names}
    givers = Counter(n for p in signature.parameters if p.access != "out" for n in p.names)
    for parameter in signature.parameters:
        gives_a_name = parameter.is_array and any(givers[n] == 1 for n in parameter.names)
        # An output has its own finding, and a grid that is a function may use a constant.
        is_exempt = parameter.access != "in" or (is_bare and parameter.kind == "const")
        if not (parameter.name in used or parameter.name[0] == "_" or gives_a_name or is_exempt):
            hint = f"remove it, or call it `_{parameter.name}`"
            message = f"nothing uses the parameter `{parameter.name}`"
            yield Diagnostic("unused-parameter", message, parameter.span, help=hint)


def _lone_broadcasts(signature: Signature) -> Iterator[Diagnostic]:
    """With no other `B`, an axis `B|1` of size 1 makes `B` 1, and reads past index 0 give 0."""
    axes = [axis for parameter in signature.parameters for axis in parameter.shape]
    uses = Counter(axis.name for axis in axes)
    for axis in axes:
        if axis.broadcasts and axis.name and not axis.expression and uses[axis.name] == 1:
            message = f"no other axis is `{axis.name}`, so this one has no size to broadcast to"
            hint = "before `|1`, write the size of the axis that it must match"
            yield Diagnostic("lone-broadcast", message, axis.span, help=hint)


def _check_function(
    code: str, text: str | None, span: Span | None, folder: Path
) -> Iterator[Diagnostic]:
    """Parses the file, and runs none of it. A module need not be installed here."""
    place, _, path = (text or "").rpartition(":")
    if not place.endswith(".py"):
        return
    file = beside(folder, place)
    try:
        tree = ast.parse(file.read_bytes())
    except (MemoryError, OSError, RecursionError, SyntaxError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        yield Diagnostic(code, f"cannot read `{file}`: {cause}", span)
        return
    names, name = set(_names_defined(tree)), path.partition(".")[0]
    if not names & {name, "*", "__getattr__"}:
        hint = did_you_mean(name, sorted(names))
        yield Diagnostic(code, f"`{file}` defines no `{name}`", span, help=hint)


def _names_defined(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                yield name
            case ast.alias(name, other):
                yield other or name.partition(".")[0]
