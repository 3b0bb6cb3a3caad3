"""Keeps what is made from a frozen graph's weights, so that it is made only once."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes


class PackedWeights:
    """For one place in a graph, by the layout that a kernel wants."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, Tensor] = {}

    def get(self, layout: Hashable, pack: Callable[[], Tensor]) -> Tensor:
        if (packed := self._kept.get(layout)) is None:
            with _disable_current_modes():
                packed = self._kept[layout] = pack()
        return packed

    def clear(self) -> None:
        self._kept.clear()


def suits_onednn(dtype: torch.dtype) -> bool:
    if not (torch._C._has_mkldnn and torch.backends.mkldnn.enabled):
        return False
    if dtype is torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    if dtype is torch.float16:
        return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
    return dtype is torch.float32
