"""The matrix product."""

from __future__ import annotations

from typing import Any

from tilery.language import arguments
from tilery.language.context import builder, builtin, current, error
from tilery.language.semantic import convert, of_kind, stretch, to_tensor
from tilery.language.values import Operand, tensor
from tilery_compiler.ir import ops, rules
from tilery_compiler.ir.types import BF16, F16, F32, F64, I32, I64, DType, Shape

# A precision that we lack is served by a finer one.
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
    if a.element != b.element:
        if not all(x.element.kind == "float" and x.element.bits == 8 for x in (a, b)):
            message = f"`dot` needs operands of one type, not {a.element} and {b.element}"
            raise error("dot-type", message, "cast one of them, as in `dot(a.to(b.dtype), b)`")
        a, b = convert(a, F16), convert(b, F16)
    operand = a.handle.dtype
    wide = operand.bits == 64
    summed = (F64 if wide else F32) if operand.is_float else (I64 if wide else I32)
    start = None if acc is None else to_tensor(acc)
    result = _result_type(operand, summed, start, out_dtype)
    if start is not None and (start.element, start.shape) != (result, shape):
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
    asked = start.element if start is not None else summed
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
    if allow_tf32 is None:
        return "ieee" if current().in_tile_source else "tf32"
    return "tf32" if arguments.flag(allow_tf32, "`allow_tf32`") else "ieee"
