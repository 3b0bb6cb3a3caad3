"""Keeps the errors that eager PyTorch raises, and its NaNs, where Inductor would give a number."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

aten = torch.ops.aten

_DIVISIONS = (
    aten.div.Tensor_mode,
    aten.floor_divide.default,
    aten.fmod.Tensor,
    aten.remainder.Tensor,
)
#: Inductor turns the first into the second, whose indices may count from the end.
_STRICT = "aten.index_add.default", "aten.index_copy.default", "aten.index_select.default"
_LENIENT = aten.index.Tensor, aten.index_put.default


def may_divide_by_zero(node: Node) -> bool:
    """Whether it divides integers by a value that is not known yet."""
    is_division = node.target in _DIVISIONS and isinstance(node.args[1], Node)
    return is_division and not node.meta["val"].is_floating_point()


def takes_empty_moments(node: Node) -> bool:
    """Inductor's mean of nothing is 0 here, and not NaN."""
    x: Any = node.args[0] if node.target is aten.var_mean.correction else None
    return x is not None and any(isinstance(n, int) and n == 0 for n in x.meta["val"].shape)


def refuse_negative_indices(node: Node) -> None:
    """Without its sign bit, a small negative index lies beyond any array, and fails its check."""
    # The op that a node came from may be a copy, which equals nothing.
    if node.target not in _LENIENT or str(node.meta.get("original_aten")) not in _STRICT:
        return
    indices: Any = node.args[1]
    *skipped, index = indices
    value = index.meta["val"]
    with node.graph.inserting_before(node):
        cleared = index, torch.iinfo(value.dtype).max
        unsigned = node.graph.call_function(aten.bitwise_and.Scalar, cleared)
    unsigned.meta["val"] = value
    node.update_arg(1, [*skipped, unsigned])
