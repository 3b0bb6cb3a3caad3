"""The parameters of a kernel or an op, as parsed, and the checks that they make sense together."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from tilery.frontend import habits
from tilery.frontend.expressions import Expression, circle_among
from tilery.frontend.type_names import DTYPES_BY_NAME
from tilery.language import limits
from tilery_compiler.diagnostics import CompileError, Span, TileryError, did_you_mean
from tilery_compiler.ir.types import DTYPES, DType
from tilery_compiler.terms import Term, equal, parts_of


@dataclass(frozen=True)
class Dimension:
    """One axis of an array: a `name` that it binds, an `expression` that it must equal, or both."""

    span: Span
    name: str | None
    expression: Expression | None = None
    #: `const D`: the size is a compile-time value.
    is_const: bool = False
    #: `...M`: any number of leading axes, seen as one.
    merges: bool = False
    #: `B|1`: the axis may also have size 1.
    broadcasts: bool = False
    #: `M + 1`: the size that it gives, if nothing else does. `Signature` finds this.
    solves: str | None = None

    def __str__(self) -> str:
        size = " = ".join(str(part) for part in (self.name, self.expression) if part)
        return "const " * self.is_const + "..." * self.merges + size + "|1" * self.broadcasts

    def is_stretched(self, sizes: tuple[Any, ...]) -> Any:
        """Whether an array that has these sizes in its place is broadcast along it."""
        return self.broadcasts and equal(math.prod(sizes), 1)


@dataclass(frozen=True)
class Parameter:
    name: str
    span: Span
    kind: Literal["array", "pointer", "scalar", "const"]
    #: A type, or the name of a type variable. A constant has none, nor has a parameter of a Python
    #: kernel that takes the type of its argument.
    element: DType | str | None = None
    shape: tuple[Dimension, ...] = ()
    #: "in", "out" or "inout".
    access: str = "in"
    #: The default of a scalar or a constant, or what an `out` array is filled with.
    default: Expression | None = None
    #: An array or a pointer that was given `= none`.
    optional: bool = False

    @cached_property
    def is_array(self) -> bool:
        """Whether its argument is one, as a pointer's is too."""
        return self.kind in ("array", "pointer")

    @cached_property
    def names(self) -> frozenset[str]:
        """Its type variable and its sizes."""
        found = (self.element, *(axis.name or axis.solves for axis in self.shape))
        return frozenset(name for name in found if isinstance(name, str))

    def axes_of(self, shape: tuple[Any, ...]) -> Iterator[tuple[Dimension, tuple[Any, ...]]]:
        """Each declared axis, with the sizes that it stands for in an array's shape."""
        extra = len(shape) - len(self.shape)
        for place, axis in enumerate(self.shape):
            yield axis, shape[place + extra if place else 0 : place + extra + 1]

    @property
    def type_text(self) -> str:
        if self.kind == "array":
            return f"{self.element}[{', '.join(map(str, self.shape))}]"
        return {"pointer": f"*{self.element}", "const": "const"}.get(self.kind, str(self.element))

    def __str__(self) -> str:
        mode = "" if self.access == "in" else f"{self.access} "
        head = f"{mode}{self.name}: {self.type_text}" if self.element else f"const {self.name}"
        if self.element is None and self.kind != "const":
            head = self.name
        default = "none" if self.optional else self.default
        return f"{head} = {default}" if default else head


def element_named(name: str, span: Span) -> DType | str:
    if name in DTYPES_BY_NAME:
        return DTYPES_BY_NAME[name]
    if name[0].isupper():
        return name
    hint = did_you_mean(habits.TYPES.get(name, name), DTYPES_BY_NAME) or (
        f"the types are {' '.join(DTYPES)}, and a capitalised name is a type variable"
    )
    hint = habits.CONSTANT_HINT if name == "constexpr" else hint
    raise CompileError("unknown-type", f"unknown type `{name}`", span, help=hint)


