"""Postpones the compiles of several kernels, so that they can run side by side."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from operator import attrgetter

from tilery_compiler.driver import Compilation

_finisher = ContextVar[Callable[[Compilation], object]]("finisher", default=attrgetter("loadable"))


def finish(compilation: Compilation) -> None:
    """Makes its code, unless that is being postponed."""
    _finisher.get()(compilation)


@contextmanager
def postponing(take: Callable[[Compilation], None] = lambda _: None) -> Iterator[None]:
    """Within the block, a warm-up only lowers its kernel, and hands it to `take`."""
    token = _finisher.set(take)
    try:
        yield
    finally:
        _finisher.reset(token)
