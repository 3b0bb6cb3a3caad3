"""Writes the C that computes terms when an exported function is called, by way of numbers.c."""

from __future__ import annotations

import math

import numpy as np

from tilery_compiler.ir import numerics
from tilery_compiler.ir.types import BOOL, F64, DType, float_info
from tilery_compiler.terms import Symbolic, Term, is_float

_NAMES = {
    "+": "add",
    "-": "sub",
    "*": "mul",
    "/": "div",
    "//": "floordiv",
    "%": "mod",
    "**": "pow",
    "&": "and",
    "|": "or",
    "^": "xor",
    "<<": "shl",
    ">>": "shr",
    "<": "lt",
    "<=": "le",
    ">": "gt",
    ">=": "ge",
    "==": "eq",
    "!=": "ne",
}


class CCalculator:
    """Adds each term to `lines` once, where it is first asked for."""

    def __init__(self, lines: list[str]) -> None:
        self._lines = lines
        self._known: dict[Term, str] = {}

    def provide(self, term: Term, expression: str) -> None:
        self._known[term] = name = f"t{len(self._known)}"
        self._lines.append(f"const number {name} = {expression};")

    def __getitem__(self, value: Symbolic) -> str:
        """An expression of the type `number`."""
        if not isinstance(value, Term):
            return _literal(value)
        if value not in self._known:
            operands, name = [self[operand] for operand in value.operands], value.operator
            if name != "where":
                is_real = value.is_float or any(map(is_float, value.operands))
                name = f"{'real' if is_real else 'whole'}_{_NAMES.get(name, name)}"
                operands = [operands[0], operands[-1]]
            self.provide(value, f"{name}({', '.join(operands)})")
        return self._known[value]

    def argument(self, value: Symbolic, dtype: DType | None) -> str:
        """As a kernel gets it. None stands for a pointer."""
        if dtype is None or not (dtype.is_float or dtype is BOOL):
            return self[value]
        if not dtype.is_narrow_float:
            return f"as_{dtype}({self[value]})"
        info, extremes = float_info(dtype), np.array([1e300, math.inf, math.nan])
        with np.errstate(all="ignore"):
            bits = numerics.bits_of(numerics.cast(extremes, F64, dtype)).tolist()
        facts = ", ".join(map(str, [dtype.bits, info.nmant, info.minexp, *bits]))
        return f"as_narrow_float({self[value]}, {facts})"


def _literal(value: int | float) -> str:
    if isinstance(value, float):
        text = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}.get(str(value), value.hex())
        return f"real({text})"
    if not -(2**63) <= value < 2**64:
        return "undefined()"
    return f"whole({int(value) if abs(value) < 2**63 else f'(int64_t){value % 2**64}u'})"
