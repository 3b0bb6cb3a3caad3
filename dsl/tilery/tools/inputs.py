"""A spec's `test.inputs`: the arrays that must have a structure, from a function or from files."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tilery.plan.samples import Sample
from tilery.specfile.model import Spec
from tilery.specfile.origins import beside
from tilery.tools.functions import function_named, parameters_of
from tilery.tools.npy import converted, load_array
from tilery_compiler.diagnostics import CallError, Span, SpecError, suggestion
from tilery_compiler.ir.types import Array, DType

#: The code for sizes that the function makes no inputs for.
NO_INPUTS = "no-inputs"


def made_inputs(spec: Spec, sample: Sample, rng: np.random.Generator) -> dict[str, Array]:
    """The given arrays, and structured or random ones for the other inputs."""
    arrays = sample.make_arrays(rng)
    return arrays | Inputs(spec).structured(sample, arrays, rng)


def input_files(spec: Spec) -> dict[str, Path]:
    files = spec.test.input_files.items()
    return {name: beside(Path(span.source.name).parent, path) for name, (path, span) in files}


def with_sizes_of_files(spec: Spec, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, and the sizes that the files fix. An array that it gives or leaves out has none."""
    sizes: dict[str, int] = {}
    for name, path in input_files(spec).items():
        if name in given and not isinstance(given[name], str):
            continue
        parameter, shape = spec.signature.by_name[name], _loaded(spec, name, path, None).shape
        for axis, parts in parameter.axes_of(shape):
            size = math.prod(parts)
            if axis.solves and axis.expression:
                sizes[axis.solves] = size - axis.expression.evaluate({axis.solves: 0})
            elif axis.name and not axis.expression and not axis.is_stretched(parts):
                sizes[axis.name] = size
    return sizes | dict(given)


class Inputs:
    """Making one runs the code that the spec names."""

    def __init__(self, spec: Spec) -> None:
        self._spec, self._name, self._span = spec, spec.test.inputs, spec.test.inputs_span
        #: The names of the function's parameters.
        self.asks: list[str] = []
        if self._name and self._span:
            try:
                self._function = function_named(self._name, self._span)
            except Exception as error:
                raise self._error(f"cannot be loaded: {type(error).__name__}: {error}") from error
            known = ["rng", *spec.keywords]
            for each in parameters_of(self._function) or ():
                if each.name in known:
                    self.asks.append(each.name)
                elif each.default is each.empty:
                    hint = suggestion(each.name, known, "it can ask for")
                    raise self._error(f"asks for `{each.name}`, which the op does not have", hint)

    def structured(
        self, sample: Sample, arrays: Mapping[str, Array], rng: np.random.Generator
    ) -> dict[str, Array]:
        """What takes the place of some of the `arrays` that are random."""
        spec, made = self._spec, {}
        for name, path in input_files(spec).items():
            if name in sample.random_names:
                dtype = sample.layout(spec.signature.by_name[name]).dtype
                made[name] = _loaded(spec, name, path, dtype)
        if self._name and sample.random:
            made = self._called(sample, arrays, rng)
        return {
            name: self._fitted(sample, name, array)
            for name, array in made.items()
            if name in sample.random_names
        }

    def _called(
        self, sample: Sample, arrays: Mapping[str, Array], rng: np.random.Generator
    ) -> dict[str, Array]:
        def argument(name: str) -> object:
            if name in arrays:
                return arrays[name].copy()
            value = sample.scope.get(name, rng if name == "rng" else None)
            return value.numpy if isinstance(value, DType) else value

        try:
            made = self._function(**{name: argument(name) for name in self.asks})
        except Exception as error:
            # As for a reference, many a formula has no answer for an empty array.
            if all(sample.scope[name] for name in self._spec.signature.sizes):
                raise self._error(f"failed: {type(error).__name__}: {error}") from error
            made = None
        if made is None:
            message = f"`{self._name}` makes no inputs for these sizes"
            raise SpecError(NO_INPUTS, message, self._span)
        if not isinstance(made, Mapping):
            raise self._error("must return a dict of arrays by name", 'as in `return {"x": x}`')
        known = self._spec.input_arrays
        for name in made:
            if name not in known:
                hint = suggestion(str(name), known, "the inputs are")
                raise self._error(f"returned `{name}`, which is no input array", hint)
        return {name: np.asarray(array) for name, array in made.items()}

    def _fitted(self, sample: Sample, name: str, array: Array) -> Array:
        parameter = self._spec.signature.by_name[name]
        layout, span = sample.layout(parameter), self._span_of(name)
        axes = list(parameter.axes_of(array.shape))
        is_merged = bool(axes) and axes[0][0].merges and array.ndim >= len(axes) - 1
        fits = (is_merged or array.ndim == len(axes)) and all(
            math.prod(parts) == math.prod(wanted) or axis.is_stretched(parts)
            for (axis, parts), (_, wanted) in zip(
                axes, parameter.axes_of(layout.shape), strict=True
            )
        )
        if fits and array.size == math.prod(layout.shape):
            array = array.reshape(layout.shape)
        if not fits:
            message = f"`test.inputs` gives `{name}` as {list(array.shape)}, but it is {layout}"
            raise SpecError("spec-inputs", message, span)
        if (result := converted(array, layout.dtype)) is None:
            message = f"`test.inputs` gives `{name}` values that {layout.dtype} cannot hold"
            raise SpecError("spec-inputs", message, span)
        return result

    def _span_of(self, name: str) -> Span | None:
        return self._span if self._name else self._spec.test.input_files[name][1]

    def _error(self, what: str, hint: str | None = None) -> SpecError:
        return SpecError("spec-inputs", f"`{self._name}` {what}", self._span, help=hint)


def _loaded(spec: Spec, name: str, path: Path, dtype: DType | None) -> Array:
    try:
        return load_array(path, dtype)
    except CallError as error:
        found, span = error.diagnostic, spec.test.input_files[name][1]
        raise SpecError("spec-inputs", found.message, span, help=found.help) from None
