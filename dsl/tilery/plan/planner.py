"""Works out what a call allocates, fills and launches, and refuses a wrong one.

`Planner` walks the spec, with sizes that are integers or terms. Its subclass here makes the `Plan`
of a call from Python, and the one in `tilery.export` a C function. Both lower kernels but run none.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any, TypeAlias

from tilery.arrays.layout import Layout
from tilery.arrays.values import as_tile_size, scalar_converter, shown
from tilery.frontend.expressions import Expression
from tilery.frontend.python_kernel import AnyKernel
from tilery.frontend.signature import Parameter
from tilery.frontend.specialization import Specialization
from tilery.plan.binding import Binding
from tilery.plan.checks import CallChecks
from tilery.plan.evaluation import Evaluation
from tilery.plan.inspection import Inspected
from tilery.plan.options import as_options
from tilery.plan.outputs import guard_new_arrays
from tilery.plan.overlap import OverlapCheck
from tilery.plan.plan import Allocation, Copy, Fill, Plan, PlannedLaunch, PointerArgument, Scheduled
from tilery.plan.scope import ScalarArgument, Scope, View
from tilery.plan.specializer import Specializer
from tilery.plan.tuned import as_target, fitted, with_tuning
from tilery.plan.variants import Variants
from tilery.specfile.model import Spec, Step
from tilery_compiler.backend import Grid
from tilery_compiler.backend.target import Target
from tilery_compiler.diagnostics import CallError, SpecError
from tilery_compiler.ir.types import Shape
from tilery_compiler.terms import Term, all_of, negated, where
from tilery_compiler.terms.status import ExportStatus

#: A `View` for each of a signature's arrays, or None where it is absent.
Views: TypeAlias = Mapping[str, Any]


def plan_call(
    spec: Spec,
    variants: Mapping[AnyKernel, Variants],
    target: Target | str,
    given: Mapping[str, Any],
    copied: frozenset[str] = frozenset(),
    *,
    will_run: bool = False,
) -> Plan:
    """`given` holds the arguments by slot, as `View`s, `ScalarArgument`s and values.

    The kernels get contiguous copies of the arrays in `copied`, and of any others that need it.
    Only a call that `will_run` prefers a declared kernel, so that tools see the spec's own steps.
    """
    target = as_target(target)
    spec = with_tuning(fitted(spec, target), target, given)
    if will_run and not target.interprets:
        spec = spec.preferred(target.kind, given)
    while True:
        try:
            return _CallPlanner(spec, variants, target, given, copied).plan()
        except _MustBeCopied as request:
            assert request.name not in copied
            copied |= {request.name}


class _MustBeCopied(Exception):
    """A step can only use a contiguous copy of one of the op's arrays."""

    def __init__(self, name: str) -> None:
        self.name = name


