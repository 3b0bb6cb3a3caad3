"""Checks that the names in a spec mean something, and agree with its kernels."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, combinations

from tilery.frontend.expressions import Expression, circle_among
from tilery.frontend.signature import Parameter, Signature
from tilery.language import limits
from tilery.specfile.document import YamlNode
from tilery.specfile.launches import launch_of
from tilery.specfile.model import DEVICES, GRADIENT, OPTIONS, Launch, Spec, Step
from tilery_compiler.diagnostics import Diagnostic, SpecError, did_you_mean, suggestion
from tilery_compiler.graphs import reachable
from tilery_compiler.terms import Term

Findings = Iterator[Diagnostic]


def meaning_findings(spec: Spec, root: YamlNode) -> list[Diagnostic]:
    findings = [*_check_signature(spec, root)]
    arrays = {p.name: p.access for p in spec.signature.arrays}
    for step, node in zip(spec.steps, root.listed("steps") or [root], strict=True):
        findings += _check_arguments(spec, step, node, arrays)
        for device in DEVICES:
            findings += _check_launch(spec, step, launch_of(node), device, arrays)
    if spec.backward:
        findings += _check_backward(spec, spec.backward, root.value["backward"])
    if spec.declared:
        findings += _check_declared(spec, spec.declared.signature, root.value["declared"])
    findings += _check_preference(spec, root)
    findings += _check_testing(spec, YamlNode(root.entries("test"), root.span))
    return list({(found.span, found.message): found for found in findings}.values())


def _check_signature(spec: Spec, root: YamlNode) -> Findings:
    variables = spec.signature.type_variables
    yield from _check_keys(root.entries("types"), variables, "type variable")
    for name in (name for name in variables if name not in spec.types):
        message = f"the spec does not say which types `{name}` may take"
        hint = f"add `types: {{{name}: [f32, f16, bf16]}}`"
        yield Diagnostic("spec-missing-types", message, variables[name], help=hint)
    if math.prod(map(len, spec.types.values())) > limits.TYPE_COMBINATIONS:
        what, span = "the number of combinations of types", root.value["types"].key
        yield limits.exceeded(what, limits.TYPE_COMBINATIONS, span).diagnostic
    for parameter in (p for p in spec.signature.parameters if p.kind == "pointer"):
        message = f"`{parameter.name}` is a raw pointer, so its shape is not known"
        hint = "give the op's arrays under `params`, and pass them on under `bind`"
        yield Diagnostic("spec-raw-pointer", message, parameter.span, help=hint)
    for device in DEVICES:
        yield from _check_names(spec.require, [*spec.signature.names, *spec.constants(device)])


def _check_arguments(spec: Spec, step: Step, node: YamlNode, arrays: dict[str, str]) -> Findings:
    """Also adds the step's scratch to `arrays`, which holds the access that each array allows."""
    yield from _check_keys(node.entries("bind"), step.kernel.signature.names, "parameter")
    for parameter in step.kernel.parameters:
        if parameter.is_array:
            yield from _check_array(step, parameter, arrays)
        elif parameter.kind == "scalar" and not parameter.default:
            given = [*step.bind, *spec.signature.names, *step.launches["cpu"].constants]
            if parameter.name not in given:
                yield _unbound(parameter, given)
    if step.is_declared:
        yield from _check_apart(step)


def _check_apart(step: Step) -> Findings:
    """A declared kernel's reads see its arrays as they were, so it must know which it changes."""
    for one, other in combinations(step.kernel.signature.arrays, 2):
        name, formula = step.array_for(one), step.bind.get(other.name) or step.bind.get(one.name)
        if (
            formula
            and name
            and name == step.array_for(other)
            and {one.access, other.access} != {"in"}
        ):
            message = f"`{name}` is written, so it cannot be both `{one.name}` and `{other.name}`"
            hint = "a declared kernel works in place with one `inout` parameter"
            yield Diagnostic("spec-bind", message, formula.span, help=hint)


