"""Matrix products."""

from __future__ import annotations

import math
from typing import Any

from tilery.language import arguments
from tilery.language.context import builder, builtin, current, error
from tilery.language.semantic import convert, of_kind, reinterpret, stretch, to_tensor, where
from tilery.language.shapes import interleave, reshape, trans
from tilery.language.values import Operand, tensor
from tilery_compiler.ir import ops, rules
from tilery_compiler.ir.types import (
    BF16,
    F8E4M3,
    F8E5M2,
    F16,
    F32,
    F64,
    I32,
    I64,
    U8,
    U16,
    DType,
    Shape,
)

_SCALED_FORMATS = {"e4m3": F8E4M3, "e5m2": F8E5M2, "bf16": BF16, "fp16": F16}
# A precision that we lack is served by a finer one.
_DEFAULT_PRECISION = "TRITON_F32_DEFAULT or `default_dot_input_precision`"
_PRECISIONS = {name: name for name in ops.DOT_PRECISIONS} | {"bf16x3": "tf32x3", "bf16x6": "ieee"}


@builtin
def dot(
    input: Operand,
    other: Operand,
    acc: Operand = None,
    input_precision: Any = None,
    allow_tf32: Any = None,
    max_num_imprecise_acc: Any = None,
    out_dtype: Any = None,
) -> tensor:
    """The matrix product over the last two axes, added to `acc` if that is given."""
    a, b = (of_kind(x, rules.NUMBERS, "`dot`") for x in (input, other))
    shape = _product_shape(a, b)
    if a._element != b._element:
        if not all(x._element.kind == "float" and x._element.bits == 8 for x in (a, b)):
            message = f"`dot` needs operands of one type, not {a._element} and {b._element}"
            raise error("dot-type", message, "cast one of them, as in `dot(a.to(b.dtype), b)`")
        a, b = convert(a, F16), convert(b, F16)
    operand = a.handle.dtype
    wide = operand.bits == 64
    summed = (F64 if wide else F32) if operand.is_float else (I64 if wide else I32)
    start = None if acc is None else to_tensor(acc)
    result = _result_type(operand, summed, start, out_dtype)
    if start is not None and (start._element, start.shape) != (result, shape):
        message = f"the accumulator of this `dot` must be {result}{list(shape)}, not {start}"
        raise error("dot-type" if start.shape == shape else "dot-shape", message)
    total = stretch(convert(0 if start is None else start, summed), shape)
    precision = _precision(input_precision, allow_tf32)
    handles = (a.handle, b.handle, total.handle)
    product = builder().emit(ops.DOT, *handles, precision=precision if operand is F32 else "ieee")
    return convert(tensor(product), result)


def _product_shape(a: tensor, b: tensor) -> Shape:
    if len(a.shape) != len(b.shape) or len(a.shape) < 2:
        hint = "`v[None, :]` makes a row and `v[:, None]` a column; `sum(a * b)` takes two vectors"
        raise error("dot-shape", "`dot` needs two matrices, or two batches of one rank", hint)
    if a.shape[-1] != b.shape[-2]:
        message = f"inner dimensions of `dot` differ: {a.shape[-1]} and {b.shape[-2]}"
        hint = "the left tile needs as many columns as the right has rows"
        raise error("dot-shape", message, hint)
    if a.shape[:-2] != b.shape[:-2]:
        message = f"batch dimensions of `dot` differ: {list(a.shape[:-2])} and {list(b.shape[:-2])}"
        raise error("dot-shape", message, "`broadcast_to` repeats a matrix")
    return (*a.shape[:-1], b.shape[-1])


def _result_type(operand: DType, summed: DType, start: tensor | None, out_dtype: Any) -> DType:
    """Only narrow floats have a choice. As in Triton, the others ignore `out_dtype`."""
    asked = start._element if start is not None else summed
    if out_dtype is not None:
        asked = arguments.number_type(out_dtype)
    choices = (BF16,) if operand is BF16 else (F16, BF16) if operand.is_narrow_float else ()
    return next((dtype for dtype in choices if dtype is asked), summed)


def _precision(input_precision: Any, allow_tf32: Any) -> str:
    if input_precision is not None and allow_tf32 is not None:
        raise error("bad-argument", "give `input_precision` or `allow_tf32`, not both")
    if input_precision is not None:
        name = arguments.text(input_precision, "`input_precision`").lower()
        return _PRECISIONS[arguments.choice(name, _PRECISIONS, "`input_precision`")]
    # As in Triton, the setting also overrides `allow_tf32`.
    if not current().in_tile_source and (name := current().dot_precision.lower()):
        return _PRECISIONS[arguments.choice(name, _PRECISIONS, _DEFAULT_PRECISION)]
    if allow_tf32 is None:
        return "ieee" if current().in_tile_source else "tf32"
    return "tf32" if arguments.flag(allow_tf32, "`allow_tf32`") else "ieee"


@builtin
def dot_scaled(
    lhs: Operand,
    lhs_scale: Operand,
    lhs_format: Any,
    rhs: Operand,
    rhs_scale: Operand,
    rhs_format: Any,
    acc: Operand = None,
    fast_math: Any = False,
    lhs_k_pack: Any = True,
    rhs_k_pack: Any = True,
    out_dtype: Any = None,
) -> tensor:
    """The f32 product of matrices in microscaling formats: groups along K share a scale."""
    left = _decoded(to_tensor(lhs), lhs_scale, lhs_format, lhs_k_pack)
    right = _decoded(trans(rhs), rhs_scale, rhs_format, rhs_k_pack)
    return dot(left, trans(right), acc, "ieee")


def _decoded(rows: tensor, scale: Operand, format: object, packed_along_k: object) -> tensor:
    """An operand with K last, in f32."""
    name = arguments.choice(format, ("e2m1", *_SCALED_FORMATS), "the format")
    if rows._element.kind == "float" and rows._element is not _SCALED_FORMATS.get(name):
        hint = "pass a tile of that type, or its bits as integers"
        raise error("dot-type", f"a tile of {rows._element} is not in the format {name}", hint)
    if name != "e2m1":
        values = convert(reinterpret(rows, _SCALED_FORMATS[name]), F32)
    elif arguments.flag(packed_along_k, "`k_pack`"):
        values = _unpacked_e2m1(rows)
    else:
        values = trans(_unpacked_e2m1(trans(rows)))
    if scale is None:
        return values
    factors = to_tensor(scale)
    if factors._element.kind != "float":
        exponent = convert(reinterpret(factors, U8), I32)
        power = where(exponent == 0, 2.0**-127, reinterpret(exponent << 23, F32))
        factors = where(exponent == 255, math.nan, power)
    groups = reshape(values, *factors.shape, -1)
    return reshape(groups * convert(factors, F32)[..., None], values.shape)


def _unpacked_e2m1(pairs: tensor) -> tensor:
    """Two 4-bit floats a byte, the low half first."""
    byte = convert(reinterpret(pairs, U8), U16)
    codes = interleave(byte & 15, byte >> 4)
    # The same bits at the foot of an f16's exponent are the number divided by 2**14.
    return convert(reinterpret((codes & 8) << 12 | (codes & 7) << 9, F16), F32) * 2.0**14
