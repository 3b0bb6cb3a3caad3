"""Promotion, conversion and broadcasting. Both languages and every built-in get them from here."""

from __future__ import annotations

import math
import sys
from collections.abc import Collection
from functools import reduce
from typing import Any

import numpy as np

from tilery.language.context import builder, builtin, current, error
from tilery.language.values import Aggregate, Operand, describe, is_number, tensor
from tilery_compiler.ir import numerics, ops
from tilery_compiler.ir.builder import common_shape
from tilery_compiler.ir.core import Number, OpDef
from tilery_compiler.ir.types import (
    BF16,
    BOOL,
    F16,
    F32,
    F64,
    I32,
    I64,
    U32,
    U64,
    DType,
    Element,
    Pointer,
    Shape,
)

_KIND_RANKS = {"bool": 0, "signed": 1, "unsigned": 1, "float": 2}
_KIND_WORDS = {"bool": "bools", "signed": "integers", "float": "floats", "pointer": "pointers"}
_SMALLEST_F32, _LARGEST_F32 = 2.0**-126, (2 - 2.0**-23) * 2.0**127


def fits(number: int, dtype: DType) -> bool:
    low, high = dtype.limits
    return low <= number <= high


def literal_type(number: Number) -> DType:
    if isinstance(number, bool):
        return BOOL
    if isinstance(number, float):
        is_special = number == 0 or not math.isfinite(number)
        return F32 if is_special or _SMALLEST_F32 <= abs(number) <= _LARGEST_F32 else F64
    for dtype in (I32, U32, I64, U64):
        if fits(number, dtype):
            return dtype
    raise error("out-of-range", f"{describe(number)} does not fit in 64 bits")


def _own_type(number: Number) -> DType:
    dtype = literal_type(number)
    return current().default_float if dtype is F32 else dtype


def is_untyped(x: object) -> bool:
    """Whether `x` is a float of a `.tile` kernel that only literals and integers went into."""
    return isinstance(x, tensor) and x._widens and x._element.kind == "float"


@builtin
def to_tensor(x: Operand) -> tensor:
    """A number as a run-time scalar of its own type. A tensor stays as it is."""
    if isinstance(x, tensor):
        return x
    if not is_number(x):
        hint = None
        if isinstance(x, Aggregate):
            hint = x._reading_hint()
        elif x is None:
            hint = "test an optional argument with `is none` before using it"
        raise error("bad-type", f"expected a number or a tile, not {describe(x)}", hint)
    dtype = _own_type(x)
    return tensor(builder().const(x, dtype), widens=dtype.is_integer)


def of_kind(x: Operand, kinds: Collection[str], what: str, help: str | None = None) -> tensor:
    """`x` as a tensor, which `what` needs to have one of the `kinds` of element."""
    value = to_tensor(x)
    if value._element.kind not in kinds:
        wanted = " or ".join(word for kind, word in _KIND_WORDS.items() if kind in kinds)
        raise error("bad-type", f"{what} needs {wanted}, not {value._element}", help)
    return value


def convert(x: Operand, to: Element) -> tensor:
    """The cast of a tensor or a number. A number goes straight to the type, keeping its digits."""
    b = builder()
    if is_number(x) and isinstance(to, DType):
        if isinstance(x, int) and abs(x) > sys.float_info.max:
            raise error("out-of-range", f"{describe(x)} does not fit in any type")
        if isinstance(x, float) and not to.is_float:
            x = numerics.cast(np.array(x), F64, to).item()
        return tensor(b.const(x, to))
    if to is F64 and is_untyped(x):
        current().require_f64()
    value = to_tensor(x).handle
    if isinstance(value.element, DType) and isinstance(to, DType):
        return tensor(b.cast(value, to))
    if "float" in (value.element.kind, to.kind):
        raise error("bad-cast", f"cannot convert {value.element} to {to}")
    if isinstance(to, DType):
        return tensor(b.cast(b.bitcast(value, U64 if to is U64 else I64), to))
    return tensor(b.bitcast(value if value.element.bits == 64 else b.cast(value, I64), to))


def at_least_f32(x: tensor) -> tensor:
    """A narrow float as f32, and anything else as it is."""
    return convert(x, F32) if x._element.kind == "float" and x._element.bits < 32 else x


