"""Writes the elementwise ops that follow a product as lines of a `.tile` kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

_FLOATS = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/"}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_FUNCTIONS = "abs", "cos", "erf", "exp", "expm1", "log", "log1p", "rsqrt", "sigmoid", "sin"
#: By Inductor's names. All values are `f32`, so a truth is 0 or 1.
_FORMULAS = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _OPERATORS.items()},
    **{name: f"f32({{0}} {sign} {{1}})" for name, sign in _COMPARISONS.items()},
    **{name: f"{name}({{0}})" for name in (*_FUNCTIONS, "sqrt", "tanh")},
    "neg": "-{0}",
    "square": "{0} * {0}",
    "reciprocal": "1 / {0}",
    "where": "where({0} != 0, {1}, {2})",
    # PyTorch's extremes are NaN if either operand is.
    "relu": "where({0} < 0, 0.0, {0})",
    "maximum": "where({0} > {1} or {0} != {0}, {0}, {1})",
    "minimum": "where({0} < {1} or {0} != {0}, {0}, {1})",
}


class Epilogue(NamedTuple):
    #: Of the arrays that it reads, as in `e0: f32[N]`.
    parameters: tuple[str, ...] = ()
    #: The lines that depend on no axis but that of the weights' columns.
    invariant: tuple[str, ...] = ()
    #: The others, which give the variable `total` its new value.
    varying: tuple[str, ...] = ()

    @property
    def operands(self) -> list[str]:
        return [parameter.partition(":")[0] for parameter in self.parameters]


class NotFusible(Exception):
    """The loop stays a kernel of its own."""


class EpilogueWriter:
    """Takes the calls of Inductor's `ops`. A value is the name of a variable."""

    def __init__(self, load: Callable[[str, Any], str], dtype: torch.dtype, column: str) -> None:
        """The type and the axis are those of the product."""
        _require_float(dtype)
        self.load, self._column = load, column
        self._parameters: list[str] = []
        self._variables: dict[str, str] = {}
        self._varying: set[str] = set()

    def __getattr__(self, op: str) -> Callable[..., str]:
        if op not in _FORMULAS:
            raise NotFusible
        return lambda *values: self._apply(_FORMULAS[op], *values)

    def _apply(self, formula: str, *values: str) -> str:
        return self._bound(formula.format(*values), not self._varying.isdisjoint(values))

    def _bound(self, formula: str, varies: bool) -> str:
        name = self._variables.setdefault(formula, f"v{len(self._variables)}")
        if varies:
            self._varying.add(name)
        return name

    def total(self) -> str:
        return self._bound("f32(total)", varies=True)

    def operand(self, dtype: torch.dtype, axes: Sequence[str]) -> tuple[str, str]:
        """The name of a new parameter, and its element."""
        name = f"e{len(self._parameters)}"
        element = "bool" if dtype is torch.bool else _require_float(dtype)
        self._parameters.append(f"{name}: {element}[{', '.join(axes).upper()}]")
        varies = any(axis != self._column for axis in axes)
        return name, self._bound(f"f32({name}[{', '.join(axes)}])", varies)

    def constant(self, number: float, dtype: torch.dtype) -> str:
        _require_float(dtype)
        return self._bound(f"f32({float(number)})", varies=False)

    def to_dtype(
        self, x: str, dtype: torch.dtype, src_dtype: object = None, use_compute_types: bool = True
    ) -> str:
        narrow = _require_float(dtype)
        return x if use_compute_types else self._apply(f"f32({narrow}({{0}}))", x)

    def finish(self, result: object) -> Epilogue:
        lines = {name: f"{name} = {formula}" for formula, name in self._variables.items()}
        invariant = (line for name, line in lines.items() if name not in self._varying)
        varying = (line for name, line in lines.items() if name in self._varying)
        return Epilogue((*self._parameters,), (*invariant,), (*varying, f"total = {result}"))


def _require_float(dtype: torch.dtype) -> str:
    if dtype not in _FLOATS:
        raise NotFusible
    return _FLOATS[dtype]
