"""Registers ops with `torch.library`, and calls them there.

A schema says which arguments are written, so an op has one operator for each set of outputs that a
caller passes: `tilery::softmax` allocates `y`, and `tilery::softmax_out_y` takes it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from tilery.arrays.kinds import kind_of
from tilery.arrays.tracing import is_autocasting
from tilery.pytorch.autocast import promoted
from tilery.pytorch.derived import DerivedGradients
from tilery.pytorch.gradients import AutogradRule, NamedCall, refuse_lost_gradients
from tilery.pytorch.schema import Schema
from tilery.pytorch.shapes import Example, Shapes, require_one_device
from tilery.pytorch.transforms import is_under_grad_transform, opaque, transformable
from tilery.runtime.op import Op
from tilery_compiler.diagnostics import CallError, did_you_mean
from tilery_compiler.forks import new_lock

_lock = new_lock()
#: Never emptied: PyTorch keeps an operator for good, and any graph may name it.
_by_name: dict[str, Operators] = {}


def operators_of(op: Op, name: str | None = None) -> Operators:
    name = name or op.unique_name
    with _lock:
        if name not in _by_name:
            _by_name[name] = Operators(op, name)
        return _by_name[name]


def operators_named(name: str) -> Operators:
    return _by_name[name]


class Operators:
    """The operators of one op: one for each set of outputs that a caller passes."""

    def __init__(self, op: Op, name: str) -> None:
        self.op, self.name, self.spec = op, name, op.dispatcher.spec
        self.outputs = list(self.spec.signature.outputs)
        self._variants: dict[tuple[str, ...], Operator] = {}

    def variant(self, passed: Collection[str]) -> Operator:
        for name in (name for name in passed if name not in self.outputs):
            message = f"`{self.spec.name}` has no output `{name}`"
            raise CallError("unknown-argument", message, help=did_you_mean(name, self.outputs))
        key = tuple(name for name in self.outputs if name in passed)
        with _lock:
            if key not in self._variants:
                self._variants[key] = Operator(self, key)
            return self._variants[key]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """As the op itself."""
        results = self.outputs_of(self.op.dispatcher.by_name(args, kwargs))
        return _as_returned(list(results.values()))

    def outputs_of(self, named: dict[str, Any]) -> dict[str, Any]:
        named = {name: _as_tensor(name, value) for name, value in named.items()}
        named = {n: v for n, v in named.items() if v is not None or n not in self.outputs}
        if is_autocasting() and self.spec.is_declared:
            named = promoted(self.spec, named)
        operator = self.variant([name for name in self.outputs if name in named])
        schema = operator.schema
        present = {*schema.required, *(n for n in schema.arrays if named.get(n) is not None)}
        if not all(isinstance(named.get(name), torch.Tensor) for name in present):
            self.dry_run(named)
        refuse_lost_gradients(self.spec, named, [n for n in schema.mutated if n in present])
        results = operator(named)
        results = (results,) if len(schema.returned) == 1 else results or ()
        named |= zip(schema.returned, results, strict=True)
        return {name: named.get(name) for name in self.outputs}

    def run(self, named: dict[str, Any]) -> dict[str, Any]:
        """As `outputs_of`, unseen by PyTorch."""
        return self.spec.signature.named_outputs(self.op.run_directly((), named))

    def dry_run(self, named: Mapping[str, Any]) -> None:
        """Raises what the call would, without running it."""
        require_one_device(named)
        example = Example()
        arguments = {name: example.of(name, value) for name, value in named.items()}
        if not example.is_guessed:
            self.op.dispatcher.prepare((), arguments)


class Operator:
    def __init__(self, family: Operators, passed: tuple[str, ...]) -> None:
        self._family, spec = family, family.spec
        self.schema = schema = Schema(spec, passed)
        name = "_".join([family.name, *(f"out_{schema.spelling(output)}" for output in passed)])
        name = re.sub(r"[^\x00-\x7f]", lambda found: f"u{ord(found[0]):x}", name)
        definition = torch.library.custom_op(
            f"tilery::{name}",
            self._run,
            mutates_args=[schema.spelling(name) for name in schema.mutated],
            schema=str(schema),
        )
        definition.register_fake(self._fake)
        self.overload: torch._ops.OpOverload = getattr(torch.ops.tilery, name).default
        self._transformable: Callable[..., Any] = self.overload
        self.gradient: AutogradRule | DerivedGradients | None = None
        if spec.backward and schema.returned and not schema.mutated:
            backward = operators_of(Op(spec.backward), f"{family.name}_backward")
            self.gradient = gradient = AutogradRule(spec, schema, backward.outputs_of)
            definition.register_autograd(gradient.backward, setup_context=gradient.setup_context)
            self._transformable = transformable(
                self.overload, gradient.setup_context, partial(gradient.backward, through=opaque)
            )
        elif spec.is_derivable and schema.returned and not schema.mutated:
            self.gradient = derived = DerivedGradients(spec, schema, _registered)
            definition.register_autograd(derived.backward, setup_context=derived.setup_context)
            self._transformable = transformable(
                self.overload, derived.setup_context, derived.backward
            )

    def __call__(self, named: Mapping[str, Any]) -> Any:
        function = self._transformable if is_under_grad_transform() else self.overload
        return function(*self.schema.pack(named))

    def _run(self, *arguments: Any) -> Any:
        with torch.no_grad():
            named = self._family.run(self.schema.unpack(arguments))
        return _as_returned([_as_tensor(name, named[name]) for name in self.schema.returned])

    def _fake(self, *arguments: Any) -> Any:
        named = self.schema.unpack(arguments)
        self._family.dry_run(named)
        shapes = Shapes(self._family.spec, named)
        return _as_returned([shapes.maker(name)() for name in self.schema.returned])


def _registered(op: Op) -> NamedCall:
    (operators := operators_of(op)).variant(())
    return operators.outputs_of


def _as_tensor(name: str, value: Any) -> Any:
    """An array of another library as a tensor in the same memory. Anything else is kept."""
    if isinstance(value, torch.Tensor) or (kind := kind_of(value.__class__)) is None:
        return value
    try:
        if isinstance(value, np.ndarray) and not np.ma.isMaskedArray(value):
            return torch.from_numpy(value)
        kind.open(name, value)
        return from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        message = f"PyTorch must see this call, and cannot share the memory of `{name}`: {error}"
        raise CallError("argument-kind", message, help="pass a tensor") from None


def _as_returned(results: list[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results) or None