def reinterpret(x: tensor, to: Element) -> tensor:
    x = convert(x, F64 if to.bits == 64 else F32) if is_untyped(x) else x
    if x._element.bits != to.bits:
        message = f"cannot bitcast {x._element} to {to}: they have {x._element.bits} and {to.bits}"
        raise error("bad-cast", f"{message} bits")
    return tensor(builder().bitcast(x.handle, to))


def promote(x: DType, y: DType, *, dividing: bool = False) -> DType:
    """The type in which two run-time values meet."""
    pair = (x, y)
    if F64 in pair:
        return F64
    if F32 in pair or (dividing and (x.is_float or y.is_float)):
        return F32
    if x is y:
        return x
    if F16 in pair or BF16 in pair:
        return F16 if F16 in pair else F32
    if x.is_float and y.is_float:
        return F16
    if x.is_float or y.is_float:
        raise error("bad-type", f"{x} and {y} have no common type", "cast one of them")
    if dividing and {x.kind, y.kind} == {"signed", "unsigned"}:
        # Code that is written for Triton recognises this refusal by these words.
        hint = "Cannot use them together because they have different signedness: cast one of them"
        raise error("bad-type", f"cannot divide {x} by {y}: one is unsigned", hint)
    return max(pair, key=lambda dtype: (dtype.bits, dtype.kind != "signed"))


def _promote_with_number(dtype: DType, number: Number, *, dividing: bool) -> DType:
    own_rank = 0 if isinstance(number, bool) else 1 if isinstance(number, int) else 2
    if own_rank > _KIND_RANKS[dtype.kind]:
        return promote(dtype, _own_type(number), dividing=dividing)
    if not dtype.is_float and not fits(int(number), dtype):
        hint = f"a number takes the type of the other operand: cast that from {dtype} first"
        raise error("out-of-range", f"{describe(number)} is out of range for {dtype}", hint)
    return promote(dtype, dtype, dividing=dividing)


def unify(*operands: Operand, what: str, dividing: bool = False) -> list[tensor]:
    """Numbers and tensors of numbers, converted to their common type."""
    typed = [x for x in operands if not is_number(x)] or operands
    types = [of_kind(x, _KIND_RANKS, what).handle.dtype for x in typed]
    common = reduce(lambda x, y: promote(x, y, dividing=dividing), types)
    for number in filter(is_number, () if typed is operands else operands):
        common = _promote_with_number(common, number, dividing=dividing)
    return [convert(x, common) for x in operands]


def joint_shape(*values: tensor | Shape) -> Shape:
    given = [value.shape if isinstance(value, tensor) else value for value in values]
    try:
        return common_shape(*given)
    except ValueError:
        shapes = " and ".join(str(list(shape)) for shape in given if shape)
        hint = "sizes must be equal or 1, from the last axis on; `x[:, None]` adds an axis"
        raise error("shape-mismatch", f"the shapes {shapes} do not broadcast", hint) from None


def stretch(x: tensor, shape: Shape) -> tensor:
    """`x` broadcast to `shape`."""
    aligned = zip(reversed(x.shape), reversed(shape), strict=False)
    if len(x.shape) > len(shape) or any(old not in (1, new) for old, new in aligned):
        message = f"the shape {list(x.shape)} does not broadcast to {list(shape)}"
        raise error("shape-mismatch", message, "only axes of size 1 can be stretched")
    return tensor(builder().broadcast(x.handle, shape))


def lanewise(kind: OpDef, *operands: tensor, **attrs: Any) -> tensor:
    """An elementwise op on operands whose types are already right."""
    joint_shape(*operands)
    return tensor(builder().apply(kind, *(x.handle for x in operands), **attrs))


def divide(x: Operand, y: Operand, **attrs: str) -> tensor:
    x, y = unify(x, y, what="`/`", dividing=True)
    if x._element.kind != "float":
        x, y = (convert(each, current().default_float) for each in (x, y))
    return lanewise(ops.DIV, x, y, **attrs)


@builtin
def where(condition: Operand, x: Operand, y: Operand) -> tensor:
    """`x` where the condition holds, otherwise `y`. Both are always computed."""
    if any(isinstance(v, tensor) and isinstance(v._element, Pointer) for v in (x, y)):
        x, y = to_tensor(x), to_tensor(y)
        if x._element != y._element:
            raise error("bad-type", f"`where` cannot choose between {x._element} and {y._element}")
    else:
        x, y = unify(x, y, what="`where`")
    return lanewise(ops.SELECT, convert(condition, BOOL), x, y)
