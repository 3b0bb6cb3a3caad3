"""Compiles kernels as calls would, and reports what fails. Nothing is loaded or run."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from tilery.arrays.values import identity
from tilery.frontend.definitions import Definition
from tilery.frontend.dependencies import Dependencies
from tilery.frontend.lowering import lower
from tilery.frontend.python_kernel import AnyKernel
from tilery.frontend.specialization import Runtime, Shaped, Specialization
from tilery.plan.dry_run import plan_sample
from tilery.plan.samples import Sample, backward_sample
from tilery.plan.variants import Variant, Variants
from tilery.specfile.model import Formulas, Spec
from tilery_compiler.backend import Options
from tilery_compiler.backend.target import Target, target_named
from tilery_compiler.cache import current_cache, digest
from tilery_compiler.diagnostics import CallError, CompileError, Diagnostic, SpecError, TileryError
from tilery_compiler.driver import Compilation
from tilery_compiler.ir.core import Function

#: For a spec without test cases, in case `require` or a limit refuses the usual sizes.
_OTHER_SIZES = (64, 16, 4, 3, 1, 96)
#: The refusals that a test case may avoid, each with the mend for when it is the spec's mistake.
_NEEDS_OTHER_VALUES = {
    "requirement": "",
    "limit": "",
    "missing-argument": "set a constant under `launch.constants`, or ",
    "bad-size": "divide with `//` or `cdiv`, write a grid as `[M, N]`, or ",
}

#: Values by name, and a test case for the rest.
_Call: TypeAlias = tuple[Mapping[str, Any], Formulas]


class _Variants(Variants):
    """Reaching a limit takes a while, so it is done once for each set of compile-time values."""

    def __init__(self, kernel: AnyKernel) -> None:
        super().__init__(kernel)
        self._refusals: dict[Hashable, CompileError] = {}

    def get(
        self, specialization: Specialization, target: str, options: Options | None = None
    ) -> Variant:
        key = identity([e for e in specialization.values() if not isinstance(e, Runtime | Shaped)])
        if key in self._refusals:
            raise self._refusals[key]
        try:
            return super().get(specialization, target, options)
        except CompileError as error:
            if error.diagnostic.code == "limit":
                self._refusals[key] = error
            raise


class _Drafts(_Variants):
    def _lower(
        self, specialization: Specialization, options: Options, dependencies: Dependencies
    ) -> Function:
        assert isinstance(self.kernel, Definition)
        return lower(self.kernel, specialization, dependencies=dependencies, is_draft=True)


class Compiler:
    def __init__(self, spec: Spec, target: str | None) -> None:
        """With no target, kernels are only lowered to drafts."""
        self._spec, self._target = spec, target_named(target or "interpreter")
        variants = _Variants if target else _Drafts
        self._variants = {step.kernel: variants(step.kernel) for step in spec.steps}
        self.findings: list[Diagnostic] = []
        #: The outputs that some call has had, and those that some call writes.
        self._outputs: set[str] = set()
        self._written: set[str] = set()

    def compile(self, given: Mapping[str, Any], case: Formulas) -> set[object]:
        """The kernels that the call launches. Raises what planning or compiling it does."""
        spec, target = self._spec, self._target
        sample = Sample(spec, target.kind, given, case)
        plan, views = plan_sample(spec, sample, self._variants, target)
        launches = plan.launches
        for launch in launches:
            _build(launch.variant().compilation, target)
        if plan.refuse and spec.test.cases:  # Sizes that were made up may not be meant to work.
            plan.refuse()
        if sample.has_gradient:
            _match_backward(spec, sample)
        made = spec.signature.outputs
        slots = {name: view.slot for name, view in views.items()}
        slots |= {name: n for name, n in zip(made, plan.results, strict=True) if n is not None}
        if launches:
            self._outputs |= {name for name in slots if spec.signature.by_name[name].access != "in"}
            self._written |= {name for name, slot in slots.items() if slot in plan.written}
        return {launch.variants.origin for launch in launches}

    def attempt(self, given: Mapping[str, Any], case: Formulas) -> set[object] | Diagnostic:
        try:
            return self.compile(given, case)
        except TileryError as error:
            values = ", ".join(f"{name} = {value}" for name, value in {**case, **given}.items())
            found = error.diagnostic
            # What the interpreter refuses, every target does.
            where = "" if self._target.interprets else f"on `{self._target}`"
            if not (note := ", ".join(filter(None, [where, values and f"with {values}"]))):
                return found
            note = f"found {note}"
            return replace(found, help=f"{found.help}\nnote: {note}" if found.help else note)

    def check_cases(self) -> Sequence[_Call]:
        """Compiles each test case as it stands. Gives the calls that `require` allows."""
        calls: list[_Call] = [({}, case) for case in self._spec.test.cases]
        results = [self.attempt(*call) for call in calls]
        self.findings += (found for found in results if isinstance(found, Diagnostic))
        return calls or self._make_up_call()

    def _make_up_call(self) -> list[_Call]:
        signature = self._spec.signature
        free = [name for name in signature.sizes if name not in signature.derived_sizes]
        refusals = []
        for sizes in ({}, *(dict.fromkeys(free, size) for size in _OTHER_SIZES)):
            found = self.attempt(sizes, {})
            if not isinstance(found, Diagnostic) or found.code not in _NEEDS_OTHER_VALUES:
                return [(sizes, {})]
            refusals.append(found)
        found = refusals[0]
        if any(refusal.code != "limit" for refusal in refusals):
            mend = _NEEDS_OTHER_VALUES[found.code]
            hint = f"{mend}add values that a call may have under `test.cases`"
            message = f"there is no call to compile: {found.message}"
            found = Diagnostic("spec-needs-case", message, found.span, help=hint)
        self.findings.append(found)
        return []

    def check_types(self, calls: Sequence[_Call]) -> None:
        """Compiles each kernel for each combination of types that `require` allows."""
        types = self._spec.types
        for combination in itertools.product(*types.values()):
            launched: set[object] = set()
            for given, case in calls:
                found = self.attempt({**given, **dict(zip(types, combination, strict=True))}, case)
                if isinstance(found, set):
                    launched |= found
                elif found.code != "requirement":
                    self.findings.append(found)
                    break
                if len(launched) == len(self._variants):
                    break

    def check_absence(self, given: Mapping[str, Any], case: Formulas) -> None:
        """Compiles a call with all of its optional inputs, and one with none."""
        optional = [p.name for p in self._spec.signature.parameters if p.optional]
        case = {name: formula for name, formula in case.items() if name not in optional}
        for absent in ({}, dict.fromkeys(optional)) if optional else ():
            found = self.attempt({**given, **absent}, case)
            if isinstance(found, Diagnostic) and found.code not in ("requirement", "static-assert"):
                self.findings.append(found)

    def unwritten(self) -> Iterator[Diagnostic]:
        for name in sorted(self._outputs - self._written):
            parameter = self._spec.signature.by_name[name]
            hint = f"write it, or drop `{parameter.access}` if it is only read"
            message = f"nothing writes the output `{name}`"
            yield Diagnostic("unwritten-output", message, parameter.span, help=hint)


def _build(compilation: Compilation, target: Target) -> None:
    """Up to the last stage that may refuse a kernel: LLVM is slow, and has nothing to add."""
    if target.exports in ("", target.loads):
        compilation.artifact(target.loads)
    elif (disk := current_cache()).get(key := digest("checked", compilation.known_key)) is None:
        compilation.artifact(target.exports)
        disk.put(key, b"")


def _match_backward(spec: Spec, sample: Sample) -> None:
    """Raises if `backward` cannot take what this call hands on."""
    arrays = {}
    for parameter in spec.signature.arrays:
        if sample.scope[parameter.name] or parameter.access == "out" or not parameter.optional:
            arrays[parameter.name] = sample.layout(parameter)
    outputs = {n: array for n, array in arrays.items() if spec.signature.by_name[n].access != "in"}
    try:
        backward_sample(spec, sample, arrays, outputs)
    except CallError as error:
        found = error.diagnostic
        message = f"the backward op cannot take what `{spec.name}` hands on: {found.message}"
        raise SpecError("spec-backward", message, found.span, labels=found.labels) from None


def compile_spec(spec: Spec, targets: Sequence[str]) -> Iterator[Diagnostic]:
    for target in targets:
        compiler = Compiler(spec, target)
        if calls := compiler.check_cases():
            compiler.check_types(calls)
            compiler.check_absence(*calls[0])
        yield from compiler.findings or compiler.unwritten()
