"""Gradients under `torch.func`, which refuses those that `torch.library` registers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tilery_compiler.diagnostics import CallError


def is_under_grad_transform() -> bool:
    transforms = torch._C._functorch.get_interpreter_stack() or ()
    return any(each.key() == torch._C._functorch.TransformType.Grad for each in transforms)


def transformable(
    operator: Callable[..., Any], setup: Callable[..., None], pullback: Callable[..., Any]
) -> Callable[..., Any]:
    """The operator with its gradient, as the kind of function that `torch.func` takes."""

    class Differentiable(torch.autograd.Function):
        generate_vmap_rule = True
        setup_context = staticmethod(setup)

        @staticmethod
        def forward(*arguments: Any) -> Any:
            return operator(*arguments)

        @staticmethod
        def backward(ctx: Any, *grads: torch.Tensor) -> Any:
            return pullback(ctx, *grads)

    return Differentiable.apply


class _Opaque(torch.autograd.Function):
    """A function of plain tensors, which gives a tuple of them.

    A transform always records the backward pass, and cannot follow a write to an optional output.
    """

    @staticmethod
    def forward(function: Callable[..., Any], *tensors: torch.Tensor | None) -> Any:
        return function(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        message = "under `torch.func`, ops have no second derivative"
        raise CallError("no-gradient", message, help="use `torch.autograd.grad`")

    @staticmethod
    def vmap(info: Any, axes: Any, function: Callable[..., Any], *tensors: Any) -> Any:
        def sample(index: int) -> Any:
            pairs = zip(tensors, axes[1:], strict=True)
            return opaque(function, *(x if a is None else x.select(a, index) for x, a in pairs))

        return tuple(map(torch.stack, zip(*map(sample, range(info.batch_size)), strict=True))), 0


opaque: Callable[..., Any] = _Opaque.apply
