"""Matches arguments with a signature: binds its sizes and types, and refuses what disagrees.

Ops, their steps and bare kernels all go through this. It sees layouts, never memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from tilery.arrays.layout import Layout
from tilery.frontend.expressions import Expression
from tilery.frontend.signature import Dimension, Parameter, Signature
from tilery.plan.scope import Scalar, Scope, View
from tilery.plan.values import (
    as_constant,
    as_dtype,
    as_size,
    check_kind,
    natural_type,
    scalar_converter,
    shown,
)
from tilery.specfile.model import Formulas, is_array
from tilery_compiler.diagnostics import CallError, Span
from tilery_compiler.ir.core import Number
from tilery_compiler.ir.types import DType, Shape


class Binding:
    """Made from the arguments alone. Add the other sources of values to `scope`, then `settle`."""

    def __init__(
        self,
        owner: str,
        signature: Signature,
        given: Mapping[str, Any],
        types: Mapping[str, Sequence[DType]],
    ) -> None:
        self.owner = owner
        self.signature = signature
        self.scope = Scope()
        #: The arrays that were passed, as they were passed.
        self.passed: dict[str, View] = {}
        self._types = types
        #: The array that gave a size or a type.
        self._origins: dict[str, Parameter] = {}
        #: The caller's axes for each `...M`.
        self._leading: dict[str, Shape] = {}
        for name, value in given.items():
            self._admit(name, value)
        axes = [(p, *pair) for p in self._passed_parameters() for pair in self._axes(p)]
        for parameter in self._passed_parameters():
            self._bind_type(parameter)
        # An axis that may be 1 gives its size only when no other does.
        axes.sort(key=lambda entry: Dimension.is_stretched(*entry[1:]))
        for parameter, axis, sizes in axes:
            self._bind_size(parameter, axis, sizes)
        self.scope.define_all(signature.derived_sizes)

    def settle(self, overridden: Mapping[str, Expression] = {}) -> None:
        """Gives the names that are left their defaults, and checks the shapes that are computed.

        `overridden` has a spec's formulas for the constants that the call gives.
        """
        for parameter in self.signature.parameters:
            if parameter.default and not is_array(parameter):
                self.scope.define_all({parameter.name: parameter.default})
        self._define_what_is_absent()
        for name, allowed in self._types.items():
            if len(allowed) == 1:
                self.scope.set(name, allowed[0])
        for parameter in self.signature.parameters:
            if not is_array(parameter) and parameter.name not in self.scope:
                raise self.missing(parameter.name)
        check_constants(self.signature, overridden, self.scope, self.scope)
        for name in self.signature.sizes:
            self.size(name)
        for name in self.signature.type_variables:
            self.dtype(name)
        for parameter in self.signature.parameters:
            self._check_scalar(parameter)
        for parameter in self._passed_parameters():
            for axis, sizes in self._axes(parameter):
                if axis.expression and not axis.is_stretched(sizes):
                    self._check_size(parameter, axis, sizes[0], self._computed(axis))

    def missing(self, name: str) -> CallError:
        signature = self.signature
        if parameter := signature.by_name.get(name):
            hint = f"the parameters are {signature}"
            message = f"`{self.owner}` needs the argument `{name}`"
            return CallError("missing-argument", message, parameter.span, help=hint)
        span = signature.sizes.get(name) or signature.type_variables[name]
        message = f"no argument of `{self.owner}` gives `{name}`"
        return CallError("missing-argument", message, span, help=f"pass `{name}=` by keyword")

    def size(self, name: str) -> int:
        if name not in self.scope:
            raise self.missing(name)
        return as_size(f"the size `{name}`", self.scope[name], self.signature.sizes[name])

    def dtype(self, element: DType | str | None) -> DType:
        assert element is not None
        if isinstance(element, DType):
            return element
        if element not in self.scope:
            raise self.missing(element)
        span = self.signature.type_variables[element]
        dtype = as_dtype(element, self.scope[element], span)
        if dtype not in self._types.get(element, [dtype]):
            origin = self._origins.get(element)
            what = f"`{origin.name}` holds" if origin else f"`{element}` is"
            allowed = ", ".join(map(str, self._types[element]))
            message = f"{what} {dtype}, but `{self.owner}` takes `{element}` in {allowed}"
            raise CallError("argument-dtype", message, origin.span if origin else span)
        return dtype

    def scalar_type(self, parameter: Parameter) -> tuple[DType, Callable[[Any], Number]]:
        """With its converter. One that is not declared is that of the argument."""
        name, span = parameter.name, parameter.span
        if parameter.element is not None:
            dtype = self.dtype(parameter.element)
        elif isinstance(entry := self.scope.entry(name), Scalar):
            dtype = entry.dtype or natural_type(entry.value)
        else:
            dtype = natural_type(entry)
        return dtype, scalar_converter(name, dtype, span, overflows=parameter.element is None)

    def shape(self, parameter: Parameter) -> Shape:
        """An array's shape as the kernel sees it."""
        return tuple(
            self._computed(axis) if axis.expression else self.size(str(axis.name))
            for axis in parameter.shape
        )

    def outer_shape(self, parameter: Parameter) -> Shape:
        """An array's shape as the caller sees it."""
        shape = self.shape(parameter)
        if shape and parameter.shape[0].merges:
            return self._leading.get(str(parameter.shape[0].name), shape[:1]) + shape[1:]
        return shape

    def seen(self, parameter: Parameter) -> Layout | None:
        """A passed array with its leading axes merged, or None if it has to be copied first."""
        layout = self.passed[parameter.name].layout
        if not layout.native:
            return None
        if parameter.shape and parameter.shape[0].merges:
            return layout.merged(0, len(layout.shape) - len(parameter.shape) + 1)
        return layout

    def stored_shape(self, parameter: Parameter) -> Shape:
        """The shape of a passed array with its leading axes merged, before it is broadcast."""
        if parameter.kind == "pointer":
            return self.passed[parameter.name].layout.shape
        return tuple(math.prod(sizes) for _, sizes in self._axes(parameter))

    def _admit(self, name: str, value: Any) -> None:
        parameter = self.signature.by_name.get(name)
        if parameter and is_array(parameter):
            if isinstance(value, View):
                self.passed[name] = value
            elif value is not None or not (parameter.optional or parameter.access == "out"):
                message = f"`{name}` must be an array, but it is {shown(value)}"
                hint = "pass a NumPy array, a PyTorch tensor, or an array with DLPack"
                raise CallError("argument-kind", message, parameter.span, help=hint)
        elif isinstance(value, View):
            message = f"`{name}` must be a single value, but it is {value}"
            span = parameter.span if parameter else None
            raise CallError("argument-kind", message, span, help="take one out with `.item()`")
        elif isinstance(value, Scalar):
            self.scope.set(name, value)
        elif name in self.signature.type_variables:
            self.scope.set(name, as_dtype(name, value, self.signature.type_variables[name]))
        else:
            self.scope.set(name, as_constant(name, value, parameter.span if parameter else None))

    def _passed_parameters(self) -> list[Parameter]:
        return [p for p in self.signature.parameters if p.name in self.passed]

    def _axes(self, parameter: Parameter) -> Iterator[tuple[Dimension, Shape]]:
        """Each declared axis of a passed array, with the sizes that it stands for."""
        if parameter.kind == "pointer":
            return
        shape, rank = self.passed[parameter.name].layout.shape, len(parameter.shape)
        merges = rank > 0 and parameter.shape[0].merges
        extra = len(shape) - rank
        if extra < -1 if merges else extra != 0:
            needs = f"at least {rank - 1}" if merges else str(rank)
            axes = "axis" if rank - merges == 1 else "axes"
            message = f"`{parameter.name}` must have {needs} {axes}, but it has {len(shape)}"
            raise CallError("argument-rank", message, parameter.span, labels=self._label(parameter))
        yield from parameter.axes_of(shape)

    def _label(self, *parameters: Parameter | None) -> dict[Span, str]:
        return {p.span: str(self.passed[p.name].layout) for p in parameters if p}

    def _bind_type(self, parameter: Parameter) -> None:
        actual, element = self.passed[parameter.name].layout.dtype, parameter.element
        if element is None:
            return
        if isinstance(element, str) and element not in self.scope:
            self.scope.set(element, actual)
            self._origins[element] = parameter
        if actual is not (expected := self.dtype(element)):
            origin = self._origins.get(str(element))
            source = f", as `{origin.name}` does" if origin else ""
            message = f"`{parameter.name}` must hold {expected}{source}, but it holds {actual}"
            labels = self._label(parameter, origin)
            raise CallError("argument-dtype", message, parameter.span, labels=labels)

    def _bind_size(self, parameter: Parameter, axis: Dimension, sizes: Shape) -> None:
        name, size = axis.name, math.prod(sizes)
        if name is None or axis.expression:
            return
        if name not in self.scope:
            self.scope.set(name, size)
            self._origins[name] = parameter
        if axis.is_stretched(sizes):
            if axis.merges and self.size(name) == 1:
                self._leading.setdefault(name, sizes)
            return
        if axis.merges and self._leading.setdefault(name, sizes) != sizes:
            message = (
                f"the leading axes of `{parameter.name}` must be {list(self._leading[name])}, "
                f"but they are {list(sizes)}"
            )
            labels = self._label(parameter, self._origins.get(name))
            raise CallError("argument-size", message, parameter.span, labels=labels)
        self._check_size(parameter, axis, size, self.size(name))

    def _check_size(self, parameter: Parameter, axis: Dimension, size: int, expected: int) -> None:
        if size != expected:
            origin = self._origins.get(str(axis.name))
            source = f", as in `{origin.name}`" if origin else ""
            allowed = f"{expected} or 1" if axis.broadcasts else expected
            message = (
                f"axis `{axis}` of `{parameter.name}` must be {allowed}{source}, but it is {size}"
            )
            labels = self._label(parameter, origin)
            raise CallError("argument-size", message, parameter.span, labels=labels)

    def _computed(self, axis: Dimension) -> int:
        assert axis.expression
        size = as_size(f"the size `{axis}`", axis.expression.evaluate(self.scope), axis.span)
        if axis.name and self.size(axis.name) != size:
            origin = self._origins.get(axis.name)
            source = f"in `{origin.name}` it is" if origin else "it is given as"
            message = f"`{axis}` is {size}, but {source} {self.size(axis.name)}"
            raise CallError("argument-size", message, axis.span, labels=self._label(origin))
        return size

    def _check_scalar(self, parameter: Parameter) -> None:
        if parameter.kind == "scalar":
            dtype, convert = self.scalar_type(parameter)
            entry = self.scope.entry(parameter.name)
            convert(entry.value if isinstance(entry, Scalar) else entry)
            if isinstance(entry, Scalar) and entry.dtype is None:
                entry.dtype = dtype

    def _define_what_is_absent(self) -> None:
        """A size or a type that only absent arrays have is 0, or the first type allowed."""
        present = [p for p in self.signature.parameters if not p.optional or p.name in self.passed]
        needed = {name for parameter in present for name in parameter.names}
        for name in (name for name in self.signature.sizes if name not in needed):
            self.scope.set(name, 0)
        for name in (name for name in self.signature.type_variables if name not in needed):
            self.scope.set(name, self._types.get(name, ["f32"])[0])


def check_constants(
    signature: Signature, formulas: Formulas, values: Mapping[str, Any], known: Mapping[str, Any]
) -> None:
    """Each of `values` must be of the kind of its parameter's default, or else of its formula."""
    defaults = {p.name: p.default for p in signature.parameters if p.kind == "const" and p.default}
    for name, formula in {**formulas, **defaults}.items():
        value, usual = values.get(name), None
        # Computing more would read scalars, and so make a plan for each of their values.
        if not (formula.names and isinstance(value, int | float)):
            with suppress(CallError):
                usual = formula.evaluate(known)
        check_kind(name, value, usual, formula.span)
