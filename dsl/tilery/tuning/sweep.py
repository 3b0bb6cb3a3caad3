"""Times an op beside its reference as one size varies, and draws the result."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilery.plan import targets
from tilery.plan.samples import Sample
from tilery.specfile.model import Formulas, Spec
from tilery.tools.inputs import made_inputs
from tilery.tuning.calls import against_reference, best_time, op_call
from tilery_compiler.backend.target import family_of

_SECONDS_EACH = 0.2


@dataclass(frozen=True)
class Point:
    size: int
    seconds: float
    #: Those of the op's inputs and outputs.
    bytes: int
    reference_seconds: float | None
    #: How the results are wrong, if they are.
    fault: str | None


def measure(
    spec: Spec, target: str, given: Mapping[str, Any], case: Formulas, name: str, size: int
) -> Point:
    sample = Sample(spec, family_of(target).kind, {**given, name: size}, case)
    arrays = made_inputs(spec, sample, np.random.default_rng(0)) | sample.optional_outputs()
    with targets.target(target):
        prepare = op_call(spec, arrays, sample.values)
        outputs, seconds = prepare()(), best_time(prepare, _SECONDS_EACH)
    count = sum(array.nbytes for array in {**arrays, **outputs}.values())
    if spec.test.reference is None:
        return Point(size, seconds, count, None, None)
    comparisons, usual = against_reference(spec, sample.scope, arrays, outputs, _SECONDS_EACH)
    faults = (comparison.fault for comparison in comparisons.values())
    return Point(size, seconds, count, usual, next(filter(None, faults), None))


def plot(spec: Spec, target: str, name: str, points: Sequence[Point], file_format: str) -> bytes:
    """Needs matplotlib."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4.2), layout="constrained")
    axes, sizes = figure.subplots(), [point.size for point in points]
    axes.loglog(sizes, [1e3 * point.seconds for point in points], "o-", label=f"tilery, {target}")
    if spec.test.reference:
        times = [1e3 * (point.reference_seconds or 0) for point in points]
        axes.loglog(sizes, times, "s--", label=spec.test.reference.replace("$", r"\$"))
    if wrong := [point for point in points if point.fault]:
        places = [point.size for point in wrong], [1e3 * point.seconds for point in wrong]
        axes.loglog(*places, "rx", markersize=12, label="wrong results")
    axes.set(title=spec.name, xlabel=name, ylabel="milliseconds (lower is better)")
    axes.set_xticks(sizes, [f"{size:,}" for size in sizes], rotation=45 if len(sizes) > 6 else 0)
    axes.set_xticks([], minor=True)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(image := io.BytesIO(), format=file_format, dpi=120)
    return image.getvalue()
