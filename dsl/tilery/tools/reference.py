"""Calls a spec's reference, and judges an op's results by it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilery.frontend.signature import Parameter
from tilery.frontend.type_names import DTYPES_BY_NAME
from tilery.specfile.model import Spec
from tilery.tools.functions import function_named, parameters_of
from tilery_compiler.diagnostics import SpecError
from tilery_compiler.ir.types import BF16, F8E4M3, F8E5M2, F16, F32, F64, Array, DType, float_info

USUAL_RTOL = {F64: 1e-10, F32: 1e-4, F16: 2e-3, BF16: 1.6e-2, F8E4M3: 0.125, F8E5M2: 0.25}


class Reference:
    """Importing it runs the code that the spec names."""

    def __init__(self, spec: Spec) -> None:
        assert spec.test.reference and spec.test.reference_span
        self._spec, self.name, self._span = spec, spec.test.reference, spec.test.reference_span
        try:
            self._function = function_named(self.name, self._span)
        except Exception as error:
            raise self._failure("cannot be loaded", error) from error

    @property
    def asks(self) -> list[str]:
        """The names that it takes beside the op's inputs."""
        return self._parameters()[1]

    def prepare(
        self, arrays: Mapping[str, Array], values: Mapping[str, Any]
    ) -> Callable[[], dict[str, Array]]:
        """A call on copies of `arrays`, with narrow floats as f32. It gives the outputs by name."""
        signature = self._spec.signature
        copies = {name: widened(array).copy() for name, array in arrays.items()}
        positional, keywords = self._parameters()

        def argument(name: str) -> object:
            value = copies[name] if name in copies else self._as_passed(name, values)
            return value.numpy if isinstance(value, DType) else value

        args = list(map(argument, positional))
        kwargs = {name: argument(name) for name in keywords if name in values}
        declared = [p for p in signature.parameters if p.access != "in"]
        written = [p for p in declared if p.name in copies or not p.optional]
        # It may return the outputs that were left out, and need not return `inout` arrays.
        forms = [[p.name for p in each] for each in (written, declared)]
        forms += [[p.name for p in each if p.access == "out"] for each in (written, declared)]

        def call() -> dict[str, Array]:
            try:
                result = self._function(*args, **kwargs)
            except Exception as error:
                inputs = ", ".join([*positional, *kwargs])
                hint = f"it is called with ({inputs}); `test.ranges` limits random inputs"
                raise self._failure("failed", error, hint) from error
            results = () if result is None else result if isinstance(result, tuple) else (result,)
            names = next((form for form in forms if len(form) == len(results)), forms[2])
            if len(names) != len(results):
                message = f"`{self.name}` must return {', '.join(names)}, but gave {len(results)}"
                raise SpecError("spec-reference", f"{message} values", self._span)
            outputs = copies | dict(zip(names, map(np.asarray, results), strict=True))
            return {p.name: outputs[p.name] for p in written}

        return call

    def _as_passed(self, name: str, values: Mapping[str, Any]) -> Any:
        """A float scalar is rounded to its type, or an `f32` one would spoil results in `f64`."""
        value, parameter = values[name], self._spec.signature.by_name.get(name)
        if parameter and parameter.kind == "scalar" and isinstance(value, float):
            element = parameter.element
            dtype = values.get(element) if isinstance(element, str) else element
            if isinstance(dtype, DType) and dtype.is_float:
                return float(dtype.numpy.type(value))
        return value

    def _parameters(self) -> tuple[list[str], list[str]]:
        """What the function gets by position, and the further names that it asks for."""
        inputs, declared = list(self._spec.positional), self._spec.signature.by_name
        if (parameters := parameters_of(self._function)) is None:
            return inputs, []
        keywords = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
        places = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        inputs = [name for name in inputs if name not in keywords]
        if all(p.kind is not p.VAR_POSITIONAL for p in parameters):
            while len(inputs) > len(places) and _has_default(declared[inputs[-1]]):
                inputs.pop()
        outputs = list(self._spec.signature.outputs)
        further = (*places[len(inputs) :], *keywords)
        return inputs, [name for name in further if name not in inputs + outputs]

    def _failure(self, what: str, error: Exception, hint: str | None = None) -> SpecError:
        message = f"the reference `{self.name}` {what}: {type(error).__name__}: {error}"
        return SpecError("spec-reference", message, self._span, help=hint)


