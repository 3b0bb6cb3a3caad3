"""Works out the `Plan` of a call, and refuses a wrong one. It lowers kernels but runs nothing."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any

from tilery.arrays.layout import Layout
from tilery.frontend.expressions import Expression
from tilery.frontend.python_kernel import AnyKernel
from tilery.frontend.signature import Parameter
from tilery.plan.binding import Binding
from tilery.plan.inspection import Inspected
from tilery.plan.options import as_options
from tilery.plan.overlap import OverlapCheck
from tilery.plan.plan import Allocation, Copy, Fill, Plan, PlannedLaunch
from tilery.plan.scope import Scalar, Scope, View
from tilery.plan.specializer import Specializer
from tilery.plan.targets import checks, device_of
from tilery.plan.tuned import fitted, with_tuning
from tilery.plan.values import as_grid, scalar_converter, shown
from tilery.plan.variants import Variants
from tilery.specfile.model import Launch, Spec, Step, is_array, names_in
from tilery_compiler.backend import Options
from tilery_compiler.diagnostics import CallError, SpecError
from tilery_compiler.ir.types import Shape
from tilery_compiler.targets.nvidia.runtime.device import Device


def plan_call(
    spec: Spec,
    variants: Mapping[AnyKernel, Variants],
    target: str,
    given: Mapping[str, Any],
    gpu: Device | None = None,
    packed: frozenset[str] = frozenset(),
) -> Plan:
    """`given` holds the arguments in the order of their slots, as `View`s, `Scalar`s and values.

    The kernels get contiguous copies of the arrays in `packed`, and of any others that need it.
    """
    spec = with_tuning(fitted(spec, target, gpu), target, given)
    while True:
        try:
            return _Planner(spec, variants, target, given, packed).plan
        except _MustBePacked as request:
            assert request.name not in packed
            packed |= {request.name}


class _MustBePacked(Exception):
    """A step can only use a contiguous copy of one of the op's arrays."""

    def __init__(self, name: str) -> None:
        self.name = name


