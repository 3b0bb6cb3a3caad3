"""Matches arguments with a signature: binds its sizes and types, and refuses what disagrees.

Ops, their steps and bare kernels all go through this. It sees layouts, never memory. Their sizes
may be integers, an export's terms or PyTorch's symbols: binding only moves them about, and the
comparisons are all in `settle`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from tilery.arrays.layout import Layout
from tilery.arrays.values import (
    as_constant,
    as_dtype,
    check_kind,
    natural_type,
    scalar_converter,
    shown,
)
from tilery.frontend.expressions import Expression
from tilery.frontend.signature import Dimension, Parameter, Signature
from tilery.plan.checks import CallChecks
from tilery.plan.scope import ScalarArgument, Scope, View
from tilery_compiler.diagnostics import CallError, Span
from tilery_compiler.ir.core import Number
from tilery_compiler.ir.types import DType, Shape
from tilery_compiler.terms import all_of, equal, is_known_true, where
from tilery_compiler.terms.status import ExportStatus


class Binding:
    """Made from the arguments alone. Add the other sources of values to `scope`, then `settle`."""

    def __init__(
        self,
        owner: str,
        signature: Signature,
        given: Mapping[str, Any],
        types: Mapping[str, Sequence[DType]],
        checks: CallChecks | None = None,
    ) -> None:
        self.owner = owner
        self.signature = signature
        self.scope = Scope()
        self._checks = checks or CallChecks()
        #: The arrays that were passed, as they were passed.
        self.passed: dict[str, View] = {}
        self._types = types
        #: Those that have been checked.
        self._sizes: dict[str, Any] = {}
        #: The array that gave a size or a type.
        self._origins: dict[str, Parameter] = {}
        #: The caller's axes for each `...M`.
        self._leading: dict[str, Shape] = {}
        for name, value in given.items():
            self._admit(name, value)
        self._arrays = [p for p in signature.parameters if p.name in self.passed]
        #: Each axis of a passed array. One that may be 1 gives its size only when no other does.
        self._matches = [(p, *pair) for p in self._arrays for pair in self._axes(p)]
        self._matches.sort(key=lambda match: match[1].broadcasts)
        self._bind_types()
        self._bind_sizes()
        self.scope.define_all(signature.derived_sizes)
        for parameter, axis, (size, *_) in (match for match in self._matches if match[1].solves):
            self.scope.define(str(axis.solves), partial(self._solved, parameter, axis, size))

    def define_defaults(self) -> None:
        """Gives values to the names that nothing else has given one."""
        for parameter in self.signature.parameters:
            if parameter.default and not parameter.is_array:
                self.scope.define_all({parameter.name: parameter.default})
        self._define_what_is_absent()
        for name, allowed in self._types.items():
            if len(allowed) == 1:
                self.scope.set(name, allowed[0])

    def settle(self, overridden: Mapping[str, Expression] = {}) -> None:
        """Defines the defaults, and checks the whole call.

        `overridden` has a spec's formulas for the constants that the call gives.
        """
        self.define_defaults()
        for parameter in self._arrays:
            self._check_type(parameter)
        for parameter, axis, sizes in self._matches:
            if axis.name and not axis.expression:
                self._check_leading_axes(parameter, axis, sizes)
                self._check_size(parameter, axis, sizes, self.size(axis.name))
        for parameter in self.signature.parameters:
            if not parameter.is_array and parameter.name not in self.scope:
                raise self.missing(parameter.name)
        self._check_constants(overridden)
        for name in self.signature.sizes:
            self.size(name)
        for name in self.signature.type_variables:
            self.dtype(name)
        for parameter in self.signature.parameters:
            self._check_scalar(parameter)
        for parameter, axis, sizes in self._matches:
            if axis.expression:
                self._check_size(parameter, axis, sizes, self._computed(axis))

    def missing(self, name: str) -> CallError:
        signature = self.signature
        if parameter := signature.by_name.get(name):
            hint = f"the parameters are {signature}"
            if parameter.kind == "const":
                hint = f"pass `{name}=` by keyword, or set it in a spec, under `launch.constants`"
            message = f"`{self.owner}` needs the argument `{name}`"
            return CallError("missing-argument", message, parameter.span, help=hint)
        span = signature.sizes.get(name) or signature.type_variables[name]
        message = f"no argument of `{self.owner}` gives `{name}`"
        return CallError("missing-argument", message, span, help=f"pass `{name}=` by keyword")

    def size(self, name: str) -> Any:
        if name not in self._sizes:
            if name not in self.scope:
                raise self.missing(name)
            span = self.signature.sizes[name]
            self._sizes[name] = self._checks.size(f"the size `{name}`", self.scope[name], span)
        return self._sizes[name]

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
        elif isinstance(entry := self.scope.entry(name), ScalarArgument):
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
        if not (parameter.shape and parameter.shape[0].merges):
            return layout
        merged, is_possible = layout.merged(len(layout.shape) - len(parameter.shape) + 1)
        return None if self._checks.fails(is_possible, ExportStatus.STRIDES) else merged

    def stored_shape(self, parameter: Parameter) -> Shape:
        """The shape of a passed array with its leading axes merged, before it is broadcast."""
        if parameter.kind == "pointer":
            return self.passed[parameter.name].layout.shape
        return tuple(math.prod(sizes) for _, sizes in self._axes(parameter))

    def _admit(self, name: str, value: Any) -> None:
        parameter = self.signature.by_name.get(name)
        if parameter and parameter.is_array:
            if isinstance(value, View):
                self.passed[name] = value
            elif value is not None or not (parameter.optional or parameter.access == "out"):
                message = f"`{name}` must be an array, but it is {shown(value)}"
                hint = "pass a NumPy array, a PyTorch tensor, or an array with DLPack"
                raise CallError("argument-kind", message, parameter.span, help=hint)
        elif isinstance(value, View):
            message = f"`{name}` must be a single value, but it is {value}"
            span = parameter.span if parameter else None
            hint = "take one out with `.item()`"
            if parameter and parameter.kind == "scalar":
                hint += f"; or, to take an array, give its type sizes, as in `{name}: f32[N]`"
            raise CallError("argument-kind", message, span, help=hint)
        elif isinstance(value, ScalarArgument):
            self.scope.set(name, value)
        elif name in self.signature.type_variables:
            self.scope.set(name, as_dtype(name, value, self.signature.type_variables[name]))
        else:
            self.scope.set(name, as_constant(name, value, parameter.span if parameter else None))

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

    def _bind_types(self) -> None:
        for parameter in self._arrays:
            if isinstance(name := parameter.element, str) and name not in self.scope:
                self.scope.set(name, self.passed[parameter.name].layout.dtype)
                self._origins[name] = parameter

    def _bind_sizes(self) -> None:
        named = [(p, a, own) for p, a, own in self._matches if a.name and not a.expression]
        exact = {axis.name for _, axis, _ in named if not axis.broadcasts}
        found: dict[str, Any] = {}
        for parameter, axis, sizes in named:
            if (name := str(axis.name)) not in self.scope:
                gives = name not in found or (name not in exact and equal(found[name], 1))
                found[name] = where(gives, math.prod(sizes), found.get(name))
                if gives is True:
                    self._origins[name] = parameter
        for name, size in found.items():
            self.scope.set(name, size)
        for _, axis, sizes in named:
            if axis.merges and (name := str(axis.name)) not in self._leading:
                is_whole = not axis.broadcasts or equal(math.prod(sizes), self.scope[name])
                if is_known_true(is_whole):
                    self._leading[name] = sizes

    def _solved(self, parameter: Parameter, axis: Dimension, size: Any) -> Any:
        assert axis.expression
        name = str(axis.solves)
        constants = [other for other in axis.expression.names if other != name]
        if absent := [other for other in constants if other not in self.scope]:
            raise self.missing(absent[0])
        offset = axis.expression.evaluate({name: 0} | {x: self.scope[x] for x in constants})
        if self._differs(size >= offset):
            message = (
                f"axis `{axis}` of `{parameter.name}` must be at least {offset}, but it is {size}"
            )
            raise CallError("argument-size", message, parameter.span, labels=self._label(parameter))
        self._origins[name] = parameter
        return size - offset

    def _check_type(self, parameter: Parameter) -> None:
        actual, element = self.passed[parameter.name].layout.dtype, parameter.element
        if element is not None and actual is not (expected := self.dtype(element)):
            origin = self._origins.get(str(element))
            source = f", as `{origin.name}` does" if origin else ""
            message = f"`{parameter.name}` must hold {expected}{source}, but it holds {actual}"
            labels = self._label(parameter, origin)
            raise CallError("argument-dtype", message, parameter.span, labels=labels)

    def _differs(self, is_same: Any) -> bool:
        return self._checks.fails(is_same, ExportStatus.SHAPE)

    def _check_leading_axes(self, parameter: Parameter, axis: Dimension, sizes: Shape) -> None:
        if not axis.merges or (leading := self._leading.get(str(axis.name), sizes)) == sizes:
            return
        is_same = len(leading) == len(sizes) and all_of(map(equal, leading, sizes))
        if self._differs(where(axis.is_stretched(sizes), True, is_same)):
            message = (
                f"the leading axes of `{parameter.name}` must be {list(leading)}, "
                f"but they are {list(sizes)}"
            )
            labels = self._label(parameter, self._origins.get(str(axis.name)))
            raise CallError("argument-size", message, parameter.span, labels=labels)

    def _check_size(
        self, parameter: Parameter, axis: Dimension, sizes: Shape, expected: Any
    ) -> None:
        size = math.prod(sizes)
        if self._differs(where(axis.is_stretched(sizes), True, equal(size, expected))):
            origin = self._origins.get(str(axis.name))
            source = f", as in `{origin.name}`" if origin else ""
            allowed = f"{expected} or 1" if axis.broadcasts else expected
            message = (
                f"axis `{axis}` of `{parameter.name}` must be {allowed}{source}, but it is {size}"
            )
            labels = self._label(parameter, origin)
            raise CallError("argument-size", message, parameter.span, labels=labels)

    def _computed(self, axis: Dimension) -> Any:
        assert axis.expression
        value = axis.expression.evaluate(self.scope)
        size = self._checks.size(f"the size `{axis}`", value, axis.span)
        if axis.name and self._differs(equal(self.size(axis.name), size)):
            origin = self._origins.get(axis.name)
            source = f"in `{origin.name}` it is" if origin else "it is given as"
            message = f"`{axis}` is {size}, but {source} {self.size(axis.name)}"
            raise CallError("argument-size", message, axis.span, labels=self._label(origin))
        return size

    def _check_scalar(self, parameter: Parameter) -> None:
        if parameter.kind == "scalar":
            dtype, convert = self.scalar_type(parameter)
            entry = self.scope.entry(parameter.name)
            self._checks.fits(
                convert(entry.value if isinstance(entry, ScalarArgument) else entry), dtype
            )
            if isinstance(entry, ScalarArgument) and entry.dtype is None:
                entry.dtype = dtype

    def _define_what_is_absent(self) -> None:
        """A size or a type that only absent arrays have is 0, or the first type allowed."""
        present = [p for p in self.signature.parameters if not p.optional or p.name in self.passed]
        needed = {name for parameter in present for name in parameter.names}
        for name in (name for name in self.signature.sizes if name not in needed):
            self.scope.set(name, 0)
        for name in (name for name in self.signature.type_variables if name not in needed):
            self.scope.set(name, self._types.get(name, ["f32"])[0])

    def _check_constants(self, formulas: Mapping[str, Expression]) -> None:
        """Each must be of the kind of its parameter's default, or else of its formula."""
        constants = (p for p in self.signature.parameters if p.kind == "const")
        defaults = {p.name: p.default for p in constants if p.default}
        for name, formula in {**formulas, **defaults}.items():
            value, usual = self.scope.get(name), None
            # Computing more would read scalars, and so make a plan for each of their values.
            if not (formula.names and isinstance(value, int | float)):
                with suppress(CallError):
                    usual = formula.evaluate(self.scope)
            check_kind(name, value, usual, formula.span)
