"""Lowers the convolutions that Tilery has kernels for.

Inductor would first copy the weights to put their channels last, and the image to pad it unevenly.
Its table of lowerings serves the whole process, so ours acts only on the nodes that `take` marks.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch._inductor import config, ir
from torch._inductor.lowering import lowerings
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tilery.inductor import products, rewrites

_CONVOLUTION = torch.ops.aten.convolution.default
_TAKEN = "tilery_convolution"
_FLOATS = torch.float32, torch.bfloat16, torch.float16


def suits(node: Node) -> bool:
    """Whether it is a `conv2d` with one group, or one for each channel."""
    if node.target is not _CONVOLUTION or node.kwargs:
        return False
    arguments: Any = node.args
    stride, padding, dilation, is_transposed, _, groups = arguments[3:]
    x, weight = (operand.meta["val"] for operand in arguments[:2])
    numbers = *weight.shape, *stride, *padding, *dilation, groups
    if is_transposed or not all(isinstance(n, int) for n in numbers):
        return False
    is_plain = x.ndim == weight.ndim == 4 and len(stride) == len(padding) == len(dilation) == 2
    is_depthwise = weight.shape[:2] == (groups, 1)
    return is_plain and x.is_cpu and x.dtype in _FLOATS and (groups == 1 or is_depthwise)


def take(graph: Graph) -> None:
    for node in filter(suits, graph.find_nodes(op="call_function", target=_CONVOLUTION)):
        if node.meta.get("should_fallback") or _is_product(node):
            continue
        node.meta[_TAKEN] = True
        pad: Any = node.args[0]
        sides = rewrites.zeros_added(pad)
        if sides and len(sides) == 4 and len(pad.users) == 1 and _can_wait(pad, node):
            pad.target, pad.args = _padded, (pad.args[0], sides)


def _is_product(node: Any) -> bool:
    """Inductor makes an `mm` of it."""
    _, weight, _, stride, padding, dilation, _, _, groups = node.args
    ones = *weight.meta["val"].shape[2:], *stride, *dilation, groups
    return config.conv_1x1_as_mm and {*ones} == {1} and not any(padding)


def _can_wait(pad: Any, convolution: Node) -> bool:
    """Whether padding later gives the same, and the convolution does not refuse the image."""
    between = pad.next
    while between is not convolution and between.op == "get_attr":
        between = between.next
    has_pixels = all(statically_known_true(n > 0) for n in pad.args[0].meta["val"].shape)
    is_image = pad not in convolution.args[1:] and not pad.meta.get("should_fallback")
    return between is convolution and has_pixels and is_image


class _Padded(NamedTuple):
    image: Any
    #: The zeros on its left, right, top and bottom.
    sides: Sequence[int] = (0, 0, 0, 0)


def _padded(image: Any, sides: Sequence[int]) -> _Padded:
    return _Padded(image, sides)


_padded._inductor_lowering_function = True  # type: ignore[attr-defined]


def register() -> None:
    theirs = lowerings[_CONVOLUTION]

    def convolution(*args: Any, **kwargs: Any) -> Any:
        return (_lower if V.graph.current_node.meta.get(_TAKEN) else theirs)(*args, **kwargs)

    lowerings[_CONVOLUTION] = convolution


def _lower(x: Any, weight: Any, bias: Any, *options: Any) -> Any:
    stride, (above, beside), dilation, _, _, groups = options
    x, (left, right, top, bottom) = x if isinstance(x, _Padded) else _Padded(x)
    x.realize()
    others = (ir.ExternKernel.realize_input(each) for each in (weight, bias) if each is not None)
    inputs = [ir.ExternKernel.require_channels_last(x), *others]
    for each in inputs:
        each.freeze_layout()
    size = convert_shape_to_inductor(V.graph.current_node.meta["val"].shape)
    strides = ir.FlexibleLayout.stride_ordered(size, ir.NHWC_STRIDE_ORDER)
    layout = ir.FixedLayout(x.get_device_or_error(), x.get_dtype(), size, strides)
    padding = top + above, left + beside, bottom + above, right + beside
    keywords = {
        "stride": (*stride,),
        "padding": padding,
        "dilation": (*dilation,),
        "groups": groups,
    }
    call = ir.ExternKernelAlloc(
        layout, inputs, kwargs=keywords, python_kernel_name=products.CONVOLUTION
    )
    return ir.TensorBox.create(call)
