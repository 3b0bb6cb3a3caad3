"""Works out what an exported function checks, allocates and launches."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any

from tilery.export.arrays import Array, packed_strides
from tilery.export.binding import Binding, define_all
from tilery.export.symbols import PIN_HINT, all_of, any_of, apply, compute, equal, negated, where
from tilery.export.variants import StepVariants
from tilery.frontend.expressions import Expression, parse_expression
from tilery.frontend.signature import Parameter
from tilery.plan.samples import Sample
from tilery.plan.scope import Scope
from tilery.plan.tuned import as_stored, fitted, model_of
from tilery.plan.values import MAX_SIZE, as_dtype
from tilery.specfile.model import Formulas, Spec, Step, Tune, Winner, is_array
from tilery_compiler.backend import MAX_GRID
from tilery_compiler.diagnostics import CallError
from tilery_compiler.ir.types import F32, DType
from tilery_compiler.targets.cpu.export.launcher import Copy, Fill, Launch, Launcher, Status
from tilery_compiler.targets.cpu.export.terms import Term
from tilery_compiler.targets.cpu.layout import CACHE_LINE


class Export:
    """`given` fixes types, sizes, scalars and constants, and omits arrays that it maps to None.

    `case` supplies what must be known to compile, and has no other source.
    """

    def __init__(
        self,
        spec: Spec,
        target: str,
        symbol: str,
        given: Mapping[str, Any],
        case: Formulas,
        aliases: Collection[frozenset[str]] = (),
    ) -> None:
        spec = fitted(spec, target)
        self.spec, self.target, self.aliases = spec, target, aliases
        self.launcher = Launcher(symbol)
        self.fixed = _fixed_values(spec, given, case)
        #: The function's parameters, with their types in C.
        self.parameters: list[tuple[Parameter, DType]] = []
        #: For each launch: its kernel, and the values compiled for each constant that varies.
        self.compiled: list[tuple[str, Mapping[str, list[object]]]] = []
        #: The first axis from which an array must be contiguous, if there is one.
        self.contiguous: dict[str, int] = {}
        types = {name: str(self.fixed[name]) for name in spec.types}
        stored = spec.tunings.get(model_of(target), ()) if spec.tunings else ()
        self.winners = [w for w in stored if w.types == types and self._tune_of(w) and w.settings]

        self._arrays: dict[str, Array] = {}
        self._op = op = self._declare_parameters()
        for parameter in filter(is_array, spec.signature.parameters):
            op.scope.define(parameter.name, partial(self._op_array, parameter))
        if len(spec.steps) == 1:
            self._define_constants(0, op.scope)
        op.settle()
        self._require(spec.require, op.scope)
        # With nothing to write, the function returns at once.
        outputs = [array.is_empty for array in self._arrays.values() if array.is_output]
        self._check(negated(all_of(outputs or [False])), Status.OK)
        if spec.signature is not spec.steps[0].kernel.signature:
            self._plan_fills(op, op.scope)
        for number, step in enumerate(spec.steps):
            self._plan_step(number, step)
        self._check(self.launcher.workspace_bytes <= MAX_SIZE, Status.MEMORY)

    def _check(self, condition: Any, status: Status) -> None:
        if isinstance(condition, Term) or not condition:
            self.launcher.checks.append((condition, status))

    def _require(self, conditions: Iterable[Expression], scope: Scope) -> None:
        for condition in conditions:
            if not isinstance(holds := compute(condition, scope), Term) and not holds:
                message = f"`{self.spec.name}` requires `{condition}`, which no call could meet"
                raise CallError("requirement", message, condition.span)
            self._check(holds, Status.REQUIRE)

    def _declare_parameters(self) -> Binding:
        values = dict(self.fixed)
        for parameter in self.spec.signature.parameters:
            if parameter.kind == "const" or parameter.name in self.fixed:
                continue
            element = parameter.element
            dtype = element if isinstance(element, DType) else self.fixed[str(element)]
            if is_array(parameter):
                self._arrays[parameter.name] = self._declare_array(parameter, dtype)
            else:
                dtype = F32 if dtype.is_narrow_float else dtype
                values[parameter.name] = Term(parameter.name, is_float=dtype.is_float)
                self.launcher.parameters[values[parameter.name]] = dtype
            self.parameters.append((parameter, dtype))
        self._check_overlaps()
        self._arrays |= {n: self._read_first(a) for n, a in self._arrays.items() if not a.is_output}
        return Binding(self.spec.signature, self._arrays, values, self._check)

    def _declare_array(self, parameter: Parameter, dtype: DType) -> Array:
        """Reads the structure that header.py declares."""
        pointer, rank = Term(parameter.name), len(parameter.shape)
        self.launcher.parameters[pointer] = None
        self._check(pointer, Status.NULL)
        data, offset, *axes = (Term.of("load", pointer + 8 * n) for n in range(2 + 2 * rank))
        address, is_output = data + offset * dtype.size, parameter.access != "in"
        array = Array(parameter.name, dtype, address, (*axes[:rank],), (*axes[rank:],), is_output)
        self._check(all_of(all_of([n >= 0, n <= MAX_SIZE]) for n in array.shape), Status.SHAPE)
        self._check(any_of([array.is_empty, data]), Status.NULL)
        self._check(equal(apply("%", data, dtype.size), 0), Status.ALIGNMENT)
        self._check(any_of([array.is_empty, array.bounds[0] < array.bounds[1]]), Status.STRIDES)
        if is_output:
            self._check(negated(array.may_overlap_itself()), Status.STRIDES)
        return array

    def may_overlap(self, one: str, other: str) -> bool:
        return {one, other} in self.aliases

    def _check_overlaps(self) -> None:
        for one, other in combinations(self._arrays.values(), 2):
            if (one.is_output or other.is_output) and not self.may_overlap(one.name, other.name):
                self._check(negated(one.overlaps(other)), Status.ALIAS)

    def _read_first(self, array: Array) -> Array:
        """An input, or a copy of it in the calls in which it overlaps an output."""
        outputs = (other for other in self._arrays.values() if other.is_output)
        rivals = [other for other in outputs if self.may_overlap(array.name, other.name)]
        if not rivals:
            return array
        is_copied, packed = any_of(map(array.overlaps, rivals)), packed_strides(array.shape)
        address = self._reserve(where(is_copied, math.prod(array.shape), 0) * array.dtype.size)
        self.launcher.actions.append(
            Copy(is_copied, array.dtype, array.address, address, array.shape, array.strides)
        )
        strides = (where(is_copied, *pair) for pair in zip(packed, array.strides, strict=True))
        return replace(array, address=where(is_copied, address, array.address), strides=(*strides,))

    def _reserve(self, size: Any) -> Any:
        """The address of so many bytes of the workspace."""
        address = self.launcher.workspace + self.launcher.workspace_bytes
        self.launcher.workspace_bytes += apply("cdiv", size, CACHE_LINE) * CACHE_LINE
        return address

    def _op_array(self, parameter: Parameter) -> Array:
        return self._op.seen(parameter, self._arrays[parameter.name])

    def _tune_of(self, winner: Winner) -> Tune | None:
        tune = self.spec.tune_of(winner, "cpu")
        return None if tune is None or any(name in self.fixed for name in tune.space) else tune

    def _define_constants(self, number: int, scope: Scope) -> None:
        step = self.spec.steps[number]
        own = {p.name: p.default for p in step.kernel.parameters if p.kind == "const" and p.default}
        own |= step.launches["cpu"].constants
        winners = [winner for winner in self.winners if winner.step == number]

        def value(name: str) -> Any:
            result = compute(own[name], scope)
            for winner in (winner for winner in winners if name in winner.settings):
                tune = self._tune_of(winner)
                assert tune
                formula = tune.settings_of(winner)[name]
                try:
                    result = where(self._applies(winner, tune), compute(formula, scope), result)
                except TypeError as error:
                    message = f"cannot export the tuned `{name}`: {error}"
                    raise CallError(
                        "bad-expression", message, formula.span, help=PIN_HINT
                    ) from None
            return result

        tuned = {name for winner in winners for name in winner.settings}
        for name in (n for n in own if n in tuned or n in step.launches["cpu"].constants):
            if name not in self.fixed:
                scope.define(name, partial(value, name))

    def _applies(self, winner: Winner, tune: Tune) -> Any:
        """The test of `runtime.tuned.with_tuning`, as a term."""
        tuned = self.spec.with_settings(winner.step, "cpu", tune.settings_of(winner))
        scope = Scope()
        formulas = {**tuned.signature.derived_sizes, **tuned.constants("cpu")}
        define_all(scope, {name: f for name, f in formulas.items() if name not in self.fixed})
        scope.inherit(self._op.scope)
        key = ((compute(formula, scope), winner.key[formula.text]) for formula in tune.key)
        matches = [equal(x if isinstance(x, Term) else as_stored(x), y) for x, y in key]
        return all_of([*matches, *(compute(condition, scope) for condition in tuned.require)])

    def _plan_fills(self, binding: Binding, arrays: Mapping[str, Any]) -> None:
        for parameter in filter(is_array, binding.signature.parameters):
            if parameter.default and (array := arrays[parameter.name]):
                value = compute(parameter.default, binding.scope)
                value = binding.number(parameter.name, value, array.dtype, parameter.default.span)
                fill = Fill(array.dtype, value, array.address, array.shape, array.strides)
                self.launcher.actions.append(fill)

    def _plan_step(self, number: int, step: Step) -> None:
        kernel, outer = step.kernel, self._op.scope
        arrays = list(filter(is_array, kernel.parameters))
        sources = {p.name: outer.get(step.array_for(p) or "") for p in arrays}
        passed = {name: array for name, array in sources.items() if array}
        binding = Binding(kernel.signature, passed, {}, self._check)
        scope, strides_passed = binding.scope, set[tuple[str, int]]()

        def stride(array: Array | None, axis: int) -> Any:
            if not isinstance(array, Array):
                return 0
            strides_passed.add((array.name, range(len(array.shape))[axis]))
            return array.strides[axis]

        for parameter in arrays:
            array = passed.get(parameter.name)
            scope.define(parameter.name, partial(self._step_array, step, binding, parameter, array))
        outside = ChainMap[str, Any]({"stride": stride}, outer, scope)  # type: ignore[arg-type]
        for name, formula in step.bind.items():
            scope.define(name, partial(compute, formula, outside))
        self._define_constants(number, scope)
        scope.inherit(outer)
        binding.settle({n: f for n, f in step.launches["cpu"].constants.items() if n in self.fixed})
        self._require(step.launches["cpu"].require, scope)
        self._plan_fills(binding, scope)

        variants = StepVariants(kernel, binding)
        for array in (passed[p.name] for p in arrays if p.kind == "pointer" and p.name in passed):
            self._check_strides_known(array, strides_passed)
        grid, runs = self._grid(step, binding)
        sizes = {name: outer[name] for name in self.spec.signature.sizes}
        compiled = variants.compile(self.target, sizes, self._known_sizes())
        self._check(any_of([negated(runs), *compiled.values()]), Status.NOT_COMPILED)
        self.compiled.append((kernel.name, variants.values))
        conditions = {text: all_of([runs, condition]) for text, condition in compiled.items()}
        self.launcher.actions.append(Launch(grid, variants.arguments, conditions))

    def _step_array(
        self, step: Step, binding: Binding, parameter: Parameter, passed: Array | None
    ) -> Array | None:
        if passed or parameter.optional:
            return passed and binding.seen(parameter, passed)
        name = step.array_for(parameter) or parameter.name
        dtype, shape = binding.dtype(parameter), binding.outer_shape(parameter)
        address = self._reserve(math.prod(shape) * dtype.size)
        scratch = Array(name, dtype, address, shape, packed_strides(shape), True)
        self._op.scope.set(name, scratch)
        return binding.seen(parameter, scratch)

    def _check_strides_known(self, array: Array, strides_passed: set[tuple[str, int]]) -> None:
        """A raw pointer's array is contiguous from the first axis whose stride is not passed."""
        for axis, size in enumerate(array.shape):
            if (array.name, axis) not in strides_passed:
                self.contiguous[array.name] = min(axis, self.contiguous.get(array.name, axis))
                self._check(any_of([size <= 1, array.is_contiguous_from(axis)]), Status.STRIDES)

    def _grid(self, step: Step, binding: Binding) -> tuple[list[Any], Any]:
        """The grid, and whether there is anything to launch."""
        grid = [1, 1, 1]
        for axis, formula in enumerate(step.launches["cpu"].grid):
            extent = compute(formula, binding.scope)
            grid[axis] = binding.bounded("the grid", extent, formula.span, MAX_GRID, Status.RANGE)
        self._check(math.prod(grid) <= MAX_SIZE, Status.RANGE)
        return grid, math.prod(grid) > 0

    def _known_sizes(self) -> list[Mapping[str, Any]]:
        """The sizes of the calls that were tuned, and of the test cases."""
        return [*(w.sizes for w in self.winners), *map(_values_of, self.spec.test.cases)]


