"""Times calls on NumPy arrays, each of which starts from the same inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

from tilery.plan.scope import Scope
from tilery.runtime.op import Op
from tilery.runtime.timing import Clock, kernel_seconds, repeated, wall_seconds
from tilery.specfile.model import Spec
from tilery.tools.reference import Comparison, Reference, compare
from tilery_compiler.ir.types import Array

Arrays: TypeAlias = Mapping[str, Array]
#: Makes fresh copies of what a call changes. The call gives the arrays that it wrote, by name.
Prepare: TypeAlias = Callable[..., Callable[[], dict[str, Array]]]

_MOST_RUNS = 50


def op_call(spec: Spec, arrays: Arrays, values: Mapping[str, Any]) -> Prepare:
    """What it gives may be passed arrays to use as the outputs that `arrays` lacks."""
    op, parameters = Op(spec), spec.signature.parameters

    def prepare(outputs: Arrays | None = None) -> Callable[[], dict[str, Array]]:
        changed = [p.name for p in parameters if p.access != "in" and p.name in arrays]
        written = {**(outputs or {}), **{name: arrays[name].copy() for name in changed}}

        def call() -> dict[str, Array]:
            results = spec.signature.named_outputs(op(**{**arrays, **written, **values}))
            return written | {name: array for name, array in results.items() if array is not None}

        return call

    return prepare


def best_time(prepare: Prepare, seconds: float, clock: Clock = kernel_seconds) -> float:
    """For a call that has been made before, and so will not compile."""
    return min(repeated(lambda: clock(prepare()), seconds, _MOST_RUNS))


def against_reference(
    spec: Spec, scope: Scope, arrays: Arrays, outputs: Arrays, seconds: float
) -> tuple[dict[str, Comparison], float]:
    """How each output compares with the reference's, and the reference's best time."""
    prepare = partial(Reference(spec).prepare, arrays, scope)
    expected = prepare()()
    comparisons = {name: compare(spec, scope, a, expected[name]) for name, a in outputs.items()}
    return comparisons, best_time(prepare, seconds, wall_seconds)


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.0f} us" if seconds < 1e-3 else f"{seconds * 1e3:,.2f} ms"
