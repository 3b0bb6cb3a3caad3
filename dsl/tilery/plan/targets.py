"""Which target runs a call on host arrays."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tilery_compiler.checking import CHECKED
from tilery_compiler.settings import flag

chosen: ContextVar[str | None] = ContextVar("target", default=None)
#: The variables of the environment that `launch_target` reads.
SETTINGS = ("TILERY_TARGET", "TRITON_INTERPRET", "TILERY_CHECK")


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


def encoded_environment() -> dict[bytes, bytes] | None:
    """The dict behind `os.environ`, in which a name is found without running any Python."""
    return getattr(os.environ, "_data", None) if os.name == "posix" else None


_ENCODED_SETTINGS = frozenset(name.encode() for name in SETTINGS)


def current_target(default: str = "cpu") -> str:
    return (
        chosen.get()
        or os.environ.get("TILERY_TARGET")
        or ("interpreter" if flag("TRITON_INTERPRET") else default)
    )


def torch_on_gpu() -> Any:
    """PyTorch, if it is imported and has a GPU, and no target but `cuda` has been asked for."""
    torch = sys.modules.get("torch")
    return (
        torch if torch and current_target("cuda") == "cuda" and torch.cuda.is_available() else None
    )


def launch_target() -> str:
    """The current target, with the bounds checks that TILERY_CHECK=1 adds to compiled code."""
    if (encoded := encoded_environment()) and encoded.keys().isdisjoint(_ENCODED_SETTINGS):
        return chosen.get() or "cpu"
    name = current_target()
    return name + CHECKED if flag("TILERY_CHECK") and not checks(name) else name


def checks(target: str) -> bool:
    """Whether it checks each access against the arrays that were passed."""
    return target == "interpreter" or target.endswith(CHECKED)


def device_of(target: str) -> str:
    """The section of a spec's `launch` that applies. The interpreter runs what the CPU would."""
    return "cuda" if target.startswith(("cuda", "sim")) else "cpu"