def as_advised_for(spec: Spec, target: str, given: Mapping[str, Any], case: Formulas) -> Formulas:
    """The constants that the heuristic of an op of one launch chooses for one call."""
    spec = fitted(spec, target)
    scope, formulas = Sample(spec, "cpu", given, case).scope, spec.constants("cpu")
    advised = (name for name in formulas if name in spec.advised_names and name not in given)
    return {name: parse_expression(str(scope[name]), formulas[name].span) for name in advised}


def _values_of(case: Formulas) -> Scope:
    scope = Scope()
    scope.define_all(case)
    return scope


def _fixed_values(spec: Spec, given: Mapping[str, Any], case: Formulas) -> dict[str, Any]:
    fixed = dict(given)
    for name, allowed in spec.types.items():
        fixed[name] = as_dtype(name, given.get(name, allowed[0]), None)
        if fixed[name] not in allowed:
            message = f"`{spec.name}` takes `{name}` in {', '.join(map(str, allowed))}"
            raise CallError("argument-dtype", f"{message}, not {fixed[name]}")
    signatures = [spec.signature, *(step.kernel.signature for step in spec.steps)]
    needed = [name for signature in signatures for name in sorted(signature.const_sizes)]
    needed += (
        p.name for s in signatures for p in s.parameters if p.kind == "const" and not p.default
    )
    settled = {n for step in spec.steps for n in (*step.launches["cpu"].constants, *step.bind)}
    for name in needed:
        if name in case and name not in settled and name not in spec.signature.derived_sizes:
            fixed.setdefault(name, _values_of(case)[name])
    return fixed
