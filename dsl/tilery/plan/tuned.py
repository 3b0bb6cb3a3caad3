"""Gives a call the settings that heuristics advise and `tilery tune` found. Nothing measures."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from tilery.frontend.expressions import Expression
from tilery.plan.binding import Binding
from tilery.specfile.model import OPTIONS, Formulas, Spec, Tune, Winner
from tilery_compiler.backend import Options
from tilery_compiler.backend.target import Target, target_named
from tilery_compiler.diagnostics import CallError
from tilery_compiler.terms import Term, all_of, equal, is_number


def model_of(target: Target | str) -> str:
    """The name under which a target's tuning is kept, such as `cpu-znver3` or `cuda-sm_90`."""
    device = as_target(target).properties
    return f"{device.kind}-{device.model}"


def fitted(spec: Spec, target: Target | str) -> Spec:
    """The spec with its heuristics' choices for the target's device."""
    return spec.fitted(as_target(target).properties)


def as_target(target: Target | str) -> Target:
    return target_named(target) if isinstance(target, str) else target


def key_of(tune: Tune, scope: Mapping[str, Any]) -> dict[str, object]:
    """The values of a tuning's key, as a tuning file holds them."""
    return {formula.text: as_stored(formula.evaluate(scope)) for formula in tune.key}


def as_stored(value: object) -> object:
    return value if is_number(value) else str(value)


def winners_for(
    spec: Spec, target: Target, given: Mapping[str, Any]
) -> Iterator[tuple[Winner, Tune]]:
    """The entries of the target's tuning file that a call with these keywords may use."""
    for winner in spec.tunings.get(model_of(target), ()) if spec.tunings else ():
        tune = spec.tune_of(winner, target.kind)
        # Settings were measured together, so the caller's choice of one sets all of them aside.
        if tune and not any(name in given for name in tune.names):
            yield winner, tune


def with_tuning(
    spec: Spec, target: Target, given: Mapping[str, Any], typical: Callable[[Any], Any] = bool
) -> Spec:
    """The spec with the winners for this call's types and key. `given` is as for `plan_call`.

    An export has one schedule for a declared kernel, so the winner for a `typical` call counts.
    """
    for winner, tune in winners_for(spec, target, given):
        settings = tune.settings_of(winner)
        tuned = spec.with_settings(winner.step, target.kind, settings)
        with suppress(CallError):  # If the call itself is wrong, planning it says how.
            applies = _applies(tuned, winner, tune, target.kind, given)
            applies = typical(applies) if spec.steps[winner.step].is_declared else applies
            if isinstance(applies, Term):
                either = _chosen_at_each_call(applies, settings, spec, winner.step, target.kind)
                spec = spec.with_settings(winner.step, target.kind, either)
            elif applies:
                spec = tuned
    return spec


def _applies(tuned: Spec, winner: Winner, tune: Tune, device: str, given: Mapping[str, Any]) -> Any:
    binding = Binding(tuned.name, tuned.signature, given, tuned.types)
    scope = binding.scope
    for parameter in tuned.signature.arrays:
        is_absent = parameter.optional and parameter.name not in binding.passed
        scope.set(parameter.name, None if is_absent else parameter.name)
    scope.define_all(tuned.constants(device))
    binding.settle()
    if {name: str(scope[name]) for name in tuned.signature.type_variables} != winner.types:
        return False
    matches = all_of(equal(value, winner.key[text]) for text, value in key_of(tune, scope).items())
    return matches is not False and all_of([matches, *(c.evaluate(scope) for c in tuned.require)])


def _chosen_at_each_call(
    applies: Term, settings: Formulas, spec: Spec, number: int, device: str
) -> Formulas:
    """For an export: the tuned settings where `applies` holds, and elsewhere the step's own."""
    step = spec.steps[number]
    own = {p.name: p.default for p in step.kernel.parameters if p.kind == "const" and p.default}
    usual = (name for name in OPTIONS if name in settings)
    own |= {name: Expression(getattr(Options(), name), settings[name].span) for name in usual}
    own |= {**step.launches[device].constants, **step.launches[device].options}
    return {
        name: Expression(Term.of("where", applies, new.term, own[name].term), new.span, new.text)
        for name, new in settings.items()
        if name in own
    }
