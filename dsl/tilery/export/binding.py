"""Matches arrays of terms with a signature, as `runtime.binding` does those of known shapes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any, TypeAlias

from tilery.export.arrays import Array
from tilery.export.symbols import all_of, any_of, compute, equal, where
from tilery.frontend.expressions import Expression
from tilery.frontend.signature import Dimension, Parameter, Signature
from tilery.plan.binding import check_constants
from tilery.plan.scope import Scope
from tilery.plan.values import MAX_SIZE, as_dtype, as_size, natural_type, scalar_converter
from tilery.specfile.model import Formulas, is_array
from tilery_compiler.diagnostics import CallError, Span
from tilery_compiler.ir.types import F32, I64, DType
from tilery_compiler.targets.cpu.export.launcher import Status
from tilery_compiler.targets.cpu.export.terms import Term

Check: TypeAlias = Callable[[Any, Status], None]


class Binding:
    """Add the other sources of values to `scope`, and then `settle`."""

    def __init__(
        self,
        signature: Signature,
        passed: Mapping[str, Array],
        fixed: Mapping[str, Any],
        check: Check,
    ) -> None:
        self.signature, self._check, self.scope = signature, check, Scope()
        #: The axes that each `...M` stands for.
        self._leading: dict[str | None, tuple[Any, ...]] = {}
        self._passed = {
            name: self._merged(signature.by_name[name], a) for name, a in passed.items()
        }
        for name, value in fixed.items():
            self.scope.set(name, value)
        for name, array in self._passed.items():
            if isinstance(element := signature.by_name[name].element, str):
                self.scope.set(element, array.dtype)
        for name in signature.sizes:
            found = [(a, size) for a, size in self._axes() if a.name == name and not a.expression]
            if exact := [size for axis, size in found if not axis.broadcasts]:
                self.scope.set(name, exact[0])
            elif found:
                sizes = (size for _, size in found)
                self.scope.set(name, reduce(lambda x, y: where(equal(x, 1), y, x), sizes))
        define_all(self.scope, signature.derived_sizes)

    def _axes(self) -> list[tuple[Dimension, Any]]:
        shapes = ((self.signature.by_name[name].shape, a.shape) for name, a in self._passed.items())
        return [pair for axes, sizes in shapes for pair in zip(axes, sizes, strict=False)]

    def _merged(self, parameter: Parameter, array: Array) -> Array:
        extra = len(array.shape) - len(parameter.shape)
        merges = bool(parameter.shape) and parameter.shape[0].merges
        if parameter.kind == "pointer" or extra == 0:
            return array
        if not merges or extra < -1:
            message = f"`{parameter}` cannot take `{array.name}`, of {len(array.shape)} axes"
            raise CallError("argument-rank", message, parameter.span)
        self._leading.setdefault(parameter.shape[0].name, array.shape[: extra + 1])
        merged, is_possible = array.merged(extra + 1)
        self._check(is_possible, Status.STRIDES)
        return merged

    def settle(self, overridden: Mapping[str, Expression] = {}) -> None:
        """Gives the names that are left their defaults, and checks the constants and the arrays."""
        for parameter in self.signature.parameters:
            if parameter.default and not is_array(parameter):
                define_all(self.scope, {parameter.name: parameter.default})
        check_constants(self.signature, overridden, self.scope, {})
        present = [p for p in self.signature.parameters if not p.optional or p.name in self._passed]
        needed = {name for parameter in present for name in parameter.names}
        for name in (*self.signature.sizes, *self.signature.type_variables):
            if name not in needed:
                self.scope.set(name, 0 if name in self.signature.sizes else F32)
        for name, span in self.signature.sizes.items():
            self.bounded(f"the size `{name}`", self.value(name, span), span, MAX_SIZE, Status.SHAPE)
        for axis, size in self._axes():
            allowed = [self._size(axis), 1] if axis.broadcasts else [self._size(axis)]
            self._check(any_of(equal(size, other) for other in allowed), Status.SHAPE)
        for name, array in self._passed.items():
            parameter = self.signature.by_name[name]
            if parameter.element and array.dtype is not (expected := self.dtype(parameter)):
                message = f"`{name}` must hold {expected}, but `{array.name}` holds {array.dtype}"
                raise CallError("argument-dtype", message, parameter.span)

    def value(self, name: str, span: Span) -> Any:
        if name not in self.scope:
            hint = f"give it on the command line, as in `{name}=64`"
            raise CallError("missing-argument", f"nothing gives `{name}`", span, help=hint)
        return self.scope[name]

    def dtype(self, parameter: Parameter) -> DType:
        element = parameter.element
        if isinstance(element, str):
            return as_dtype(element, self.value(element, parameter.span), parameter.span)
        if element is not None:
            return element
        if isinstance(value := self.scope[parameter.name], Term):
            return F32 if value.is_float else I64
        return natural_type(value)

    def bounded(self, what: str, value: Any, span: Span, limit: int, status: Status) -> Any:
        """A count, which is checked now if it is known, and otherwise at each call."""
        if not isinstance(value, Term):
            return as_size(what, value, span, limit)
        if value.is_float:
            hint = "divide with `//` or `cdiv`"
            raise CallError("bad-size", f"{what} must be an integer, not a float", span, help=hint)
        self._check(all_of([value >= 0, value <= limit]), status)
        return value

    def number(self, name: str, value: Any, dtype: DType, span: Span) -> Any:
        """A scalar or a fill, which `dtype` must be able to hold."""
        if not isinstance(value, Term):
            return scalar_converter(name, dtype, span)(value)
        if value.is_float and not dtype.is_float:
            raise CallError("argument-kind", f"`{name}` must be an integer ({dtype})", span)
        if dtype.is_float or dtype.bits == 64:
            # Any value will do, but computing it may fail.
            self._check(where(value, True, True), Status.RANGE)
        else:
            self._check(all_of([value >= dtype.limits[0], value <= dtype.limits[1]]), Status.RANGE)
        return value

    def _size(self, axis: Dimension) -> Any:
        if not axis.expression:
            return self.scope[str(axis.name)]
        size = compute(axis.expression, self.scope)
        size = self.bounded(f"the size `{axis}`", size, axis.span, MAX_SIZE, Status.SHAPE)
        if axis.name:
            self._check(equal(self.scope[axis.name], size), Status.SHAPE)
        return size

    def outer_shape(self, parameter: Parameter) -> tuple[Any, ...]:
        shape = tuple(map(self._size, parameter.shape))
        if shape and parameter.shape[0].merges:
            return self._leading.get(parameter.shape[0].name, shape[:1]) + shape[1:]
        return shape

    def seen(self, parameter: Parameter, array: Array) -> Array:
        """An array as the kernel sees it."""
        if parameter.kind == "pointer":
            return array
        merged = self._passed.get(parameter.name) or self._merged(parameter, array)
        return merged.broadcast(tuple(map(self._size, parameter.shape)))


def define_all(scope: Scope, formulas: Formulas) -> None:
    for name, formula in formulas.items():
        scope.define(name, partial(compute, formula, scope))