class Planner(ABC):
    """Subclasses say what becomes of each allocation, fill and launch."""

    #: Set for an export, whose one plan serves all sizes and so must test a schedule's conditions.
    _serves_all_calls = False

    def __init__(
        self,
        spec: Spec,
        variants: Mapping[AnyKernel, Variants],
        target: Target,
        given: Mapping[str, Any],
        checks: CallChecks,
    ) -> None:
        self._spec, self._variants, self._target = spec, dict(variants), target
        self._given, self._checks, self._device = given, checks, target.kind
        known = spec.keywords
        arguments = {name: value for name, value in given.items() if name in known}
        self._op = Binding(spec.name, spec.signature, arguments, spec.types, checks)
        self._scope = self._op.scope
        self._scheduled: list[Scheduled] = []

    @abstractmethod
    def _allocate(self, name: str, layout: Layout, *, is_result: bool = False) -> int:
        """The slot of a new array."""

    @abstractmethod
    def _fill(self, view: View, value: Any) -> None: ...

    @abstractmethod
    def _launch(
        self, step: Step, binding: Binding, views: Views, specializer: Specializer, grid: Grid
    ) -> None: ...

    def _typical(self, number: Any) -> Any:
        """The value that a schedule is chosen for."""
        return number

    def _walk(self) -> None:
        """Binds and checks the op's own signature, and then plans each step."""
        spec, op = self._spec, self._op
        arrays = spec.signature.arrays
        for parameter in arrays:
            is_made = parameter.access == "out" and not spec.is_bare
            if not (parameter.name in op.passed or parameter.optional or is_made):
                raise op.missing(parameter.name)
            op.scope.define(parameter.name, partial(self._op_array, parameter))
        op.scope.define_all(spec.constants(self._device))
        op.settle()
        for condition in spec.require:
            self._require(condition, op.scope)

        views = {parameter.name: op.scope[parameter.name] for parameter in arrays}
        if spec.signature is not spec.steps[0].kernel.signature:
            self._plan_fills(op, views)
        outputs = [views[p.name] for p in arrays if p.access != "in" and views[p.name]]
        if outputs and not spec.is_bare:
            has_work = negated(all_of(view.layout.is_empty for view in outputs))
            if self._checks.fails(has_work, ExportStatus.OK):
                return
        for step in spec.steps:
            if step.launches[self._device].is_made(self._scope):
                self._plan_step(step, self._scope)

    def _require(self, condition: Expression, scope: Scope) -> None:
        if self._checks.fails(condition.evaluate(scope), ExportStatus.REQUIRE):
            known = (name for name in condition.names if not isinstance(scope[name], Term))
            values = ", ".join(f"{name} = {shown(scope[name])}" for name in known)
            message = f"`{self._spec.name}` requires `{condition}`" + (values and f", but {values}")
            raise CallError("requirement", message, condition.span)

    def _new_array(
        self, binding: Binding, parameter: Parameter, name: str, is_result: bool
    ) -> View:
        dtype, shape = binding.dtype(parameter.element), binding.shape(parameter)
        outer = Layout.contiguous(dtype, binding.outer_shape(parameter))
        slot = self._allocate(name, outer, is_result=is_result)
        return View(name, slot, Layout.contiguous(dtype, shape).broadcast(shape))

    def _op_array(self, parameter: Parameter) -> View | None:
        """One of the op's arrays as its steps see it: allocated, merged, broadcast or copied."""
        op, name, is_raw = self._op, parameter.name, parameter.kind == "pointer"
        if name not in op.passed:
            return None if parameter.optional else self._new_array(op, parameter, name, True)
        if parameter.access != "in":
            self._check_output(op.passed[name], parameter)
        shape = op.stored_shape(parameter) if is_raw else op.shape(parameter)
        slot, layout = self._stored(parameter, shape)
        return View(name, slot, layout.broadcast(shape), is_raw or parameter.access != "in")

    def _stored(self, parameter: Parameter, shape: Shape) -> tuple[int, Layout]:
        """Where the kernels find a passed array, which is then broadcast to `shape`."""
        return self._op.passed[parameter.name].slot, _seen(self._op, parameter)

    def _check_output(self, view: View, parameter: Parameter) -> None:
        if self._checks.fails(negated(view.layout.may_overlap_itself), ExportStatus.STRIDES):
            message = f"`{view.name}` is written, but its elements may share memory"
            hint = f"its strides are {list(view.layout.strides)}: pass a copy"
            raise CallError("argument-layout", message, parameter.span, help=hint)
        if not view.layout.writable:
            raise _read_only(view.name, parameter)

    def _plan_fills(
        self, binding: Binding, views: Views, only: Collection[str] | None = None
    ) -> None:
        """Of the arrays that have a fill; or of `only` these, with 0 for those that have none."""
        for parameter in binding.signature.parameters:
            name, default = parameter.name, parameter.default
            if (view := views.get(name)) and (default if only is None else name in only):
                dtype = view.layout.dtype
                convert = scalar_converter(name, dtype, (default or parameter).span)
                value = convert(default.evaluate(binding.scope) if default else 0)
                self._checks.fits(value, dtype)
                self._fill(view, value)

    def _plan_step(self, step: Step, outer: Scope) -> None:
        """`outer` has the names of the op, or of the declared kernel that the step comes from."""
        launch, kernel = step.launches[self._device], step.kernel
        arrays = kernel.signature.arrays
        self._make_viewed_scratch(step, arrays, outer)
        binding = self._step_binding(step, arrays, outer)
        strides_passed = self._define_step_names(step, binding, outer)
        binding.settle({n: formula for n, formula in launch.constants.items() if n in self._given})
        for condition in launch.require:
            self._require(condition, binding.scope)

        views = {parameter.name: binding.scope[parameter.name] for parameter in arrays}
        specializer = Specializer(binding, views, self._variants[kernel], self._target.name)
        if step.is_declared:
            self._plan_declared(step, binding, views, specializer.entries)
            return
        for parameter in arrays:
            view = views[parameter.name]
            if parameter.kind == "pointer" and not self._spec.is_bare and view:
                for axis in range(len(view.layout.shape)):
                    if (view.slot, axis) not in strides_passed:
                        self._require_contiguous(view, axis)
        self._plan_fills(binding, views)
        extents = [extent.evaluate(binding.scope) for extent in launch.grid] or [1]
        grid = self._checks.grid(extents, [extent.span for extent in launch.grid])
        if 0 not in grid:
            self._launch(step, binding, views, specializer, grid)

    def _plan_declared(
        self, step: Step, binding: Binding, views: Views, specialization: Specialization
    ) -> None:
        from tilery.plan.schedules import Numbers, schedules_of
        from tilery.scheduling.schedule import ScheduledCall

        schedules = schedules_of(self._variants[step.kernel])
        graph, present = schedules.graph(specialization), {n: v for n, v in views.items() if v}
        call = ScheduledCall(
            self._target.properties,
            numbers := Numbers(binding, present, self._typical),
            {name: tuple(map(self._typical, v.layout.strides)) for name, v in present.items()},
            {n: size for n, size in self._tiles(step, binding).items() if n in graph.axis_names},
            numbers.fixed() if self._serves_all_calls else None,
            frozenset(name for name, p in step.kernel.signature.outputs.items() if not p.default),
        )
        schedule, generated = schedules.schedule(graph, call)
        for condition in schedule.require if self._serves_all_calls else ():
            self._require(schedules.expression(condition), binding.scope)
        self._plan_fills(binding, views, schedule.filled)

        # The schedule's scratch must not meet the op's other names.
        own = Scope()
        for name in binding.signature.names:
            own.define(name, partial(binding.scope.entry, name))
        stated = step.launches[self._device].options.items()
        options = {n: Expression(e.evaluate(binding.scope), e.span) for n, e in stated}
        for part, variants in generated:
            self._variants[part.kernel] = variants
            self._plan_step(part.with_settings(self._device, options), own)
        self._scheduled.append(Scheduled(step, specialization, schedule))

    def _options(self, step: Step, binding: Binding) -> dict[str, Any]:
        """The caller's, then the spec's. An array or a scalar of such a name is no option."""
        given = {n: v for n, v in self._given.items() if not isinstance(v, View | ScalarArgument)}
        stated = step.launches[self._device].options.items()
        return {n: e.evaluate(binding.scope) for n, e in stated if n not in given} | given

    def _tiles(self, step: Step, binding: Binding) -> dict[str, int]:
        return {
            axis: as_tile_size(axis, self._typical(size.evaluate(binding.scope)), size.span)
            for axis, size in step.launches[self._device].tiles.items()
        }

    def _step_binding(self, step: Step, arrays: Sequence[Parameter], outer: Scope) -> Binding:
        """With those of the `arrays` that exist already."""
        names = ChainMap[str, Any]({"flatten": self._flatten}, outer)  # type: ignore[arg-type]
        sources = {
            p.name: step.bind[p.name].evaluate(names)
            if step.flattens(p)
            else outer.get(step.array_for(p) or "")
            for p in arrays
        }
        return Binding(step.kernel.name, step.kernel.signature, sources, {}, self._checks)

    def _make_viewed_scratch(self, step: Step, arrays: Sequence[Parameter], outer: Scope) -> None:
        """A step may flatten scratch that it makes itself, which must then be made first."""
        new = [p for p in arrays if step.array_for(p) not in outer]
        if viewed := {step.array_for(p) for p in new if step.flattens(p)}:
            binding = self._step_binding(step, [p for p in arrays if p not in new], outer)
            self._define_step_names(step, binding, outer)
            binding.define_defaults()
            for parameter in new:
                if step.array_for(parameter) in viewed and not step.flattens(parameter):
                    binding.scope.entry(parameter.name)

    def _flatten(self, array: object, axis: int) -> View | None:
        if not isinstance(array, View):
            if array is None:
                return None
            raise TypeError("`flatten` takes an array and an axis")
        rank = len(array.layout.shape)
        if type(axis) is not int or not -rank <= axis < max(rank, 1):
            raise ValueError(f"`{array.name}` has no axis {axis}")
        layout, is_possible = array.layout.merged(rank, axis)
        if self._checks.fails(is_possible, ExportStatus.STRIDES):
            raise _MustBeCopied(array.name)
        return replace(array, layout=layout.broadcast(layout.shape))

    def _require_contiguous(self, view: View, axis: int) -> None:
        """A kernel that is not told an axis's stride assumes a contiguous array from there on."""
        holds = where(view.layout.shape[axis] <= 1, True, view.layout.is_contiguous_from(axis))
        if self._checks.fails(holds, ExportStatus.STRIDES):
            raise _MustBeCopied(view.name)

    def _define_step_names(
        self, step: Step, binding: Binding, outer: Scope
    ) -> set[tuple[int, int]]:
        """Returns a set that gathers the slot and the axis of each stride that `bind` passes on."""
        scope, strides_passed = binding.scope, set[tuple[int, int]]()

        def stride(array: object, axis: int) -> int:
            if not isinstance(array, View):
                if array is None:
                    return 0
                raise TypeError("`stride` takes an array and an axis")
            strides_passed.add((array.slot, range(len(array.layout.shape))[axis]))
            return array.layout.strides[axis]

        for parameter in step.kernel.signature.arrays:
            scope.define(parameter.name, partial(self._step_array, step, binding, parameter, outer))
        functions = {"stride": stride, "flatten": self._flatten}
        for name, formula in step.bind.items():
            # A scalar may have a function's name, as the `stride` of a convolution does.
            called = {key: each for key, each in functions.items() if key in formula.functions}
            outside = ChainMap[str, Any](called, outer, scope)  # type: ignore[arg-type]
            if formula.text in outer:
                scope.define(name, partial(outer.entry, formula.text))
            scope.define(name, partial(formula.evaluate, outside))
        constants = step.launches[self._device].constants
        scope.define_all({n: formula for n, formula in constants.items() if n not in self._given})
        scope.inherit(outer)
        return strides_passed

    def _step_array(
        self, step: Step, binding: Binding, parameter: Parameter, outer: Scope
    ) -> View | None:
        if view := binding.passed.get(parameter.name):
            if parameter.kind == "pointer":
                return view
            layout = _seen(binding, parameter).broadcast(binding.shape(parameter))
            return View(view.name, view.slot, layout, view.is_output)
        if parameter.optional:
            return None
        name = step.array_for(parameter) or parameter.name
        scratch = self._new_array(binding, parameter, name, False)
        outer.set(name, scratch)
        return scratch

    def _check_writes(
        self, launch: PlannedLaunch, binding: Binding, views: Views
    ) -> list[PointerArgument]:
        """The pointers that the kernel writes through, which must all be outputs."""
        written = [p for p in launch.pointers if p.place in launch.variant().written]
        for pointer in written:
            view, parameter = views[pointer.name], binding.signature.by_name[pointer.name]
            if not view.is_output:
                message = f"the kernel `{binding.owner}` writes `{view.name}`, which is an input"
                hint = "declare it `out` or `inout` under `params`"
                raise SpecError("spec-writes-input", message, parameter.span, help=hint)
            if not view.layout.writable:
                raise _read_only(view.name, parameter)
        return written


