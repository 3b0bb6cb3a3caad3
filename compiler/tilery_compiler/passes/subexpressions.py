"""Common subexpression elimination: merges pure ops that compute the same thing."""

from __future__ import annotations

import struct
from collections import ChainMap
from collections.abc import Hashable

from tilery_compiler.ir.core import Block, Effect, Function, Operation, Value


def merge_common(function: Function) -> None:
    _merge(function.body, ChainMap(), {})


def _merge(block: Block, seen: ChainMap[Hashable, Operation], merged: dict[Value, Value]) -> None:
    kept = []
    for op in block.ops:
        op.args = [merged.get(arg, arg) for arg in op.args]
        for region in op.regions:
            _merge(region, seen.new_child(), merged)
        first = op
        if op.kind.effect is Effect.PURE and not op.regions:
            first = seen.setdefault(_meaning(op), op)
        if first is op:
            kept.append(op)
        else:
            merged.update(zip(op.results, first.results, strict=True))
    block.ops = kept
    block.results = [merged.get(result, result) for result in block.results]


def _meaning(op: Operation) -> Hashable:
    args = frozenset(op.args) if op.kind.commutative else tuple(op.args)
    # By their bits, 0.0 differs from -0.0, and a NaN equals itself alone.
    attrs = [struct.pack("d", v) if isinstance(v, float) else v for v in op.attrs.values()]
    return op.kind, args, *op.attrs, *attrs
