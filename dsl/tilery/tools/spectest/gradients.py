"""Checks a spec's `backward`, or its derived gradient, against finite differences of the op."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property

import numpy as np

from tilery.plan.samples import Sample, backward_sample
from tilery.runtime.pullbacks import summed_to
from tilery.specfile.model import Spec
from tilery.tools.reference import first_index, magnitude, relative_tolerance
from tilery.tools.spectest.arrangements import BROADCAST
from tilery.tools.spectest.calls import INTERPRETER, NOT_ALLOWED, Arrays, Caller, Trial
from tilery.tools.spectest.differences import Differences
from tilery.tools.spectest.values import dtype_of
from tilery_compiler.diagnostics import KernelError, TileryError
from tilery_compiler.ir.types import F32, Array, DType, float_info

#: Elements of each gradient, beside the first, the last and the largest.
_RANDOM_PROBES = 3
#: With more elements each call is slow, and only the last and the largest are probed.
_FEW_ELEMENTS = 2**17
_LEAST_RTOL = 2e-3


class GradientCheck:
    """For one trial, whose forward call has passed. `spec` has the `backward`."""

    def __init__(
        self,
        spec: Spec,
        forward: Caller,
        backward: Caller,
        trial: Trial,
        sample: Sample,
        inputs: Arrays,
        outputs: Arrays,
        rng: np.random.Generator,
    ) -> None:
        self._spec, self._prefix = spec, spec.gradient_prefix
        self._forward, self._backward, self._trial = forward, backward, trial
        self._sample, self._inputs, self._outputs, self._rng = sample, inputs, outputs, rng
        #: The gradients of the outputs.
        self._weights = {
            name: np.asarray(rng.standard_normal(array.shape), array.dtype)
            for name, array in outputs.items()
            if self._prefix + name in backward.arrays and _is_float(array)
        }
        #: How many elements have been checked.
        self.probes = 0

    def run(self, *, everywhere: bool) -> Iterator[str]:
        """Yields each target before it runs anything there, and raises at the first fault."""
        arrays = {**self._inputs, **self._outputs}
        try:
            sample = backward_sample(self._spec, self._sample, arrays, self._weights)
            targets = self._backward.targets_for(sample, everywhere=everywhere)
        except TileryError as error:
            # An op may have a gradient for only some of its calls.
            if error.diagnostic.code in NOT_ALLOWED:
                return
            raise
        trial, first = self._arrangements(), dict[str, tuple[Array, Array]]()
        for target in targets:
            yield target
            for name, found in self._backward.results(trial, sample, sample.arrays, target).items():
                x = self._inputs.get(name.removeprefix(self._prefix))
                if x is None or not (x.size and self._weights and _is_float(x)):
                    continue
                gradient = summed_to(found.astype(np.float64), x.shape)
                if name in first:
                    self._compare(name, gradient, *first[name], targets[0])
                else:
                    rtol = relative_tolerance(
                        self._backward.spec, sample.scope, _coarsest(found, x)
                    )
                    first[name] = gradient, self._probe(name, gradient, max(4 * rtol, _LEAST_RTOL))

    def _arrangements(self) -> Trial:
        """A gradient lies in memory as its array does, and is left out with it."""
        trial: dict[str, str | None] = {}
        for name, parameter in self._backward.arrays.items():
            source = name.removeprefix(self._prefix)
            if parameter.optional and source not in {**self._inputs, **self._outputs}:
                trial[name] = None
            elif (how := self._trial.get(source)) not in (None, BROADCAST):
                trial[name] = how
        return trial

    @cached_property
    def _widest(self) -> Sample:
        """The same call in the most precise types that the op takes."""
        forward, types = self._forward, {}
        for name, allowed in forward.spec.types.items():
            if self._sample.scope[name].is_float:
                types[name] = max((t for t in allowed if t.is_float), key=lambda t: t.bits)
        with suppress(TileryError):
            forward.plan(widest := forward.sample({**self._trial, **types}))
            return widest
        return self._sample

    def _differences(self, name: str) -> Differences:
        forward, sample = self._forward, self._widest
        target = "cpu" if forward.targets else INTERPRETER
        types = {n: sample.layout(forward.arrays[n]).dtype.numpy for n in self._inputs}
        inputs = {n: array.astype(types[n], order="C") for n, array in self._inputs.items()}
        blanks = forward.blanks(self._trial, sample)

        def function() -> Array:
            changed = {n: inputs[n].copy() for n in self._outputs if n in inputs}
            outputs = forward.call({**inputs, **changed, **blanks}, sample, target)
            return _joined(outputs[n] for n in self._weights)

        involved = [inputs[name], *({**inputs, **blanks}[n] for n in self._weights)]
        precision = _precision(involved)
        return Differences(function, _joined(self._weights.values()), inputs[name], precision)

    def _probe(self, name: str, gradient: Array, rtol: float) -> Array:
        """Gives the tolerance of each element."""
        source = name.removeprefix(self._prefix)
        differences = self._differences(source)
        # The backward op may compute from rounded outputs, and its terms may then cancel.
        rounding = 4 * _precision([self._inputs[source], *self._weights.values()])
        sizes = np.where(np.isfinite(gradient), np.abs(gradient), 0) + magnitude(gradient)
        tolerance: Array = rtol * sizes + rounding * differences.natural
        places = [gradient.size - 1, int(np.abs(gradient).argmax())]
        if self._forward.elements(self._sample) <= _FEW_ELEMENTS:
            places += [0, *self._rng.integers(gradient.size, size=_RANDOM_PROBES)]
        for place in sorted(set(places)):
            index = tuple(map(int, np.unravel_index(place, gradient.shape)))
            claimed = float(gradient[index])
            actual = differences.refutation(index, claimed, float(tolerance[index]))
            if actual is not None:
                raise self._wrong(name, index, claimed, actual, "finite differences give")
            self.probes += 1
        return tolerance

    def _compare(
        self, name: str, gradient: Array, expected: Array, tolerance: Array, source: str
    ) -> None:
        with np.errstate(all="ignore"):
            wrong = ~(np.abs(gradient - expected) <= 2 * tolerance) & np.isfinite(expected)
        if wrong.any():
            index = first_index(wrong)
            raise self._wrong(name, index, gradient[index], expected[index], f"`{source}` gives")

    def _wrong(
        self, name: str, index: tuple[int, ...], claimed: float, actual: float, source: str
    ) -> KernelError:
        message = f"`{name}{list(index)}` is {claimed:.5g}, but {source} {actual:.5g}"
        return KernelError("wrong-gradient", message, self._backward.arrays[name].span)


def _is_float(array: Array) -> bool:
    return dtype_of(array).is_float


def _coarsest(*arrays: Array) -> DType:
    dtypes = (dtype_of(array) for array in arrays if _is_float(array))
    return max(dtypes, key=lambda dtype: float(float_info(dtype).eps))


def _precision(arrays: Iterable[Array]) -> float:
    """No better than that of f32, in which a kernel may compute whatever it is given."""
    return max(float(float_info(dtype).eps) for dtype in (_coarsest(*arrays), F32))


def _joined(arrays: Iterable[Array]) -> Array:
    return np.concatenate([array.astype(np.float64).ravel() for array in arrays])
