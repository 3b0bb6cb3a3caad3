"""Gives a call the settings that heuristics advise and `tilery tune` found. Nothing measures."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tilery.plan.binding import Binding
from tilery.plan.scope import Scope
from tilery.plan.targets import device_of
from tilery.specfile.model import Spec, Tune, is_array
from tilery.tiling.devices import DeviceProperties, properties_of_gpu
from tilery_compiler.diagnostics import CallError

if TYPE_CHECKING:
    from tilery_compiler.targets.nvidia.runtime.device import Device


def model_of(target: str) -> str:
    """The name under which a target's tuning is kept, such as `cpu-znver3` or `cuda-sm_90`."""
    device = DeviceProperties.of(target)
    return f"{device.kind}-{device.model}"


def fitted(spec: Spec, target: str, gpu: Device | None = None) -> Spec:
    """The spec with its heuristics' choices for `gpu`, or the device that `target` stands for."""
    if not spec.advised_names:
        return spec
    return spec.fitted(properties_of_gpu(gpu) if gpu else DeviceProperties.of(target))


def key_of(tune: Tune, scope: Mapping[str, Any]) -> dict[str, object]:
    """The values of a tuning's key, as a tuning file holds them."""
    return {formula.text: as_stored(formula.evaluate(scope)) for formula in tune.key}


def as_stored(value: object) -> object:
    return value if isinstance(value, int | float) else str(value)


def with_tuning(spec: Spec, target: str, given: Mapping[str, Any]) -> Spec:
    """The spec with the winners for this call's types and key. `given` is as for `plan_call`."""
    device = device_of(target)
    if not spec.tunings or not (winners := spec.tunings.get(model_of(target))):
        return spec
    for winner in winners:
        tune = spec.tune_of(winner, device)
        # Settings were measured together, so the caller's choice of one sets all of them aside.
        if tune is None or any(name in given for name in tune.space):
            continue
        tuned = spec.with_settings(winner.step, device, tune.settings_of(winner))
        try:
            scope = _scope(tuned, device, given)
            if (
                {name: str(scope[name]) for name in spec.types} == winner.types
                and key_of(tune, scope) == winner.key
                and all(condition.evaluate(scope) for condition in spec.require)
            ):
                spec = tuned
        except CallError:
            continue  # If the call itself is wrong, planning it says how.
    return spec


def _scope(spec: Spec, device: str, given: Mapping[str, Any]) -> Scope:
    binding = Binding(spec.name, spec.signature, given, spec.types)
    for parameter in filter(is_array, spec.signature.parameters):
        is_absent = parameter.optional and parameter.name not in binding.passed
        binding.scope.set(parameter.name, None if is_absent else parameter.name)
    binding.scope.define_all(spec.constants(device))
    binding.settle()
    return binding.scope
