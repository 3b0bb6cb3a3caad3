"""A Python function with the signature that a call or a spec gives it.

Python does not say which parameters are pointers, or what a tuple holds. Once that is known, the
runtime treats the function as it does a `.tile` kernel with raw pointers.
"""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from tilery.frontend.expressions import Expression
from tilery.frontend.ir_kernel import IRKernel
from tilery.frontend.python_source import PythonFunction
from tilery.frontend.signature import Parameter, Signature
from tilery.frontend.specialization import Descriptor, Specialization
from tilery.frontend.tile_file import TileKernel
from tilery.language.constants import constexpr, like_tuple, plain
from tilery_compiler.diagnostics import CompileError, Span
from tilery_compiler.ir.types import BOOL, F32, DType


@dataclass(frozen=True)
class Leaf:
    """The place of a run-time parameter within an argument. Its name is like `pair[0]`."""

    name: str


class _LeafSignature(Signature):
    """Python has checked these names, and a leaf's is no identifier."""

    def _add(self, parameter: Parameter) -> None:
        self.by_name[parameter.name] = parameter


class PythonKernel:
    """`forms` gives each argument as constants, `Leaf`s, and tuples and `Descriptor`s of them."""

    def __init__(
        self, function: PythonFunction, parameters: Iterable[Parameter], forms: Mapping[str, object]
    ) -> None:
        self.function, self.name, self._forms = function, function.name, forms
        self.signature: Signature = _LeafSignature(parameters)
        self.parameters = self.signature.parameters

    @property
    def span(self) -> Span:
        return self.function.span

    def arrange(self, entries: Specialization) -> Specialization:
        """The function's specialisation, given that of the leaves."""
        return {name: _filled(form, entries) for name, form in self._forms.items()}


AnyKernel: TypeAlias = TileKernel | PythonKernel | IRKernel


def _filled(form: Any, entries: Specialization) -> Any:
    match form:
        case Leaf(name):
            return entries[name]
        case Descriptor(pointer, sizes, strides):
            pointer, sizes, strides = _filled((pointer, sizes, strides), entries)
            return replace(form, pointer=pointer, sizes=sizes, strides=strides)
        case tuple():
            return like_tuple(form, [_filled(part, entries) for part in form])
    return form


def literal(value: Any, span: Span) -> Expression:
    """A default that Python has computed."""
    return Expression(plain(value), span, repr(value))


@dataclass(frozen=True)
class KernelParam:
    """One parameter of a Python kernel, with the names that Triton gives its facts."""

    num: int
    name: str
    is_constexpr: bool
    has_default: bool
    default: Any
    do_not_specialize: bool = False
    do_not_specialize_on_alignment: bool = False
    #: The type that an annotation fixes for a scalar.
    element: DType | None = field(default=None, repr=False)


def declared_parameters(
    function: PythonFunction,
    unspecialized: Collection[int | str] = (),
    unaligned: Collection[int | str] = (),
) -> list[KernelParam]:
    """The two collections name parameters, or give their places."""
    parameters = inspect.signature(function.fn).parameters.values()
    return [
        KernelParam(
            place,
            p.name,
            function.annotation(p.name) is constexpr,
            p.default is not p.empty,
            p.default,
            place in unspecialized or p.name in unspecialized,
            place in unaligned or p.name in unaligned,
            _element(function, p),
        )
        for place, p in enumerate(parameters)
    ]


def _element(function: PythonFunction, parameter: inspect.Parameter) -> DType | None:
    element = getattr(function.annotation(parameter.name), "_element", None)
    if isinstance(element, DType):
        return element
    written = getattr(parameter.annotation, "__name__", parameter.annotation)
    return {"float": F32, "bool": BOOL}.get(written) if isinstance(written, str) else None


def require_launchable(function: PythonFunction) -> None:
    for p in inspect.signature(function.fn).parameters.values():
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            message = f"a kernel cannot take `{p}`, though a helper can"
            span = function.parameter_span(p.name)
            raise CompileError("bad-signature", message, span, help="take a tuple")