class _Planner:
    def __init__(
        self,
        spec: Spec,
        variants: Mapping[AnyKernel, Variants],
        target: str,
        given: Mapping[str, Any],
        packed: frozenset[str],
    ) -> None:
        self._spec, self._variants, self._target = spec, variants, target
        self._given, self._packed = given, packed
        self._device = device_of(target)
        self.plan = Plan()

        known = spec.keywords
        op = Binding(
            spec.name, spec.signature, {n: given[n] for n in given if n in known}, spec.types
        )
        self._scope = op.scope
        arrays = list(filter(is_array, spec.signature.parameters))
        for parameter in arrays:
            is_made = parameter.access == "out" and not spec.is_bare
            if not (parameter.name in op.passed or parameter.optional or is_made):
                raise op.missing(parameter.name)
            op.scope.define(parameter.name, partial(self._op_array, op, parameter))
        op.scope.define_all(spec.constants(self._device))
        op.settle()
        for condition in spec.require:
            self._require(condition, op.scope)

        views = {parameter.name: op.scope[parameter.name] for parameter in arrays}
        if spec.signature is not spec.steps[0].kernel.signature:
            self._plan_fills(op, views)
        outputs = [views[p.name] for p in arrays if p.access != "in" and views[p.name]]
        if spec.is_bare or not outputs or not all(view.layout.is_empty for view in outputs):
            for step in spec.steps:
                self._plan_step(step)
        self._finish(op, views)

    def _require(self, condition: Expression, scope: Scope) -> None:
        if not condition.evaluate(scope):
            values = ", ".join(f"{name} = {shown(scope[name])}" for name in condition.names)
            message = f"`{self._spec.name}` requires `{condition}`" + (values and f", but {values}")
            raise CallError("requirement", message, condition.span)

    def _finish(self, op: Binding, views: Mapping[str, View | None]) -> None:
        plan = self.plan
        plan.written |= {copy.source for copy in plan.copies if copy.slot in plan.written}
        for parameter in (p for p in op.signature.parameters if p.access == "out"):
            view = op.passed.get(parameter.name) or views[parameter.name]
            plan.results.append(view.slot if view else None)
        plan.first_array = next((op.passed[n].slot for n in views if n in op.passed), None)
        plan.known = {n: op.scope[n] for n in names_in(op.signature) if n not in self._given}
        if not self._spec.is_bare:
            plan.overwritten = OverlapCheck(plan, op.signature, op.passed)

    def _allocate(self, name: str, layout: Layout, *, is_result: bool = False) -> int:
        self.plan.allocations.append(Allocation(name, layout, is_result))
        return len(self._given) + len(self.plan.allocations) - 1

    def _new_array(
        self, binding: Binding, parameter: Parameter, name: str, is_result: bool
    ) -> View:
        dtype, shape = binding.dtype(parameter.element), binding.shape(parameter)
        outer = Layout.contiguous(dtype, binding.outer_shape(parameter))
        slot = self._allocate(name, outer, is_result=is_result)
        return View(name, slot, Layout.contiguous(dtype, shape).broadcast(shape))

    def _op_array(self, op: Binding, parameter: Parameter) -> View | None:
        """One of the op's arrays as its steps see it: allocated, merged, broadcast or copied."""
        name = parameter.name
        if name not in op.passed:
            return None if parameter.optional else self._new_array(op, parameter, name, True)
        view, is_raw = op.passed[name], parameter.kind == "pointer"
        if parameter.access != "in":
            _check_output(view, parameter)
        stored = op.stored_shape(parameter)
        shape = stored if is_raw else op.shape(parameter)
        slot, layout = view.slot, op.seen(parameter)
        if layout is None and is_raw and not view.layout.is_contiguous_from(0):
            message = f"`{name}` is misaligned or byte-swapped, and a copy would change its strides"
            raise CallError("argument-layout", message, parameter.span, help="pass a copy")
        if layout is None or name in self._packed:
            slot, layout = self._copy(view, stored, shape if name in self._packed else stored)
        return View(name, slot, layout.broadcast(shape), is_raw or parameter.access != "in")

    def _copy(self, view: View, stored: Shape, shape: Shape) -> tuple[int, Layout]:
        layout = Layout.contiguous(view.layout.dtype, shape)
        slot = self._allocate(view.name, layout)
        self.plan.copies.append(Copy(view.slot, slot, stored))
        return slot, replace(layout, writable=view.layout.writable)

    def _plan_fills(self, binding: Binding, views: Mapping[str, View | None]) -> None:
        for parameter in binding.signature.parameters:
            if parameter.default and (view := views.get(parameter.name)):
                convert = scalar_converter(
                    parameter.name, view.layout.dtype, parameter.default.span
                )
                value = convert(parameter.default.evaluate(binding.scope))
                self.plan.actions.append(Fill(view.slot, value))
                self.plan.written.add(view.slot)

    def _plan_step(self, step: Step) -> None:
        launch, kernel = step.launches[self._device], step.kernel
        arrays = list(filter(is_array, kernel.parameters))
        sources = {p.name: self._scope.get(step.array_for(p) or "") for p in arrays}
        binding = Binding(kernel.name, kernel.signature, sources, {})
        strides_passed = self._define_step_names(step, binding)
        binding.settle({n: formula for n, formula in launch.constants.items() if n in self._given})
        for condition in launch.require:
            self._require(condition, binding.scope)

        views = {parameter.name: binding.scope[parameter.name] for parameter in arrays}
        specializer = Specializer(binding, views, self._variants[kernel], self._target)
        for parameter in arrays:
            if parameter.kind == "pointer" and not self._spec.is_bare and views[parameter.name]:
                _check_strides_known(views[parameter.name], strides_passed)
        self._plan_fills(binding, views)
        extents = [extent.evaluate(binding.scope) for extent in launch.grid] or [1]
        grid = as_grid(extents, [extent.span for extent in launch.grid])
        if 0 not in grid:
            planned = specializer.launch(kernel, self._options(launch, binding), grid)
            self._note_writes(planned, binding, views)
            if checks(self._target):
                planned.inspected = [
                    self._inspected(p.place, views[p.name]) for p in planned.pointers
                ]
            self.plan.actions.append(planned)

    def _inspected(self, place: int, view: View) -> Inspected:
        declared = self._spec.signature.by_name.get(view.name)
        is_filled = any(isinstance(a, Fill) and a.slot == view.slot for a in self.plan.actions)
        is_output = declared is None or (declared.access == "out" and declared.kind == "array")
        is_blank = is_output and not is_filled and self._target == "interpreter"
        return Inspected(place, view.slot, view.layout, is_blank)

    def _options(self, launch: Launch, binding: Binding) -> Options:
        """The caller's, then the spec's. An array or a scalar of such a name is no option."""
        given = {n: v for n, v in self._given.items() if not isinstance(v, View | Scalar)}
        stated = {n: e.evaluate(binding.scope) for n, e in launch.options.items() if n not in given}
        return as_options(stated | given)

    def _define_step_names(self, step: Step, binding: Binding) -> set[tuple[int, int]]:
        """Returns a set that gathers the slot and the axis of each stride that `bind` passes on."""
        scope, strides_passed = binding.scope, set[tuple[int, int]]()

        def stride(array: object, axis: int) -> int:
            if not isinstance(array, View):
                if array is None:
                    return 0
                raise TypeError("`stride` takes an array and an axis")
            strides_passed.add((array.slot, range(len(array.layout.shape))[axis]))
            return array.layout.strides[axis]

        for parameter in filter(is_array, step.kernel.parameters):
            scope.define(parameter.name, partial(self._step_array, step, binding, parameter))
        outside = ChainMap[str, Any]({"stride": stride}, self._scope, scope)  # type: ignore[arg-type]
        for name, formula in step.bind.items():
            if formula.text in self._scope:
                scope.define(name, partial(self._scope.entry, formula.text))
            scope.define(name, partial(formula.evaluate, outside))
        constants = step.launches[self._device].constants
        scope.define_all({n: formula for n, formula in constants.items() if n not in self._given})
        scope.inherit(self._scope)
        return strides_passed

    def _step_array(self, step: Step, binding: Binding, parameter: Parameter) -> View | None:
        if view := binding.passed.get(parameter.name):
            if parameter.kind == "pointer":
                return view
            if (layout := binding.seen(parameter)) is None:
                raise _MustBePacked(view.name)
            return replace(view, layout=layout.broadcast(binding.shape(parameter)))
        if parameter.optional:
            return None
        name = step.array_for(parameter) or parameter.name
        scratch = self._new_array(binding, parameter, name, False)
        self._scope.set(name, scratch)
        return scratch

    def _note_writes(
        self, launch: PlannedLaunch, binding: Binding, views: Mapping[str, Any]
    ) -> None:
        """Checks what the kernel writes, and finds the arguments whose overlap would matter."""
        written = [p for p in launch.pointers if p.place in launch.variant().written]
        for pointer in written:
            view, span = views[pointer.name], binding.signature.by_name[pointer.name].span
            if not view.is_output:
                message = f"the kernel `{binding.owner}` writes `{view.name}`, which is an input"
                hint = "declare it `out` or `inout` under `params`"
                raise SpecError("spec-writes-input", message, span, help=hint)
            if not view.layout.writable:
                raise _read_only(view.name, binding.signature.by_name[pointer.name])
            self.plan.written.add(pointer.slot)
        launch.rivals = [
            (one, other)
            for one, other in combinations(launch.pointers, 2)
            if one in written or other in written
            if one.slot == other.slot or max(one.slot, other.slot) < len(self._given)
        ]


def _read_only(name: str, parameter: Parameter) -> CallError:
    message = f"`{name}` is written, but the array is read-only"
    return CallError("argument-read-only", message, parameter.span, help="pass a copy")


def _check_output(view: View, parameter: Parameter) -> None:
    if view.layout.may_overlap_itself:
        message = f"`{view.name}` is written, but its elements may share memory"
        hint = f"its strides are {list(view.layout.strides)}: pass a copy"
        raise CallError("argument-layout", message, parameter.span, help=hint)
    if not view.layout.writable:
        raise _read_only(view.name, parameter)


def _check_strides_known(view: View, strides_passed: set[tuple[int, int]]) -> None:
    """A kernel takes an array to be contiguous from the first axis whose stride it is not told."""
    for axis, size in enumerate(view.layout.shape):
        is_untold = size > 1 and (view.slot, axis) not in strides_passed
        if is_untold and not view.layout.is_contiguous_from(axis):
            raise _MustBePacked(view.name)
