"""The launches of all the calls that differ only in their sizes and scalars, or of one of them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tilery.arrays.layout import Layout
from tilery.arrays.values import MAX_SIZE
from tilery.frontend.specialization import Specialization
from tilery.plan.binding import Binding
from tilery.plan.checks import CallChecks
from tilery.plan.plan import PlannedLaunch
from tilery.plan.planner import Planner, Views
from tilery.plan.scope import ScalarArgument, View
from tilery.plan.specializer import Specializer
from tilery.plan.tuned import fitted, with_tuning
from tilery.plan.variants import variants_of
from tilery.specfile.model import Spec, Step
from tilery.tools.proofs.formulas import Formula, Values, conjuncts, variable
from tilery.tools.proofs.intervals import Intervals
from tilery.tools.proofs.polynomials import Expansion
from tilery_compiler.backend import MAX_GRID, Grid, Options
from tilery_compiler.backend.target import Target
from tilery_compiler.terms import Term, is_known_true
from tilery_compiler.terms.status import ExportStatus

_LIMITS = (MAX_SIZE, MAX_GRID)


class SymbolicLaunch(NamedTuple):
    #: Among the spec's steps.
    number: int
    step: Step
    planned: PlannedLaunch
    #: Of the pointers among its arguments, by place.
    views: Mapping[int, View]
    #: The scalars whose type follows their value, as in Triton.
    untyped: Mapping[str, Term]


class SymbolicCall(Planner):
    """`settings` has the types and constants, and None for each absent array.

    Sizes and integer scalars are variables, unless `values` is given. Arrays are contiguous.
    """

    def __init__(
        self, spec: Spec, target: Target, settings: Mapping[str, Any], values: Values | None = None
    ) -> None:
        self.spec, self.target, self.settings = fitted(spec, target), target, settings
        #: The sizes and scalars that a caller chooses.
        self.inputs: dict[str, Term] = {}
        self.launches: list[SymbolicLaunch] = []
        #: The slots of the arrays that a fill or a declared kernel writes: nothing is claimed.
        self.complete: set[int] = set()
        self._checks = CallChecks()
        given = self._arguments(values)
        self._slots = len(given)
        tuned = with_tuning(self.spec, target, given, is_known_true)
        variants = variants_of(spec)
        super().__init__(tuned, variants, target, given, self._checks)
        self._walk()

        # Strides are contiguous, so their conditions hold, and only burden a solver.
        checks = self._checks.deferred.items()
        kept = (check for check, status in checks if status is not ExportStatus.STRIDES)
        #: What holds for each call that is not refused, and has an output that is not empty.
        self.facts: list[Formula] = list(dict.fromkeys(x for c in kept for x in conjuncts(c)))
        #: The same without the limits on products of sizes, which few proofs need.
        self.plain_facts = [fact for fact in self.facts if not _limits_product(fact)]

        numbers = [x for each in self.launches for x in _numbers_of(each) if isinstance(x, Term)]
        computed = dict.fromkeys(x for x in numbers if x.operator != "input" and not x.is_float)
        #: A variable to stand for each size or constant that has a formula.
        self.derived = {x: variable(f"size {n}", *Intervals()(x)) for n, x in enumerate(computed)}

    def at(self, values: Values) -> SymbolicCall:
        """One of its calls. Raises what that does."""
        return SymbolicCall(self.spec, self.target, self.settings, values)

    @property
    def outputs(self) -> dict[str, View]:
        return {name: view for name in self.spec.signature.outputs if (view := self._scope[name])}

    def _arguments(self, values: Values | None) -> dict[str, Any]:
        spec, signature, settings = self.spec, self.spec.signature, self.settings
        constants = spec.constants(self.target.kind)
        arrays = [p for p in signature.arrays if p.name not in settings]
        passed = [p for p in arrays if p.access != "out" or p.optional]
        bound = {name for p in passed for name in p.names}
        free = bound | {name for p in arrays for name in p.names if name not in constants}
        for name in signature.sizes:
            if name in free and name not in signature.derived_sizes:
                self.inputs[name] = variable(name, 0, MAX_SIZE)
        types = Binding(spec.name, signature, settings, spec.types)
        scalars = {
            p.name: types.dtype(p.element) for p in signature.parameters if p.kind == "scalar"
        }
        for name, dtype in scalars.items():
            is_real = dtype.is_float
            self.inputs[name] = (
                Term.input(name, float) if is_real else variable(name, *dtype.limits)
            )

        given = dict(settings)
        for name, term in self.inputs.items():
            if values is None or term in values:
                given[name] = ScalarArgument(len(given), values[term] if values else term)
            elif not (name in scalars and signature.by_name[name].default):
                given[name] = ScalarArgument(len(given), 0.5 if term.is_float else 1)
        binding = Binding(spec.name, signature, given, spec.types, self._checks)
        for parameter in signature.arrays:
            binding.scope.set(parameter.name, parameter.name if parameter in arrays else None)
        binding.scope.define_all(constants)
        binding.define_defaults()
        for parameter in passed:
            layout = Layout.contiguous(binding.dtype(parameter.element), binding.shape(parameter))
            given[parameter.name] = View(parameter.name, len(given), layout)
            self._limit(layout)
        self._declared = [given[name] for name in scalars if name in given]
        return given

    def _limit(self, layout: Layout) -> None:
        self._checks.defer(math.prod(layout.shape) <= MAX_SIZE, ExportStatus.MEMORY)

    def _allocate(self, name: str, layout: Layout, *, is_result: bool = False) -> int:
        self._limit(layout)
        self._slots += 1
        return self._slots - 1

    def _fill(self, view: View, value: Any) -> None:
        self.complete.add(view.slot)

    def _plan_declared(
        self, step: Step, binding: Binding, views: Views, specialization: Specialization
    ) -> None:
        outputs = (views[p.name] for p in step.kernel.parameters if p.access != "in")
        self.complete.update(view.slot for view in outputs if view)

    def _launch(
        self, step: Step, binding: Binding, views: Views, specializer: Specializer, grid: Grid
    ) -> None:
        planned, untyped = specializer.launch(step.kernel, Options(), grid), {}
        scalars = (p for p in step.kernel.parameters if p.kind == "scalar")
        for name in (p.name for p in scalars if not p.element):
            is_typed = any(binding.scope.entry(name) is each for each in self._declared)
            if isinstance(value := binding.scope[name], Term) and not (is_typed or value.is_float):
                untyped[name] = value
        number = next(n for n, each in enumerate(self._spec.steps) if each is step)
        by_place = {pointer.place: views[pointer.name] for pointer in planned.pointers}
        self.launches.append(SymbolicLaunch(number, step, planned, by_place, untyped))


def _numbers_of(launch: SymbolicLaunch) -> Iterator[object]:
    yield from launch.planned.specialization.values()
    for view in launch.views.values():
        yield from view.layout.shape


def _limits_product(fact: Formula) -> bool:
    if not (isinstance(fact, Term) and fact.operator == "<=" and fact.operands[1] in _LIMITS):
        return False
    return any(len(monomial) > 1 for monomial in Expansion()(fact.operands[0]))
