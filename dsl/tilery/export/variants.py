"""Compiles a step's kernel for each form that an exported function may need."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilery.export.arrays import Array
from tilery.export.binding import Binding
from tilery.export.constants import combinations_of
from tilery.export.symbols import PIN_HINT, all_of, equal, inputs_of, negated
from tilery.frontend.python_kernel import AnyKernel, PythonKernel
from tilery.frontend.signature import Parameter
from tilery.frontend.specialization import Runtime, Shaped
from tilery.plan.values import MAX_SIZE, as_constant
from tilery.plan.variants import Variants
from tilery.specfile.model import is_array
from tilery_compiler.diagnostics import CallError, CompileError, SpecError
from tilery_compiler.ir.core import Promise
from tilery_compiler.ir.types import I64, DType, Pointer
from tilery_compiler.targets.cpu.export.terms import Term

_ONE = Promise(low=1, high=1)


class StepVariants:
    """Each set of constants is compiled twice: for last strides of 1, and for any strides."""

    def __init__(self, kernel: AnyKernel, binding: Binding) -> None:
        self._kernel, self._binding = kernel, binding
        self._variants, signature = Variants(kernel), kernel.signature
        arrays = {p.name: binding.scope[p.name] for p in signature.parameters if is_array(p)}
        self._arrays: dict[str, Array] = {name: array for name, array in arrays.items() if array}
        spans = {p.name: p.span for p in signature.parameters if p.kind == "const"}
        self._spans = spans | {
            n: s for n, s in signature.sizes.items() if n in signature.const_sizes
        }
        self._constants = {name: binding.value(name, span) for name, span in self._spans.items()}
        self._varying = {n: v for n, v in self._constants.items() if isinstance(v, Term)}
        self._scalars = {
            p.name: self._scalar(p) for p in signature.parameters if p.kind == "scalar"
        }
        self.arguments: list[Any] = []
        self._specialization(self._constants, unit=False)
        last_strides = {
            s for a in self._arrays.values() for s in a.strides[-1:] if isinstance(s, Term)
        }
        self._last_strides = list(dict.fromkeys(x for x in self.arguments if x in last_strides))
        #: What has been compiled, for each constant that varies.
        self.values: dict[str, list[object]] = {name: [] for name in self._varying}

    def _scalar(self, parameter: Parameter) -> tuple[Any, DType]:
        binding, name = self._binding, parameter.name
        value, dtype = binding.value(name, parameter.span), binding.dtype(parameter)
        return binding.number(name, value, dtype, parameter.span), dtype

    def compile(
        self, target: str, sizes: Mapping[str, Any], known_sizes: Sequence[Mapping[str, Any]]
    ) -> dict[str, Any]:
        """The LLVM text of each variant, with the condition on which it runs."""
        compiled: dict[str, Any] = {}
        used, refusals = self._sizes_used(sizes), []
        has_unit_strides = all_of(equal(stride, 1) for stride in self._last_strides)
        forms = [(True, has_unit_strides), (False, negated(has_unit_strides))]
        for values in combinations_of(self._kernel, self._varying, used, known_sizes):
            matches = all_of(equal(self._varying[name], value) for name, value in values.items())
            try:
                for unit, condition in forms[: 1 + bool(self._last_strides)]:
                    text = self._text(self._constants | values, unit, target)
                    # The comment keeps apart two variants that compile to the same code.
                    compiled[f"; {values} {unit}\n{text}"] = all_of([matches, condition])
            except CompileError as error:
                refusals.append(error)
                continue
            for name, value in values.items():
                self.values[name] = sorted({*self.values[name], value})  # type: ignore[type-var]
        if not compiled:
            message = f"no size gives `{self._kernel.name}` constants that can be compiled"
            raise refusals[-1] if refusals else CallError("not-exportable", message, help=PIN_HINT)
        return compiled

    def _sizes_used(self, sizes: Mapping[str, Any]) -> dict[Term, str]:
        """Those of the op's sizes that constants depend on, which is all that they may."""
        terms = {s: name for name, s in sizes.items() if isinstance(s, Term)}
        names = {s: name for s, name in terms.items() if s.operator in ("load", "where")}
        given, scope = set(names), self._binding.scope
        terms |= {scope[name]: name for name in self._kernel.signature.sizes}
        # A derived size that needs a scalar, such as a stride, is tried as if it were given.
        names |= {s: name for s, name in terms.items() if set(inputs_of(s, given)) - given}
        used = set()
        for name, term in self._varying.items():
            sources = set(inputs_of(term, names))
            if sources - names.keys() or (term in names and name in self._binding.signature.sizes):
                message = f"`{name}` must be known to compile, but it comes with each call"
                hint = f"fix it, or what it depends on, as in `{name}=64` on the command line"
                raise CallError("not-exportable", message, self._spans[name], help=hint)
            used |= sources
        return {term: name for term, name in names.items() if term in used}

    def _text(self, constants: Mapping[str, Any], unit: bool, target: str) -> str:
        entries, kernel = self._specialization(constants, unit=unit), self._kernel
        variant = self._variants.get(
            kernel.arrange(entries) if isinstance(kernel, PythonKernel) else entries, target
        )
        for name, array in self._arrays.items():
            if self._places[name] in variant.written and not array.is_output:
                message = f"the kernel `{kernel.name}` writes `{array.name}`, which is an input"
                raise SpecError("spec-writes-input", message, kernel.signature.by_name[name].span)
        return str(variant.compilation.text("llvm"))

    def _specialization(self, constants: Mapping[str, Any], *, unit: bool) -> dict[str, object]:
        """Also lays out `arguments`, which are the same for every variant."""
        self.arguments, signature = [], self._kernel.signature
        self._places: dict[str, int] = {}
        entries: dict[str, object] = {}
        for parameter in signature.parameters:
            name = parameter.name
            if parameter.kind == "const":
                entries[name] = (
                    constants[name] if name in self._varying else as_constant(name, constants[name])
                )
            elif parameter.kind == "scalar":
                entries[name] = self._runtime(*self._scalars[name], Promise(), unit)
            else:
                entries[name] = self._array(parameter, unit) if name in self._arrays else None
        for name in signature.sizes:
            size = self._binding.scope[name]
            entries[name] = constants[name] if name in constants else self._size(size)
        return entries | {name: self._binding.scope[name] for name in signature.type_variables}

    def _runtime(self, value: Any, dtype: DType, promise: Promise, unit: bool = False) -> Runtime:
        self.arguments.append(value)
        if unit and isinstance(value, Term) and value in self._last_strides:
            promise = _ONE
        elif type(value) is int and dtype.is_integer:
            promise = replace(promise, low=value, high=value)
        return Runtime(dtype, promise)

    def _size(self, size: Any) -> Runtime:
        return self._runtime(size, I64, Promise(low=0, high=MAX_SIZE))

    def _array(self, parameter: Parameter, unit: bool) -> Runtime | Shaped:
        array = self._arrays[parameter.name]
        others = (other for name, other in self._arrays.items() if name != parameter.name)
        distinct = all(array.name != other.name for other in others)
        self._places[parameter.name] = len(self.arguments)
        self.arguments.append(array.address)
        pointer = Runtime(Pointer(array.dtype), Promise(distinct=distinct))
        if parameter.kind == "pointer":
            return pointer
        axes = zip(parameter.shape, array.shape, strict=True)
        sizes = tuple(axis.name or self._size(size) for axis, size in axes)
        return Shaped(
            pointer, sizes, tuple(self._runtime(s, I64, Promise(), unit) for s in array.strides)
        )
