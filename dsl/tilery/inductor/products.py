"""Pairs the products that Inductor leaves to PyTorch's libraries with Tilery's rivals.

A rival takes the arguments of the call that it stands for, and gives a function that makes
calls with those sizes and strides. Either may raise `CallError`, before it writes anything, if they
do not suit it. Further keywords are an epilogue and the arrays that it reads, and where to keep the
packed weights if they are constant.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilery import cdiv, ops
from tilery.inductor import convolutions, matrices, templates
from tilery.inductor.constants import PackedWeights
from tilery.inductor.contests import Contest, require
from tilery.inductor.epilogues import Epilogue

#: Of attention's queries and keys.
_SHORT_BLOCK, _LONG_BLOCK = 32, 128
#: The tile of an epilogue that is a kernel of its own.
_ROWS, _COLUMNS = 16, 512


def attention(*_: Any, **__: Any) -> Callable[..., Any]:
    return _attend


def _attend(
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
    bias = None if attn_mask is None else matrices.with_axes(attn_mask, q.ndim)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    # The library's blocks are long, and it works through their padding.
    lengths = q.shape[-2], k.shape[-2]
    is_wasteful = min(lengths) >= _SHORT_BLOCK and any(-n % _LONG_BLOCK > n // 4 for n in lengths)
    blocks = {"BM": _SHORT_BLOCK, "BN": _SHORT_BLOCK} if is_wasteful else {}
    o = torch.empty_like(q)
    return ops.attention(q, k, v, bias, scale, CAUSAL=is_causal, o=o, **blocks), None


class Rivals(NamedTuple):
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    #: A letter for each axis of the result, if they take an epilogue, and that of the columns.
    axes: str = ""
    column: str = ""
    #: The place of the operand that they pack, if it is constant.
    weight: int | None = None


_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
CONVOLUTION = "convolution"
#: By the name under which Inductor's code would call PyTorch's.
KERNELS = {
    "extern_kernels.mm": Rivals(matrices.mm, matrices.pytorch_mm, "mn", "n", weight=1),
    "extern_kernels.addmm": Rivals(matrices.mm, matrices.pytorch_mm, "mn", "n", weight=2),
    "extern_kernels.bmm": Rivals(matrices.bmm, torch.bmm, "bmn", "n"),
    CONVOLUTION: Rivals(
        convolutions.convolution, convolutions.pytorch_convolution, "bfpq", "f", weight=1
    ),
    f"torch.ops.{_ATTENTION}": Rivals(attention, _ATTENTION),
}


def product(
    name: str, choice: str, text: tuple[Any, ...], *, varies: bool, is_constant: bool
) -> Contest:
    """What one place in a graph calls. `varies` says whether its sizes or strides can change.

    `text` is its epilogue, and `is_constant` is about its weights.
    """
    ours, theirs, axes, column, weight = KERNELS[name]
    epilogue, packed = Epilogue(*text), PackedWeights() if is_constant else None
    if axes:
        ours = partial(ours, epilogue=epilogue)
    if weight is not None:
        ours, theirs = partial(ours, packed=packed), partial(theirs, packed=packed)
    after = None
    if epilogue.varying:
        theirs, after = _without(epilogue, theirs), _alone(epilogue, axes, column)
    title = KERNELS[name].ours.__name__
    return Contest(title, ours, theirs, choice == "fastest", varies, after, text, packed)


def _without(epilogue: Epilogue, theirs: Callable[..., Any]) -> Callable[..., Any]:
    names = epilogue.operands
    return lambda *args, **kwargs: theirs(*args, **{k: kwargs[k] for k in kwargs if k not in names})


def _alone(epilogue: Epilogue, axes: str, column: str) -> Callable[..., None]:
    """The epilogue as a kernel of its own, for PyTorch's result and the keywords of its call."""
    template, names = templates.alone(axes, column), epilogue.operands

    def call(result: Tensor, keywords: dict[str, Any]) -> None:
        columns = max(result.shape[axes.index(column)], 1)
        grid = cdiv(columns, _COLUMNS), cdiv(result.numel() // columns, _ROWS)
        operands = (keywords[name] for name in names)
        templates.kernel(template, epilogue)[grid](result, *operands, _ROWS, _COLUMNS)

    return call
