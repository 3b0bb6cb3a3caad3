"""Plans a call whose arrays and scalars are the inputs of a C function."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import combinations
from typing import Any

from tilery.arrays.layout import Layout
from tilery.arrays.values import MAX_SIZE, as_dtype
from tilery.export.forms import Form, forms_of
from tilery.export.overlap import Placed
from tilery.export.typical import typical_inputs
from tilery.export.variants import ExportSpecializer, constant_choices
from tilery.frontend.expressions import FIX_HINT, Expression, evaluate
from tilery.frontend.signature import Parameter
from tilery.plan.binding import Binding
from tilery.plan.checks import CallChecks
from tilery.plan.options import as_options
from tilery.plan.planner import Planner, Views
from tilery.plan.samples import Sample
from tilery.plan.scope import ScalarArgument, Scope, View
from tilery.plan.specializer import Specializer
from tilery.plan.tuned import fitted, winners_for, with_tuning
from tilery.plan.variants import variants_of
from tilery.specfile.model import OPTIONS, Formulas, Spec, Step
from tilery_compiler.backend import Grid, Options, OutOfResources
from tilery_compiler.backend.target import Target
from tilery_compiler.diagnostics import CallError, CompileError, TileryError, as_error
from tilery_compiler.ir.types import F32, DType
from tilery_compiler.terms import Term, all_of, any_of, equal, negated, where
from tilery_compiler.terms.launcher import WORKSPACE, FillArray, Launcher, PackArray, RunKernel
from tilery_compiler.terms.status import ExportStatus


class Export(Planner):
    """`given` fixes types, sizes, scalars and constants, and omits arrays that it maps to None.

    `case` supplies what must be known to compile, and has no other source.
    """

    _serves_all_calls = True

    def __init__(
        self,
        spec: Spec,
        target: Target,
        symbol: str,
        given: Mapping[str, Any],
        case: Formulas,
        aliases: Collection[frozenset[str]] = (),
    ) -> None:
        self.spec = spec = fitted(spec, target)
        self.target, self._aliases, self._checks = target, aliases, CallChecks()
        self.launcher = Launcher(symbol, checks=self._checks.deferred)
        self.fixed, self._case = _fixed_values(spec, target.kind, given, case), case
        #: The function's parameters, with their types in C.
        self.parameters: list[tuple[Parameter, DType]] = []
        #: For each launch: its kernel, and the values compiled for each constant that varies.
        self.compiled: list[tuple[str, Mapping[str, list[object]]]] = []
        #: The first axis from which an array must be contiguous, if there is one.
        self.contiguous: dict[str, int] = {}
        #: The arrays whose rows the fastest code takes to be aligned to 16 bytes.
        self.aligned: dict[str, None] = {}
        types = {name: str(self.fixed[name]) for name in spec.signature.type_variables}
        offered = (winner for winner, _ in winners_for(spec, target, self.fixed))
        winners = (winner for winner in offered if not spec.steps[winner.step].is_declared)
        self.winners = [winner for winner in winners if winner.types == types and winner.settings]
        #: The address of each array, by slot.
        self._addresses: list[Any] = []

        arguments = self.fixed | self._declare_parameters()
        variants = variants_of(spec)
        tuned = with_tuning(spec, target, arguments, self._typical)
        super().__init__(tuned, variants, target, arguments, self._checks)
        try:
            self._walk()
        except CallError as error:
            if error.diagnostic.code != "missing-argument":
                raise
            hint = "give it on the command line, as `NAME=VALUE`"
            raise as_error(replace(error.diagnostic, help=hint), CallError) from None
        self._checks.defer(self.launcher.workspace_bytes <= MAX_SIZE, ExportStatus.MEMORY)

    def may_overlap(self, one: str, other: str) -> bool:
        return {one, other} in self._aliases

    @property
    def conditions(self) -> list[str]:
        """Those of the spec, and those under which its schedules are right."""
        scheduled = (text for each in self._scheduled for text in each.schedule.require)
        return list(dict.fromkeys([*map(str, self.spec.require), *scheduled]))

    @cached_property
    def _typical_inputs(self) -> dict[Term, Any]:
        sample = Sample(self.spec, self.target.kind, self.fixed, self._case)
        return typical_inputs(sample, (parameter for parameter, _ in self.parameters))

    def _typical(self, number: Any) -> Any:
        return evaluate(number, {}, self._typical_inputs) if isinstance(number, Term) else number

    def _declare_parameters(self) -> dict[str, View | ScalarArgument]:
        arguments: dict[str, View | ScalarArgument] = {}
        arrays: dict[str, Placed] = {}
        for place, parameter in enumerate(self.spec.signature.parameters):
            name, element = parameter.name, parameter.element
            if parameter.kind == "const" or name in self.fixed:
                continue
            dtype = element if isinstance(element, DType) else self.fixed[str(element)]
            if parameter.is_array:
                arrays[name] = self._declare_array(parameter, dtype)
            else:
                dtype = F32 if dtype.is_narrow_float else dtype
                term = Term.input(name, float if dtype.is_float else int)
                arguments[name], self.launcher.parameters[term] = ScalarArgument(place, term), dtype
            self.parameters.append((parameter, dtype))
        outputs = [name for name in arrays if self.spec.signature.by_name[name].access != "in"]
        for one, other in combinations(arrays, 2):
            if (one in outputs or other in outputs) and not self.may_overlap(one, other):
                self._checks.defer(negated(arrays[one].overlaps(arrays[other])), ExportStatus.ALIAS)
        for name, array in arrays.items():
            aliases = [arrays[other] for other in outputs if self.may_overlap(name, other)]
            is_copied = aliases and name not in outputs
            address, layout = self._read_first(array, aliases) if is_copied else array
            arguments[name] = View(name, len(self._addresses), layout)
            self._addresses.append(address)
        return arguments

    def _declare_array(self, parameter: Parameter, dtype: DType) -> Placed:
        """Reads the structure that header.py declares."""
        name, axes, defer = parameter.name, range(len(parameter.shape)), self._checks.defer
        data, offset = Term.input(f"{name}.data"), Term.input(f"{name}.offset")
        shape: tuple[Any, ...] = tuple(Term.input(f"{name}.shape[{axis}]") for axis in axes)
        strides: tuple[Any, ...] = tuple(Term.input(f"{name}.strides[{axis}]") for axis in axes)
        self.launcher.parameters[Term.input(name)] = [data, offset, *shape, *strides]
        array = Placed(data + offset * dtype.size, Layout(dtype, shape, strides, aligned=False))
        for size in (*shape, math.prod(shape)):
            self._checks.size("a size", size, parameter.span)
        (start, stop), is_empty = array.bounds, array.layout.is_empty
        defer(any_of([is_empty, data]), ExportStatus.NULL)
        defer(equal(data % dtype.size, 0), ExportStatus.ALIGNMENT)
        defer(any_of([is_empty, start < stop]), ExportStatus.STRIDES)
        return array

    def _read_first(self, array: Placed, outputs: list[Placed]) -> Placed:
        """An input, or a copy of it in the calls in which it overlaps an output."""
        is_copied, (address, layout) = any_of(map(array.overlaps, outputs)), array
        dtype, shape, strides = layout.dtype, layout.shape, layout.strides
        copy = self.launcher.reserve(where(is_copied, math.prod(shape), 0) * dtype.size)
        self.launcher.actions.append(PackArray(is_copied, dtype, address, copy, shape, strides))
        pairs = zip(Layout.contiguous(dtype, shape).strides, strides, strict=True)
        strides = tuple(where(is_copied, *pair) for pair in pairs)
        return Placed(where(is_copied, copy, address), replace(layout, strides=strides))

    def _allocate(self, name: str, layout: Layout, *, is_result: bool = False) -> int:
        self._addresses.append(self.launcher.reserve(math.prod(layout.shape) * layout.dtype.size))
        return len(self._addresses) - 1

    def _fill(self, view: View, value: Any) -> None:
        layout, address = view.layout, self._addresses[view.slot]
        fill = FillArray(layout.dtype, value, address, layout.shape, layout.strides)
        self.launcher.actions.append(fill)

    def _require_contiguous(self, view: View, axis: int) -> None:
        self.contiguous[view.name] = min(axis, self.contiguous.get(view.name, axis))
        super()._require_contiguous(view, axis)

    def _launch(
        self, step: Step, binding: Binding, views: Views, specializer: Specializer, grid: Grid
    ) -> None:
        kernel = step.kernel
        settings = self._options(step, binding) if self.target.devices else {}
        options = {name: settings[name] for name in OPTIONS if name in settings}
        varying = {n: x for n, x in (options | specializer.entries).items() if isinstance(x, Term)}
        sizes = {each.scope[n] for each in (self._op, binding) for n in each.signature.sizes}
        choices = constant_choices(kernel, varying, sizes, self._known_sizes() if varying else ())
        forms = forms_of(
            {name: self._placed(view) for name, view in views.items() if view},
            set(specializer.arguments),
            self._typical,
            uses_divisibility=self.target.uses_divisibility,
        )

        runs, variants = math.prod(grid) > 0, dict[str, Any]()
        compiled, refusals = [], list[TileryError]()
        for constants in choices:
            is_left = all_of(equal(varying[name], value) for name, value in constants.items())
            chosen = as_options({name: constants.get(name, x) for name, x in options.items()})
            for form in forms:
                try:
                    text = self._compile(step, binding, views, constants, chosen, form)
                except (CompileError, OutOfResources) as error:
                    refusals.append(error)
                    break  # A slower form must not quietly take its calls.
                holds = all_of([is_left, form.holds])
                variants[text] = any_of([variants.get(text, False), holds])
                is_left = all_of([is_left, negated(form.holds)])
                compiled.append(constants)
        if not variants:
            message = f"no size gives `{kernel.name}` constants that can be compiled"
            raise refusals[-1] if refusals else CallError("not-exportable", message, help=FIX_HINT)
        self._checks.defer(any_of([negated(runs), *variants.values()]), ExportStatus.NOT_COMPILED)
        self.compiled.append((kernel.name, {n: sorted({c[n] for c in compiled}) for n in varying}))
        self.aligned.update(dict.fromkeys(views[name].name for name in forms[0].aligned))

        launch = specializer.launch(kernel, Options(), grid)
        for pointer in launch.pointers:
            launch.arguments[pointer.place] = self._addresses[pointer.slot]
        variants = {text: all_of([runs, condition]) for text, condition in variants.items()}
        self.launcher.actions.append(RunKernel(grid, launch.arguments, variants))

    def _placed(self, view: View) -> Placed:
        """For checks, which come before the workspace is allocated. It is as aligned as 0 is."""
        return Placed(evaluate(self._addresses[view.slot], {}, {WORKSPACE: 0}), view.layout)

    def _compile(
        self,
        step: Step,
        binding: Binding,
        views: Views,
        constants: Mapping[str, Any],
        options: Options,
        form: Form,
    ) -> str:
        """The text of one variant."""
        variants = self._variants[step.kernel]
        specializer = ExportSpecializer(binding, views, variants, self.target.name, form)
        specializer.entries |= {n: x for n, x in constants.items() if n in specializer.entries}
        launch = specializer.launch(step.kernel, options, (1, 1, 1))
        self._check_writes(launch, binding, views)
        uses = Counter(p.slot for p in launch.pointers if step.may_access(p.name))
        repeated = tuple(pointer.name for pointer in launch.pointers if uses[pointer.slot] > 1)
        compilation = launch.variant(repeated).compilation
        if self.target.devices:
            self.target.load(compilation.loadable)  # It refuses what the device has no room for.
        return str(compilation.text(self.target.exports))

    def _known_sizes(self) -> list[dict[Term, Any]]:
        """The sizes of the calls that were tuned, and of the test cases."""
        sizes = {name: self._scope[name] for name in self.spec.signature.sizes}
        calls = (*(winner.sizes for winner in self.winners), *map(Scope.of, self.spec.test.cases))
        return [{size: call[n] for n, size in sizes.items() if n in call} for call in calls]


def as_advised_for(
    spec: Spec, target: Target, given: Mapping[str, Any], case: Formulas
) -> tuple[int, Formulas]:
    """The step that has a heuristic, and what that chooses for one call.

    Nothing if several are launched, since the sizes of their scratch are not known here.
    """
    spec, scope = fitted(spec, target), Scope()
    outer = Sample(spec, target.kind, given, case).scope
    launches = enumerate(step.launches[target.kind] for step in spec.steps)
    advised = [(number, x) for number, x in launches if x.advised and x.is_made(outer)]
    if len(advised) != 1:
        return 0, {}
    ((number, launch),) = advised
    scope.inherit(outer)
    scope.define_all(launch.constants)
    return number, {
        name: Expression(formula.evaluate(scope), formula.span)
        for name, formula in {**launch.constants, **launch.options}.items()
        if launch.advised and name in launch.advised.names and name not in given
        if all(each in scope for each in formula.names)
    }


def _fixed_values(
    spec: Spec, device: str, given: Mapping[str, Any], case: Formulas
) -> dict[str, Any]:
    fixed = dict(given)
    for name in spec.signature.type_variables:
        allowed = spec.types_of(name)
        fixed[name] = as_dtype(name, given.get(name, allowed[0]), None)
        if fixed[name] not in allowed:
            message = f"`{spec.name}` takes `{name}` in {', '.join(map(str, allowed))}"
            raise CallError("argument-dtype", f"{message}, not {fixed[name]}")
    signatures = [spec.signature, *(step.kernel.signature for step in spec.steps)]
    needed = [name for signature in signatures for name in sorted(signature.const_sizes)]
    needed += (
        p.name for s in signatures for p in s.parameters if p.kind == "const" and not p.default
    )
    settled = {n for step in spec.steps for n in (*step.launches[device].constants, *step.bind)}
    for name in needed:
        if name in case and name not in settled and name not in spec.signature.derived_sizes:
            fixed.setdefault(name, Scope.of(case)[name])
    return fixed
