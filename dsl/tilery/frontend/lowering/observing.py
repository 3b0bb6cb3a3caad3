"""Lets a tool see the value of each part of the source, in every lowering that it sets off."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from tilery.frontend.definitions import Definition
from tilery_compiler.ir.core import Value


@dataclass
class Observation:
    """One lowering, as far as it got."""

    kernel: Definition
    #: The kernel's variables at its start.
    arguments: Mapping[str, Any] = field(default_factory=dict)
    #: Each with the kernel or the helper that it stands in.
    values: list[tuple[Definition, ast.expr, Any]] = field(default_factory=list)
    is_complete: bool = False
    #: In a declared kernel, the names of the axes that a value varies along.
    axes_of: Callable[[Value], Sequence[str]] = lambda _: ()


_gathered: ContextVar[list[Observation]] = ContextVar("observations")


@contextmanager
def observations() -> Iterator[list[Observation]]:
    token = _gathered.set(found := list[Observation]())
    try:
        yield found
    finally:
        _gathered.reset(token)


def new_observation(kernel: Definition) -> Observation | None:
    """None if no tool is looking."""
    if (found := _gathered.get(None)) is None:
        return None
    found.append(Observation(kernel))
    return found[-1]
