"""Gradients of calls that nothing traces, without PyTorch's dispatcher.

The dispatcher and the shape function would cost many times what a small kernel does. So what
`Gradient` works out for a call is kept for all that have its shapes and numbers, and an
`autograd.Function` calls the two ops directly.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from types import NoneType
from typing import Any

import numpy as np
import torch
from torch._compile import _disable_dynamo

from tilery.arrays.tracing import is_tracing
from tilery.arrays.values import as_constant, identity
from tilery.launch.dispatch import PLANS_KEPT
from tilery.plan.settings import launch_target
from tilery.pytorch.derived import DerivedGradients
from tilery.pytorch.gradients import Gradient, Pullback, refuse_lost_gradients
from tilery.pytorch.operators import operators_of
from tilery.runtime.op import Op
from tilery.specfile.model import is_array

_TENSORS = (torch.Tensor, torch.nn.Parameter)
_UNCHANGING = (NoneType, int, float, str, np.number, torch.dtype)


class Eager:
    """An op, for a call with a tensor that needs a gradient or is more than plain memory."""

    def __init__(self, op: Op) -> None:
        self._op, self._operators = op, operators_of(op)
        self._plans: dict[Hashable, _CallPlan] = {}
        function = type(f"tilery_{op.__name__}", (_Function,), {})
        # `Function.apply` only adds what `torch.func` needs.
        self._apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        values = *args, *kwargs.values()
        if (parts := _key_parts(values)) is not None:
            key = launch_target(), *kwargs, *parts
            if plan := self._plans.get(key) or self._new_plan(key, args, kwargs):
                return self._apply(plan, *values)
        return self._operators(*args, **kwargs)

    def _new_plan(
        self, key: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _CallPlan | None:
        """None if the call is one for the operator, which may also be to refuse it."""
        named, operator = self._op.dispatcher.by_name(args, kwargs), self._operators.variant(())
        tensors = {name for name, value in named.items() if isinstance(value, torch.Tensor)}
        if not (operator.gradient and tensors.issubset(operator.schema.arrays)):
            return None
        refuse_lost_gradients(self._operators.spec, named, ())
        if len(self._plans) >= PLANS_KEPT:
            self._plans.clear()
        wanted = [n for n in operator.schema.arrays if n in tensors and named[n].requires_grad]
        saving = None
        if isinstance(operator.gradient, DerivedGradients):
            self._operators.dry_run(named)  # Only a call that is right has a derivative.
            saving = operator.gradient.saving(named, wanted)
        gradient = operator.gradient.for_call(named, wanted)
        self._plans[key] = plan = _CallPlan(self._op, gradient, (*named,), len(args), saving)
        return plan


def _key_parts(values: Iterable[Any]) -> list[Hashable] | None:
    """All that a gradient depends on, beside the elements. None if only the operator will do."""
    parts: list[Hashable] = []
    for value in values:
        if _is_plain(value):
            parts.append((value.shape, value.dtype, value.device, value.requires_grad))
        elif isinstance(value, _UNCHANGING):
            parts.append(identity(value))
        else:
            return None
    return None if torch._C._are_functorch_transforms_active() else parts


def _is_plain(value: Any) -> bool:
    """Whether it is a tensor that the dispatcher would hand to the op as it is."""
    return type(value) in _TENSORS and not (
        torch._C._dispatch_isTensorSubclassLike(value) or value.is_neg() or value._is_zerotensor()
    )


class _CallPlan:
    """The calls that differ only in their tensors' elements. `names` are those of the arguments.

    `saving` has another op and gradient, which are quicker by sharing residuals. Autograd cannot
    follow those, so a backward pass that it records still takes `gradient`.
    """

    def __init__(
        self,
        op: Op,
        gradient: Gradient,
        names: tuple[str, ...],
        positional: int,
        saving: tuple[Op, Gradient] | None,
    ) -> None:
        self._count, self._gradient, self._names = len(_outputs(op)), gradient, names
        self._op, self._quick = saving or (op, gradient)
        self._positional, self._keywords = positional, [*enumerate(names)][positional:]
        places = {name: place for place, name in enumerate([*names, *_outputs(self._op)])}
        self._saved_names = [*dict.fromkeys([*self._quick.saved, *gradient.saved])]
        self._saved = [places.get(name, -1) for name in self._saved_names]
        self._pullback: Pullback | None = None

    def forward(self, ctx: Any, values: tuple[Any, ...]) -> Any:
        keywords = {name: values[place] for place, name in self._keywords}
        results = self._op.run_directly(values[: self._positional], keywords)
        if self._pullback is None:  # Only now is the call known to be right.
            named = self._named(values)
            self._kept = {each: each.kept(named) for each in (self._quick, self._gradient)}
            self._pullback = self._new_pullback(ctx, self._quick, self._quick.backward_op.run)
        results = results if isinstance(results, tuple) else (results,)
        known = *values, *results, None
        ctx.save_for_backward(*[known[place] for place in self._saved])
        ctx.plan = self
        return results[0] if self._count == 1 else results[: self._count]

    def backward(self, ctx: Any, grads: tuple[torch.Tensor | None, ...]) -> Any:
        """An optional output is never computed here, and has None for its gradient."""
        saved, given = ctx.saved_tensors, [grad for grad in grads if grad is not None]
        present = [tensor for tensor in (*saved, *given) if tensor is not None]
        if torch.is_grad_enabled() or is_tracing() or not all(map(_is_plain, present)):
            named = dict(zip(self._saved_names, saved, strict=True))
            return self._backward_by_operator(ctx, (*map(named.get, self._gradient.saved), *given))
        assert self._pullback
        return self._pullback((*saved[: len(self._quick.saved)], *given))

    @_disable_dynamo
    def _backward_by_operator(self, ctx: Any, tensors: tuple[torch.Tensor | None, ...]) -> Any:
        gradient = self._gradient
        return self._new_pullback(ctx, gradient, gradient.backward_op.outputs_of)(tensors)

    def _named(self, values: tuple[Any, ...]) -> dict[str, Any]:
        """The arguments as the operator would get them."""
        parameters = self._op.dispatcher.spec.signature.parameters
        arrays = {parameter.name for parameter in parameters if is_array(parameter)}
        return {
            name: value if name in arrays else as_constant(name, value)
            for name, value in zip(self._names, values, strict=True)
            if value is not None or name not in arrays
        }

    def _new_pullback(self, ctx: Any, gradient: Gradient, call: Callable[..., Any]) -> Pullback:
        names = ("", *self._names)
        return Pullback(gradient, self._kept[gradient], names, ctx.needs_input_grad, call)


def _outputs(op: Op) -> list[str]:
    return [p.name for p in op.dispatcher.spec.signature.parameters if p.access == "out"]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _CallPlan, *values: Any) -> Any:
        return plan.forward(ctx, values)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        return ctx.plan.backward(ctx, grads)
