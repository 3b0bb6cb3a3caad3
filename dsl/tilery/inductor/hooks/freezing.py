"""Keeps frozen products and convolutions as they are, so that either kernel can pack the weights.

Inductor would turn them into calls of oneDNN and MKL, with weights that only those can read. Its
patterns serve the whole process, so they stand back only while one of our compiles runs.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._inductor.fx_passes import freezing_patterns

from tilery.inductor.hooks import convolutions

#: The names of the checks of those patterns.
_PACKING = "_is_packable_linear", "_is_packable_convolution"


def register(takes_products: Callable[[], bool]) -> None:
    freezing_patterns.lazy_init()
    for patterns in freezing_patterns.pass_patterns:
        entries: list[Any] = [entry for some in patterns.patterns.values() for entry in some]
        for entry in entries:
            if getattr(entry.extra_check, "__name__", None) in _PACKING:
                entry.extra_check = partial(_packs, takes_products, entry.extra_check)


def _packs(takes_products: Callable[[], bool], check: Callable[[Any], bool], match: Any) -> bool:
    node = match.output_node()
    is_ours = node.target is not torch.ops.aten.convolution.default or convolutions.suits(node)
    return not (takes_products() and is_ours) and check(match)
