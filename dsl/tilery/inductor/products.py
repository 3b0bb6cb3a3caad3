"""Tilery's kernels for the products and convolutions that Inductor leaves to PyTorch's libraries.

Each takes the arguments of the call that it stands for, and raises `CallError` before it writes
anything if they do not suit it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import tilery
from tilery import ops
from tilery.inductor.contests import Contest, Rival
from tilery_compiler.diagnostics import CallError

_TYPES = torch.float32, torch.bfloat16, torch.float16
_STEPS = "STRIDE_H", "STRIDE_W", "PADDING_H", "PADDING_W", "DILATION_H", "DILATION_W"


@cache
def _kernels() -> Any:
    return tilery.load(Path(__file__).with_suffix(".tile"))


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise CallError("argument-kind", f"Tilery's kernel needs {what}")


def _require_floats(x: Tensor) -> None:
    _require(x.dtype in _TYPES, "floats of 16 or 32 bits")


def _with_axes(x: Tensor, count: int) -> Tensor:
    return x[(None,) * (count - x.ndim)]


def mm(a: Tensor, b: Tensor, *, out: Tensor) -> None:
    _require_floats(a)
    _kernels().product(a, b, c=out)


def addmm(
    addend: Tensor, a: Tensor, b: Tensor, *, alpha: float = 1, beta: float = 1, out: Tensor
) -> None:
    _require_floats(a)
    _require(alpha == beta == 1, "an `alpha` and a `beta` of 1")
    _kernels().product(a, b, _with_axes(addend, 2), c=out)


def bmm(a: Tensor, b: Tensor, *, out: Tensor) -> None:
    _require_floats(a)
    _kernels().batched_product(a, b, c=out)


def frozen_linear(x: Tensor, packed: Tensor, weight: Tensor, bias: Tensor | None, rows: int) -> Any:
    """Only MKL can read `packed`."""
    return _kernels().product(x, weight.t(), None if bias is None else bias[None])


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, None]:
    """Makes no second result, so it serves only where no backward pass follows."""
    _require(dropout_p == 0, "no dropout")
    bias = None if attn_mask is None else _with_axes(attn_mask, q.ndim)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    return ops.attention(q, k, v, bias, scale, CAUSAL=is_causal, o=torch.empty_like(q)), None


def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    groups: int,
    output_padding: Sequence[int],
    layout: torch.memory_format,
) -> Tensor:
    """`layout` is that of the result."""
    _require_floats(x)
    _require(x.ndim == 4 and not transposed, "images, and a convolution that is not transposed")
    is_depthwise = 1 < groups == x.shape[1] == weight.shape[0]
    _require(groups == 1 or is_depthwise, "one group, or one for each channel")
    if is_depthwise and layout == torch.channels_last:
        # Vectors run along the channels, so these few weights should lie that way too.
        weight = weight.permute(1, 2, 3, 0).contiguous().permute(3, 0, 1, 2)
    shape = _convolved(x, weight, stride, padding, dilation)
    y = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)
    steps = dict(zip(_STEPS, (*stride, *padding, *dilation), strict=True))
    _kernels().convolution(x, weight, bias, y=y, DEPTHWISE=is_depthwise, **steps)
    return y


def _convolved(x: Tensor, weight: Tensor, *steps: Sequence[int]) -> tuple[int, ...]:
    """The shape of the result, for a stride, a padding and a dilation."""
    axes = zip(x.shape[2:], weight.shape[2:], *steps, strict=True)
    sides = ((n + 2 * pad - gap * (taps - 1) - 1) // step + 1 for n, taps, step, pad, gap in axes)
    return x.shape[0], weight.shape[0], *sides


# The multiply-adds of each kind of call.


def _of_product(*operands: Tensor, out: Tensor, **_: Any) -> int:
    return out.numel() * operands[-1].shape[-2]


def _of_frozen_linear(x: Tensor, packed: Tensor, weight: Tensor, *_: Any) -> int:
    return x.numel() * weight.shape[0]


def _of_attention(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0, is_causal: bool = False, **_: Any
) -> int:
    keys = min(q.shape[-2], k.shape[-2]) // 2 if is_causal else k.shape[-2]
    return math.prod(q.shape[:-1]) * keys * (q.shape[-1] + v.shape[-1])


def _of_convolution(x: Tensor, weight: Tensor, *_: Any, **keywords: Any) -> int:
    steps = (keywords[name] for name in ("stride", "padding", "dilation"))
    return math.prod(_convolved(x, weight, *steps)) * math.prod(weight.shape[1:])


#: By the name under which Inductor's code calls PyTorch's.
KERNELS = {
    "extern_kernels.mm": Rival(mm, _of_product),
    "extern_kernels.addmm": Rival(addmm, _of_product),
    "extern_kernels.bmm": Rival(bmm, _of_product),
    # Its compiles are slower than a product's, and few layers can share one.
    "extern_kernels.convolution": Rival(convolution, _of_convolution, least_gain=400e-6),
    "torch.ops.mkl._mkl_linear.default": Rival(frozen_linear, _of_frozen_linear),
    "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default": Rival(
        attention, _of_attention
    ),
}


def product(
    name: str, theirs: Callable[..., Any], choice: str, *, varies: bool, **fixed: Any
) -> Contest:
    """What one place in a graph calls. `varies` says whether its sizes or strides can change.

    Only Tilery's kernel gets the keywords in `fixed`.
    """
    return Contest(KERNELS[name], theirs, choice == "fastest", varies, fixed)