class Signature:
    """Parameters that are well formed together; otherwise making it raises `error`.

    A bare name in a shape is a size, unless it names an integer scalar or a constant: in
    `parameters` such a dimension has become an expression.
    """

    def __init__(
        self, parameters: Iterable[Parameter], error: type[TileryError] = CompileError
    ) -> None:
        self._error = error
        self.by_name: dict[str, Parameter] = {}
        for parameter in parameters:
            self._add(parameter)
        self.parameters = tuple(map(self._resolved, self.by_name.values()))
        self.by_name = {parameter.name: parameter for parameter in self.parameters}
        self.arrays = tuple(parameter for parameter in self.parameters if parameter.is_array)
        #: The `out` arrays, which an op returns.
        self.outputs = {p.name: p for p in self.parameters if p.access == "out"}
        #: Each size and each type variable with its first use, in order.
        self.sizes: dict[str, Span] = {}
        self.type_variables: dict[str, Span] = {}
        for parameter in self.parameters:
            self._check_form(parameter)
            self._declare(parameter)
        self._check_type_variables()
        self.const_sizes = frozenset(d.name for d in self._dimensions() if d.name and d.is_const)
        #: Those that an expression gives, as `L = N - 1` does, each with its first.
        self.derived_sizes: dict[str, Expression] = {}
        for axis in self._dimensions():
            if axis.name and axis.expression:
                self.derived_sizes.setdefault(axis.name, axis.expression)
        self._check_expressions()

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.parameters))})"

    @property
    def names(self) -> list[str]:
        """Of its parameters, sizes and type variables."""
        return [*self.by_name, *self.sizes, *self.type_variables]

    def named_outputs(self, returned: Any) -> dict[str, Any]:
        """By name, from what an op returns: one array, a tuple of several, or None."""
        results = [returned] if len(self.outputs) == 1 else returned or ()
        return dict(zip(self.outputs, results, strict=True))

    def _dimensions(self) -> Iterator[Dimension]:
        return (dimension for parameter in self.parameters for dimension in parameter.shape)

    def _refuse(self, message: str, span: Span, help: str | None = None) -> TileryError:
        return self._error("bad-signature", message, span, help=help)

    def _add(self, parameter: Parameter) -> None:
        name = parameter.name
        if name in self.by_name:
            message, first = f"there are two parameters named `{name}`", self.by_name[name].span
            raise self._error("duplicate-name", message, parameter.span, labels={first: "first"})
        if not name.isidentifier() or name in DTYPES_BY_NAME:
            raise self._refuse(f"`{name}` cannot be the name of a parameter", parameter.span)
        self.by_name[name] = parameter

    def _resolved(self, parameter: Parameter) -> Parameter:
        def resolved(axis: Dimension) -> Dimension:
            if axis.expression and not (axis.name or axis.broadcasts):
                return replace(axis, solves=self._shifted_size(axis.expression.term))
            if axis.name not in self.by_name:
                return axis
            if axis.expression or axis.is_const or axis.merges:
                message = f"`{axis.name}` is a parameter, so it cannot also name a size"
                raise self._refuse(message, axis.span)
            return replace(axis, name=None, expression=Expression(Term.named(axis.name), axis.span))

        return replace(parameter, shape=tuple(map(resolved, parameter.shape)))

    def _shifted_size(self, term: Any) -> str | None:
        """The size to which `term` only adds constants."""

        def is_constant(part: Any) -> bool:
            names = (x.operands[0] for x in parts_of([part]) if x.operator == "name")
            return all(
                name in self.by_name and self.by_name[name].kind == "const" for name in names
            )

        if not isinstance(term, Term):
            return None
        match term.operator, term.operands:
            case "name", (str(name),) if name[0].isupper() and name not in self.by_name:
                return name
            case "+" | "-", (x, y) if is_constant(y):
                return self._shifted_size(x)
            case "+", (x, y) if is_constant(x):
                return self._shifted_size(y)
        return None

    def _check_form(self, parameter: Parameter) -> None:
        name, span, kind = parameter.name, parameter.span, parameter.kind
        if parameter.access != "in" and kind != "array":
            hint = f"for one value, write `{parameter.access} {name}: {parameter.element}[]`"
            raise self._refuse(f"only an array can be `{parameter.access}`", span, hint)
        if parameter.default and parameter.is_array and parameter.access != "out":
            hint = "`= none` makes it optional; only an `out` array can be filled with a value"
            raise self._refuse(f"`{name}` cannot have this default", parameter.default.span, hint)
        if len(parameter.shape) > limits.TILE_RANK:
            what = f"the rank of `{name}`"
            raise limits.exceeded(what, limits.TILE_RANK, span, error=self._error)
        for place, axis in enumerate(parameter.shape):
            if axis.merges and (place or axis.expression):
                hint = "write it first, as in `T[...M, N]`"
                raise self._refuse("`...` names the leading axes of an array", axis.span, hint)
            if axis.broadcasts and parameter.access != "in":
                raise self._refuse("an array that is written cannot broadcast", axis.span)

    def _declare(self, parameter: Parameter) -> None:
        if isinstance(parameter.element, str):
            self.type_variables.setdefault(parameter.element, parameter.span)
        for axis in parameter.shape:
            if axis.name and not axis.name[0].isupper():
                hint = f"write `{axis.name.upper()}`, or declare a parameter `{axis.name}: i64`"
                raise self._refuse("a size's name starts with a capital", axis.span, hint)
            if axis.name:
                self.sizes.setdefault(axis.name, axis.span)
            elif axis.solves and parameter.access != "out":
                self.sizes.setdefault(axis.solves, axis.span)

    def _check_type_variables(self) -> None:
        for name in self.type_variables:
            if other := self.sizes.get(name) or (name in self.by_name and self.by_name[name].span):
                what = "size" if name in self.sizes else "parameter"
                raise self._refuse(f"`{name}` is both a type variable and a {what}", other)

    def _check_expressions(self) -> None:
        values = [p.name for p in self.parameters if p.kind in ("scalar", "const")]
        known = dict.fromkeys([*self.sizes, *values])
        for expression in filter(None, (axis.expression for axis in self._dimensions())):
            for name, span in expression.names.items():
                if name in self.by_name and not _may_be_integer(self.by_name[name]):
                    hint = "a shape may use sizes, integer scalars and constants"
                    raise self._refuse(f"`{name}` is not an integer", span, hint)
            expression.check_names(known, error=self._error)
        known |= dict.fromkeys([*self.type_variables, *self.by_name])
        for default in filter(None, (parameter.default for parameter in self.parameters)):
            default.check_names(known, error=self._error)
        self._check_cycles()

    def _check_cycles(self) -> None:
        """No default or derived size may need itself, unless an array gives one on the way."""
        bound = {axis.name for axis in self._dimensions() if not axis.expression}
        formulas = {a.name: a.expression for a in self._dimensions() if a.name and a.expression}
        formulas |= {p.name: p.default for p in self.parameters if p.default and p.kind != "array"}
        if circle := circle_among({n: e for n, e in formulas.items() if n not in bound}):
            raise self._refuse(f"`{circle[0]}` is defined in a circle", formulas[circle[0]].span)


def _may_be_integer(parameter: Parameter) -> bool:
    is_float = isinstance(parameter.element, DType) and parameter.element.is_float
    return parameter.kind in ("scalar", "const") and not is_float
