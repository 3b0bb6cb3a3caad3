"""Completes a call from a spec's test case: the sizes, types and scalars, and random arrays."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from tilery.arrays.kinds import NUMPY
from tilery.arrays.layout import Layout
from tilery.frontend.signature import Parameter
from tilery.plan.binding import Binding
from tilery.plan.scope import Scope, View
from tilery.specfile.model import Formulas, Spec
from tilery_compiler.diagnostics import CallError, SpecError
from tilery_compiler.ir.types import BOOL, F32, Array, DType
from tilery_compiler.system import HOST

#: What a size is when nothing gives it, by the highest rank among the arrays.
_USUAL_SIZES = {1: 100_000, 2: 256, 3: 32, 4: 16}
_USUAL_SCALARS = {"bool": True, "float": 0.5, "signed": 2, "unsigned": 2}
_USUAL_INTEGERS = (0, 9)
#: Roughly what it takes to draw an element, copy it for the reference, and compare it in f64.
_BYTES_PER_ELEMENT = 32


class Sample:
    """`given` holds values, and NumPy arrays or only their layouts.

    With arrays, `case` only supplies what is missing.
    """

    def __init__(self, spec: Spec, device: str, given: Mapping[str, Any], case: Formulas) -> None:
        self._spec, self.device, signature = spec, device, spec.signature
        self.arrays = {name: a for name, a in given.items() if isinstance(a, np.ndarray)}
        layouts = {name: a for name, a in given.items() if isinstance(a, Layout)}
        layouts |= {name: NUMPY.layout(name, a) for name, a in self.arrays.items()}
        from_case = Scope()
        for name, value in given.items():
            from_case.set(name, value)
        from_case.define_all(case)
        stated = dict(given if layouts else from_case)
        array_names = {p.name for p in signature.arrays}
        #: All that a call needs but the arrays.
        self.values = {name: v for name, v in stated.items() if name not in array_names}

        views = {name: View(name, 0, layout) for name, layout in layouts.items()}
        self._binding = binding = Binding(spec.name, signature, views | self.values, spec.types)
        self.scope = binding.scope
        #: The arrays that are to be made up.
        self.random = [
            p
            for p in signature.arrays
            if p.name not in views and (spec.is_bare or p.access != "out")
            if not p.optional or stated.get(p.name, not layouts)
        ]
        self._optional_outputs = [
            p
            for p in signature.parameters
            if p.access == "out" and p.optional and p.name not in views and stated.get(p.name, True)
        ]
        for name in array_names:
            self.scope.set(name, name if name in views or name in self.random_names else None)
        self.scope.define_all(spec.constants(device))
        required = [p.name for p in signature.parameters if not p.default and p.kind == "scalar"]
        required += (p.name for p in signature.parameters if not p.default and p.name in case)
        for name in (*signature.sizes, *signature.type_variables, *required):
            self.scope.define(name, partial(self._choose, name, from_case))
        binding.settle()

    @property
    def random_names(self) -> list[str]:
        return [parameter.name for parameter in self.random]

    def _choose(self, name: str, case: Scope) -> object:
        signature = self._spec.signature
        value: object
        if name in case:
            value = case[name]
        elif name in signature.type_variables:
            value = self._spec.types.get(name, [F32])[0]
        elif name in signature.sizes:
            value = _USUAL_SIZES.get(max(len(p.shape) for p in signature.parameters), 4)
        else:
            value = _USUAL_SCALARS[self._binding.dtype(signature.by_name[name].element).kind]
        self.values[name] = value
        return value

    def layout(self, parameter: Parameter) -> Layout:
        dtype = self._binding.dtype(parameter.element)
        return Layout.contiguous(dtype, self._binding.outer_shape(parameter))

    @property
    def has_gradient(self) -> bool:
        """Whether the spec has a `backward`, and this call both reads and writes floats."""
        arrays = self._spec.signature.arrays
        floats = {p.access for p in arrays if self._binding.dtype(p.element).is_float}
        return bool(self._spec.backward and floats - {"in"} and floats - {"out"})

    def make_arrays(self, rng: np.random.Generator) -> dict[str, Array]:
        """The given arrays, and random ones for the other inputs."""
        arrays = dict(self.arrays)
        for parameter in self.random:
            layout = self.layout(parameter)
            _require_memory(parameter.name, layout)
            drawn = () if layout.is_empty else self._draw(parameter.name, layout, rng)
            arrays[parameter.name] = np.asarray(drawn, layout.dtype.numpy).reshape(layout.shape)
        return arrays

    def optional_outputs(self) -> dict[str, Array]:
        """Zeros for those that are neither given nor left out. An op only computes what it gets."""
        layouts = {parameter.name: self.layout(parameter) for parameter in self._optional_outputs}
        for name, layout in layouts.items():
            _require_memory(name, layout)
        return {name: np.zeros(each.shape, each.dtype.numpy) for name, each in layouts.items()}

    def range_of(self, name: str, dtype: DType) -> tuple[Any, Any] | None:
        """The lowest and the highest value of a random array. None for a standard normal one."""
        if ends := self._spec.test.ranges.get(name):
            return ends[0].evaluate(self.scope), ends[1].evaluate(self.scope)
        return None if dtype.is_float else dtype.limits if dtype is BOOL else _USUAL_INTEGERS

    def _draw(self, name: str, layout: Layout, rng: np.random.Generator) -> Any:
        dtype, ends = layout.dtype, self._spec.test.ranges.get(name)
        if (limits := self.range_of(name, dtype)) is None:
            return rng.standard_normal(layout.shape)
        low, high = limits
        try:
            if dtype.is_float:
                return rng.uniform(low, high, layout.shape)
            return rng.integers(low, high, layout.shape, dtype.numpy, endpoint=True)
        except (OverflowError, TypeError, ValueError):
            message = f"[{low}, {high}] is no range for `{name}`, which holds {dtype}"
            raise SpecError("spec-range", message, ends[0].span if ends else None) from None


def backward_sample(
    spec: Spec,
    forward: Sample,
    arrays: Mapping[str, Array | Layout],
    gradients: Mapping[str, Array | Layout],
) -> Sample:
    """The call of `spec.backward` after one that left `arrays`. `gradients` is by output.

    Raises if the two ops disagree on a type or a shape.
    """
    assert spec.backward
    prefix = spec.gradient_prefix
    ours, theirs = spec.signature.by_name, spec.backward.signature.by_name
    given: dict[str, Any] = {
        prefix + name: array
        for name, array in gradients.items()
        if prefix + name in theirs and theirs[prefix + name].access != "out"
    }
    for name in spec.saved_for_backward:
        is_memory = name in ours and ours[name].is_array
        given[name] = arrays.get(name) if is_memory else forward.scope[name]
    sample = Sample(spec.backward, forward.device, given, {})
    for parameter in (p for p in theirs.values() if p.access != "in"):
        if (name := parameter.name.removeprefix(prefix)) in arrays:
            shape, needed = sample.layout(parameter).shape, forward.layout(ours[name]).shape
            if shape not in (needed, arrays[name].shape):
                message = f"`{parameter.name}` is {list(shape)}, but `{name}` is {list(needed)}"
                labels = {ours[name].span: "the input"}
                raise SpecError("spec-backward", message, parameter.span, labels=labels)
    return sample


def _require_memory(name: str, layout: Layout) -> None:
    """Allocating would succeed, and the system would then kill the process."""
    if math.prod(filter(None, layout.shape)) * _BYTES_PER_ELEMENT > HOST.physical_memory():
        message = f"there is no memory for `{name}` as {layout}"
        raise CallError("out-of-memory", message, help="give smaller sizes")
