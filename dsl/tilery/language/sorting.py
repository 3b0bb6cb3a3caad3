"""Sorting, by a bitonic network on integer keys."""

from __future__ import annotations

from typing import Any

from tilery.language import arguments
from tilery.language.constant_arithmetic import next_power_of_2
from tilery.language.context import Sort, current, error
from tilery.language.math import maximum, minimum
from tilery.language.semantic import convert, lanewise, of_kind, reinterpret, stretch, where
from tilery.language.shapes import cat, flip, permute, reshape, take
from tilery.language.values import Operand, method, tensor
from tilery_compiler.ir import ops, rules
from tilery_compiler.ir.types import integer_type


@method
def sort(x: Operand, dim: Any = None, descending: Any = False) -> tensor:
    """The lanes in order along an axis, by default the last. NaN counts as the greatest."""
    tile = of_kind(x, rules.DATA, "`sort`")
    order = list(range(len(tile.shape)))
    axis = arguments.axis(-1 if dim is None else dim, len(order))
    order[axis], order[-1] = order[-1], order[axis]
    is_descending, entry = arguments.flag(descending, "`descending`"), None
    if current().padding.unnamed:
        tile = lanewise(ops.CAST, tile, to=tile._element)
        entry = tile.handle.op
    rows = permute(tile, *order)
    if tile._element.kind == "float":
        keys = reinterpret(rows, integer_type(tile._element.bits, signed=True))
        # NaN of either sign becomes the greatest key, which is itself the bits of a NaN.
        keys = where(rows != rows, keys.handle.dtype.limits[1], _flip_negatives(keys))
        rows = reinterpret(_flip_negatives(_sort_last_axis(keys)), tile._element)
    else:
        rows = _sort_last_axis(rows)
    result = permute(flip(rows) if is_descending else rows, *order)
    if entry is not None:
        current().padding.sorts.append(Sort(entry, result.handle, axis, is_descending))
    return result


def _flip_negatives(bits: tensor) -> tensor:
    """Maps between floats' bits and integers that are ordered as those floats are."""
    return where(bits < 0, bits ^ bits.handle.dtype.limits[1], bits)


def _sort_last_axis(keys: tensor) -> tensor:
    *outer, size = keys.shape
    width = next_power_of_2(size)
    if width > size:
        greatest = convert(keys.handle.dtype.limits[1], keys._element)
        keys = cat(keys, stretch(greatest, (*outer, width - size)), dim=-1)
    for run in range(width.bit_length() - 1):
        for step in reversed(range(run + 1)):
            pairs = reshape(keys, -1, 2, 1 << step)
            # Two sorted runs become bitonic when the second is reversed.
            low, high = pairs[:, :1], pairs[:, 1:, :: -1 if step == run else 1]
            keys = cat(minimum(low, high), maximum(low, high), dim=1)
    return reshape(keys, *outer, width)[..., :size]


@method
def bitonic_merge(x: Operand, dim: Any = None, descending: Any = False) -> tensor:
    """As `sort`, for lanes that first rise and then fall."""
    return sort(x, dim, descending)


@method
def topk(x: Operand, k: Any, dim: Any = None, descending: Any = True) -> tensor:
    """The `k` greatest lanes along an axis, in order; the least if not `descending`."""
    ordered, count = sort(x, dim, descending), arguments.integer(k, "`k`")
    axis = arguments.axis(-1 if dim is None else dim, len(ordered.shape))
    if not 0 < count <= ordered.shape[axis]:
        raise error("bad-argument", f"`k` must be from 1 to {ordered.shape[axis]}, not {count}")
    return take(ordered, axis, range(count))
