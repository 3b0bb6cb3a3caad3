"""Subscripts of a tile: reading a part of it, and the tile with a part replaced."""

from __future__ import annotations

from typing import Any

from tilery.language import arguments
from tilery.language.context import builder, current, error
from tilery.language.semantic import convert, of_kind, stretch, to_tensor, where
from tilery.language.shapes import gather, is_whole, reshaped, take, with_axes, with_new_axes
from tilery.language.values import Operand, tensor
from tilery_compiler.ir import rules
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.types import I64


def subscript(x: tensor, indices: tuple[Any, ...]) -> tensor:
    """As in NumPy. Slices need compile-time bounds."""
    if not x.shape:
        # As in Triton, so that code written for a tile also takes a scalar.
        indices = tuple(i for i in indices if not (isinstance(i, slice) and is_whole(i)))
    spare = _spare_axes(x, indices)
    if any(isinstance(index, tensor) and index.shape for index in indices):
        return _picked_lanes(x, indices)
    kept: list[int | None] = []
    axis = 0
    for index in indices:
        if index is None:
            kept.append(None)
        elif index is ...:
            kept += range(axis, axis + spare)
            axis += spare
        else:
            is_runtime = _is_runtime(index)
            x = _pick(x, axis, index) if is_runtime else take(x, axis, _lanes(index, x.shape[axis]))
            kept += [axis] if isinstance(index, slice) else []
            axis += 1
    return with_axes(x, [*kept, *range(axis, len(x.shape))])


def with_part(x: tensor, indices: tuple[Any, ...], value: Operand) -> tensor:
    """`x` after `x[indices] = value`. A run-time index outside it changes nothing."""
    if any(i is None or (isinstance(i, tensor) and i.shape) for i in indices):
        message = "a part of a tile is assigned to by slices and scalars"
        raise error("bad-index", message, "`where` replaces the lanes of a mask")
    whole = [slice(None)] * _spare_axes(x, indices)
    given = [each for index in indices for each in (whole if index is ... else [index])]
    given += whole * (len(given) < len(x.shape))
    lanes = [None if _is_runtime(i) else _lanes(i, n) for i, n in zip(given, x.shape, strict=True)]
    sizes = [len(each) if each else 1 for each in lanes]
    part = tuple(n for n, index in zip(sizes, given, strict=True) if isinstance(index, slice))
    scalars = [axis for axis, index in enumerate(given) if not isinstance(index, slice)]
    new = with_new_axes(stretch(convert(value, x._element), part), scalars)
    chosen = to_tensor(True)
    for axis, (index, each) in enumerate(zip(given, lanes, strict=True)):
        place = tensor(builder().lane_index(x.shape, axis))
        if each is None:
            chosen &= place == _from_end(index, x.shape[axis])
        elif each != range(x.shape[axis]):
            turn, rest = (place - each.start) // each.step, (place - each.start) % each.step
            chosen &= (turn >= 0) & (turn < len(each)) & (rest == 0)
            # Broadcasting one lane would forget that it may be absent.
            if len(each) > 1 or (axis not in scalars and current().padding.unnamed):
                spread = rules.with_size(new.shape, axis, x.shape[axis])
                new = gather(new, stretch(turn, spread), axis)
    return where(chosen, new, x)


def _spare_axes(x: tensor, indices: tuple[Any, ...]) -> int:
    """How many have no index."""
    spare = len(x.shape) - sum(i is not None and i is not ... for i in indices)
    if spare < 0 or sum(i is ... for i in indices) > 1:
        hint = "read through a pointer with `load`" if x._element.kind == "pointer" else None
        if not (hint or x.shape):
            hint = "only arrays and tiles take indices; over axes, make a local array: `u[i] = ...`"
        raise error("bad-index", f"too many indices for {x}", hint)
    return spare


def _is_runtime(index: object) -> bool:
    return isinstance(index, tensor) and constant(index.handle) is None


def _from_end(index: Operand, size: int) -> tensor:
    place = convert(of_kind(index, rules.INTEGERS, "an index into a tile"), I64)
    return where(place < 0, place + size, place)


def _pick(x: tensor, axis: int, index: tensor) -> tensor:
    """One place along an axis, counted from the end if negative. One outside it gives 0."""
    place = _from_end(index, x.shape[axis])
    return gather(x, stretch(place, rules.with_size(x.shape, axis, 1)), axis)


def _picked_lanes(x: tensor, indices: tuple[Any, ...]) -> tensor:
    """Tiles of indices broadcast together. As in an array, a negative lane is outside."""
    if len(indices) != len(x.shape) or not all(isinstance(i, tensor | int) for i in indices):
        message = "beside a tile of indices, each axis needs an integer or such a tile"
        raise error("bad-index", message, "`gather` picks lanes along one axis")
    ranks = [len(i.shape) for i in indices if isinstance(i, tensor) and i.shape]
    if 1 in ranks and len(ranks) > 1:  # NumPy pairs their lanes, where an array crosses them.
        hint = "give each its axes with `[:, None]` or `[None, :]`"
        raise error("bad-index", "a 1-D tile of indices cannot stand beside another tile", hint)
    flat, inside = convert(0, I64), to_tensor(True)
    for index, size in zip(indices, x.shape, strict=True):
        if isinstance(index, tensor) and index.shape:
            place = convert(of_kind(index, rules.INTEGERS, "an index into a tile"), I64)
        else:
            place = _from_end(index if _is_runtime(index) else _lanes(index, size).start, size)
        flat, inside = flat * size + place, inside & (place >= 0) & (place < size)
    picks = where(inside, flat, -1)
    lanes = gather(reshaped(x, (x.numel,)), reshaped(picks, (picks.numel,)), 0)
    return reshaped(lanes, picks.shape)


def _lanes(index: object, size: int) -> range:
    if isinstance(index, slice):
        parts = (index.start, index.stop, index.step)
        bounds = [p if p is None else arguments.integer(p, "a tile's slice") for p in parts]
        if bounds[2] == 0 or not (lanes := range(size)[slice(*bounds)]):
            raise error("bad-index", f"this slice takes no lanes of an axis of size {size}")
        return lanes
    place = arguments.integer(index, "an index into a tile")
    if not -size <= place < size:
        raise error("bad-index", f"the index {place} is outside an axis of size {size}")
    return range(place % size, place % size + 1)
