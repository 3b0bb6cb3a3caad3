"""An op's overloads: its results are of the kind of the first array that a call passes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tilery.bindings.interface import ARRAY, Argument, arguments_of
from tilery.frontend.signature import Parameter
from tilery.specfile.model import Spec

_ANY_NUMPY = "v2.NDArray[typing.Any]"


class Overload(NamedTuple):
    arguments: list[Argument]
    result: str


def overloads_of(spec: Spec) -> Iterator[Overload]:
    """None for an op without results."""
    outputs = list(spec.signature.outputs.values())
    if not outputs:
        return
    leaders = _leaders(spec)

    def overload(leader: str, passed: str, result: Callable[[Parameter], str]) -> Overload:
        # An output that is passed is returned, so it must be what the result is said to be.
        types = {p.name: leader for p in leaders} | {p.name: passed for p in outputs}
        arguments = [
            replace(each, annotation=each.annotation.replace(ARRAY, types.get(each.name, ARRAY)))
            for each in arguments_of(spec)
        ]
        results = [result(p) + " | None" * p.optional for p in outputs]
        return Overload(arguments, f"tuple[{', '.join(results)}]" if results[1:] else results[0])

    def numpy(output: Parameter, carried: object = None) -> str:
        first, *others = spec.types_of(output.element or "")
        if not others and hasattr(np, first.numpy_name):
            return f"v2.NDArray[numpy.{first.numpy_name}]"
        return "v2.NDArray[v2.ElementT]" if output.element == carried else _ANY_NUMPY

    sole = leaders[0] if len(leaders) == 1 and not leaders[0].optional else None
    carried = sole.element if sole else None
    is_generic = any("ElementT" in numpy(output, carried) for output in outputs)
    leader = "v2.NDArray[v2.ElementT]" if is_generic else _ANY_NUMPY
    yield overload(leader, _ANY_NUMPY, lambda output: numpy(output, carried))
    yield overload("v2.Tensor[v2.TensorT]", "v2.Tensor[v2.TensorT]", lambda _: "v2.TensorT")
    yield overload("v2.ArrayT", "v2.ArrayT", lambda _: "v2.ArrayT")
    if leaders:
        yield overload(ARRAY, _ANY_NUMPY, numpy)


def _leaders(spec: Spec) -> list[Parameter]:
    """The inputs that may be the first array of a call."""
    inputs = [p for p in spec.signature.arrays if p.access != "out"]
    last = next((place for place, p in enumerate(inputs) if not p.optional), len(inputs))
    return inputs[: last + 1]
