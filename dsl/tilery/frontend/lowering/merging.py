"""Makes the values that a variable has on two paths fit one another, where they can."""

from __future__ import annotations

from typing import Any

from tilery.frontend.dependencies import same_constant
from tilery.frontend.lowering.precision import variable
from tilery.frontend.lowering.state import Lowering
from tilery.language.constants import like_tuple
from tilery.language.semantic import convert, fits, is_untyped, stretch
from tilery.language.values import Aggregate, Table, is_number, is_runtime, map_tensors, tensor
from tilery_compiler.diagnostics import Span
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.core import Block
from tilery_compiler.ir.types import F32, F64, DType


class Mismatch(Exception):
    """Two values cannot be those of one variable."""


def align(low: Lowering, x: Any, y: Any, blocks: tuple[Block, Block]) -> tuple[Any, Any]:
    """`x` and `y` such that each pair of their leaves is one object, or two tensors of one type.

    The ops that this takes go to the end of each one's block. Raises `Mismatch`.
    """
    if x is y:
        return x, x
    if isinstance(x, tuple) and isinstance(y, tuple) and len(x) == len(y):
        pairs = [align(low, *pair, blocks) for pair in zip(x, y, strict=True)]
        return like_tuple(x, (p[0] for p in pairs)), like_tuple(x, (p[1] for p in pairs))
    if isinstance(x, Aggregate) and type(x) is type(y) and x._fixed() == y._fixed():
        first, second = align(low, x._parts(), y._parts(), blocks)
        return x._with_parts(first), y._with_parts(second)
    if isinstance(x, Table) and isinstance(y, Table) and x.keys() == y.keys():
        sides = align(low, tuple(x.values()), tuple(y[key] for key in x), blocks)
        return Table(zip(x, sides[0], strict=True)), Table(zip(x, sides[1], strict=True))
    if not is_runtime(x) and same_constant(x, y):
        return x, x
    if not all(isinstance(value, tensor) or is_number(value) for value in (x, y)):
        raise Mismatch
    with low.builder.inside(blocks[0]):
        x = variable(low, x)
    with low.builder.inside(blocks[1]):
        y = low.promoted(_widened(variable(low, y), x), x)
    with low.builder.inside(blocks[0]):
        x = low.promoted(_widened(x, y), y)
    if x.handle.type != y.handle.type:
        raise Mismatch
    return x, y


def is_integer_scalar(value: object) -> bool:
    if not isinstance(value, tensor) or value.shape:
        return False
    return value._element.kind in ("signed", "unsigned")


def _widened(x: tensor, other: tensor) -> tensor:
    def width(dtype: DType) -> tuple[int, bool]:
        return dtype.bits, dtype.kind == "unsigned"

    if is_untyped(x):
        # Between two of f32 there is nothing to choose, so a loop is not lowered again for it.
        is_settled = not other._widens and {x._element, other._element} in ({F64}, {F32, F64})
        return convert(x, other._element) if is_settled else x
    if not (x._widens and is_integer_scalar(other)):
        return x
    wider, number = other.handle.dtype, constant(x.handle)
    if width(wider) <= width(x.handle.dtype) or not fits(int(number or 0), wider):
        return x
    return tensor(convert(x if number is None else number, wider).handle, widens=True)


def placeholder(model: Any) -> Any:
    """Something of the type of `model`, for a path on which it is never used."""

    def zero(leaf: tensor) -> tensor:
        return tensor(stretch(convert(0, leaf._element), leaf.shape).handle, widens=leaf._widens)

    return map_tensors(zero, model)


def origins(*values: object) -> dict[Span, str]:
    """Labels for the places where values were made."""
    return {v.handle.op.span: repr(v) for v in values if isinstance(v, tensor) and v.handle.op}


def mismatch_hint(low: Lowering, x: object, y: object) -> str:
    if not (isinstance(x, tensor) and isinstance(y, tensor)):
        return "only numbers, tiles and pointers can depend on a run-time condition"
    if x.shape != y.shape and y.shape:
        prefix, dtype = ("", y._element) if low.in_tile_source else ("tl.", y.dtype.codegen_name())
        start = f"{prefix}zeros({list(y.shape)}, {prefix}{dtype})"
        return f"give it one type and shape throughout, for instance by starting from `{start}`"
    if x._widens and x._element.kind != "float" == y._element.kind:
        return "give it one type throughout: start from a float, such as `0.0`"
    return "give it one type and shape throughout: nothing is promoted here, so cast one side"
