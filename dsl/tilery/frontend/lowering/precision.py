"""The precision of untyped floats in a `.tile` kernel.

A float is untyped if only literals and integers went into it, as in `sqrt(2.0)`, `i / N` and
`c = 0.1`. Beside a typed float it counts as f32. It is computed in the kernel's `precision`, which
is f64 if all float parameters are, or if any untyped float is converted to f64.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from tilery.frontend.lowering.state import Lowering
from tilery.frontend.specialization import Runtime
from tilery.language import dtypes
from tilery.language.math import fdiv
from tilery.language.places import Place
from tilery.language.semantic import convert, is_untyped, literal_type, to_tensor
from tilery.language.values import Operand, is_number, leaves, map_tensors, tensor
from tilery_compiler.ir.types import F32, F64, DType


def precision_of(parameters: Iterable[Runtime]) -> DType:
    elements = (getattr(each.element, "pointee", each.element) for each in parameters)
    return F64 if {element for element in elements if element.kind == "float"} == {F64} else F32


def variable(low: Lowering, value: Operand) -> tensor:
    """A number as the run-time scalar that a variable holds."""
    if low.precision and isinstance(value, float) and literal_type(value) is F32:
        return tensor(convert(value, low.precision).handle, widens=True)
    return to_tensor(value)


def compute(
    low: Lowering, function: Callable[..., Any], /, *arguments: Any, **keywords: Any
) -> Any:
    """Calls a built-in or an operator, whose floats are untyped if all that it is given is."""
    if low.precision is None or low.is_declared:
        return function(*arguments, **keywords)
    given = list(leaves((arguments, *keywords.values())))
    typed = [x for x in given if _gives_type(x)]
    floats = {x._element for x in typed if isinstance(x, tensor) and x._element.kind == "float"}
    if floats and any(map(is_untyped, given)):

        def meet(x: tensor) -> tensor:
            return convert(x, F64 if F64 in floats else F32) if is_untyped(x) else x

        arguments = map_tensors(meet, arguments)
        keywords = {name: map_tensors(meet, value) for name, value in keywords.items()}
    outer, low.default_float = low.default_float, F32 if typed else low.precision
    try:
        result = function(*arguments, **keywords)
    finally:
        low.default_float = outer
    # From integers alone, other functions make floats of the type that their names say.
    if typed or not (function is fdiv or any(is_number(x) or is_untyped(x) for x in given)):
        return result
    return map_tensors(
        lambda x: tensor(x.handle, widens=True) if x._element is low.precision else x, result
    )


def _gives_type(value: object) -> bool:
    if isinstance(value, tensor):
        return value._element.kind in ("float", "pointer") and not value._widens
    if isinstance(value, float):
        return literal_type(value) is F64
    return isinstance(value, Place | dtypes.dtype)


def rearranged(source: object, result: Any) -> Any:
    """`result`, which holds lanes of `source`, and is untyped if that is."""
    is_kept = is_untyped(source) and isinstance(result, tensor)
    return tensor(result.handle, widens=True) if is_kept else result
