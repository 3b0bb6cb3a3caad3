"""Follows 32-bit arithmetic that has wrapped, to see whether it ends up in an address.

Beside each array that has gone wrong it keeps what 64 bits would have given. An op that is not
plain offset arithmetic, such as `%` or `&`, drops that record, so a hash may wrap as it likes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tilery_compiler.ir import ops
from tilery_compiler.ir.core import OpDef, Operation
from tilery_compiler.ir.types import Array

_ARITHMETIC: dict[OpDef, Callable[..., Array]] = {
    ops.ADD: np.add,
    ops.SUB: np.subtract,
    ops.MUL: np.multiply,
    ops.SHL: np.left_shift,
    ops.NEG: np.negative,
    ops.CAST: lambda x: x,
}
_MOVES = (ops.BROADCAST, ops.RESHAPE, ops.PERMUTE, ops.SELECT, ops.OFFSET)
_FOLLOWED = frozenset((*_ARITHMETIC, *_MOVES))


class Wrapped(NamedTuple):
    #: Kept, so that no other array gets its `id`.
    actual: Array
    #: As `i64`, pointers too.
    exact: Array
    culprit: Operation


class Overflows:
    """For one program. Records go by the array's identity, which control flow does not change."""

    def __init__(self) -> None:
        self._records: dict[int, Wrapped] = {}

    def of(self, array: Array) -> Wrapped | None:
        return self._records.get(id(array))

    def follow(self, op: Operation, args: Sequence[Array], result: Array) -> None:
        if op.kind not in _FOLLOWED or result.dtype.kind not in "iu" or result.itemsize < 4:
            return
        records = list(map(self.of, args)) if self._records else [None] * len(args)
        culprit = next((record.culprit for record in records if record), op)
        if culprit is op and not _may_wrap(op, args, result):
            return
        exact = [
            record.exact if record else arg if arg.dtype == bool else _wide(arg)
            for record, arg in zip(records, args, strict=True)
        ]
        if op.kind in _ARITHMETIC:
            ideal = _ARITHMETIC[op.kind](*exact)
        else:
            assert op.kind.evaluate
            if op.kind is ops.OFFSET:
                exact[0] = exact[0].astype(np.uint64)
            ideal = op.kind.evaluate(op, exact)
        ideal = _wide(np.asarray(ideal))
        if (ideal != _wide(result)).any():
            self._records[id(result)] = Wrapped(result, ideal, culprit)


def _may_wrap(op: Operation, args: Sequence[Array], result: Array) -> bool:
    if op.kind is ops.CAST:
        return args[0].dtype.kind in "iu" and args[0].itemsize > result.itemsize
    return op.kind in _ARITHMETIC and result.itemsize == 4


def _wide(array: Array) -> Array:
    return array.astype(np.int64, copy=False)
