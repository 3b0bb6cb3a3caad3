"""Plans a sample's call from layouts alone, so that no array is made and nothing runs."""

from __future__ import annotations

from collections.abc import Mapping

from tilery.arrays.kinds import NUMPY
from tilery.frontend.python_kernel import AnyKernel
from tilery.plan.plan import Plan
from tilery.plan.planner import plan_call
from tilery.plan.samples import Sample
from tilery.plan.scope import View
from tilery.plan.variants import Variants
from tilery.specfile.model import Spec
from tilery_compiler.backend.target import Target


def plan_sample(
    spec: Spec, sample: Sample, variants: Mapping[AnyKernel, Variants], target: Target | str
) -> tuple[Plan, dict[str, View]]:
    """The plan, and the arrays that the call passes."""
    layouts = {name: NUMPY.layout(name, array) for name, array in sample.arrays.items()}
    layouts |= {parameter.name: sample.layout(parameter) for parameter in sample.random}
    views = {name: View(name, slot, layouts[name]) for slot, name in enumerate(layouts)}
    return plan_call(spec, variants, target, views | sample.values), views
