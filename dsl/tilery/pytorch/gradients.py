"""Autograd for a spec with `backward`: what is saved, and how the backward op is called."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.autograd import forward_ad

from tilery.frontend.signature import Parameter
from tilery.launch.native.store import Entry
from tilery.pytorch.schema import Schema, implied_by_arrays
from tilery.pytorch.shapes import Shapes
from tilery.runtime.op import Op
from tilery.runtime.pullbacks import allocating, summed_to
from tilery.specfile.model import GRADIENT, Spec
from tilery_compiler.diagnostics import CallError

#: Takes arguments by name, and gives the `out` arrays by name.
NamedCall: TypeAlias = Callable[[dict[str, Any]], dict[str, Any]]


def refuse_lost_gradients(spec: Spec, named: Mapping[str, Any], mutated: Collection[str]) -> None:
    if forward_ad._current_level >= 0 and _writes_floats(spec):
        refuse_tangents(named)
    if not torch.is_grad_enabled():
        return
    needy = [name for name, value in named.items() if getattr(value, "requires_grad", False)]
    if not needy or not _writes_floats(spec):
        return
    for name in needy:
        if mutated:
            reason = f"autograd cannot follow `{spec.name}` as it writes to `{min(mutated)}`"
        elif not (reason := spec.why_no_gradient(name)):
            continue
        hint = f"call it under `torch.no_grad()`, or pass `{name}.detach()`"
        raise CallError("no-gradient", f"`{name}` needs a gradient, but {reason}", help=hint)


def refuse_tangents(named: Mapping[str, Any]) -> None:
    unpack: Any = forward_ad.unpack_dual
    for name, value in named.items():
        if isinstance(value, torch.Tensor) and unpack(value).tangent is not None:
            message = f"`{name}` has a tangent, but ops have no forward-mode derivative"
            raise CallError("no-gradient", message, help="differentiate in reverse mode")


def _writes_floats(spec: Spec) -> bool:
    """If not, as with `argmax`, there is no gradient to lose."""
    parameters = spec.signature.parameters
    written = (p.element for p in parameters if p.access != "in" or p.kind == "pointer")
    types = [t for e in written if e for t in spec.types_of(e)]
    return any(dtype.is_float for dtype in types)


class Kept(NamedTuple):
    """What the backward pass needs of a call, beside its saved tensors."""

    values: dict[str, Any]
    shapes: dict[str, torch.Size]


class AutogradRule:
    """An op's gradient. `setup_context` and `backward` are what `register_autograd` takes.

    `call` is the backward op as PyTorch knows it.
    """

    def __init__(self, spec: Spec, schema: Schema, call: NamedCall) -> None:
        assert spec.backward
        self._spec, self._schema, self.prefix = spec, schema, spec.gradient_prefix
        self.backward_spec, self.call = spec.backward, call
        saved, declared = spec.saved_for_backward, spec.signature.by_name
        self.saved = [name for name in saved if name in declared and declared[name].is_array]
        implied = implied_by_arrays(spec.backward)
        self._values = [name for name in saved if name not in self.saved and name not in implied]
        #: The saved tensors and then the incoming gradients.
        self.offered = [*self.saved, *(self.prefix + name for name in schema.returned)]
        self._ops: dict[tuple[str, ...], tuple[Op, Entry]] = {}

    def for_call(self, named: Mapping[str, Any], wanted: Sequence[str]) -> AutogradRule:
        """One that is written serves every call."""
        return self

    def saving(
        self, named: Mapping[str, Any], wanted: Sequence[str]
    ) -> tuple[Op, AutogradRule] | None:
        """An op that also gives residuals, and the quicker gradient that reads them."""
        return self._saving

    @cached_property
    def _saving(self) -> tuple[Op, AutogradRule] | None:
        spec = self._spec.with_residuals()
        return (Op(spec), AutogradRule(spec, self._schema, self.call)) if spec else None

    def kept(self, named: Mapping[str, Any]) -> Kept:
        """`named` leaves out the arrays that are absent."""
        is_given = all(name in named for name in self._values)
        scope = named if is_given else Shapes(self._spec, named).scope
        shapes = {name: named[name].shape for name in self._schema.arrays if name in named}
        return Kept({name: scope[name] for name in self._values}, shapes)

    def setup_context(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        named = self._schema.unpack(inputs)
        outputs = output if isinstance(output, tuple) else (output,)
        tensors = named | dict(zip(self._schema.returned, outputs, strict=True))
        ctx.save_for_backward(*map(tensors.get, self.saved))
        ctx.kept = self.kept(named)

    def backward(
        self, ctx: Any, *grads: torch.Tensor, through: Callable[..., Any] = operator.call
    ) -> tuple[torch.Tensor | None, ...]:
        pullback = OperatorPullback(self, ctx.kept, self._schema.names, ctx.needs_input_grad)
        return pullback((*ctx.saved_tensors, *grads), through)

    def direct(self, wanted: tuple[str, ...]) -> tuple[Op, Entry]:
        """The backward op that makes the wanted gradients, and its recorded calls or else None."""
        if wanted not in self._ops:
            op = Op(allocating(self.backward_spec, wanted))
            self._ops[wanted] = op, op.replay_entry(lambda **_: None)
        return self._ops[wanted]

    def output_for(self, name: str) -> Parameter:
        if output := self.backward_spec.signature.by_name.get(self.prefix + name):
            return output
        message = f"the backward op of `{self._spec.name}` has no output `{GRADIENT}{name}`"
        raise CallError("no-gradient", message, help=f"pass `{name}.detach()`")


class OperatorPullback:
    """The backward pass of a call, through operators.

    `names` are those of the call's arguments, and `needs` says which of them need a gradient.
    """

    def __init__(
        self, gradient: AutogradRule, kept: Kept, names: Sequence[str], needs: Sequence[bool]
    ) -> None:
        self._spec, self._values, self._call = gradient.backward_spec, kept.values, gradient.call
        declared = self._spec.signature.by_name
        self._taken = [pair for pair in enumerate(gradient.offered) if pair[1] in declared]
        wanted = [(place, names[place]) for place, needed in enumerate(needs) if needed]
        self._outputs = [gradient.output_for(name) for _, name in wanted]
        self._inputs = [(place, kept.shapes[name]) for place, name in wanted]
        self._count = len(needs)

    def __call__(
        self, tensors: Sequence[torch.Tensor | None], through: Callable[..., Any] = operator.call
    ) -> tuple[torch.Tensor | None, ...]:
        """`through` gets the function that calls the backward op, and the tensors for it."""
        gradients: list[torch.Tensor | None] = [None] * self._count
        results = through(self._computed, *tensors)
        for (place, shape), result in zip(self._inputs, results, strict=True):
            gradients[place] = summed_to(result, shape)
        return tuple(gradients)

    def _computed(self, *tensors: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
        named = {name: tensors[at] for at, name in self._taken if tensors[at] is not None}
        named |= self._values
        # An optional output is only passed, and so only computed, if autograd needs it.
        if optional := [output.name for output in self._outputs if output.optional]:
            shapes = Shapes(self._spec, named)
            named |= {name: shapes.maker(name)() for name in optional}
        results = self._call(named)
        return tuple([results[output.name] for output in self._outputs])
