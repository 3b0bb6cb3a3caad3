"""Autograd for a declared op without `backward`, whose gradient depends on what a call needs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tilery.plan.derivatives import Derivative, derivative_of
from tilery.pytorch.gradients import AutogradRule, NamedCall
from tilery.pytorch.schema import Schema, specialized
from tilery.pytorch.shapes import Shapes
from tilery.runtime.op import Op
from tilery.specfile.model import Spec


class DerivedGradients:
    """As `AutogradRule`. `operators` gives an op as PyTorch knows it."""

    def __init__(self, spec: Spec, schema: Schema, operators: Callable[[Op], NamedCall]) -> None:
        self._spec, self._schema, self._operators = spec, schema, operators
        self._made: dict[Derivative, AutogradRule] = {}
        self._forwards: dict[Derivative, Op] = {}

    def for_call(self, named: Mapping[str, Any], wanted: Sequence[str]) -> AutogradRule:
        return self._gradient(derivative_of(self._spec, self._scope(named), wanted))

    def saving(
        self, named: Mapping[str, Any], wanted: Sequence[str]
    ) -> tuple[Op, AutogradRule] | None:
        """An op that also gives residuals, and the quicker gradient that reads them.

        None if there are none, or if the spec's own kernels or launch settings would be lost.
        """
        spec, launches = self._spec, self._spec.steps[0].launches.values()
        is_steered = spec.tunings or any(x.tiles or x.options or x.constants for x in launches)
        if is_steered or spec.declared:
            return None
        derivative = derivative_of(spec, self._scope(named), wanted, saves=True)
        if derivative.forward is None:
            return None
        if derivative not in self._forwards:
            self._forwards[derivative] = Op(derivative.forward)
        return self._forwards[derivative], self._gradient(derivative)

    def _scope(self, named: Mapping[str, Any]) -> Mapping[str, Any]:
        """A scalar that the declared kernel takes as a constant cannot stay a symbol."""
        declared = self._spec.declared
        constants = {p.name for p in declared.parameters if p.kind == "const"} if declared else ()
        given = {n: specialized(x) if n in constants else x for n, x in named.items()}
        return Shapes(self._spec, {n: x for n, x in given.items() if x is not None}).scope

    def _gradient(self, derivative: Derivative) -> AutogradRule:
        if derivative not in self._made:
            stages = _in_stages(derivative, self._operators)
            self._made[derivative] = AutogradRule(
                derivative.attached(self._spec), self._schema, stages
            )
        return self._made[derivative]

    def setup_context(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        needs = zip(self._schema.names, ctx.needs_input_grad, strict=False)
        if wanted := [name for name, is_needed in needs if is_needed]:
            ctx.gradient = self.for_call(self._schema.unpack(inputs), wanted)
            ctx.gradient.setup_context(ctx, inputs, output)

    def backward(self, ctx: Any, *grads: torch.Tensor) -> Any:
        return ctx.gradient.backward(ctx, *grads)


def _in_stages(derivative: Derivative, operators: Callable[[Op], NamedCall]) -> NamedCall:
    """One operator after another, so that autograd can follow each."""
    path = derivative.path
    ops = [Op(x, path, {path.name: derivative.text}, x.name) for x in derivative.stages]
    # Registered now, since a compiled graph from PyTorch's cache may name them.
    stages = [(operators(op), op.dispatcher.spec.signature.names) for op in ops]

    def call(named: dict[str, Any]) -> dict[str, Any]:
        known = dict(named)
        for stage, names in stages:
            known |= stage({name: known[name] for name in names if name in known})
        return known

    return call