def _check_array(step: Step, parameter: Parameter, arrays: dict[str, str]) -> Findings:
    formula, name = step.bind.get(parameter.name), step.array_for(parameter)
    span = formula.span if formula else parameter.span
    is_flat = formula and _is_flatten(formula)
    if formula and not (formula.is_name or is_flat):
        if not (parameter.optional and formula.text == "none"):
            hint = "or a call such as `flatten(x, 1)`, with a number for the axis"
            message = f"`{parameter.name}` needs the name of an array"
            yield Diagnostic("spec-bind", message, span, help=hint)
    elif name and name in arrays:
        if arrays[name] == "in" and parameter.access != "in":
            message = f"the kernel `{step.kernel.name}` writes `{name}`, which is an input"
            hint = "declare it `out` or `inout` under `params`"
            yield Diagnostic("spec-writes-input", message, span, help=hint)
    elif name and parameter.access == "out" and not is_flat:
        arrays[name] = "inout"
    elif formula:
        close = did_you_mean(str(name), arrays)
        yield Diagnostic("unknown-name", f"there is no array `{name}`", span, help=close)
    elif not parameter.optional:
        yield _unbound(parameter, arrays)


def _is_flatten(formula: Expression) -> bool:
    match formula.term:
        case Term(operator="call", operands=("flatten", Term(operator="name"), _)):
            return len(formula.names) == len(formula.functions) == 1
    return False


def _unbound(parameter: Parameter, candidates: Iterable[str]) -> Diagnostic:
    hint = f"give `{parameter.name}` a value under `bind`"
    if close := did_you_mean(parameter.name, candidates):
        hint += f"; {close}"
    message = f"nothing in the spec is passed to `{parameter.name}`"
    return Diagnostic("spec-unbound", message, parameter.span, help=hint)


def _check_when(spec: Spec, when: Expression) -> Findings:
    """An export has one list of launches for all its calls, so no size or scalar may decide it."""
    signature = spec.signature
    yield from _check_names([when], signature.names)
    fixed = [p.name for p in signature.parameters if p.kind == "const" or p.optional]
    fixed += signature.type_variables
    for name in (name for name in when.names if name in signature.names and name not in fixed):
        hint = "it may use constants, types and `is none`; a `grid` of 0 also launches nothing"
        yield Diagnostic("spec-value", f"`when` cannot depend on `{name}`", when.span, help=hint)


def _check_launch(
    spec: Spec, step: Step, node: YamlNode, device: str, arrays: Collection[str]
) -> Findings:
    launch, signature = step.launches[device], step.kernel.signature
    declared = [*spec.signature.names, *signature.names]
    known = [*declared, *arrays, *launch.constants]
    if launch.when:
        yield from _check_when(spec, launch.when)
    if launch.advised and (findings := list(_check_heuristic(spec, step, node, launch, known))):
        yield from findings
        return
    yield from _check_names([*launch.grid, *launch.options.values(), *launch.tiles.values()], known)
    for found in _check_names(launch.constants.values(), known):
        quoted = "text needs two pairs of quotes, as in '\"relu\"'"
        yield replace(found, help=f"{found.help}\nhelp: {quoted}") if _no_guess(found) else found
    values = (formula for name, formula in step.bind.items() if not _takes_array(step, name))
    yield from _check_names(values, known, functions=["stride", "flatten"])

    override = YamlNode(node.entries(device), node.span)
    constants = node.entries("constants") | override.entries("constants")
    yield from _check_constants(spec, step, launch, constants, declared)
    yield from _check_keys(node.entries("tiles") | override.entries("tiles"), step.axes, "axis")
    if launch.tune and (tune := override.get("tune") or node.get("tune")):
        tunable = [p.name for p in signature.parameters if p.kind == "const"]
        tunable = [
            name for name in (*tunable, *launch.constants, *OPTIONS) if name not in step.bind
        ]
        what = "axis or constant" if step.is_declared else "constant"
        yield from _check_keys(tune.entries("space"), [*step.axes, *tunable], what)
        yield from _check_names((v for values in launch.tune.space.values() for v in values), known)
        settled = [*spec.signature.names, *spec.constants(device)]
        yield from _check_names(launch.tune.key, (n for n in settled if n not in launch.tune.space))


