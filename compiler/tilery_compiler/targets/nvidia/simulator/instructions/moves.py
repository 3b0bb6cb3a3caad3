"""Moving, choosing and comparing."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tilery_compiler.ir.types import Array
from tilery_compiler.targets.nvidia.simulator.batch import Batch
from tilery_compiler.targets.nvidia.simulator.forms import (
    BITS,
    INTEGER,
    SHARED,
    Action,
    Run,
    form,
    lanewise,
)
from tilery_compiler.targets.nvidia.simulator.instructions.rounding import flushed
from tilery_compiler.targets.nvidia.simulator.memory import WINDOWS
from tilery_compiler.targets.nvidia.simulator.operands import Operands

_ANY = f"{BITS}|{INTEGER}|f32|f64"
_Compare = Callable[[Array, Array], Array]

_ORDERED: dict[str, _Compare] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_UNORDERED: dict[str, _Compare] = {
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
_LOGIC: dict[str, _Compare] = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}
_FLOAT_TESTS = "|".join([*_ORDERED, *_UNORDERED])


@form(f"mov {_ANY}|pred")
def _move(operands: Operands, type: str) -> Run:
    return lanewise(operands, lambda a: a, type, type)


@form(f"selp {_ANY}")
def _select(operands: Operands, type: str) -> Run:
    def select(a: Array, b: Array, choice: Array) -> Array:
        return np.where(choice, a, b)

    return lanewise(operands, select, type, type, type, "pred")


@form(f"cvta to? global|{SHARED}|local|const|param u64")
def _convert_address(operands: Operands, to: str, space: str) -> Run:
    window = np.uint64(WINDOWS.get(space, 0))
    return lanewise(operands, lambda a: a - window if to else a + window, "u64", "u64")


@form(f"setp {_FLOAT_TESTS} and|or|xor? ftz? f16|f16x2|f32|f64")
@form(f"setp {_FLOAT_TESTS} and|or|xor? ftz? bf16|bf16x2", since="sm_90")
def _compare(operands: Operands, test: str, logic: str, ftz: str, type: str) -> Action:
    compare = {**_ORDERED, **_UNORDERED}[test]
    is_packed = type.endswith("x2")

    results, first, second, *rest = operands.take(4 if logic else 3)
    names = operands.parts(results)
    if len(names) == 1 and not (logic or ftz or is_packed):
        return lanewise(operands, compare, "pred", type, type)
    writers = [operands.writer(name, "pred") for name in names]
    a, b = operands.reader(first, type), operands.reader(second, type)
    other = operands.reader(rest[0], "pred") if logic else None

    def run(batch: Batch) -> None:
        x, y = a(batch), b(batch)
        holds = compare(flushed(x), flushed(y)) if ftz else compare(x, y)
        pair = holds.reshape(-1, 2).T.copy() if is_packed else np.array([holds, ~holds])
        values = _LOGIC[logic](pair, other(batch)) if other else pair
        for write, value in zip(writers, values, strict=False):
            write(batch, value)

    return run


@form(f"setp {'|'.join([*_ORDERED, *_UNSIGNED])} and|or|xor? {BITS}|{INTEGER}")
def _compare_integers(operands: Operands, test: str, logic: str, type: str) -> Action:
    return _compare(operands, "neu" if test == "ne" else _UNSIGNED.get(test, test), logic, "", type)
