"""The shape function of every op: its signature, worked out on sizes that may be symbols.

It compares no sizes, so it adds no guards to a graph. A wrong call is refused by planning it with
the sizes of the example that is being traced, and later ones are refused when they run.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from tilery.arrays.layout import Layout
from tilery.arrays.values import as_dtype
from tilery.arrays.wrappers import Placeholder
from tilery.plan.binding import Binding
from tilery.plan.checks import CallChecks
from tilery.plan.scope import ScalarArgument, View
from tilery.plan.targets import current_target
from tilery.plan.tuned import fitted
from tilery.pytorch.schema import SYMBOLS
from tilery.specfile.model import Spec
from tilery_compiler.backend.target import GPU_FAMILY, family_of
from tilery_compiler.diagnostics import CallError


class _Unchecked(CallChecks):
    def fails(self, *_: Any) -> bool:
        return False

    def size(self, what: str, value: Any, *_: Any) -> Any:
        return value


class Shapes:
    """For a call that is right. `scope` holds its arguments, sizes, types and constants."""

    def __init__(self, spec: Spec, named: Mapping[str, Any]) -> None:
        signature = spec.signature
        arrays = {p.name: p for p in signature.arrays}
        tensors = {name: named[name] for name in arrays if name in named}
        self._device = next((t.device for t in tensors.values()), torch.device("cpu"))
        given = {
            n: v if n in signature.type_variables else ScalarArgument(0, v)
            for n, v in named.items()
        }
        for name, tensor in tensors.items():
            layout = Layout(as_dtype(name, tensor.dtype, None), tuple(tensor.shape), ())
            given[name] = View(name, 0, layout)
        self._binding = Binding(spec.name, signature, given, spec.types, _Unchecked())
        self.scope = self._binding.scope
        for name, parameter in arrays.items():
            self.scope.set(name, tensors.get(name, None if parameter.optional else parameter))
        target = GPU_FAMILY if self._device.type == "cuda" else current_target()
        for name in spec.constants(family_of(target).kind):
            self.scope.define(name, partial(self._constant, spec, target, name))
        self._binding.define_defaults()

    def _constant(self, spec: Spec, target: str, name: str) -> Any:
        """Only when it is needed, since fitting a spec asks the device."""
        return fitted(spec, target).constants(family_of(target).kind)[name].evaluate(self.scope)

    def maker(self, name: str) -> Callable[[], torch.Tensor]:
        """What makes a new tensor for an output."""
        parameter = self._binding.signature.by_name[name]
        dtype = getattr(torch, self._binding.dtype(parameter.element).numpy.name)
        shape = self._binding.outer_shape(parameter)
        return partial(torch.empty, shape, dtype=dtype, device=self._device)


class Example:
    """Arguments as they are in the call that is being traced, without memory and without guards."""

    def __init__(self) -> None:
        #: Whether a number depends on the values in a tensor. An error may then be the guess's.
        self.is_guessed = False

    def of(self, name: str, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            shape, strides = ([self.of(name, n) for n in x] for x in (value.shape, value.stride()))
            return Placeholder(Layout(as_dtype(name, value.dtype, None), (*shape,), (*strides,)))
        if not isinstance(value, SYMBOLS):
            return value
        if value.node.hint is None:
            self.is_guessed = True
            return value.node.pytype(2)
        return value.node.hint


def require_one_device(named: Mapping[str, Any]) -> None:
    tensors = [(name, value) for name, value in named.items() if isinstance(value, torch.Tensor)]
    for name, tensor in tensors[1:]:
        first, like = tensors[0]
        if tensor.device != like.device:
            message = f"`{name}` is on {tensor.device}, but `{first}` is on {like.device}"
            raise CallError("argument-device", message, help=f"pass `{name}.to({first}.device)`")