def _check_heuristic(
    spec: Spec, step: Step, node: YamlNode, launch: Launch, known: list[str]
) -> Findings:
    assert launch.advised
    heuristic, entry = launch.advised.heuristic, node.value["heuristic"]
    chosen = entry.entries("blocks") | entry.entries("reduce")
    own = {*chosen, heuristic.splits}
    yield from _check_names(heuristic.sizes, (name for name in known if name not in own))
    constants = [p.name for p in step.kernel.parameters if p.kind == "const"]
    yield from _check_keys(chosen, [n for n in constants if n not in step.bind], "constant")
    if (splits := heuristic.splits) and (
        splits in _given_sizes(step) or _takes_array(step, splits)
    ):
        message = f"`{splits}` comes with the arguments, so it cannot count the splits"
        yield Diagnostic("spec-constant", message, entry.value["splits"].span)
    if len(launch.grid) > 3:
        message = f"the heuristic needs a grid of {len(launch.grid)} axes, and the limit is 3"
        hint = "give a `grid` that merges some of them"
        yield Diagnostic("spec-heuristic", message, heuristic.span, help=hint)
    shaped = spec.signature.parameters if len(spec.steps) == 1 else ()
    for axis in (axis for parameter in shaped for axis in parameter.shape):
        names = axis.expression.names if axis.expression else [str(axis.name)]
        if name := next((n for n in names if _depends(n, launch.advised.names, launch)), None):
            message = f"the op's shapes use `{name}`, so they would differ from device to device"
            hint = "give it a value under `constants`, or make the array scratch between `steps`"
            yield Diagnostic("spec-heuristic", message, axis.span, help=hint)


def _depends(name: str, sources: Collection[str], launch: Launch) -> bool:
    known = launch.constants
    used = reachable([name], lambda each: known[each].names if each in known else ())
    return not used.isdisjoint(sources)


def _given_sizes(step: Step) -> set[str | None]:
    inputs = [p for p in step.kernel.parameters if p.access != "out" and not p.optional]
    return {axis.name for parameter in inputs for axis in parameter.shape}


def _no_guess(found: Diagnostic) -> bool:
    return found.code == "unknown-name" and not (found.help or "").startswith("did you mean")


def _takes_array(step: Step, name: str) -> bool:
    parameter = step.kernel.signature.by_name.get(name)
    return parameter is not None and parameter.is_array


def _check_constants(
    spec: Spec, step: Step, launch: Launch, nodes: Mapping[str, YamlNode], declared: list[str]
) -> Findings:
    formulas = [*spec.require, *step.bind.values()]
    for other in step.launches.values():
        formulas += (*other.grid, *other.constants.values(), *other.options.values())
        formulas += other.tiles.values()
        if other.tune:
            formulas += (*other.tune.key, *chain(*other.tune.space.values()))
    used = {name for formula in formulas for name in formula.names}
    given = _given_sizes(step)
    for name, node in nodes.items():
        if name in given or _takes_array(step, name):
            message = f"`{name}` comes with the arguments, so it cannot be a constant"
            yield Diagnostic("spec-constant", message, node.key)
        elif name not in declared and name not in used:
            message = f"nothing uses the constant `{name}`"
            yield Diagnostic("spec-unused", message, node.key, help=did_you_mean(name, declared))
    if circle := circle_among(launch.constants):
        message = f"constants are defined in a circle: {' -> '.join(circle)}"
        stated = (nodes[name].key for name in circle if name in nodes)
        yield Diagnostic("spec-cycle", message, next(stated, launch.constants[circle[0]].span))


