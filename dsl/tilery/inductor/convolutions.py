"""Tilery's kernels for `conv2d`. They are fast with the channels last, as Inductor puts them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilery import cdiv
from tilery.inductor import templates
from tilery.inductor.contests import require, require_floats
from tilery.inductor.epilogues import Epilogue
from tilery.inductor.shares import shared_out

#: A program's tile. Its three operands fit the second-level cache.
_TILE = _PIXELS, _FILTERS, _RUN = 204, 64, 192
_CHANNELS, _UNROLLED_TAPS = 48, 9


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
    epilogue: Epilogue,
    **operands: Tensor,
) -> Tensor:
    """`layout` is that of the result."""
    require_floats(x)
    require(x.ndim == 4 and not transposed, "images, and a convolution that is not transposed")
    require(x.numel() > 0 < weight.numel(), "operands that are not empty")
    # With floats of 16 bits, PyTorch may be slower still.
    require(layout is torch.channels_last or x.itemsize < 4, "the channels last")
    is_depthwise = 1 < groups == x.shape[1] == weight.shape[0]
    require(groups == 1 or is_depthwise, "one group, or one for each channel")
    images, filters, rows, columns = shape = _convolved(x, weight, stride, padding, dilation)
    y = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)
    rest = bias, *operands.values(), y, *stride, *padding, *dilation
    if is_depthwise:
        taps = weight[:, 0].permute(1, 2, 0).contiguous()
        grid = cdiv(filters, _CHANNELS), images * rows
        unrolled = len(taps) if taps.numel() <= _UNROLLED_TAPS * filters else 1
        templates.kernel(templates.DEPTHWISE, epilogue)[grid](x, taps, *rest, _CHANNELS, unrolled)
        return y
    runs = weight.permute(0, 2, 3, 1)
    runs = runs.flatten(2).unsqueeze(2) if dilation[1] == 1 else runs
    grid, *share = shared_out(images * rows * columns, filters, _PIXELS, _FILTERS)
    kernel = templates.kernel(templates.CONVOLUTION, epilogue)[grid]
    kernel(x.permute(0, 2, 3, 1).flatten(2), runs, *rest, x.shape[1], *share, *_TILE)
    return y


def _convolved(x: Tensor, weight: Tensor, *steps: Sequence[int]) -> tuple[int, ...]:
    """The shape of the result, for a stride, a padding and a dilation."""
    axes = zip(x.shape[2:], weight.shape[2:], *steps, strict=True)
    sides = ((n + 2 * pad - gap * (taps - 1) - 1) // step + 1 for n, taps, step, pad, gap in axes)
    return x.shape[0], weight.shape[0], *sides


def multiply_adds(x: Tensor, weight: Tensor, *_: Any, **keywords: Any) -> int:
    steps = (keywords[name] for name in ("stride", "padding", "dilation"))
    return math.prod(_convolved(x, weight, *steps)) * math.prod(weight.shape[1:])
