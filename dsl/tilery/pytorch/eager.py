"""Gradients of calls that nothing traces, without PyTorch's dispatcher.

The dispatcher and the shape function would cost many times what a small kernel does. So what
`AutogradRule` works out for a call is kept for all that have its shapes and numbers, and an
`autograd.Function` calls the two ops directly.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from operator import itemgetter
from types import NoneType
from typing import Any

import numpy as np
import torch
from torch._compile import _disable_dynamo

from tilery.arrays.tracing import is_tracing
from tilery.arrays.values import as_constant, identity
from tilery.launch.dispatch import PLANS_KEPT
from tilery.launch.native.store import is_under_dynamo
from tilery.plan.settings import launch_target
from tilery.pytorch.derived import DerivedGradients
from tilery.pytorch.direct import DirectPullback, Tensors, picker
from tilery.pytorch.gradients import AutogradRule, Kept, OperatorPullback, refuse_lost_gradients
from tilery.pytorch.operators import operators_of
from tilery.runtime.op import Op
from tilery.specfile.model import Spec

_TENSORS = (torch.Tensor, torch.nn.Parameter)
_UNCHANGING = (NoneType, int, float, str, np.number, torch.dtype)
_QUICK_PLANS = 8


class Eager:
    """An op, for a call with a tensor that needs a gradient or is more than plain memory."""

    def __init__(self, op: Op) -> None:
        self._op, self._operators = op, operators_of(op)
        self._plans: dict[Hashable, _CallPlan] = {}
        #: Few models call one op in more ways, and a key takes longer than these comparisons.
        self._first: list[tuple[_Likeness, _CallPlan]] = []
        self._follows_target = _follows_target(op.dispatcher.spec)
        passes = {name: vars(_CallPlan)[name] for name in ("forward", "backward")}
        function = type(f"tilery_{op.__name__}", (torch.autograd.Function,), passes)
        # Autograd calls this `apply`, whose default only looks `backward` up again.
        function._backward_cls.apply = _CallPlan.backward  # type: ignore[attr-defined]
        # `Function.apply` only adds what `torch.func` needs.
        self._apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        values = *args, *kwargs.values()
        setting = (launch_target() if self._follows_target else None), len(values), *kwargs
        for likeness, known in self._first:
            if likeness.holds(setting, values):
                return self._apply(known, *values)
        if (parts := _key_parts(values)) is not None:
            key = *setting, *parts
            if plan := self._plans.get(key) or self._new_plan(key, args, kwargs):
                if len(self._first) < _QUICK_PLANS:
                    self._first.append((_Likeness(setting, values), plan))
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
        if isinstance(operator.gradient, DerivedGradients):
            self._operators.dry_run(named)  # Only a call that is right has a derivative.
        saving = operator.gradient.saving(named, wanted)
        gradient = operator.gradient.for_call(named, wanted)
        self._plans[key] = plan = _CallPlan(self._op, gradient, (*named,), len(args), saving)
        return plan


def _follows_target(spec: Spec) -> bool:
    """Whether the gradient may take a value from a launch, whose constants depend on the target."""
    parameters = spec.signature.parameters
    formulas = [p.default for p in parameters] + [x.expression for p in parameters for x in p.shape]
    used = {name for formula in formulas if formula for name in formula.names}
    used.update(
        spec.saved_for_backward if spec.backward else (spec.declared or spec).signature.by_name
    )
    return not used.isdisjoint(spec.launch_names)


class _Likeness:
    """Knows calls like one of plain tensors, by the guards that `torch.compile` uses.

    Those compare class, type, device, shape, strides, `requires_grad` and dispatch keys, with the
    thread's own. So they also fail under a transform.
    """

    def __init__(self, setting: Hashable, values: tuple[Any, ...]) -> None:
        tensors = [place for place, value in enumerate(values) if type(value) in _TENSORS]
        others = [place for place in range(len(values)) if place not in tensors]
        self._setting, self._tensors, self._others = setting, picker(tensors), picker(others)
        self._numbers = [*map(identity, self._others(values))]
        self._check = torch._C._dynamo.guards.TensorGuards(
            *self._tensors(values), dynamic_dims_sizes=None, dynamic_dims_strides=None
        ).check

    def holds(self, setting: Hashable, values: tuple[Any, ...]) -> bool:
        if setting != self._setting or not self._check(*self._tensors(values)):
            return False
        return not self._numbers or self._numbers == [*map(_number, self._others(values))]


def _number(value: Any) -> Hashable:
    return identity(value) if isinstance(value, _UNCHANGING) else NotImplemented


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
        gradient: AutogradRule,
        names: tuple[str, ...],
        positional: int,
        saving: tuple[Op, AutogradRule] | None,
    ) -> None:
        self._outputs, self._gradient, self._names = _outputs(op), gradient, names
        self._op, self._quick = saving or (op, gradient)
        self._positional, self._keywords = positional, names[positional:]
        places = {name: place for place, name in enumerate([*names, *_outputs(self._op)])}
        saved = dict.fromkeys([*self._quick.saved, *gradient.saved])
        self._saved_names = [name for name in saved if name in places]
        self._saved = picker([places[name] for name in self._saved_names])
        self._returned = itemgetter(*range(len(self._outputs)))
        self._kept: dict[AutogradRule, Kept] = {}
        self._direct: DirectPullback | None = None

    @staticmethod
    def forward(ctx: Any, plan: _CallPlan, *values: Any) -> Any:
        keywords = {}
        if plan._keywords:
            keywords = dict(zip(plan._keywords, values[plan._positional :], strict=True))
        results = plan._op.run_directly(values[: plan._positional], keywords)
        if not plan._kept:  # Only now is the call known to be right.
            named = plan._named(values)
            plan._kept = {each: each.kept(named) for each in (plan._quick, plan._gradient)}
        if type(results) is not tuple:
            results = (results,)
        ctx.save_for_backward(*plan._saved(values + results))
        ctx.plan = plan
        return plan._returned(results)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        """An optional output is never computed here, and has None for its gradient."""
        plan, tensors = ctx.plan, ctx.saved_tensors + grads
        # Native code repeats only what it has seen, and so no call that PyTorch must see.
        is_quick = plan._direct and not (torch.is_grad_enabled() or is_under_dynamo())
        return (is_quick and plan._direct.repeat(tensors)) or plan._backward(ctx, tensors)

    def _backward(self, ctx: Any, tensors: Tensors) -> Any:
        present = [tensor for tensor in tensors if tensor is not None]
        if torch.is_grad_enabled() or is_tracing() or not all(map(_is_plain, present)):
            return self._backward_by_operator(ctx, tensors)
        if self._direct is None:
            call = self._kept[self._quick], ("", *self._names), ctx.needs_input_grad
            self._direct = DirectPullback(self._quick, *call, self._offered(tensors))
        return self._direct.run(tensors)

    @_disable_dynamo
    def _backward_by_operator(self, ctx: Any, tensors: Tensors) -> Any:
        gradient, names = self._gradient, ("", *self._names)
        pullback = OperatorPullback(gradient, self._kept[gradient], names, ctx.needs_input_grad)
        return pullback([*map(self._offered(tensors).get, gradient.offered)])

    def _offered(self, tensors: Tensors) -> dict[str, torch.Tensor | None]:
        gradients = (self._gradient.prefix + name for name in self._outputs)
        return dict(zip([*self._saved_names, *gradients], tensors, strict=True))

    def _named(self, values: tuple[Any, ...]) -> dict[str, Any]:
        """The arguments as the operator would get them."""
        parameters = self._op.dispatcher.spec.signature.parameters
        arrays = {parameter.name for parameter in parameters if parameter.is_array}
        return {
            name: value if name in arrays else as_constant(name, value)
            for name, value in zip(self._names, values, strict=True)
            if value is not None or name not in arrays
        }


def _outputs(op: Op) -> list[str]:
    return list(op.dispatcher.spec.signature.outputs)
