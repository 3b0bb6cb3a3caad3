"""Postpones the compiles of several kernels, and then overlaps them.

LLVM takes about half of the time, and runs without the GIL. So a second thread makes one kernel's
machine code during the next one's passes. More would gain nothing: llvmlite lets in one at a time.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context

from tilery_compiler.diagnostics import TileryError
from tilery_compiler.driver import Compilation

_postponed: ContextVar[list[Compilation] | None] = ContextVar("postponed", default=None)


def finish(compilation: Compilation) -> None:
    """Makes its code, unless that is being postponed."""
    if (waiting := _postponed.get()) is None:
        _ = compilation.loadable
    elif compilation not in waiting:
        waiting.append(compilation)


@contextmanager
def postponing() -> Iterator[list[Compilation]]:
    """Within the block, a warm-up only lowers its kernel, and adds it to the list."""
    waiting: list[Compilation] = []
    token = _postponed.set(waiting)
    try:
        yield waiting
    finally:
        _postponed.reset(token)


def finish_together(compilations: Iterable[Compilation]) -> None:
    """One that fails stays unfinished, and raises its error when its code is next asked for."""
    worker, last_stages = ThreadPoolExecutor(1, "tilery-compile"), []
    try:
        for compilation in compilations:
            with suppress(TileryError):
                compilation.make_all_but_loadable()
                last_stages.append(worker.submit(copy_context().run, finish, compilation))
        wait(last_stages)
    finally:
        worker.shutdown(cancel_futures=True)