def _has_default(parameter: Parameter) -> bool:
    return parameter.optional or parameter.default is not None


def widened(array: Array) -> Array:
    """Narrow floats as f32, which holds them exactly and which all of NumPy takes."""
    dtype = DTYPES_BY_NAME.get(array.dtype.name)
    return array.astype(np.float32) if dtype and dtype.is_narrow_float else array


@dataclass(frozen=True)
class Comparison:
    largest_error: float
    #: How the output is wrong, if it is.
    fault: str | None


def compare(
    spec: Spec, values: Mapping[str, Any], actual: Array, expected: Array, like: Array | None = None
) -> Comparison:
    """An element is right if it is within `atol + rtol * abs(expected)`, or both are NaN.

    Unless the spec states `atol`, it goes by the magnitude of `like`, or else of `expected`.
    """
    if actual.shape != expected.shape or not np.can_cast(expected.dtype, np.float64):
        fault = f"the reference gives {expected.dtype}{list(expected.shape)}"
        return Comparison(np.nan, fault)
    dtype = DTYPES_BY_NAME[actual.dtype.name]
    got, wanted = actual.astype(np.float64), expected.astype(np.float64)
    with np.errstate(all="ignore"):
        rounded = expected.astype(dtype.numpy) if dtype.is_float else expected
        same = (actual == rounded) | (np.isnan(got) & np.isnan(wanted))
        errors = np.where(same & ~np.isfinite(got), 0, np.abs(got - wanted))
        rtol, atol = _tolerances(spec, values, dtype, wanted if like is None else like)
        close = np.isfinite(wanted) & (errors <= atol + rtol * np.abs(wanted))
    # Without a tolerance `close` is not asked, since f64 cannot tell all integers apart.
    wrong = ~(same | close) if rtol or atol else ~same
    return Comparison(float(errors.max(initial=0)), fault_of(wrong, actual, expected))


def relative_tolerance(spec: Spec, values: Mapping[str, Any], dtype: DType) -> float:
    return _stated(spec.test.rtol, values, dtype, USUAL_RTOL.get(dtype, 0))


def _stated(
    formulas: Mapping[DType | None, Any], values: Mapping[str, Any], dtype: DType, usual: float
) -> float:
    formula = formulas.get(dtype) or formulas.get(None)
    tolerance = formula.evaluate(values) if formula else usual
    if not isinstance(tolerance, int | float):
        raise SpecError("spec-value", "a tolerance must be a number", formula and formula.span)
    return tolerance


def _tolerances(
    spec: Spec, values: Mapping[str, Any], dtype: DType, expected: Array
) -> Sequence[float]:
    rtol = relative_tolerance(spec, values, dtype)
    spacing = float(float_info(dtype).smallest_subnormal) if dtype.is_float else 0
    return rtol, _stated(spec.test.atol, values, dtype, rtol * magnitude(expected) + spacing)


def magnitude(array: Array) -> float:
    """The root mean square of the finite elements."""
    finite = array[np.isfinite(array)].astype(np.float64)
    return float(np.hypot.reduce(finite, initial=0)) / math.sqrt(max(finite.size, 1))


def first_index(flags: Array) -> tuple[int, ...]:
    """Of an element that is true."""
    return tuple(map(int, np.unravel_index(flags.argmax(), flags.shape)))


def fault_of(wrong: Array, actual: Array, expected: Array) -> str | None:
    if not wrong.any():
        return None
    first = first_index(wrong)
    return (
        f"{np.count_nonzero(wrong):,} of {wrong.size:,} elements differ; "
        f"{list(first)} is {actual[first]!s}, not {expected[first]!s}"
    )