class _CallPlanner(Planner):
    def __init__(
        self,
        spec: Spec,
        variants: Mapping[AnyKernel, Variants],
        target: Target,
        given: Mapping[str, Any],
        copied: frozenset[str],
    ) -> None:
        super().__init__(spec, variants, target, given, CallChecks())
        self._copied, self._plan = copied, Plan(scheduled=self._scheduled)

    def plan(self) -> Plan:
        self._walk()
        plan, op = self._plan, self._op
        plan.written |= {copy.source for copy in plan.copies if copy.slot in plan.written}
        for parameter in op.signature.outputs.values():
            view = op.passed.get(parameter.name) or op.scope[parameter.name]
            plan.results.append(view.slot if view else None)
        passed = (op.passed[name] for name in op.signature.by_name if name in op.passed)
        plan.first_array = next((view.slot for view in passed), None)
        plan.known = {n: op.scope[n] for n in op.signature.names if n not in self._given}
        if not self._spec.is_bare:
            guard_new_arrays(plan, op.signature, len(self._given))
            check = OverlapCheck(plan, op.signature, op.passed)
            plan.overwritten = check if check.is_needed else None
        return plan

    def _allocate(self, name: str, layout: Layout, *, is_result: bool = False) -> int:
        self._plan.allocations.append(Allocation(name, layout, is_result))
        return len(self._given) + len(self._plan.allocations) - 1

    def _stored(self, parameter: Parameter, shape: Shape) -> tuple[int, Layout]:
        """In a contiguous copy, if the array cannot be used where it lies."""
        name, view = parameter.name, self._op.passed[parameter.name]
        layout = self._op.seen(parameter)
        if layout is None and parameter.kind == "pointer" and not view.layout.is_contiguous_from(0):
            message = f"`{name}` is misaligned or byte-swapped, and a copy would change its strides"
            raise CallError("argument-layout", message, parameter.span, help="pass a copy")
        if layout is not None and name not in self._copied:
            return view.slot, layout
        stored = self._op.stored_shape(parameter)
        layout = Layout.contiguous(view.layout.dtype, shape if name in self._copied else stored)
        slot = self._allocate(name, layout)
        self._plan.copies.append(Copy(view.slot, slot, stored))
        return slot, replace(layout, writable=view.layout.writable)

    def _fill(self, view: View, value: Any) -> None:
        self._plan.actions.append(Fill(view.slot, value))
        self._plan.written.add(view.slot)

    def _launch(
        self, step: Step, binding: Binding, views: Views, specializer: Specializer, grid: Grid
    ) -> None:
        options = as_options(self._options(step, binding))
        launch = specializer.launch(step.kernel, options, grid)
        written = self._check_writes(launch, binding, views)
        self._plan.written.update(pointer.slot for pointer in written)
        accessed = [pointer for pointer in launch.pointers if step.may_access(pointer.name)]
        launch.may_alias = [
            (one, other)
            for one, other in combinations(accessed, 2)
            if one in written or other in written
            if one.slot == other.slot or max(one.slot, other.slot) < len(self._given)
        ]
        if self._target.checks:
            launch.inspected = [self._inspected(p.place, views[p.name]) for p in launch.pointers]
        self._plan.actions.append(launch)

    def _plan_declared(
        self, step: Step, binding: Binding, views: Views, specialization: Specialization
    ) -> None:
        from tilery.plan.schedules import schedules_of

        plan, first_new = self._plan, len(self._given) + len(self._plan.allocations)
        outputs = [name for name in step.kernel.signature.outputs if views[name]]
        if self._target.interprets:
            graph = schedules_of(self._variants[step.kernel]).graph(specialization)
            self._tiles(step, binding)  # A wrong size is refused on every target.
            self._plan_fills(binding, views, outputs)
            plan.actions.append(evaluation := Evaluation(graph, binding, views))
            plan.written |= evaluation.written
        else:
            super()._plan_declared(step, binding, views, specialization)
        plan.complete.update(views[name].slot for name in outputs)
        plan.complete.update(range(first_new, len(self._given) + len(plan.allocations)))

    def _inspected(self, place: int, view: View) -> Inspected:
        declared = self._spec.signature.by_name.get(view.name)
        is_filled = any(
            view.slot in (action.written if isinstance(action, Evaluation) else [action.slot])
            for action in self._plan.actions
            if not isinstance(action, PlannedLaunch)
        )
        is_output = declared is None or (declared.access == "out" and declared.kind == "array")
        is_blank = is_output and not is_filled and self._target.interprets
        return Inspected(place, view.slot, view.layout, is_blank)


def _seen(binding: Binding, parameter: Parameter) -> Layout:
    if (layout := binding.seen(parameter)) is None:
        raise _MustBeCopied(binding.passed[parameter.name].name)
    return layout


def _read_only(name: str, parameter: Parameter) -> CallError:
    message = f"`{name}` is written, but the array is read-only"
    return CallError("argument-read-only", message, parameter.span, help="pass a copy")
