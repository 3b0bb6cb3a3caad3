"""The Python signature of an op: its parameters, their annotations and their defaults."""

from __future__ import annotations

import keyword
import math
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

from tilery.frontend.expressions import Expression
from tilery.frontend.signature import Parameter
from tilery.specfile.model import DEVICES, OPTIONS, Spec
from tilery_compiler.diagnostics import CallError, Span, SpecError
from tilery_compiler.ir.types import BOOL
from tilery_compiler.terms import Term

ARRAY = "v2.Array"
#: The names that a generated function needs, and those that the rest of its module does.
_TAKEN = frozenset(("_call", "__debug__"))
_GLOBALS = frozenset(("_FILES", "bool", "float", "int", "numpy", "str", "tuple", "typing", "v2"))


@dataclass(frozen=True)
class Argument:
    name: str
    annotation: str
    #: Python source, or None if the argument is required.
    default: str | None
    is_positional: bool
    description: str


def arguments_of(spec: Spec) -> list[Argument]:
    """Inputs in declared order, and then all that goes by keyword."""
    positional = [spec.signature.by_name[name] for name in spec.positional]
    arguments = [_input(spec, parameter) for parameter in positional]
    # Python allows no required argument after an optional one, so the op itself asks for it.
    optional = [place for place, argument in enumerate(arguments) if argument.default]
    for place in range(min(optional, default=len(arguments)), len(arguments)):
        if (argument := arguments[place]).default is None:
            note = f"{argument.description}; required"
            arguments[place] = Argument(
                argument.name, f"{argument.annotation} | None", "None", True, note
            )
    return [*arguments, *_keywords(spec)]


def check_names(spec: Spec) -> None:
    if spec.name in _GLOBALS or spec.name.startswith("__"):
        raise _reserved(spec.name, spec.span, "the op")
    _check_name(spec.name, spec.span, "the op")
    places = {**spec.signature.sizes, **spec.signature.type_variables}
    for signature in (*(step.kernel.signature for step in spec.steps), spec.signature):
        places |= {parameter.name: parameter.span for parameter in signature.parameters}
    for argument in arguments_of(spec):
        _check_name(argument.name, places.get(argument.name, spec.span), "it")


def _check_name(name: str, span: Span | None, what: str) -> None:
    # Python reads names in this normal form, so another would not be the same name.
    is_name = name.isidentifier() and unicodedata.normalize("NFKC", name) == name
    if not is_name or keyword.iskeyword(name) or name in _TAKEN:
        raise _reserved(name, span, what)


def _reserved(name: str, span: Span | None, what: str) -> SpecError:
    message = f"`{name}` cannot be a name in Python bindings"
    hint = f"rename {what}" + (f", as to `{name.strip('_')}_`" if name.isascii() else "")
    return SpecError("reserved-name", message, span, help=hint)


def _input(spec: Spec, parameter: Parameter) -> Argument:
    name, text = parameter.name, parameter.type_text
    if parameter.is_array:
        text += "; changed in place" * (parameter.access == "inout")
        if parameter.optional:
            return Argument(name, f"{ARRAY} | None", "None", True, f"{text}; optional")
        return Argument(name, ARRAY, None, True, text)
    assert parameter.element
    dtypes = spec.types_of(parameter.element)
    kind = "float" if any(d.is_float for d in dtypes) else "bool" if {*dtypes} == {BOOL} else "int"
    if parameter.default is None:
        return Argument(name, kind, None, True, text)
    value = _value(parameter.default)
    if type(value) in {"float": (bool, int, float), "int": (bool, int), "bool": (bool,)}[kind]:
        return Argument(name, kind, repr(value), True, text)
    return Argument(name, f"{kind} | None", "None", True, f"{text}; by default {parameter.default}")


def _keywords(spec: Spec) -> Iterator[Argument]:
    signature = spec.signature
    for parameter in signature.outputs.values():
        text = f"{parameter.type_text}; written, and "
        text += "left out" if parameter.optional else "allocated"
        yield Argument(parameter.name, f"{ARRAY} | None", "None", False, f"{text} if not given")
    inputs = [p for p in signature.arrays if p.access != "out"]
    given = {name for parameter in inputs for name in parameter.names} | {*signature.derived_sizes}
    for name in (name for name in spec.keywords if name not in given and name not in OPTIONS):
        if name in signature.type_variables:
            yield Argument(name, "v2.DType | None", "None", False, "a type that no input gives")
        elif name in signature.sizes and name not in spec.constants("cpu"):
            yield Argument(name, "int | None", "None", False, "a size that no input gives")
        elif name not in signature.by_name or signature.by_name[name].kind == "const":
            yield _constant(spec, name)
    for name in OPTIONS:
        if any(name in launch.options for step in spec.steps for launch in step.launches.values()):
            yield Argument(name, "int | None", "None", False, "a setting for GPUs")


def _constant(spec: Spec, name: str) -> Argument:
    """It has a default in Python only if that is the same for every device and every call."""
    launches = [step.launches[device] for step in spec.steps for device in DEVICES]
    formulas = [launch.constants[name] for launch in launches if name in launch.constants]
    formulas += (v for x in launches if x.tune for v in x.tune.space.get(name, ()))
    signatures = (spec.signature, *(step.kernel.signature for step in spec.steps))
    defaults = [d for s in signatures if name in s.by_name and (d := s.by_name[name].default)]
    values = list(map(_value, formulas + defaults))
    kinds = {_kind(spec, value) for value in values}
    kind = next((k.__name__ for k in (bool, int, float, str) if kinds == {k}), None)
    is_literal = not any(isinstance(value, Expression) for value in values)
    is_fixed = is_literal and not formulas and len(set(map(repr, values))) == 1
    if is_fixed and kind in ("bool", "int", "float"):
        return Argument(name, kind, repr(values[0]), False, "a constant")
    if not values:
        return Argument(name, "v2.Constant", None, False, "a constant")
    texts = dict.fromkeys(formula.text for formula in formulas or defaults)
    note = (
        f"by default {next(iter(texts))}" if len(texts) == 1 else "by default chosen for the device"
    )
    return Argument(
        name, f"{kind} | None" if kind else "v2.Constant", "None", False, f"a constant; {note}"
    )


def _kind(spec: Spec, value: object) -> type:
    """The class of a value. A formula of sizes, such as a heuristic's, gives an `int`."""
    return int if isinstance(value, Expression) and _is_integer(spec, value.term) else type(value)


def _is_integer(spec: Spec, term: object) -> bool:
    if not isinstance(term, Term):
        return type(term) is int
    match term.operator, term.operands:
        case "name", (name,):
            sizes = (step.kernel.signature.sizes for step in spec.steps)
            return name in spec.advised_names.union(spec.signature.sizes, *sizes)
        case ("where", (_, *operands)) | ("+" | "-" | "*" | "//" | "%" | "min" | "max", operands):
            return all(_is_integer(spec, operand) for operand in operands)
    return term.operator in ("cdiv", "ceil", "floor", "next_power_of_2", "<<", ">>")


def _value(formula: Expression) -> object:
    """Its value, if it needs no names and Python has a literal for it; else the formula."""
    try:
        value = formula.evaluate({})
    except CallError:
        return formula
    return formula if isinstance(value, float) and not math.isfinite(value) else value
