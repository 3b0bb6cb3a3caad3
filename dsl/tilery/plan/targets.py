"""Which target runs a call on host arrays."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tilery_compiler.settings import flag

DEFAULT_TARGET = "cpu"
chosen: ContextVar[str | None] = ContextVar("target", default=None)


@contextmanager
def target(name: str) -> Iterator[None]:
    """Runs the calls within on the target `name`, in this thread or task alone."""
    from tilery_compiler.backend.target import target_named

    target_named(str(name))
    token = chosen.set(name)
    try:
        yield
    finally:
        chosen.reset(token)


def current_target(default: str = DEFAULT_TARGET) -> str:
    return (
        chosen.get()
        or os.environ.get("TILERY_TARGET")
        or ("interpreter" if flag("TRITON_INTERPRET") else default)
    )


def torch_on_gpu() -> Any:
    """PyTorch, if it is imported and has a GPU, and no target but `cuda` has been asked for."""
    from tilery_compiler.backend.target import GPU_FAMILY

    torch: Any = sys.modules.get("torch")
    is_wanted = torch and current_target(GPU_FAMILY) == GPU_FAMILY
    return torch if is_wanted and torch.cuda.is_available() else None
