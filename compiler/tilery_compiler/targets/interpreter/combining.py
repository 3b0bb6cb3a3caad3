"""`reduce` and `scan` as trees, so that a region runs a few times on many lanes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Block, Operation
from tilery_compiler.ir.types import Array

#: Takes the earlier lanes of each tile, then the later ones, all in arrays of one shape.
Combine: TypeAlias = Callable[[Sequence[Array]], list[Array]]

_SAME_IN_ALL_LANES = (ops.CONST, ops.PROGRAM_ID, ops.NUM_PROGRAMS)


def over_lanes(region: Block, run: Combine) -> Combine:
    """Extends `run`, which executes `region` on scalars, to arrays."""

    def at_once(params: Sequence[Array]) -> list[Array]:
        return [np.broadcast_to(result, params[0].shape) for result in run(params)]

    def one_by_one(params: Sequence[Array]) -> list[Array]:
        results = [np.empty(params[0].shape, value.element.numpy) for value in region.results]
        for lane in np.ndindex(params[0].shape):
            scalars = run([np.asarray(param[lane]) for param in params])
            for result, scalar in zip(results, scalars, strict=True):
                result[lane] = scalar
        return results

    return at_once if all(map(_runs_on_arrays, region.walk())) else one_by_one


def _runs_on_arrays(op: Operation) -> bool:
    lanewise = op.kind.elementwise or op.kind in (ops.CALL, ops.IF, *_SAME_IN_ALL_LANES)
    return lanewise and not any(result.shape for result in op.results)


def reduce(tiles: Sequence[Array], axis: int, combine: Combine) -> list[Array]:
    rows = [np.moveaxis(tile, axis, 0) for tile in tiles]
    while (count := len(rows[0])) > 1:
        pairs = combine([row[: count - 1 : 2] for row in rows] + [row[1::2] for row in rows])
        odd_ones = [row[count - count % 2 :] for row in rows]
        rows = [np.concatenate(parts) for parts in zip(pairs, odd_ones, strict=True)]
    return [row[0] for row in rows]


def scan(tiles: Sequence[Array], axis: int, combine: Combine) -> list[Array]:
    rows = [np.moveaxis(tile, axis, 0) for tile in tiles]
    reach = 1
    while reach < len(rows[0]):
        longer = combine([row[:-reach] for row in rows] + [row[reach:] for row in rows])
        finished = [row[:reach] for row in rows]
        rows = [np.concatenate(parts) for parts in zip(finished, longer, strict=True)]
        reach *= 2
    return [np.moveaxis(row, 0, axis) for row in rows]
