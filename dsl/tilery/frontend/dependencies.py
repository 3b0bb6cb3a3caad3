"""What a lowering read from Python, so that a runtime can tell when its result is out of date."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from tilery.frontend.definitions import Definition
from tilery.language.constants import plain


class Dependency(NamedTuple):
    """A global, an attribute, an item or a function's result: as it was, and how to get it now."""

    name: str
    value: object
    read: Callable[[], object]

    def is_current(self) -> bool:
        try:
            return same_constant(plain(self.read()), self.value)
        except Exception:  # Lowering again will show the user why.
            return False


@dataclass
class Dependencies:
    #: By the identity of their owner, and their name.
    reads: dict[tuple[int, str], Dependency] = field(default_factory=dict)
    #: The kernel and each helper that it called.
    definitions: set[Definition] = field(default_factory=set)


def same_constant(x: object, y: object) -> bool:
    """Whether two compile-time values compile alike: 1 is not 1.0, nor 0.0 -0.0, and NaN is NaN."""
    if x is y or type(x) is not type(y):
        return x is y
    if isinstance(x, tuple) and isinstance(y, tuple):
        return len(x) == len(y) and all(map(same_constant, x, y))
    return repr(x) == repr(y) if isinstance(x, float) else (x == y) is True
