"""Whether a graph's convolutions should work with the channels last, as Inductor always has it."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import Node


def channels_last_costs_more(graph: torch.fx.Graph, is_taken: Callable[[Node], bool]) -> bool:
    """Whether it moves more numbers than leaving the images as they are.

    With the channels last, each call transposes the weights, but for those that Tilery takes.
    Without, oneDNN transposes each convolution's operand and result. Images whose sizes vary may
    be of any size.
    """
    weights, images = 0, 0
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default):
        x, weight, y = (each.meta["val"] for each in (*node.args[:2], node))
        if not all(isinstance(each.numel(), int) for each in (x, weight, y)):
            return False
        images += x.numel() + y.numel()
        weights += weight.numel() if _needs_transposing(weight) and not is_taken(node) else 0
    return weights > images


def _needs_transposing(weight: Tensor) -> bool:
    return weight.ndim == 4 and not weight.is_contiguous(memory_format=torch.channels_last)
