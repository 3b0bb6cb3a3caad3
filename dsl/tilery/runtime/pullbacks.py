"""What `Op.vjp` gives: the gradients of one call, for the arrays of any library."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilery.arrays.values import as_dtype
from tilery.frontend.signature import Parameter, Signature
from tilery.plan.derivatives import derivative_of
from tilery.specfile.model import GRADIENT, Spec
from tilery_compiler.diagnostics import CallError, suggestion


class Pullback:
    """`scope` has all names of the call, and `ops` makes an op of a spec or finds it by a key."""

    def __init__(
        self, spec: Spec, scope: Mapping[str, Any], ops: Callable[[object, Callable[[], Spec]], Any]
    ) -> None:
        self._spec, self._scope, self._ops = spec, scope, ops
        arrays = [p for p in spec.signature.arrays if scope[p.name] is not None]
        floats = [p for p in arrays if self._is_float(p)]
        self._inputs = [p.name for p in floats if p.access == "in"]
        self._outputs = [p.name for p in floats if p.access == "out"]

    def _is_float(self, array: Parameter) -> bool:
        element = array.element
        value = self._scope[element] if isinstance(element, str) else element
        return as_dtype(array.name, value, array.span).is_float

    def __call__(self, *gradients: Any, wrt: Iterable[str] | None = None) -> dict[str, Any]:
        spec, wanted = self._spec, self._wanted(wrt)
        if len(gradients) != len(self._outputs):
            needed = ", ".join(self._outputs) or "nothing"
            message = f"the pullback takes gradients of {needed}, but it got {len(gradients)}"
            raise CallError("missing-argument", message, help="pass one for each float result")
        if not (wanted and gradients):
            return {}
        if written := spec.backward:
            prefix, op = GRADIENT, self._ops((*wanted,), lambda: allocating(written, wanted))
        else:
            derivative = derivative_of(spec, self._scope, wanted)
            prefix, op = derivative.prefix, self._ops(derivative, lambda: derivative.spec)
        backward: Spec = op.dispatcher.spec
        offered = {n: self._scope[n] for n in replace(spec, backward=backward).saved_for_backward}
        offered |= {prefix + name: x for name, x in zip(self._outputs, gradients, strict=True)}
        taken = backward.signature.names
        results = op.run_directly(
            (), {n: x for n, x in offered.items() if n in taken and x is not None}
        )
        found = backward.signature.named_outputs(results)
        return {name: summed_to(found[prefix + name], self._scope[name].shape) for name in wanted}

    def _wanted(self, wrt: Iterable[str] | None) -> list[str]:
        spec = self._spec
        if wrt is None:
            asked = [x for x in self._inputs if not spec.why_no_gradient(x)] or self._inputs
        else:
            asked = [wrt] if isinstance(wrt, str) else list(wrt)
        for name in asked:
            if name not in self._inputs:
                hint = suggestion(name, self._inputs, "this call has")
                message = f"`{name}` is no float input array of `{spec.name}`"
                raise CallError("unknown-argument", message, help=hint)
            if reason := spec.why_no_gradient(name):
                raise CallError("no-gradient", f"`{name}` has no gradient, since {reason}")
        return [name for name in self._inputs if name in asked]


def allocating(backward: Spec, wanted: Sequence[str]) -> Spec:
    """With the optional outputs that are wanted as ordinary ones."""
    names = {GRADIENT + name for name in wanted}
    parameters = backward.signature.parameters
    if not any(p.optional and p.name in names for p in parameters):
        return backward
    changed = (replace(p, optional=False) if p.name in names else p for p in parameters)
    return replace(backward, signature=Signature(changed))


def summed_to(gradient: Any, shape: Sequence[int]) -> Any:
    """An input that was broadcast gets the sum of the gradients of its copies."""
    if gradient.shape == shape:
        return gradient
    own, shape = tuple(gradient.shape), tuple(shape)
    if math.prod(own) != math.prod(shape):
        padded = (1,) * (len(own) - len(shape)) + shape[-len(own) :]
        gradient = gradient.sum(tuple(n for n, size in enumerate(padded) if size != own[n]))
    return gradient.reshape(shape)
