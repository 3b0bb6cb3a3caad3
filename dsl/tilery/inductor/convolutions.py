"""`conv2d` with the channels last, in Tilery's kernels and in PyTorch's.

`padding` has the zeros before the first row and column, and then those after the last.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilery import cdiv
from tilery.inductor import panels, templates
from tilery.inductor.constants import PackedWeights, suits_onednn
from tilery.inductor.contests import require
from tilery.inductor.epilogues import Epilogue
from tilery.inductor.panels import Tasks
from tilery.inductor.tensors import allocator, viewer

#: With fewer channels, filters or squares, Winograd's transforms cost more than they save.
_LEAST_CHANNELS, _LEAST_SQUARES = 16, 30
_POINTS = 16
#: Of a depthwise convolution: the numbers that a chunk copies, and the pixels in a block.
_COPIED, _PIXELS = 1 << 15, (7, 6, 5, 4)
#: Its multiply-adds take as long as so many of a product's.
_DEPTHWISE_COST = 4


class _Geometry(NamedTuple):
    """Of a convolution. The shapes are those of `x` and of the weights."""

    images: Sequence[int]
    filters: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]


class _Plan(NamedTuple):
    template: str
    tasks: Tasks
    #: The size of a program's padded lines, and the arguments that describe them.
    numbers: int
    windows: tuple[Any, ...]
    #: The rows of Winograd's work arrays.
    points: int = 0


def convolution(
    x: Tensor,
    weight: Tensor,
    *_: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    packed: PackedWeights | None,
    epilogue: Epilogue,
    **__: Tensor,
) -> Callable[..., Tensor]:
    """There is one group, or one for each channel. It is called as those of `products.py` are."""
    geometry = _Geometry(x.shape, weight.shape, stride, padding, dilation)
    shape, plans = _planned(geometry, groups > 1, packed is not None)
    filters, p, q = shape[1:]
    result = allocator(shape, x.dtype, (p * q * filters, 1, q * filters, filters))
    lines, names = viewer(lambda x: x.permute(0, 2, 3, 1).flatten(2), x), epilogue.operands
    launches = [(_launch(plan, weight, packed, epilogue), plan) for plan in plans]

    def call(x: Tensor, weight: Tensor, bias: Tensor | None = None, **keywords: Any) -> Tensor:
        y = result()
        first = lines(x), bias, *[keywords[name] for name in names], y
        for launch, plan in launches:
            work = launch(weight, *first, *plan.windows)
            if plan.points and all(work[-1].tolist()):
                break
        return y

    return call


def _launch(
    plan: _Plan, weight: Tensor, packed: PackedWeights | None, epilogue: Epilogue
) -> panels.PanelLaunch:
    programs, channels = plan.tasks.programs, weight.shape[1]
    work = [allocator((programs, plan.numbers))]
    if plan.points:
        work += [
            allocator((programs * plan.points, channels + -channels % panels.RUN)),
            allocator((programs * _POINTS, channels, plan.tasks.width)),
            allocator((programs,), torch.bool),
        ]
    kernel = templates.kernel(plan.template, epilogue)
    return panels.PanelLaunch(kernel, plan.tasks, weight, packed, work, plan.points)


@lru_cache(maxsize=4096)
def _planned(
    geometry: _Geometry, is_depthwise: bool, is_packed: bool
) -> tuple[tuple[int, ...], list[_Plan]]:
    """The shape of the result, and the kernels to run until one's result can be believed."""
    (images, channels, *sides), (filters, *window), stride, padding, dilation = geometry
    taps, depth = window[1:], math.prod(window)
    require(math.prod(geometry.images) > 0 < filters * depth, "operands that are not empty")
    require(depth <= panels.MOST_DEPTH, "a smaller filter")
    spans = [gap * (count - 1) + 1 for count, gap in zip(taps, dilation, strict=True)]
    axes = zip(sides, padding[:2], padding[2:], spans, stride, strict=True)
    p, q = ((side + before + after - span) // step + 1 for side, before, after, span, step in axes)
    shape = images, filters, p, q
    if is_depthwise:
        most = max(_COPIED // (channels * math.prod(stride)), spans[0] * q)
        tasks = panels.shared_out(images * p, q, filters, _DEPTHWISE_COST * depth, most, True)
        tasks = tasks._replace(height=min(_PIXELS, key=lambda n: cdiv(q, n) * (n + 1)))
        return shape, [_plan(templates.DEPTHWISE, tasks, geometry, (p, q), spans)]
    tasks = panels.shared_out(images * p, q, filters, depth, panels.MOST_CHUNK, is_packed)
    direct = _plan(templates.CONVOLUTION, tasks, geometry, (p, q), spans)
    down, across = cdiv(p, 2), cdiv(q, 2)
    is_plain = (*taps, *stride, *dilation) == (3, 3, 1, 1, 1, 1)
    is_large = min(channels, filters) >= _LEAST_CHANNELS
    if not (is_plain and is_large and images * down * across >= _LEAST_SQUARES):
        return shape, [direct]
    most = panels.most_copied(_POINTS * channels)
    tasks = panels.shared_out(images * down, across, filters, _POINTS * channels, most, False)
    squares = geometry._replace(stride=(2, 2))
    winograd = _plan(templates.WINOGRAD, tasks, squares, (down, across), (4, 4))
    # With an odd number of rows for each point, the points fall in different sets of the cache.
    rows = cdiv(tasks.chunk * across, tasks.height) * tasks.height | 1
    return shape, [winograd._replace(points=_POINTS * rows), direct]


def _plan(
    template: str, tasks: Tasks, geometry: _Geometry, counts: Sequence[int], spans: Sequence[int]
) -> _Plan:
    """An image has so many windows of these sides."""
    (images, channels, _, _), (_, _, *taps), (down, across), padding, dilation = geometry
    height = (counts[0] - 1) * down + spans[0]
    pitch = ((counts[1] - 1) * across + spans[1]) * channels
    touched = min(cdiv(tasks.chunk - 1, counts[0]) + 1, images)
    lines = tasks.chunk * down + touched * max(spans[0] - down, 0)
    # A last block, and a last panel, read past their ends.
    spare = tasks.height * across * channels + tasks.width + panels.RUN
    # The taps in a row of a filter are one run, unless they are dilated or have one channel each.
    is_run = dilation[1] == 1 and template is not templates.DEPTHWISE
    rows, columns = range(taps[0]), range(1 if is_run else taps[1])
    runs = [r * dilation[0] * pitch + s * dilation[1] * channels for r in rows for s in columns]
    before = padding[0], padding[1] * channels
    windows = torch.tensor(runs, device="cpu"), down, across * channels, *before, height, pitch
    return _Plan(template, tasks, lines * pitch + spare, windows)


def pytorch_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    packed: PackedWeights | None,
) -> Any:
    top, left, bottom, right = padding
    if (top, left) != (bottom, right):
        x, top, left = torch.nn.functional.pad(x, (left, right, top, bottom)), 0, 0
    if packed is not None and suits_onednn(x.dtype) and x.numel():
        onednn, options = torch.ops.mkldnn, ((top, left), stride, dilation, groups)
        taps = packed.get(
            "oneDNN", lambda: onednn._reorder_convolution_weight(weight, *options, x.shape)
        )
        y = onednn._convolution_pointwise(x, taps, bias, *options, "none", [], "")
    else:
        y = torch.conv2d(x, weight, bias, stride, (top, left), dilation, groups)
    return y.contiguous(memory_format=torch.channels_last)
