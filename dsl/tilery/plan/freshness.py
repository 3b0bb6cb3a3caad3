"""Whether what a lowering read from Python still holds, in this process or in a later one.

A `SourceWatch` checks it before each launch. For a later process, a `ValueDescriber` writes it down
as a trail: each step reads a name from what the trail has reached, and must find the same.
"""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable, Iterable
from functools import partial
from types import ModuleType
from typing import Any, TypeAlias

from tilery import language
from tilery.frontend.definitions import Definition, definition_of
from tilery.frontend.dependencies import Dependencies, Dependency
from tilery.frontend.python_source import PythonFunction
from tilery.frontend.specialization import Runtime, Shaped
from tilery.frontend.tile_file import TileFile, TileHelper
from tilery.language.constants import constexpr, plain
from tilery_compiler.cache import digest
from tilery_compiler.ir.types import DType

#: The number of what is read from, the name that is read, and a description of what was found.
Trail: TypeAlias = list[tuple[int, str, str]]

_DATA = (type(None), bool, int, float, str, bytes, DType, Runtime, language.PropagateNan)
#: What these give depends on their arguments alone. `getattr` would read unseen.
_PURE_NAMES = "abs all any bool divmod enumerate float int isinstance len list max min pow print"
_PURE_NAMES += " range reversed round slice str sum tuple zip"
_PURE = frozenset(id(getattr(builtins, name)) for name in _PURE_NAMES.split())


class SourceWatch:
    """The Python values that compiled code was made from."""

    def __init__(self) -> None:
        self._reads: dict[tuple[int, str], Dependency] = {}

    def add(self, dependencies: Dependencies, functions: Iterable[object]) -> None:
        reads = dependencies.reads
        fixed = {id(read.value) for read in reads.values() if _is_our_module(read.value)}
        new = {key: read for key, read in reads.items() if key[0] not in fixed}
        for function in (f for f in functions if isinstance(f, PythonFunction)):
            read = Dependency(function.name, function.text, partial(getattr, function, "_text"))
            new[id(function), "def"] = read
        # The first value stands, since older code was made from it. Launches read without a lock.
        self._reads = new | self._reads

    @property
    def reads(self) -> Iterable[Dependency]:
        return self._reads.values()

    def changed(self) -> str | None:
        """The name of something that is no longer as it was."""
        for read in self._reads.values():
            try:
                now, then = read.read(), read.value
            except Exception:  # Lowering again will show the user why.
                return read.name
            is_same = now is then or (now.__class__ is constexpr and now.value is then)
            if not (is_same or read.is_current()):
                return read.name
        return None


def _is_our_module(value: object) -> bool:
    return isinstance(value, ModuleType) and value.__name__.split(".")[0] in ("tilery", "triton")


class Indescribable(Exception):
    """Nothing but running it tells what this value does."""


class ValueDescriber:
    """Describes values alike only if they lower alike, given what is then read from them."""

    def __init__(self) -> None:
        #: What names can be read from, in the order in which it was met.
        self.owners: list[Any] = []
        self._numbers: dict[int, int] = {}

    def copy(self) -> ValueDescriber:
        other = ValueDescriber()
        other.owners, other._numbers = self.owners.copy(), self._numbers.copy()
        return other

    def describe(self, value: Any) -> str:
        if type(value) is float:
            return f"{value!r}{math.copysign(1, value):+}"
        if type(value) in _DATA or isinstance(value, Shaped | language.dtype):
            return f"{type(value).__name__}:{value!r}"
        if type(value) is tuple:
            return f"({','.join(map(self.describe, value))})"
        value = definition_of(value)
        if id(value) in self._numbers:
            return f"#{self._numbers[id(value)]}"
        self._numbers[id(value)] = len(self.owners)
        self.owners.append(value)
        return self._describe_owner(value)

    def _describe_owner(self, value: Any) -> str:
        if isinstance(value, PythonFunction):
            defaults = self.describe(plain(tuple(value.defaults().items())))
            return digest(value.place, value.text, defaults)
        if isinstance(value, TileHelper):
            return digest(value.name, _describe_file(value.file))
        if isinstance(file := getattr(value, "__tile_file__", None), TileFile):
            return _describe_file(file)
        if isinstance(value, ModuleType):
            return f"module {value.__name__}"
        home = str(getattr(value, "__module__", "")) if callable(value) else ""
        if id(value) in _PURE or home == "math" or home.startswith("tilery.language."):
            # A built-in is described by its name, if its module really holds it under that.
            name = getattr(value, "__name__", "")
            if getattr(__import__(home, fromlist=["_"]), name, None) is value:
                return f"{home}.{name}"
        raise Indescribable

    def trail(self, dependencies: Dependencies) -> Trail:
        steps = []
        for (owner, name), read in dependencies.reads.items():
            if owner not in self._numbers or not name.isidentifier():
                raise Indescribable
            steps.append((self._numbers[owner], name, self.describe(read.value)))
        return steps

    def follow(self, trail: Trail) -> Dependencies | None:
        """What lowering would read again, if all of it is as the trail says."""
        found = Dependencies()
        for number, name, description in trail:
            owner = self.owners[number]
            read: Callable[[], object] = partial(getattr, owner, name)
            if isinstance(owner, Definition):
                read = partial(owner.lookup, name)
            try:
                value = plain(read())
                if self.describe(value) != description:
                    return None
            except Exception:  # Lowering will show the user why.
                return None
            found.reads[id(owner), name] = Dependency(name, value, read)
        return found


def _describe_file(file: TileFile) -> str:
    return digest(*(part for source in file.sources for part in (source.name, source.text)))