def _check_backward(spec: Spec, backward: Spec, node: YamlNode) -> Findings:
    arrays = spec.signature.arrays
    wanted = [GRADIENT + array.name for array in arrays if array.access != "out"]
    given = [GRADIENT + array.name for array in arrays if array.access != "in"]
    for parameter in backward.signature.parameters:
        name = parameter.name
        if parameter.access != "in":
            known, message = wanted, f"writes `{name}`, which is the gradient of no input"
        elif parameter.default or parameter.optional or name in backward.launch_names:
            continue
        else:
            known = [*given, *spec.saved_for_backward]
            message = f"takes `{name}`, which `{spec.name}` does not hand on"
        if name not in known:
            hint = suggestion(name, known, "known here:")
            message, labels = f"the backward op {message}", {parameter.span: "declared here"}
            yield Diagnostic("spec-backward", message, node.span, labels=labels, help=hint)


def _check_declared(spec: Spec, declared: Signature, node: YamlNode) -> Findings:
    """It has the op's arrays and scalars, and of its constants those that decide the result."""
    ours, theirs = spec.signature.by_name, declared.by_name
    if spec.backward:
        message = "`declared` and `backward` each give the gradient"
        yield Diagnostic("spec-backward", message, node.span, help="remove one of them")
    for name in (n for n, p in ours.items() if p.kind != "const" and n not in theirs):
        message, labels = f"`{node.value}` does not take `{name}`", {ours[name].span: "the op's"}
        yield Diagnostic("spec-backward", message, node.span, labels=labels)
    for name, parameter in theirs.items():
        own, labels = ours.get(name), {parameter.span: "declared here"}
        if own is None or name in spec.chosen_names:
            message = f"`{node.value}` takes `{name}`, which `{spec.name}` does not hand on"
        elif (parameter.kind == "const" and not own.is_array) or _is_alike(own, parameter):
            continue
        else:
            message = f"`{node.value}` takes `{parameter}`, but the op takes `{own}`"
        yield Diagnostic("spec-backward", message, node.span, labels=labels)


def _check_preference(spec: Spec, root: YamlNode) -> Findings:
    """The first step says it, for all of them."""
    for number, launch in enumerate(map(launch_of, root.listed("steps") or [root])):
        for section in (launch.value, *map(launch.entries, DEVICES)):
            if (node := section.get("prefer_declared")) and (number or not spec.declared):
                message = (
                    "`prefer_declared` needs the first step of a spec that has the key `declared`"
                )
                yield Diagnostic("spec-conflict", message, node.key)


def _is_alike(one: Parameter, other: Parameter) -> bool:
    return str(replace(one, default=None)) == str(replace(other, default=None))


def _check_testing(spec: Spec, node: YamlNode) -> Findings:
    test, keywords = spec.test, spec.keywords
    for case, formulas in zip(node.listed("cases"), test.cases, strict=True):
        yield from _check_keys(case.value or {}, keywords, "size, type, scalar or constant")
        yield from _check_names(formulas.values(), formulas)
    yield from _check_keys(node.entries("ranges"), spec.input_arrays, "input array")
    if test.input_files:
        yield from _check_keys(node.entries("inputs"), spec.input_arrays, "input array")
    ends = [end for pair in test.ranges.values() for end in pair]
    known = [*spec.signature.names, *spec.constants("cpu")]
    yield from _check_names([*ends, *test.rtol.values(), *test.atol.values()], known)


def _check_keys(entries: Mapping[str, YamlNode], known: Collection[str], what: str) -> Findings:
    for name, node in entries.items():
        if name not in known:
            hint = suggestion(name, known, "known here:")
            message = f"there is no {what} `{name}`"
            yield Diagnostic("unknown-name", message, node.key or node.span, help=hint)


def _check_names(
    formulas: Iterable[Expression], known: Iterable[str], functions: Collection[str] = ()
) -> Findings:
    names = dict.fromkeys(known)
    for formula in formulas:
        try:
            formula.check_names(names, functions)
        except SpecError as error:
            yield error.diagnostic
