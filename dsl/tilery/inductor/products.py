"""Tilery's kernels for the products that Inductor leaves to PyTorch's libraries.

Each takes the arguments of the call that it stands for, and raises `CallError` before it writes
anything if they do not suit it. Its further keywords are an epilogue and the arrays that it reads.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilery import cdiv, ops
from tilery.inductor import convolutions, templates
from tilery.inductor.contests import Contest, Rival, require, require_floats
from tilery.inductor.epilogues import Epilogue
from tilery.inductor.shares import shared_out

#: The tiles of a large product. Its three operands fit the second-level cache.
_HEIGHTS, _WIDTH, _DEPTH = (132, 204), 192, 128
_SHORT_SIDE = 96
#: Of attention's queries and keys.
_SHORT_BLOCK, _LONG_BLOCK = 32, 128
#: The tile of an epilogue that is a kernel of its own.
_ROWS, _COLUMNS = 16, 512


def _with_axes(x: Tensor, count: int) -> Tensor:
    return x[(None,) * (count - x.ndim)]


def _multiply(
    a: Tensor,
    b: Tensor,
    addend: Tensor | None,
    y: Tensor,
    epilogue: Epilogue,
    operands: dict[str, Tensor],
) -> None:
    require_floats(a)
    addend = None if addend is None else _with_axes(addend, 2)
    depth, columns = b.shape
    rows = math.prod(a.shape[:-1])
    if min(rows, columns, depth) < _SHORT_SIDE:
        templates.kernel(templates.PRODUCT, epilogue)(a, b, addend, y=y, **operands)
        return
    grid, height, width = shared_out(rows, columns, _HEIGHTS[-1], _WIDTH)
    tile = next(most for most in _HEIGHTS if height <= most), _WIDTH, _DEPTH
    kernel = templates.kernel(templates.LARGE_PRODUCT, epilogue)
    kernel[grid](a, b, addend, *operands.values(), y, height, width, *tile)


def mm(a: Tensor, b: Tensor, *, out: Tensor, epilogue: Epilogue, **operands: Tensor) -> None:
    _multiply(a, b, None, out, epilogue, operands)


def addmm(
    addend: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1,
    beta: float = 1,
    out: Tensor,
    epilogue: Epilogue,
    **operands: Tensor,
) -> None:
    require(alpha == beta == 1, "an `alpha` and a `beta` of 1")
    _multiply(a, b, addend, out, epilogue, operands)


def bmm(a: Tensor, b: Tensor, *, out: Tensor, epilogue: Epilogue, **operands: Tensor) -> None:
    require_floats(a)
    templates.kernel(templates.BATCHED_PRODUCT, epilogue)(a, b, y=out, **operands)


def frozen_linear(
    x: Tensor,
    packed: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    rows: int,
    *,
    epilogue: Epilogue,
    **operands: Tensor,
) -> Any:
    """Only MKL can read `packed`."""
    y = x.new_empty(*x.shape[:-1], len(weight))
    _multiply(x, weight.t(), bias, y, epilogue, operands)
    return y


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
    require(dropout_p == 0, "no dropout")
    bias = None if attn_mask is None else _with_axes(attn_mask, q.ndim)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    # The library's blocks are long, and it works through their padding.
    lengths = q.shape[-2], k.shape[-2]
    is_wasteful = min(lengths) >= _SHORT_BLOCK and any(-n % _LONG_BLOCK > n // 4 for n in lengths)
    blocks = {"BM": _SHORT_BLOCK, "BN": _SHORT_BLOCK} if is_wasteful else {}
    o = torch.empty_like(q)
    return ops.attention(q, k, v, bias, scale, CAUSAL=is_causal, o=o, **blocks), None


# The multiply-adds of each kind of call.


def _of_product(*operands: Tensor, out: Tensor, **_: Any) -> int:
    return out.numel() * operands[-1].shape[-2]


def _of_frozen_linear(x: Tensor, packed: Tensor, weight: Tensor, *_: Any, **__: Any) -> int:
    return x.numel() * weight.shape[0]


def _of_attention(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0, is_causal: bool = False, **_: Any
) -> int:
    keys = min(q.shape[-2], k.shape[-2]) // 2 if is_causal else k.shape[-2]
    return math.prod(q.shape[:-1]) * keys * (q.shape[-1] + v.shape[-1])


#: By the name under which Inductor's code calls PyTorch's.
KERNELS = {
    "extern_kernels.mm": Rival(mm, _of_product, "mn"),
    "extern_kernels.addmm": Rival(addmm, _of_product, "mn"),
    "extern_kernels.bmm": Rival(bmm, _of_product, "bmn"),
    "extern_kernels.convolution": Rival(
        convolutions.convolution, convolutions.multiply_adds, "bfpq"
    ),
    "torch.ops.mkl._mkl_linear.default": Rival(frozen_linear, _of_frozen_linear, "mn"),
    "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default": Rival(
        attention, _of_attention
    ),
}


def product(
    name: str,
    theirs: Callable[..., Any],
    choice: str,
    text: tuple[Any, ...],
    *,
    varies: bool,
    **fixed: Any,
) -> Contest:
    """What one place in a graph calls. `varies` says whether its sizes or strides can change.

    `text` is its epilogue. Only Tilery's kernel gets the keywords in `fixed`.
    """
    ours, epilogue = KERNELS[name], Epilogue(*text)
    if ours.axes:
        fixed["epilogue"] = epilogue
    if epilogue.varying:
        inner = 1 if fixed.get("layout") is torch.channels_last else -1
        theirs = _followed(theirs, epilogue, ours.axes, inner)
    return Contest(ours, theirs, choice == "fastest", varies, fixed)


def _followed(
    theirs: Callable[..., Tensor], epilogue: Epilogue, axes: str, inner: int
) -> Callable[..., Any]:
    """PyTorch's kernel, and then the epilogue as a kernel of its own. Axis `inner` is dense."""
    template, names = templates.alone(axes, axes[inner]), epilogue.operands

    def call(*args: Any, **kwargs: Any) -> Tensor:
        operands = [kwargs.pop(name) for name in names]
        result = theirs(*args, **kwargs)
        columns = max(result.shape[inner], 1)
        grid = cdiv(columns, _COLUMNS), cdiv(result.numel() // columns, _ROWS)
        templates.kernel(template, epilogue)[grid](result, *operands, _ROWS, _COLUMNS)
        return result

    return call
