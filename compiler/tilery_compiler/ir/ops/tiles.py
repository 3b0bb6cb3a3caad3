"""Ops that make values, rearrange the lanes of tiles, or combine them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tilery_compiler.ir import numerics
from tilery_compiler.ir.core import Number, OpDef, Operation, Origins
from tilery_compiler.ir.rules import (
    BITS,
    INTEGERS,
    NUMBERS,
    alike,
    axis_attribute,
    in_step,
    require,
    shape_attribute,
    types,
    with_size,
)
from tilery_compiler.ir.types import F32, F64, I32, I64, Array, DType, Type, long_axes

# Making values


def _const(op: Operation) -> list[Type]:
    dtype, value = op.attrs["type"], op.attrs["value"]
    if dtype.is_float:
        require(isinstance(value, float), "needs a float")
        held = numerics.rounded(value, dtype)
        require(held == value or value != value, f"its type cannot hold {value}, but holds {held}")
    else:
        require(isinstance(value, int) and dtype.wrap(value) == value, "does not fit its type")
    return [Type(dtype)]


def _iota(op: Operation) -> list[Type]:
    require(op.attrs["size"] > 0, "a tile has at least one lane")
    return [Type(I32, (op.attrs["size"],))]


def _grid_query(op: Operation) -> list[Type]:
    axis_attribute(op, 3)
    return [Type(I32)]


CONST = OpDef(
    "const", "The scalar `value`, which the element type `type` holds exactly.",
    "", _const, lambda op, _: np.array(op.attrs["value"], op.result.dtype.numpy),
    attributes={"type": DType, "value": Number}, cost=0,
)  # fmt: skip
IOTA = OpDef(
    "iota", "0, 1, ... `size` - 1.",
    "", _iota, lambda op, _: np.arange(op.attrs["size"], dtype=np.int32),
    attributes={"size": int}, axes=in_step, bounds=lambda op: (0, op.attrs["size"] - 1),
)  # fmt: skip
PROGRAM_ID = OpDef(
    "program_id", "This program's place along the grid's `axis`.",
    "", _grid_query, attributes={"axis": int}, bounds=lambda _: (0, 2**31 - 2),
)  # fmt: skip
NUM_PROGRAMS = OpDef(
    "num_programs", "The size of the grid along `axis`.",
    "", _grid_query, attributes={"axis": int}, bounds=lambda _: (1, 2**31 - 1),
)  # fmt: skip

# Rearranging


def _broadcast(op: Operation) -> list[Type]:
    (source,), shape = types(op.args), shape_attribute(op)
    require(len(source.shape) in (0, len(shape)), "needs a scalar, or a tile of the same rank")
    stretches = all(old in (1, new) for old, new in zip(source.shape, shape, strict=False))
    require(stretches, "can only stretch axes of size 1")
    return [Type(source.element, shape)]


def _reshape(op: Operation) -> list[Type]:
    (source,) = types(op.args)
    result = Type(source.element, shape_attribute(op))
    require(result.count == source.count, "changes the number of lanes")
    return [result]


def _permute(op: Operation) -> list[Type]:
    (source,), order = types(op.args), op.attrs["order"]
    require(sorted(order) == list(range(len(source.shape))), "needs each axis once")
    return [Type(source.element, tuple(source.shape[axis] for axis in order))]


def slice_lanes(op: Operation) -> range:
    """The places along its axis that a `slice` takes."""
    start, step, size = (op.attrs[name] for name in ("start", "step", "size"))
    require(step != 0 and size > 0, "takes no lanes")
    return range(start, start + step * size, step)


def _slice(op: Operation) -> list[Type]:
    (source,) = types(op.args)
    axis, lanes = axis_attribute(op, len(source.shape)), slice_lanes(op)
    inside = range(source.shape[axis])
    require(lanes[0] in inside and lanes[-1] in inside, "reaches outside the tile")
    return [Type(source.element, with_size(source.shape, axis, op.attrs["size"]))]


def _agree_off_axis(op: Operation) -> tuple[Type, Type, int]:
    first, second = types(op.args)
    require(len(first.shape) == len(second.shape), "operands differ in rank")
    axis = axis_attribute(op, len(first.shape))
    agree = with_size(first.shape, axis, 1) == with_size(second.shape, axis, 1)
    require(agree, "operands differ in size on another axis")
    return first, second, axis


def _concat(op: Operation) -> list[Type]:
    first, second, axis = _agree_off_axis(op)
    require(first.element == second.element, "operands differ in element type")
    size = first.shape[axis] + second.shape[axis]
    return [Type(first.element, with_size(first.shape, axis, size))]


def _gather(op: Operation) -> list[Type]:
    source, index, _ = _agree_off_axis(op)
    require(index.element.kind in INTEGERS, "needs integer indices")
    return [Type(source.element, index.shape)]


def _evaluate_gather(op: Operation, args: Sequence[Array]) -> Array:
    source, index, axis = args[0], args[1].astype(np.int64), op.attrs["axis"]
    inside = (index >= 0) & (index < source.shape[axis])
    taken = np.take_along_axis(source, np.where(inside, index, 0), axis)
    return np.where(inside, taken, np.zeros_like(taken))


def _kept_axes(op: Operation) -> list[Origins | None]:
    """Of a `broadcast` or a `permute`."""
    long, order = long_axes(op["x"].shape), op.attrs.get("order", range(len(op.result.shape)))
    return [[axis if axis in long else None] for axis in order]


def _reshaped_axes(op: Operation) -> list[Origins | None]:
    old, new = op["x"].shape, op.result.shape
    if [size for size in old if size > 1] != [size for size in new if size > 1]:
        return [None] * len(new)
    remaining = iter(long_axes(old))
    return [[next(remaining) if size > 1 else None] for size in new]


def _other_axes(op: Operation, along: Origins | None = None) -> list[Origins | None]:
    """Of an op that works along its `axis`."""
    return [along if axis == op.attrs["axis"] else each for axis, each in enumerate(in_step(op))]


BROADCAST = OpDef(
    "broadcast", "A scalar, or a tile's axes of size 1, repeated to fill `shape`.",
    "x", _broadcast, lambda op, args: np.broadcast_to(args[0], op.result.shape),
    attributes={"shape": tuple}, axes=_kept_axes, cost=0,
)  # fmt: skip
RESHAPE = OpDef(
    "reshape", "The same lanes, in row-major order, with another `shape`.",
    "x", _reshape, lambda op, args: args[0].reshape(op.result.shape),
    attributes={"shape": tuple}, axes=_reshaped_axes, cost=0,
)  # fmt: skip
PERMUTE = OpDef(
    "permute", "Axis i of the result is axis `order[i]` of the operand.",
    "x", _permute, lambda op, args: args[0].transpose(op.attrs["order"]),
    attributes={"order": tuple}, axes=_kept_axes, cost=0,
)  # fmt: skip
SLICE = OpDef(
    "slice", "`size` places along `axis`, from `start` and `step` apart. The step may be negative.",
    "x", _slice, lambda op, args: np.take(args[0], slice_lanes(op), op.attrs["axis"]),
    attributes=dict.fromkeys(("axis", "start", "step", "size"), int), axes=_other_axes,
)  # fmt: skip
CONCAT = OpDef(
    "concat", "Two tiles, end to end along `axis`.",
    "x y", _concat, lambda op, args: np.concatenate(args, op.attrs["axis"]),
    attributes={"axis": int}, axes=_other_axes,
)  # fmt: skip
GATHER = OpDef(
    "gather", "Lanes of a tile, picked along `axis` by a tile of indices. One outside it gives 0.",
    "x indices", _gather, _evaluate_gather,
    attributes={"axis": int}, axes=lambda op: _other_axes(op, [None, op.attrs["axis"]]), cost=16,
)  # fmt: skip

# Combining


def _scan(op: Operation) -> list[Type]:
    (combine,), tiles = op.regions, types(op.args)
    require(tiles and all(tile.shape == tiles[0].shape for tile in tiles), "needs tiles of a shape")
    axis_attribute(op, len(tiles[0].shape))
    lanes = [Type(tile.element) for tile in tiles]
    require(types(combine.params) == lanes * 2, "its region takes each operand's lane twice over")
    require(types(combine.results) == lanes, "its region gives one lane for each operand")
    return tiles


def _reduce(op: Operation) -> list[Type]:
    tiles = _scan(op)
    axis, shape = op.attrs["axis"], tiles[0].shape
    return [Type(tile.element, shape[:axis] + shape[axis + 1 :]) for tile in tiles]


def combining_op(op: Operation) -> OpDef | None:
    """The binary op that is all that the region of a `reduce` or `scan` does, if there is one."""
    (region,) = op.regions
    if len(region.ops) != 1 or len(region.results) != 1:
        return None
    (inner,) = region.ops
    is_all = inner.results == region.results and inner.args in (region.params, region.params[::-1])
    return inner.kind if is_all else None


def _dot(op: Operation) -> list[Type]:
    a, b, total = types(op.args)
    alike([Type(a.element), Type(b.element)], NUMBERS)
    require(len(a.shape) == len(b.shape) >= 2, "needs matrices, or batches of them")
    require(a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2], "shapes do not match")
    require(total.shape == (*a.shape[:-1], b.shape[-1]), "the accumulator has the wrong shape")
    wide_enough = total.element.bits >= a.element.bits
    allowed = (F32, F64) if a.element.kind == "float" else (I32, I64)
    require(total.element in allowed and wide_enough, "the accumulator has the wrong type")
    return [total]


def _evaluate_dot(op: Operation, args: Sequence[Array]) -> Array:
    a, b, total = (arg.astype(np.float64 if op.result.dtype.is_float else np.int64) for arg in args)
    return np.asarray(a @ b + total).astype(op.result.dtype.numpy)


def _dot_axes(op: Operation) -> list[Origins]:
    *batch, rows, columns = range(len(op.result.shape))
    return [*([axis] * 3 for axis in batch), [rows, None, rows], [None, columns, columns]]


DOT_PRECISIONS = ("ieee", "tf32", "tf32x3")

REDUCE = OpDef(
    "reduce",
    "Removes `axis` from tiles by combining their lanes, in any order. The region takes one lane "
    "of each tile, then another of each, and is associative and commutative.",
    "*tiles", _reduce,
    attributes={"axis": int}, regions=1, axes=lambda op: [*filter(None, _other_axes(op))],
)  # fmt: skip
SCAN = OpDef(
    "scan",
    "Each lane combined with all before it along `axis`. The region is as for `reduce`, takes the "
    "earlier lanes first, and need not be commutative.",
    "*tiles", _scan, attributes={"axis": int}, regions=1, axes=_other_axes,
)  # fmt: skip
DOT = OpDef(
    "dot",
    "a @ b + accumulator over the last two axes, in the accumulator's type: f32, f64, i32 or i64. "
    "`precision` says how coarsely f32 operands may be read.",
    "a b accumulator", _dot, _evaluate_dot,
    attributes={"precision": DOT_PRECISIONS}, axes=_dot_axes,
)  # fmt: skip

# Hints

#: What a `hint` claims, each with a number for every axis, or one for a scalar.
CLAIMS = ("multiple", "contiguous", "constant")


def _hint(op: Operation) -> list[Type]:
    hinted = alike(types(op.args), (*BITS, "pointer"))
    for claim in (op.attrs[name] for name in CLAIMS):
        require(len(claim) == max(len(hinted.shape), 1), "needs a claim for each axis")
        require(min(claim) > 0, "needs positive claims")
    return [hinted]


HINT = OpDef(
    "hint",
    "Its operand. Along each axis, runs of `contiguous` lanes count up by one element and runs of "
    "`constant` lanes are equal, and `multiple` divides the first of each run (for pointers, in "
    "bytes). The shared passes replace it with `widths` on the loads and stores that it helps.",
    "x", _hint, lambda _, args: args[0], attributes=dict.fromkeys(CLAIMS, tuple), cost=0,
)  # fmt: skip
