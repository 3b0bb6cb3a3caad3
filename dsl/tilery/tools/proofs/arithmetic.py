"""The IR's integer ops as formulas."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tilery.tools.proofs.formulas import Formula, every, make, some
from tilery.tools.proofs.intervals import Intervals
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Operation, Value
from tilery_compiler.ir.types import BOOL, Array, DType
from tilery_compiler.terms import Term, negated, where

_COMPARISONS = {ops.EQ: "==", ops.NE: "!=", ops.LT: "<", ops.LE: "<="}
_PLAIN = {ops.ADD: "+", ops.SUB: "-", ops.MUL: "*", ops.MIN: "min", ops.MAX: "max", ops.ABS: "abs"}


class Arithmetic:
    """`holds` tells whether a condition is known to hold in every program."""

    def __init__(self, holds: Callable[[Formula], bool]) -> None:
        self._holds, self.intervals = holds, Intervals()
        #: Gathers the conditions under which the results have not wrapped.
        self.fits: dict[Formula, None] = {}

    def fitted(self, formula: Formula, dtype: DType) -> Formula:
        (low, high), (least, greatest) = dtype.limits, self.intervals(formula)
        if low <= least and greatest <= high:
            return formula
        # Narrow types wrap on purpose, and far from the sizes at which an index overflows.
        if dtype.bits < 32 or not isinstance(formula, Term):
            return make("+", make("%", make("-", formula, low), high - low + 1), low)
        self.fits[every([make("<=", low, formula), make("<=", formula, high)])] = None
        return formula

    def __call__(self, op: Operation, *operands: Formula) -> Formula | None:
        """None if the op is not modelled."""
        kind, x, y, dtype = op.kind, operands[0], operands[-1], op.result.dtype
        if Term not in map(type, operands) and kind.evaluate:
            arrays = [_scalar(*pair) for pair in zip(operands, op.args, strict=True)]
            with np.errstate(all="ignore"):
                return np.asarray(kind.evaluate(op, arrays)).item()
        if kind in _COMPARISONS:
            return self.intervals.folded(make(_COMPARISONS[kind], x, y))
        if dtype is BOOL:
            return _logic(op, x, y)
        exact = self._exact(op, x, y)
        return None if exact is None else self.fitted(exact, dtype)

    def _exact(self, op: Operation, x: Formula, y: Formula) -> Formula | None:
        kind, bits = op.kind, op.result.dtype.bits
        if kind in _PLAIN:
            return make(_PLAIN[kind], *(x, y)[: len(op.args)])
        if kind is ops.CAST:
            return where(x, 1, 0) if op.args[0].element is BOOL else x
        if kind is ops.NEG:
            return make("-", 0, x)
        if kind is ops.NOT:
            return make("-", sum(op.result.dtype.limits), x)
        if kind in (ops.QUOT, ops.REM):
            return self._division("//" if kind is ops.QUOT else "%", x, y)
        if kind in (ops.SHL, ops.SHR) and isinstance(y, int) and 0 <= y < bits:
            return make("*" if kind is ops.SHL else "//", x, 2**y)
        if kind is ops.AND and (isinstance(x, int) or isinstance(y, int)):
            x, mask = (x, y) if isinstance(y, int) else (y, x)
            if mask >= 0 and mask & (mask + 1) == 0:
                return make("%", x, mask + 1)
            if mask < 0 and -mask & ~mask == 0:
                return make("*", make("//", x, -mask), -mask)
        return None

    def _division(self, symbol: str, x: Formula, y: Formula) -> Formula:
        """The IR's rounds toward zero. Knowing the signs also folds a front end's corrections."""
        floored = make(symbol, x, y)
        if self._is_at_least(x, 0) and (self._is_at_least(y, 1) or self._is_at_least(y, 0)):
            return floored
        size = make(symbol, make("abs", x), make("abs", y))
        is_negative = make("<", x, 0)
        if symbol == "//":
            is_negative = make("!=", is_negative, make("<", y, 0))
        return where(is_negative, make("-", 0, size), size)

    def _is_at_least(self, formula: Formula, least: int) -> bool:
        low, high = self.intervals(formula)
        if low < least <= high and self._holds(make("<=", least, formula)):
            self.intervals.narrow(formula, least)
        return self.intervals(formula)[0] >= least


def _scalar(number: int, value: Value) -> Array:
    return np.array(value.dtype.wrap(number), value.dtype.numpy)


def _logic(op: Operation, x: Formula, y: Formula) -> Formula | None:
    if op.kind in (ops.AND, ops.MIN, ops.OR, ops.MAX):
        return every([x, y]) if op.kind in (ops.AND, ops.MIN) else some([x, y])
    if op.kind in (ops.XOR, ops.CAST):
        return make("!=", x, y if op.kind is ops.XOR else 0)
    return negated(x) if op.kind is ops.NOT else None
