"""The shape function of every op: its signature, worked out on sizes that may be symbols.

It compares no sizes, so it adds no guards to a graph. A wrong call is refused by planning it with
the sizes of the example that is being traced, and later ones are refused when they run.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from tilery.arrays.layout import Layout
from tilery.arrays.wrappers import Placeholder
from tilery.frontend.signature import Dimension
from tilery.plan.scope import Scope
from tilery.plan.targets import current_target, device_of
from tilery.plan.tuned import fitted
from tilery.plan.values import as_dtype
from tilery.pytorch.schema import SYMBOLS
from tilery.specfile.model import Spec, is_array
from tilery_compiler.diagnostics import CallError


class Shapes:
    """For a call that is right. `scope` holds its arguments, sizes, types and constants."""

    def __init__(self, spec: Spec, named: Mapping[str, Any]) -> None:
        self._signature, self.scope = spec.signature, Scope()
        #: The caller's axes for each `...M`.
        self._leading: dict[str, tuple[Any, ...]] = {}
        parameters, scope = spec.signature.parameters, self.scope
        arrays = [(p, named[p.name]) for p in parameters if is_array(p) and p.name in named]
        self._device = arrays[0][1].device if arrays else torch.device("cpu")
        for name, value in named.items():
            is_type = name in spec.signature.type_variables
            scope.set(name, as_dtype(name, value, None) if is_type else value)
        for parameter, array in arrays:
            if isinstance(parameter.element, str):
                scope.define(
                    parameter.element, partial(as_dtype, parameter.name, array.dtype, None)
                )
        axes = [pair for p, array in arrays for pair in p.axes_of(tuple(array.shape))]
        for axis, sizes in sorted(axes, key=lambda pair: Dimension.is_stretched(*pair)):
            if axis.name and not axis.expression:
                scope.set(axis.name, math.prod(sizes))
            if axis.name and axis.merges:
                self._leading.setdefault(axis.name, sizes)
        self._define_the_rest(spec)

    def _define_the_rest(self, spec: Spec) -> None:
        parameters, scope = spec.signature.parameters, self.scope
        scope.define_all(spec.signature.derived_sizes)
        target = "cuda" if self._device.type == "cuda" else current_target()
        for name in spec.constants(device_of(target)):
            scope.define(name, partial(self._constant, spec, target, name))
        scope.define_all({p.name: p.default for p in parameters if p.default and not is_array(p)})
        for parameter in filter(is_array, parameters):
            scope.set(parameter.name, None if parameter.optional else parameter)
        for name in spec.signature.sizes:
            scope.set(name, 0)
        for name, allowed in spec.types.items():
            scope.set(name, allowed[0])

    def _constant(self, spec: Spec, target: str, name: str) -> Any:
        return fitted(spec, target).constants(device_of(target))[name].evaluate(self.scope)

    def maker(self, name: str) -> Callable[[], torch.Tensor]:
        """What makes a new tensor for an output."""
        parameter = self._signature.by_name[name]
        shape = [size for axis in parameter.shape for size in self._sizes(axis)]
        element = parameter.element
        dtype: Any = self.scope[element] if isinstance(element, str) else element
        return partial(
            torch.empty, shape, dtype=getattr(torch, dtype.numpy.name), device=self._device
        )

    def _sizes(self, axis: Dimension) -> tuple[Any, ...]:
        if axis.expression:
            return (axis.expression.evaluate(self.scope),)
        name = str(axis.name)
        return self._leading[name] if axis.merges and name in self._leading else (self.scope[name],)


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
