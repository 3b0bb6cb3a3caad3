"""Keeps a forked child from waiting for a thread that only its parent has.

Our locks guard tables that get an entry once it is whole, so the child simply frees them. What
cannot be left half done, an import or a call of LLVM, is allowed to end before the fork.
"""

from __future__ import annotations

import _imp
import logging  # noqa: F401  # Imports need its lock, which its hook must take after ours has run.
import sys
import threading
import time
from contextlib import AbstractContextManager
from functools import cached_property
from types import FrameType
from typing import Any
from weakref import WeakSet

from tilery_compiler.system import HOST

#: A module may block while it is imported, even on the thread that forks.
_SECONDS_FOR_IMPORTS = 20

_locks: WeakSet[Any] = WeakSet()
_held: list[AbstractContextManager[Any]] = []
_forking = threading.local()


def new_lock() -> threading.RLock:
    """A reentrant lock that no other thread holds in a forked child."""
    _locks.add(lock := threading.RLock())
    return lock


def hold_during_forks(lock: AbstractContextManager[Any]) -> None:
    """For a reentrant lock under which nothing waits for other threads, or imports."""
    _held.append(lock)


def _is_importing_for_us(frame: FrameType | None) -> bool:
    is_importing = False
    while frame:
        is_importing |= frame.f_code.co_filename.startswith("<frozen importlib")
        if is_importing and str(frame.f_globals.get("__name__")).startswith("tilery"):
            return True
        frame = frame.f_back
    return False


def _others_are_importing() -> bool:
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return any(map(_is_importing_for_us, frames.values()))


def _before() -> None:
    deadline = time.monotonic() + _SECONDS_FOR_IMPORTS
    _forking.held = []
    _imp.acquire_lock()  # No import starts while it is held, and none ends.
    while _others_are_importing() and time.monotonic() < deadline:
        _imp.release_lock()
        try:
            time.sleep(0.005)
        finally:
            _imp.acquire_lock()
    for lock in _held:
        lock.__enter__()
        _forking.held.append(lock)


def _after() -> None:
    for lock in reversed(_forking.held):
        lock.__exit__(None, None, None)
    _imp.release_lock()


def _in_child() -> None:
    _after()
    for lock in [*_locks, *_property_locks()]:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()


def _property_locks() -> list[Any]:
    """In Python 3.11, each `cached_property` has one for all the instances of its class."""
    if sys.version_info >= (3, 12):
        return []
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("tilery")]
    values = (value for module in modules if module for value in vars(module).values())
    members = (m for value in values if issubclass(type(value), type) for m in vars(value).values())
    return [vars(member)["lock"] for member in members if type(member) is cached_property]


HOST.at_fork(before=_before, after_in_parent=_after, after_in_child=_in_child)
