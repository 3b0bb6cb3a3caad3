"""Calls the launch hooks of `CompiledKernel`, for bare kernels and ops alike."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from tilery.launch.native.guards import Observations
from tilery.runtime.compiled import CompiledKernel


def has_hooks() -> bool:
    return bool(CompiledKernel.launch_enter_hook or CompiledKernel.launch_exit_hook)


def stays_without_hooks(seen: Observations) -> bool:
    """A shortcut calls no hooks, so it holds only until one is set."""
    return not any(seen.attribute(CompiledKernel, f"launch_{at}_hook") for at in ("enter", "exit"))


@contextmanager
def announced(describe: Callable[[], dict[str, Any]]) -> Iterator[None]:
    facts = SimpleNamespace(get=describe)
    if CompiledKernel.launch_enter_hook:
        CompiledKernel.launch_enter_hook(facts)
    try:
        yield
    finally:
        if CompiledKernel.launch_exit_hook:
            CompiledKernel.launch_exit_hook(facts)
