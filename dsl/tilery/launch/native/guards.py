"""What Python's path looks at before each launch, as checks that native code can make."""

from __future__ import annotations

import builtins
import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from tilery.frontend.dependencies import Dependency
from tilery.frontend.python_source import PythonFunction
from tilery.language.constants import constexpr
from tilery.launch.native.records import SETTING_PREFIXES, Guard, Guards
from tilery_compiler.system import HOST


def environment() -> tuple[bytes, ...]:
    """The settings as C has them. `os.environ` keeps that up to date."""
    return tuple(entry for entry in HOST.environment() if entry.startswith(SETTING_PREFIXES))


class Observations:
    """Notes values as they are now. Whether they allow a shortcut must be checked afterwards."""

    def __init__(self) -> None:
        self._items: dict[tuple[int, object], Guard] = {}
        self._attributes: list[Guard] = []
        self._empty: list[Guard] = []
        self._calls: list[Guard] = []

    @property
    def guards(self) -> Guards:
        lists = self._items.values(), self._attributes, self._empty, self._calls
        return Guards(*map(tuple, lists))

    def item(self, owner: dict[Any, Any], key: object) -> Any:
        return self._items.setdefault((id(owner), key), Guard(owner, key, owner.get(key))).expected

    def attribute(self, owner: object, name: str) -> Any:
        self._attributes.append(Guard(owner, sys.intern(name), getattr(owner, name)))
        return self._attributes[-1].expected

    def is_empty(self, sequence: object) -> bool:
        self._empty.append(Guard(sequence, None, None))
        return type(sequence) in (list, tuple) and not sequence

    def call(self, function: Callable[[], object]) -> Any:
        """For a function that gives the same object while nothing changes."""
        self._calls.append(Guard(function, None, function()))
        return self._calls[-1].expected

    def read(self, read: Dependency) -> None:
        """Follows a value that a kernel was compiled from, by identity if that is enough."""
        now = read.read()
        is_wrapped = type(now) is constexpr and now.value is read.value
        if not ((now is read.value or is_wrapped) and self._place(read.read, now)):
            self.call(read.is_current)
        elif is_wrapped:
            self.attribute(now, "value")

    def _place(self, reader: Callable[[], object], now: object) -> bool:
        """Follows the place that `reader` reads, if it can tell which that is."""
        if not isinstance(reader, partial) or now is None or reader() is not now:
            return False
        if reader.func is getattr:
            return self.attribute(*reader.args) is now
        if not isinstance(owner := getattr(reader.func, "__self__", None), PythonFunction):
            return False
        function, (name,) = inspect.unwrap(owner.fn), reader.args
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if name in cells:
            return self.attribute(cells[name], "cell_contents") is now
        return (
            self.item(function.__globals__, name) is now or self.item(vars(builtins), name) is now
        )
