"""When PyTorch must see a call. PyTorch is only ever found in `sys.modules`."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any


def is_tracing() -> bool:
    """Whether PyTorch is following operations. `torch.compile` can trace this function."""
    torch = sys.modules.get("torch")
    return torch is not None and bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch.autograd.forward_ad._current_level >= 0
    )


def is_autocasting() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch._C._is_any_autocast_enabled())


def needs_pytorch(values: Iterable[Any]) -> bool:
    """Whether one of them is a tensor that needs a gradient, or is more than plain memory."""
    if (torch := sys.modules.get("torch")) is None:
        return False
    for value in values:
        if isinstance(value, torch.Tensor) and (
            (value.requires_grad and torch.is_grad_enabled())
            or value.is_meta
            or value._python_dispatch
            or torch._C._functorch.is_functorch_wrapped_tensor(value)
        ):
            return True
    return False
