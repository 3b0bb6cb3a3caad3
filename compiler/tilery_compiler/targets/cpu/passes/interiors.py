"""Finds the lanes of an access in which no clamp acts, as in all but the border of an image.

    load(x + min(cols + 1, n - 1))    ->    is  load(x + cols + 1)  where  cols + 1 <= n - 1

That condition is an interval, so it becomes a loop bound, and only a row's edges are gathered.
"""

from __future__ import annotations

from functools import partial, reduce
from typing import NamedTuple

from tilery_compiler.analysis.access import varies
from tilery_compiler.analysis.linear import DEPTH
from tilery_compiler.analysis.simplify import Simplifier
from tilery_compiler.ir import ops
from tilery_compiler.ir.axes import axis_origins
from tilery_compiler.ir.core import Block, Operation, Value


class Interior(NamedTuple):
    """A tile equals `plain` in the lanes that are `inside`."""

    plain: Value
    inside: Value


class Interiors:
    """Builds its answers where `b` stands."""

    def __init__(self, b: Simplifier) -> None:
        self._b = b
        self._known: dict[tuple[Block, Value, int], Interior | None] = {}

    def __call__(self, tile: Value, axis: int, depth: int = DEPTH) -> Interior | None:
        """None if no clamp along `axis` goes into the tile."""
        key = self._b.block, tile, axis
        if key not in self._known:
            op = tile.op if depth and varies(tile, axis) else None
            self._known[key] = self._derive(op, axis, depth - 1) if op else None
        return self._known[key]

    def _derive(self, op: Operation, axis: int, depth: int) -> Interior | None:
        b = self._b
        if (origins := axis_origins(op)) is not None:
            origin = origins[axis]
            found = None if origin is None else self(op.args[0], origin, depth)
            return found and Interior(*(b.emit(op.kind, part, **op.attrs) for part in found))
        if not op.kind.elementwise or op.result.element.kind == "float":
            return None
        inner = [self(arg, axis, depth) for arg in op.args]
        args = [each.plain if each else arg for each, arg in zip(inner, op.args, strict=True)]
        conditions = [each.inside for each in inner if each]
        moving = [varies(arg, axis) for arg in args]
        if op.kind in (ops.MIN, ops.MAX) and sum(moving) == 1:
            plain, limit = args if moving[0] else args[::-1]
            ordered = (plain, limit) if op.kind is ops.MIN else (limit, plain)
            conditions.append(b.apply(ops.LE, *ordered))
        elif conditions:
            plain = b.emit(op.kind, *args, **op.attrs)
        else:
            return None
        return Interior(plain, reduce(partial(b.apply, ops.AND), conditions))
