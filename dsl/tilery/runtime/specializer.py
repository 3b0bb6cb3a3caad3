"""Decides what the compiler is told about a kernel's arguments, and lays them out for a launch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from tilery.frontend.signature import Parameter
from tilery.frontend.specialization import Runtime, Shaped
from tilery.runtime.binding import Binding
from tilery.runtime.plan import PlannedLaunch, PointerArgument
from tilery.runtime.scope import Scalar, View, is_one
from tilery.runtime.values import MAX_SIZE, as_constant, scalar_converter
from tilery.runtime.variants import Variants
from tilery_compiler.backend import Grid
from tilery_compiler.ir.core import Number, Promise
from tilery_compiler.ir.types import I64, Pointer

_ANY = Promise()
_ONE = Promise(low=1, high=1)
_SIZE = Promise(low=0, high=MAX_SIZE)
_DISTINCT = Promise(distinct=True)


class Specializer:
    """Each `Runtime` is made in the order of `runtime_leaves`, together with its argument."""

    def __init__(self, binding: Binding, views: Mapping[str, View | None]) -> None:
        self._binding, signature = binding, binding.signature
        self._arguments: list[Number] = []
        self._pointers: list[PointerArgument] = []
        self._scalars: list[tuple[int, int, Callable[[Any], Number]]] = []
        # With raw pointers, any integer may be a stride.
        self._has_raw_pointers = any(p.kind == "pointer" for p in signature.parameters)
        self._entries: dict[str, object] = {}
        for parameter in signature.parameters:
            self._entries[parameter.name] = self._entry(parameter, views.get(parameter.name))
        for name in signature.sizes:
            size = binding.size(name)
            is_const = name in signature.const_sizes
            self._entries[name] = size if is_const else self._integer(size, _SIZE)
        for name in signature.type_variables:
            self._entries[name] = binding.dtype(name)

    def launch(self, variants: Variants, target: str, grid: Grid) -> PlannedLaunch:
        return PlannedLaunch(
            variants, target, self._entries, self._arguments, self._pointers, self._scalars, grid
        )

    def _entry(self, parameter: Parameter, view: View | None) -> object:
        if parameter.kind == "const":
            return as_constant(parameter.name, self._binding.scope[parameter.name], parameter.span)
        if parameter.kind == "scalar":
            return self._scalar(parameter)
        if view is None:
            return None
        layout, is_raw = view.layout, parameter.kind == "pointer"
        place = len(self._arguments)
        self._arguments.append(0)
        self._pointers.append(
            PointerArgument(parameter.name, place, view.slot, *layout.extent, is_raw)
        )
        pointer = Runtime(Pointer(layout.dtype), _DISTINCT)
        if is_raw:
            return pointer
        sizes = []
        for axis, size in zip(parameter.shape, layout.shape, strict=True):
            is_literal = axis.expression and not axis.expression.names
            promise = Promise(low=size, high=size) if is_literal else _SIZE
            sizes.append(axis.name or self._integer(size, promise))
        strides = [
            self._integer(stride, _ONE if stride == 1 else _ANY) for stride in layout.strides
        ]
        return Shaped(pointer, tuple(sizes), tuple(strides))

    def _integer(self, value: int, promise: Promise) -> Runtime:
        self._arguments.append(value)
        return Runtime(I64, promise)

    def _scalar(self, parameter: Parameter) -> Runtime:
        scope, dtype = self._binding.scope, self._binding.dtype(parameter.element)
        convert = scalar_converter(parameter.name, dtype, parameter.span)
        entry = scope.entry(parameter.name)
        if isinstance(entry, Scalar) and entry.dtype is dtype:
            value = entry.value
            self._scalars.append((len(self._arguments), entry.slot, convert))
        else:
            value = scope[parameter.name]
        self._arguments.append(convert(value))
        is_unit_stride = self._has_raw_pointers and dtype.is_integer and is_one(value)
        return Runtime(dtype, _ONE if is_unit_stride else _ANY)
