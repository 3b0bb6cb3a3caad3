"""One call of an exported function, by which the schedule that serves all of them is chosen."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tilery.frontend.signature import Parameter
from tilery.plan.samples import Sample
from tilery_compiler.terms import Term

#: Between the arrays, so that none overlaps another.
_APART = 2**48


def typical_inputs(sample: Sample, parameters: Iterable[Parameter]) -> dict[Term, Any]:
    """A value for each term that the function's parameters give."""
    values: dict[Term, Any] = {}
    for place, parameter in enumerate(parameters, 1):
        name = parameter.name
        if not parameter.is_array:
            values |= {Term.input(name, kind): sample.scope[name] for kind in (int, float)}
            continue
        values |= {Term.input(f"{name}.data"): place * _APART, Term.input(f"{name}.offset"): 0}
        for axis, (size, stride) in enumerate(sample.layout(parameter).axes):
            values[Term.input(f"{name}.shape[{axis}]")] = size
            values[Term.input(f"{name}.strides[{axis}]")] = stride
    return values
