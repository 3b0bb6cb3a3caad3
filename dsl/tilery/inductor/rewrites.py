"""Rewrites of a graph that spare work, and change a result only by rounding."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.proxy import GraphAppendingTracer

from tilery_compiler.graphs import reachable

aten = torch.ops.aten

#: What these give, or accept, depends on how their operand lies in memory.
_SEE_LAYOUTS = (
    aten.as_strided.default,
    aten.as_strided_copy.default,
    aten.as_strided_scatter.default,
    aten.resize.default,
    aten.resize_as.default,
    aten.view.dtype,
    aten.view_as_complex.default,
)


_BAGS = aten._embedding_bag.default, aten._embedding_bag_forward_only.default
#: Their arguments after the offsets, and the reductions by their numbers.
_BAG_DEFAULTS = False, 0, False, None, False, -1
_BAG_MODES = {0: aten.sum.dim_IntList, 1: aten.mean.dim}


def _replace(node: Node, results: Node | Sequence[Node]) -> None:
    """By one node, or one for each of its results. Later passes need their example values."""
    if isinstance(results, Node):
        results.meta["val"] = node.meta["val"]
        node.replace_all_uses_with(results)
    else:
        users: list[Any] = [*node.users]
        for user in users:
            _replace(user, results[user.args[1]])
    node.graph.erase_node(node)


def split_group_moments(graph: Graph) -> None:
    """With the channels last, a group is many short runs. So each channel's moments come first."""
    traced = GraphAppendingTracer(graph).proxy
    convolves = graph.find_nodes(op="call_function", target=aten.convolution.default)
    for node in graph.find_nodes(op="call_function", target=aten.var_mean.correction):
        if str(node.meta.get("original_aten")) != "aten.native_group_norm.default":
            continue
        # Its axes are the image, the group, the channel and the pixel.
        x = node.args[0]
        if not convolves and statically_known_true(x.meta["val"].stride(3) == 1):
            continue
        with graph.inserting_before(node):
            moments = aten.var_mean.correction(traced(x), [3], correction=0, keepdim=True)
            variances, means = moments[0], moments[1]
            mean = aten.mean.dim(means, [2], True)
            gaps = aten.sub.Tensor(means, mean)
            squares = aten.add.Tensor(variances, aten.mul.Tensor(gaps, gaps))
            variance = aten.mean.dim(squares, [2], True)
        _replace(node, [variance.node, mean.node])


def multiply_patches(graph: Graph) -> None:
    """Patches that tile a plain image, as a vision transformer's do, are the rows of a product.

    Then neither the image nor the weights need their channels last. The result has them last, and
    so has much that is made from it.
    """
    traced = GraphAppendingTracer(graph).proxy
    for node in graph.find_nodes(op="call_function", target=aten.convolution.default):
        x, weight, bias, *options = node.args
        images, taps = x.meta["val"], weight.meta["val"]
        if taps.ndim != 4 or not all(isinstance(n, int) for n in (*images.shape[1:], *taps.shape)):
            continue
        filters, channels, r, s = taps.shape
        (p, below), (q, beside) = divmod(images.shape[-2], r), divmod(images.shape[-1], s)
        is_tiled = options == [[r, s], [0, 0], [1, 1], False, [0, 0], 1] and not (below or beside)
        is_plain = statically_known_true(images.stride(-1) == 1) and 0 < channels < s
        if not (is_tiled and is_plain and filters):
            continue
        if any(later.target in _SEE_LAYOUTS for later in reachable([node], attrgetter("users"))):
            continue
        with graph.inserting_before(node):
            cut = aten.reshape.default(traced(x), [-1, channels, p, r, q, s])
            patches = aten.permute.default(cut, [0, 2, 4, 1, 3, 5])
            left = aten.reshape.default(patches, [-1, channels * r * s])
            rows = aten.reshape.default(traced(weight), [filters, -1])
            right = aten.permute.default(rows, [1, 0])
            if bias:
                y = aten.addmm.default(traced(bias), left, right)
            else:
                y = aten.mm.default(left, right)
            y = aten.permute.default(aten.reshape.default(y, [-1, p, q, filters]), [0, 3, 1, 2])
        _replace(node, y.node)


def sum_equal_bags(graph: Graph) -> None:
    """Bags of embeddings that are the rows of a matrix of indices are a lookup and a reduction."""
    traced = GraphAppendingTracer(graph).proxy
    for node in [node for node in graph.nodes if node.target in _BAGS]:
        arguments: Any = (*node.args, *_BAG_DEFAULTS[len(node.args) - 3 :])
        table, indices, offsets, _, mode, _, weights, has_end, padding = arguments
        if offsets.target is not torch.ops.prims.iota.default or node.kwargs:
            continue
        start, length = offsets.kwargs["start"], offsets.kwargs["step"]
        if not (start == 0 and isinstance(length, int) and length > 0):
            continue
        count = indices.meta["val"].numel()
        is_equal = statically_known_true(count == offsets.meta["val"].numel() * length)
        is_plain = mode in _BAG_MODES and weights is None and not has_end and padding == -1
        if not (is_equal and is_plain and all(user.args[1:] == (0,) for user in node.users)):
            continue
        with graph.inserting_before(node):
            matrix = aten.reshape.default(traced(indices), [-1, length])
            result = _BAG_MODES[mode](aten.embedding.default(traced(table), matrix), [1])
        _replace(node, [result.node])


def fold_padding(graph: Graph) -> None:
    """A convolution pads with zeros itself, if both sides are alike."""
    for node in graph.find_nodes(op="call_function", target=aten.convolution.default):
        x, _, _, _, padding, _, is_transposed, *_ = node.args
        is_fixed = all(isinstance(n, int) for n in padding)
        if x.target is aten.constant_pad_nd.default and is_fixed and not is_transposed:
            more = _margins(x)
            # A convolution refuses an image without pixels, however it pads.
            sides = x.args[0].meta["val"].shape[2:]
            has_pixels = all(statically_known_true(n > 0) for n in sides)
            if more and has_pixels and len(more) == len(padding) == len(sides):
                node.update_arg(0, x.args[0])
                node.update_arg(4, [a + b for a, b in zip(padding, more, strict=True)])
            if not x.users:
                graph.erase_node(x)


def _margins(pad: Node) -> list[int] | None:
    """For each of the last axes, the zeros that are put on both of its sides."""
    sides = zeros_added(pad)
    return sides[::-2] if sides and sides[::2] == sides[1::2] else None


def zeros_added(node: Node) -> list[int] | None:
    """If that is all that it does, how many go before and after each axis, from the last."""
    if node.target is not aten.constant_pad_nd.default or node.kwargs:
        return None
    sides: Any = node.args[1]
    is_fixed = all(isinstance(n, int) and n >= 0 for n in sides)
    return sides if is_fixed and node.args[2:] in ((), (0,)) else None
