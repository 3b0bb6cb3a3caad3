"""A kernel or a helper as lowering sees it, whichever language it was written in."""

from __future__ import annotations

import ast
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from tilery.frontend.nodes import span_of
from tilery.language.context import current
from tilery_compiler.diagnostics import Span


class Definition(ABC):
    #: The languages differ in a few defaults: see `docs/reference/language.md`.
    language: Literal["tile", "python"]

    @property
    @abstractmethod
    def node(self) -> ast.FunctionDef: ...

    @abstractmethod
    def lookup(self, name: str) -> object:
        """What a name that the body does not assign stands for. Raises KeyError."""

    @abstractmethod
    def visible_names(self) -> Iterable[str]:
        """The names that `lookup` knows, for hints."""

    def __call__(self, *arguments: object, **keywords: object) -> Any:
        """Lets Python that runs while a kernel compiles call a helper. Raises at other times."""
        return current().call(self, arguments, keywords)

    def defaults(self) -> Mapping[str, object]:
        """The defaults that were computed when the function was defined."""
        return {}

    def is_read_only(self, parameter: str) -> bool:
        """Whether nothing may be written through the pointers that a parameter holds."""
        return False

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def span(self) -> Span:
        return span_of(self.node)


class Defined:
    """What users hold in place of a `Definition`, whose members are none of their concern."""

    _definition: Definition

    def __call__(self, *arguments: object, **keywords: object) -> Any:
        return self._definition(*arguments, **keywords)


def definition_of(value: object) -> object:
    """The `Definition` that a value stands for. Any other value is kept."""
    return value._definition if isinstance(value, Defined) else value
