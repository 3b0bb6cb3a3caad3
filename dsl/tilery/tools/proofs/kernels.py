"""The functions that a launch may run: one for each value of what cannot stay generic."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from tilery.frontend.definitions import Definition
from tilery.frontend.lowering import lower
from tilery.frontend.lowering.state import Computation
from tilery.frontend.specialization import Runtime
from tilery.tools.proofs.calls import SymbolicCall, SymbolicLaunch
from tilery.tools.proofs.formulas import (
    Formula,
    below,
    every,
    is_bool,
    make,
    variable,
    variables_in,
)
from tilery.tools.proofs.generic import Generic, NotGeneric, lower_generically
from tilery.tools.proofs.solver import solve
from tilery.tools.proofs.tactics import facts_about
from tilery_compiler.diagnostics import CompileError
from tilery_compiler.ir.core import Function
from tilery_compiler.ir.types import BOOL, I32
from tilery_compiler.terms import Term, negated

#: There are 61 powers of two up to the largest size.
_MOST_VARIANTS = 64
#: Where there are more, these few are searched for a counterexample.
_SAMPLED = 4


class Lowered(NamedTuple):
    #: On the sizes, under which a launch runs it.
    condition: Formula
    #: None if it does not compile, so that such calls are refused.
    generic: Generic | None


class Kernels(NamedTuple):
    variants: list[Lowered]
    #: If there are other variants, the names that tell them apart.
    unlisted: list[str]


def kernels_of(call: SymbolicCall, launch: SymbolicLaunch) -> Kernels:
    constants = {n: x for n, x in launch.planned.specialization.items() if isinstance(x, Term)}
    listed = {name for name, term in constants.items() if is_bool(term) or term.is_float}
    narrow = {name: below(x - I32.limits[0], 2**32) for name, x in launch.untyped.items()}
    while True:
        generic = {name: term for name, term in constants.items() if name not in listed}
        choices = {name: term for name, term in constants.items() if name in listed} | narrow
        outcomes, is_whole = _outcomes(call, choices, every(narrow.values()))
        try:
            variants = [_lowered(launch, choices, outcome, generic) for outcome in outcomes]
        except NotGeneric as refusal:
            listed |= refusal.names or generic.keys()
        else:
            return Kernels(variants, [] if is_whole else list(choices))


def _outcomes(
    call: SymbolicCall, choices: Mapping[str, Formula], usual: Formula
) -> tuple[list[dict[str, Any]], bool]:
    """The values that the choices take together, the `usual` first, and whether that is all."""
    if not choices:
        return [{}], True
    if any(part.is_float for part in (*variables_in(choices.values()), *choices.values())):
        return [], False
    facts = facts_about(list(choices.values()), call.plain_facts)
    results = {name: variable(f"choice {name}", -(2**64), 2**64) for name in choices}
    formulas = [*facts, *(make("==", results[n], x) for n, x in choices.items())]
    small = {
        term: (0, 64) for name, term in call.inputs.items() if name in call.spec.signature.sizes
    }
    found: list[dict[str, Any]] = []
    for bounds, wanted in ((small, usual), ({}, usual), ({}, True)):
        while (answer := solve([*formulas, wanted], bounds)).model is not None:
            values = {name: answer.model[result] for name, result in results.items()}
            found.append({n: bool(x) if is_bool(choices[n]) else x for n, x in values.items()})
            formulas.append(negated(every(make("==", results[n], x) for n, x in values.items())))
            if len(found) > _MOST_VARIANTS:
                return found[:_SAMPLED], False
    return found, answer.is_unsat


def _lowered(
    launch: SymbolicLaunch,
    choices: Mapping[str, Formula],
    outcome: Mapping[str, Any],
    generic: Mapping[str, Term],
) -> Lowered:
    entries = dict(launch.planned.specialization)
    for name, value in outcome.items():
        if not isinstance(entry := entries[name], Runtime):
            entries[name] = value
        elif value:
            entries[name] = replace(entry, element=BOOL if is_bool(launch.untyped[name]) else I32)
    condition = every(make("==", choices[name], value) for name, value in outcome.items())
    lower_with = partial(_lower, launch, entries)
    if generic:
        return Lowered(condition, lower_generically(lower_with, generic))
    try:
        return Lowered(condition, Generic(lower_with({}, None)))
    except CompileError:
        return Lowered(condition, None)


def function_of(launch: SymbolicLaunch) -> Function:
    """For a launch of one call."""
    return _lower(launch, launch.planned.specialization, {}, None)


def _lower(
    launch: SymbolicLaunch,
    entries: Mapping[str, object],
    constants: Mapping[str, int],
    trace: list[Computation] | None,
) -> Function:
    kernel = launch.planned.variants.kernel
    assert isinstance(kernel, Definition)
    return lower(kernel, launch.planned.arrange({**entries, **constants}), trace=trace)
