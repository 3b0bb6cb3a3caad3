"""The names that a call's expressions may use, each computed when it is first needed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from tilery.arrays.layout import Layout
from tilery.frontend.expressions import Expression
from tilery.language import limits
from tilery_compiler.diagnostics import CallError
from tilery_compiler.ir.core import Number
from tilery_compiler.ir.types import DType


@dataclass(frozen=True)
class View:
    """An array as a plan knows it: each call finds its address at `slot`."""

    name: str
    slot: int
    layout: Layout
    #: False for an op's inputs, whether or not their memory could be written.
    is_output: bool = True

    def __repr__(self) -> str:
        return f"an array of {self.layout}"


@dataclass
class ScalarArgument:
    """A caller's scalar. Until an expression reads it, the plan serves other values too."""

    slot: int
    value: Any
    dtype: DType | None = None
    is_read: bool = False

    def read(self) -> Number:
        self.is_read = True
        number: Number = self.value
        return number


class Scope(Mapping[str, Any]):
    """The first definition of a name stands, so define names in order of priority."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self._rules: dict[str, Callable[[], Any]] = {}
        self._computing: list[str] = []

    @classmethod
    def of(cls, formulas: Mapping[str, Expression]) -> Scope:
        scope = cls()
        scope.define_all(formulas)
        return scope

    def set(self, name: str, value: object) -> None:
        if name not in self:
            self._values[name] = value

    def define(self, name: str, rule: Callable[[], Any]) -> None:
        self._rules.setdefault(name, rule)

    def define_all(self, formulas: Mapping[str, Expression]) -> None:
        for name, formula in formulas.items():
            self.define(name, partial(formula.evaluate, self))

    def inherit(self, outer: Scope) -> None:
        for name in outer:
            self.define(name, partial(outer.entry, name))

    def entry(self, name: str) -> Any:
        """As `scope[name]`, but leaves a `ScalarArgument` unread."""
        if name not in self._values:
            if name in self._computing:
                circle = " -> ".join([*self._computing[self._computing.index(name) :], name])
                message = f"values are defined in a circle: {circle}"
                raise CallError("value-cycle", message, help="pass one of them by keyword")
            if len(self._computing) >= limits.DEFINITION_DEPTH:
                what = f"the depth of definitions from `{self._computing[0]}` to `{name}`"
                raise limits.exceeded(what, limits.DEFINITION_DEPTH, None, error=CallError)
            rule = self._rules[name]
            self._computing.append(name)
            try:
                self._values[name] = rule()
            finally:
                self._computing.pop()
        return self._values[name]

    def __getitem__(self, name: str) -> Any:
        entry = self.entry(name)
        return entry.read() if isinstance(entry, ScalarArgument) else entry

    def __contains__(self, name: object) -> bool:
        return name in self._values or name in self._rules

    def __iter__(self) -> Iterator[str]:
        return iter(self._values | self._rules)

    def __len__(self) -> int:
        return len(self._values | self._rules)
