"""Decides what the compiler is told about a kernel's arguments, and lays them out for a launch.

Beside types and constants it is told only `Promise`s, which change neither results nor errors.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from tilery.arrays.values import MAX_SIZE, as_constant, divisor_of, is_one
from tilery.frontend.python_kernel import AnyKernel, PythonKernel
from tilery.frontend.signature import Parameter
from tilery.frontend.specialization import Runtime, Shaped, Specialization
from tilery.plan.binding import Binding
from tilery.plan.plan import PlannedLaunch, PointerArgument
from tilery.plan.scope import ScalarArgument, View
from tilery.plan.variants import Variants
from tilery_compiler.backend import Grid, Options
from tilery_compiler.backend.target import target_named
from tilery_compiler.ir.core import Number, Promise
from tilery_compiler.ir.types import I64, DType, Pointer
from tilery_compiler.terms import Term

_ANY = Promise()
_ONE = Promise(low=1, high=1)
#: Code that is specialised on divisors also learns which integers can be 32-bit indices.
LARGEST_INDEX = 2**31 - 1


class Specializer:
    """Each `Runtime` is made in the order of `runtime_leaves`, together with its argument."""

    def __init__(
        self, binding: Binding, views: Mapping[str, View | None], variants: Variants, target: str
    ) -> None:
        self._binding, signature = binding, binding.signature
        self._variants, self._target = variants, target
        self.arguments: list[Number] = []
        self._pointers: list[PointerArgument] = []
        self._scalars: list[tuple[int, int, Callable[[Any], Number]]] = []
        # With raw pointers, any integer may be a stride.
        self._has_raw_pointers = any(p.kind == "pointer" for p in signature.parameters)
        self._uses_divisibility = target_named(target).uses_divisibility or variants.is_pinned
        # Eight elements fill a 16-byte access, unless they are single bytes.
        self._uses_eights = any(view and view.layout.dtype.size > 1 for view in views.values())
        self.entries: dict[str, object] = {}
        for parameter in signature.parameters:
            self.entries[parameter.name] = self._entry(parameter, views.get(parameter.name))
        for name in signature.sizes:
            size = binding.size(name)
            self.entries[name] = size if name in signature.const_sizes else self._size(size)
        for name in signature.type_variables:
            self.entries[name] = binding.dtype(name)

    def launch(self, kernel: AnyKernel, options: Options, grid: Grid) -> PlannedLaunch:
        arrange: Callable[[Specialization], Specialization]
        arrange = kernel.arrange if isinstance(kernel, PythonKernel) else dict
        return PlannedLaunch(
            self._variants,
            self._target,
            options,
            self.entries,
            arrange,
            self.arguments,
            self._pointers,
            self._scalars,
            grid,
        )

    def _entry(self, parameter: Parameter, view: View | None) -> object:
        if parameter.kind == "const":
            value = self._binding.scope[parameter.name]
            is_term = isinstance(value, Term)  # An export compiles each value that it takes.
            return value if is_term else as_constant(parameter.name, value, parameter.span)
        if parameter.kind == "scalar":
            return self._scalar(parameter)
        if view is None:
            return None
        name, layout, is_raw = parameter.name, view.layout, parameter.kind == "pointer"
        place = len(self.arguments)
        self.arguments.append(0)
        self._pointers.append(PointerArgument(name, place, view.slot, *layout.extent, is_raw))
        promise = Promise(self._divisor(name, 0 if layout.aligned else 1), distinct=True)
        pointer = Runtime(Pointer(layout.dtype), promise if self._specializes(name) else _ANY)
        if is_raw:
            return pointer
        sizes: list[str | Runtime] = []
        for axis, size in zip(parameter.shape, layout.shape, strict=True):
            if not axis.name and axis.expression and not axis.expression.names:
                sizes.append(self._runtime(size, I64, Promise(low=size, high=size)))
            else:
                sizes.append(axis.name or self._size(size))
        strides = [self._runtime(step, I64, self._promise(name, step)) for step in layout.strides]
        return Shaped(pointer, tuple(sizes), tuple(strides))

    def _size(self, size: int) -> Runtime:
        high = LARGEST_INDEX if self._is_index(size) else MAX_SIZE
        return self._runtime(size, I64, Promise(self._divisor("", size), 0, high))

    def _runtime(self, value: Any, dtype: DType, promise: Promise) -> Runtime:
        self.arguments.append(value)
        return Runtime(dtype, promise)

    def _scalar(self, parameter: Parameter) -> Runtime:
        scope, (dtype, convert) = self._binding.scope, self._binding.scalar_type(parameter)
        entry = scope.entry(parameter.name)
        if isinstance(entry, ScalarArgument) and entry.dtype is dtype:
            value = entry.value
            self._scalars.append((len(self.arguments), entry.slot, convert))
        else:
            value = scope[parameter.name]
        may_be_stride = self._has_raw_pointers and dtype.is_integer
        promise = self._promise(parameter.name, value, dtype) if may_be_stride else _ANY
        return self._runtime(convert(value), dtype, promise)

    def _promise(self, name: str, value: object, dtype: DType = I64) -> Promise:
        if not self._specializes(name):
            return _ANY
        if is_one(value):
            return _ONE
        if self._is_index(value):
            return Promise(self._divisor(name, value), 0, min(LARGEST_INDEX, dtype.limits[1]))
        return Promise(self._divisor(name, value))

    def _is_index(self, value: object) -> bool:
        return self._uses_divisibility and type(value) is int and 0 <= value <= LARGEST_INDEX

    def _specializes(self, name: str) -> bool:
        return root_of(name) not in self._variants.policy.unspecialized

    def _divisor(self, name: str, value: object) -> int:
        if not self._uses_divisibility or root_of(name) in self._variants.policy.unaligned:
            return 1
        divisor = divisor_of(value)
        return divisor if divisor != 8 or self._uses_eights else 1


def root_of(name: str) -> str:
    """The parameter that a leaf such as `pair[0]` or `desc.base` belongs to."""
    return name.partition("[")[0].partition(".")[0]
