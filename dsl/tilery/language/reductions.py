"""Reductions and scans."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from tilery.language import arguments
from tilery.language.context import builder, current, error
from tilery.language.math import exp, fdiv
from tilery.language.semantic import (
    at_least_f32,
    convert,
    is_untyped,
    joint_shape,
    of_kind,
    stretch,
    to_tensor,
    where,
)
from tilery.language.shapes import cat, flip, ravel, with_new_axes
from tilery.language.values import Operand, describe, is_number, method, tensor, type_text
from tilery_compiler.ir import ops, rules
from tilery_compiler.ir.core import Block, Effect, OpDef, Value
from tilery_compiler.ir.types import BOOL, I32, I64, U32, U64, Shape, Type

#: Makes the region of one `reduce` or `scan` op.
_Region: TypeAlias = Callable[[], Block]
_BOOL_EQUIVALENTS = {ops.ADD: ops.XOR, ops.MUL: ops.AND}
_HISTOGRAM_LANES = 2**16


def _one_op(kind: OpDef, x: tensor) -> _Region:
    kind = _BOOL_EQUIVALENTS.get(kind, kind) if x._element is BOOL else kind
    return partial(builder().combiner, kind, x.handle.dtype)


def users_region(function: object, tiles: Sequence[tensor]) -> Block:
    lanes = [Type(tile._element) for tile in tiles]
    with builder().inside(Block([Value(lane) for lane in lanes * 2])) as region:
        returned = current().call(function, [tensor(lane) for lane in region.params], {})
        results = returned if isinstance(returned, tuple) else (returned,)
        for result, lane in zip(results, lanes, strict=False):
            is_free = is_number(result) or (is_untyped(result) and lane.element.kind == "float")
            value = convert(result, lane.element) if is_free else result
            if isinstance(value, tensor) and value.handle.type == lane:
                region.results.append(value.handle)
    if not len(results) == len(region.results) == len(lanes):
        wanted = ", ".join(map(str, lanes))
        message = f"the combine function must return {wanted}, not {type_text(returned)}"
        raise error("bad-combine", message, "it takes two lanes of each tile and gives one")
    if builtins.any(op.kind.effect is not Effect.PURE for op in region.walk()):
        raise error("bad-combine", "a combine function cannot touch memory, print or assert")
    return region


def _tiles(input: Operand) -> list[tensor]:
    tiles = [to_tensor(x) for x in (input if isinstance(input, tuple) and input else (input,))]
    shape = joint_shape(*tiles)
    return [stretch(tile, shape) for tile in tiles]


def _axes(axis: object, shape: Shape) -> list[int]:
    if axis is None:
        return list(range(len(shape)))
    return sorted({arguments.axis(a, len(shape)) for a in arguments.integers(axis, "the axis")})


def _kept(x: tensor, axes: Sequence[int], keep_dims: object) -> tensor:
    return with_new_axes(x, axes) if arguments.flag(keep_dims, "`keep_dims`") else x


def _reduce(
    tiles: Sequence[tensor], axis: object, region: _Region, keep_dims: object
) -> tuple[tensor, ...]:
    shape, values = tiles[0].shape, [tile.handle for tile in tiles]
    axes = _axes(axis, shape)
    for removed, place in enumerate(axes):
        values = builder().op(ops.REDUCE, values, [region()], axis=place - removed)
    return tuple(_kept(tensor(value), axes, keep_dims) for value in values)


def fold(kind: OpDef, x: tensor, axis: object = None, keep_dims: object = False) -> tensor:
    """The reduction by one op, in the type of `x`."""
    return _reduce([x], axis, _one_op(kind, x), keep_dims)[0]


def _scan(
    tiles: Sequence[tensor], axis: object, region: _Region, reverse: object
) -> tuple[tensor, ...]:
    place = arguments.axis(axis, len(tiles[0].shape))
    backward = arguments.flag(reverse, "`reverse`")

    def ordered(tile: tensor) -> tensor:
        return flip(tile, place) if backward else tile

    values = builder().op(ops.SCAN, [ordered(t).handle for t in tiles], [region()], axis=place)
    return tuple(ordered(tensor(value)) for value in values)


@method
def reduce(input: Operand, axis: Any, combine_fn: Any, keep_dims: Any = False) -> Any:
    """Combines the lanes of a tile, or of a tuple of tiles, in any order."""
    tiles = _tiles(input)
    results = _reduce(tiles, axis, partial(users_region, combine_fn, tiles), keep_dims)
    return results if isinstance(input, tuple) else results[0]


@method
def associative_scan(input: Operand, axis: Any, combine_fn: Any, reverse: Any = False) -> Any:
    """Each lane of a tile, or of a tuple of tiles, combined with all before it."""
    tiles = _tiles(input)
    results = _scan(tiles, axis, partial(users_region, combine_fn, tiles), reverse)
    return results if isinstance(input, tuple) else results[0]


def _addends(input: Operand, dtype: object, what: str) -> tensor:
    x = of_kind(input, rules.DATA, what)
    if dtype is not None:
        return convert(x, arguments.number_type(dtype))
    if x._element.kind != "float" and x._element.bits < 32:
        return convert(x, I32 if x._element.kind == "signed" else U32)
    return x


@method
def sum(input: Operand, axis: Any = None, keep_dims: Any = False, dtype: Any = None) -> tensor:
    """The sum along an axis, or of all lanes."""
    x = _addends(input, dtype, "`sum`")
    return convert(fold(ops.ADD, at_least_f32(x), axis, keep_dims), x._element)


def ones_for(x: tensor) -> tensor:
    """1 in each lane. Being made from `x`, it is absent where `x` is; the passes fold the rest."""
    return convert(convert(x, BOOL), I32) * 0 + 1


@method
def mean(input: Operand, axis: Any = None, keep_dims: Any = False) -> tensor:
    """The mean along an axis, or of all lanes. Of integers, it is a float as `/` gives."""
    x = of_kind(input, rules.DATA, "`mean`")
    is_float = x._element.kind == "float"
    wide = at_least_f32(x) if is_float or x._element is U64 else convert(x, I64)
    total, count = (fold(ops.ADD, each, axis, keep_dims) for each in (wide, ones_for(x)))
    return convert(total / count, x._element) if is_float else total / count


@method
def any(input: Operand, axis: Any = None, keep_dims: Any = False) -> tensor:
    """Whether some lane is not 0, along an axis or of all lanes."""
    return fold(ops.OR, convert(of_kind(input, rules.DATA, "`any`"), BOOL), axis, keep_dims)


@method
def all(input: Operand, axis: Any = None, keep_dims: Any = False) -> tensor:
    """Whether no lane is 0, along an axis or of all lanes."""
    return fold(ops.AND, convert(of_kind(input, rules.DATA, "`all`"), BOOL), axis, keep_dims)


def _running(kind: OpDef, x: tensor, axis: object, reverse: object) -> tensor:
    wide = at_least_f32(x)
    return convert(_scan([wide], axis, _one_op(kind, wide), reverse)[0], x._element)


@method
def cumsum(input: Operand, axis: Any = 0, reverse: Any = False, dtype: Any = None) -> tensor:
    """The running sum along an axis."""
    return _running(ops.ADD, _addends(input, dtype, "`cumsum`"), axis, reverse)


@method
def cumprod(input: Operand, axis: Any = 0, reverse: Any = False, dtype: Any = None) -> tensor:
    """The running product along an axis."""
    return _running(ops.MUL, _addends(input, dtype, "`cumprod`"), axis, reverse)


@method
def xor_sum(input: Operand, axis: Any = None, keep_dims: Any = False) -> tensor:
    """The bitwise exclusive or along an axis, or of all lanes."""
    return fold(ops.XOR, of_kind(input, rules.BITS, "`xor_sum`"), axis, keep_dims)


@method
def reduce_or(input: Operand, axis: Any = None, keep_dims: Any = False) -> tensor:
    """The bitwise or along an axis, or of all lanes."""
    return fold(ops.OR, of_kind(input, rules.BITS, "`reduce_or`"), axis, keep_dims)


def _extreme(kind: OpDef, input: Operand, axis: object, indexed: object, keep_dims: object) -> Any:
    if is_number(input) and isinstance(axis, int | float):
        # A number has no axis, so this can only mean what it does in Python and in specs.
        return (builtins.max if kind is ops.MAX else builtins.min)(input, axis)
    x = of_kind(input, rules.DATA, f"`{kind}`")
    if axis is not None and (not x.shape or not isinstance(axis, int | tuple)):
        message = f"`{kind}` reduces a tile along an axis, and {describe(axis)} is no axis of {x}"
        raise error("bad-axis", message, f"for two values, write `{kind}imum(a, b)`")
    if arguments.flag(indexed, "`return_indices`"):
        return _extreme_and_index(kind, x, axis, keep_dims)
    wide = (
        convert(x, I32) if x._element.kind != "float" and x._element.bits < 32 else at_least_f32(x)
    )
    return fold(kind, wide, axis, keep_dims)


def _extreme_and_index(
    kind: OpDef, x: tensor, axis: object, keep_dims: object
) -> tuple[tensor, ...]:
    """Two plain reductions, which vectorise better than one over pairs."""
    lanes = at_least_f32(ravel(x) if axis is None else x)
    place = 0 if axis is None else arguments.axis(axis, len(x.shape))
    best = fold(kind, lanes, place)
    spread = with_new_axes(best, [place]) if best.shape else best
    wins = lanes == spread
    if x._element.kind == "float":
        wins |= spread != spread
    index = tensor(builder().lane_index(lanes.shape, place))
    first = fold(ops.MIN, where(wins, index, lanes.shape[place]), place)
    axes = _axes(axis, x.shape)
    return tuple(_kept(v, axes, keep_dims) for v in (convert(best, x._element), first))


@method
def max(
    input: Operand,
    axis: Any = None,
    return_indices: Any = False,
    return_indices_tie_break_left: Any = True,
    keep_dims: Any = False,
) -> Any:
    """The greatest value along an axis, or of all lanes, skipping NaN."""
    return _extreme(ops.MAX, input, axis, return_indices, keep_dims)


@method
def min(
    input: Operand,
    axis: Any = None,
    return_indices: Any = False,
    return_indices_tie_break_left: Any = True,
    keep_dims: Any = False,
) -> Any:
    """The least value along an axis, or of all lanes, skipping NaN."""
    return _extreme(ops.MIN, input, axis, return_indices, keep_dims)


@method
def argmax(
    input: Operand, axis: Any = None, tie_break_left: Any = True, keep_dims: Any = False
) -> Any:
    """The first index of the greatest value, skipping NaN."""
    return _extreme(ops.MAX, to_tensor(input), axis, True, keep_dims)[1]


@method
def argmin(
    input: Operand, axis: Any = None, tie_break_left: Any = True, keep_dims: Any = False
) -> Any:
    """The first index of the least value, skipping NaN."""
    return _extreme(ops.MIN, to_tensor(input), axis, True, keep_dims)[1]


@method
def softmax(
    x: Operand, dim: Any = None, keep_dims: Any = None, ieee_rounding: Any = False
) -> tensor:
    """The softmax along an axis, by default the first."""
    lanes, axis = at_least_f32(of_kind(x, rules.FLOATS, "`softmax`")), 0 if dim is None else dim
    powers = exp(lanes - fold(ops.MAX, lanes, axis, True))
    return fdiv(powers, fold(ops.ADD, powers, axis, True), ieee_rounding)


@method
def histogram(input: Operand, num_bins: Any, mask: Operand = None) -> tensor:
    """How many lanes hold each of 0 to `num_bins - 1`. Other values are not counted."""
    x = of_kind(input, rules.INTEGERS, "`histogram`")
    (count,) = arguments.shape(arguments.integer(num_bins, "`num_bins`"))
    counted = stretch(convert(True if mask is None else mask, BOOL), x.shape)
    values, counted = ravel(x)[None, :], ravel(counted)[None, :]

    def bins(start: int, stop: int) -> tensor:
        if stop - start > builtins.max(1, _HISTOGRAM_LANES // x.numel):
            middle = (start + stop) // 2
            return cat(bins(start, middle), bins(middle, stop))
        labels = tensor(builder().iota(stop - start)) + start
        return sum(convert((values == labels[:, None]) & counted, I32), 1)

    return bins(0, count)
