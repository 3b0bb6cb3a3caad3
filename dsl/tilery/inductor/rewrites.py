"""Rewrites of a graph that save passes over memory, and change no result."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node

aten = torch.ops.aten


def fold_padding(graph: Graph) -> None:
    """A convolution pads with zeros itself, if both sides are alike."""
    for node in graph.find_nodes(op="call_function", target=aten.convolution.default):
        x, _, _, _, padding, _, is_transposed, *_ = node.args
        if x.target is aten.constant_pad_nd.default and not is_transposed:
            more = _margins(x)
            if more and len(more) == len(padding) == x.meta["val"].ndim - 2:
                node.update_arg(0, x.args[0])
                node.update_arg(4, [a + b for a, b in zip(padding, more, strict=True)])
            if not x.users:
                graph.erase_node(x)


def _margins(pad: Node) -> list[int] | None:
    """For each of the last axes, the zeros that are put on both of its sides."""
    sides: Any = pad.args[1]
    is_zero = pad.args[2:] in ((), (0,)) and not pad.kwargs
    is_fixed = all(isinstance(n, int) and n >= 0 for n in sides)
    return sides[::-2] if is_zero and is_fixed and sides[::2] == sides[1::2] else None
