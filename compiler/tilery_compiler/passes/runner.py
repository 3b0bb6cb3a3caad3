"""Runs passes in order, and shows their work to whoever is watching.

with watching(lambda name, function, seconds: print(name, seconds)):
    optimize(function)
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TypeAlias

from tilery_compiler.ir.core import Dialect, Function, InvalidIR
from tilery_compiler.ir.rewrite import clone
from tilery_compiler.ir.verifier import verify

#: Changes a function in place.
Pass: TypeAlias = Callable[[Function], None]
#: Takes a pass's name, the function as it left it, and the seconds that it took.
Watcher: TypeAlias = Callable[[str, Function, float], None]

_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Meanwhile, the IR is also verified after every pass, and not only after the last."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def name_of(run: Pass) -> str:
    return (run.func if isinstance(run, partial) else run).__name__


def run_passes(
    function: Function, passes: Sequence[Pass], dialect: Dialect | None = None
) -> Function:
    """A copy of `function` after `passes`, which may bring it into a `dialect`."""
    function, watcher = clone(function), _watcher.get()
    function.dialect = dialect or function.dialect
    for run in passes:
        start = time.perf_counter()
        run(function)
        if watcher:
            watcher(name_of(run), function, time.perf_counter() - start)
            _verify(function, f"after `{name_of(run)}`")
    _verify(function, "after one of its passes; TILERY_DUMP_DIR shows which")
    return function


def _verify(function: Function, when: str) -> None:
    try:
        verify(function)
    except InvalidIR as error:
        error.add_note(f"`{function.name}` is invalid {when}")
        raise
