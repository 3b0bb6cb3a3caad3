"""Sorting, by a bitonic network on integer keys, and picking the first few lanes of that order."""

from __future__ import annotations

from functools import partial, reduce
from typing import Any

from tilery.language import arguments
from tilery.language.constant_arithmetic import next_power_of_2
from tilery.language.context import Sort, builder, current, error
from tilery.language.math import maximum, minimum
from tilery.language.reductions import fold, ones_for
from tilery.language.semantic import convert, lanewise, of_kind, reinterpret, stretch, where
from tilery.language.shapes import cat, permute, reshape
from tilery.language.values import Operand, method, tensor
from tilery_compiler.ir import ops, rules
from tilery_compiler.ir.types import integer_type

#: Up to so many lanes are picked out one by one, which takes only whole rows and so vectorises.
_MOST_PICKS = 16


@method
def sort(x: Operand, dim: Any = None, descending: Any = False) -> tensor:
    """The lanes in order along an axis, by default the last. NaN counts as the greatest."""
    return _sorted(of_kind(x, rules.DATA, "`sort`"), dim, descending)[0]


@method
def argsort(x: Operand, dim: Any = None, descending: Any = False) -> tensor:
    """Where `sort` takes each lane from. Equal lanes keep their order."""
    return _sorted(of_kind(x, rules.DATA, "`argsort`"), dim, descending, is_indexed=True)[1]


@method
def bitonic_merge(x: Operand, dim: Any = None, descending: Any = False) -> tensor:
    """As `sort`, for lanes that first rise and then fall."""
    return sort(x, dim, descending)


@method
def topk(
    x: Operand, k: Any, dim: Any = None, descending: Any = True, return_indices: Any = False
) -> Any:
    """The `k` greatest lanes along an axis, in order; the least if not `descending`."""
    tile, count = of_kind(x, rules.DATA, "`topk`"), arguments.integer(k, "`k`")
    is_indexed = arguments.flag(return_indices, "`return_indices`")
    results = _sorted(tile, dim, descending, count, is_indexed=is_indexed)
    return tuple(results) if is_indexed else results[0]


def _sorted(
    tile: tensor,
    dim: object,
    descending: object,
    count: int | None = None,
    *,
    is_indexed: bool = False,
) -> list[tensor]:
    """The first `count` lanes in order and, if `is_indexed`, their places."""
    order = list(range(len(tile.shape)))
    axis = arguments.axis(-1 if dim is None else dim, len(order))
    order[axis], order[-1] = order[-1], order[axis]
    is_descending, size = arguments.flag(descending, "`descending`"), tile.shape[axis]
    if count is not None and not 0 < count <= size:
        raise error("bad-argument", f"`k` must be from 1 to {size}, not {count}")
    given = [tile]
    if is_indexed:
        # The places of absent lanes are absent too, so they also lose a tie with data.
        given.append(tensor(builder().lane_index(tile.shape, axis)) * ones_for(tile))
    is_padded = bool(current().padding.unnamed)
    given = _marked(given) if is_padded else given
    rows, *places = (permute(x, *order) for x in given)
    keys = _keys(rows)
    is_few = count is not None and count <= min(_MOST_PICKS, size // 4)
    find = _picked if is_few else _merged
    keys, *places = find([~keys if is_descending else keys, *places], count or size)
    keys = ~keys if is_descending else keys
    rows = reinterpret(_flip_negatives(keys), tile._element) if _is_float(tile) else keys
    results = [permute(x, *order) for x in (rows, *places)]
    if is_padded:
        results = _marked(results)
        for entry, result, falls in zip(given, results, (is_descending, False), strict=False):
            assert entry.handle.op is not None
            current().padding.sorts.append(Sort(entry.handle.op, result.handle, axis, falls))
    return results


def _marked(tiles: list[tensor]) -> list[tensor]:
    """Each through an op that does nothing, by which the ends of the network can be told."""
    return [lanewise(ops.CAST, x, to=x._element) for x in tiles]


def _is_float(tile: tensor) -> bool:
    return tile._element.kind == "float"


def _keys(tile: tensor) -> tensor:
    if not _is_float(tile):
        return tile
    bits = reinterpret(tile, integer_type(tile._element.bits, signed=True))
    # NaN of either sign becomes the greatest key, which is itself the bits of a NaN.
    return where(tile != tile, bits.handle.dtype.limits[1], _flip_negatives(bits))


def _flip_negatives(bits: tensor) -> tensor:
    """Maps between floats' bits and integers that are ordered as those floats are."""
    return where(bits < 0, bits ^ bits.handle.dtype.limits[1], bits)


def _picked(tiles: list[tensor], count: int) -> list[tensor]:
    """As `_merged`, by taking out the least lane again and again."""
    keys, axis = tiles[0], len(tiles[0].shape) - 1
    places = tiles[1] if tiles[1:] else tensor(builder().lane_index(keys.shape, axis))
    greatest, last = (convert(x.handle.dtype.limits[1], x._element) for x in (keys, places))

    def least(x: tensor) -> tensor:
        found = fold(ops.MIN, x, axis)
        assert found.handle.op is not None
        current().padding.internal.add(found.handle.op)
        return reshape(found, *found.shape, 1)

    picks = []
    for _ in range(count):
        key = least(keys)
        picks.append((key, place := least(where(keys == key, places, last))))
        keys, places = where(places == place, greatest, keys), where(places == place, last, places)
    return [reduce(partial(cat, dim=-1), row) for row in zip(*picks, strict=True)][: len(tiles)]


def _merged(tiles: list[tensor], count: int) -> list[tensor]:
    """The least along the last axis, in order. A second tile moves with the keys, and breaks ties.

    Once the sorted runs are long enough, a merge of two keeps only their lesser half.
    """
    *outer, size = tiles[0].shape
    width, kept = next_power_of_2(size), next_power_of_2(count)
    if width > size:
        greatest = (convert(x.handle.dtype.limits[1], x._element) for x in tiles)
        fills = (stretch(x, (*outer, width - size)) for x in greatest)
        tiles = [cat(x, fill, dim=-1) for x, fill in zip(tiles, fills, strict=True)]
    for merge in range(width.bit_length() - 1):
        run = min(1 << merge, kept)
        for distance in (run >> step for step in range(run.bit_length())):
            pairs = [reshape(x, -1, 2, distance) for x in tiles]
            # Two sorted runs become bitonic when the second is reversed.
            step = -1 if distance == run else 1
            low, high = _ordered([x[:, :1] for x in pairs], [x[:, 1:, ::step] for x in pairs])
            halves = zip(low, high, strict=True)
            tiles = low if distance == kept else [cat(x, y, dim=1) for x, y in halves]
    return [reshape(x, *outer, kept)[..., :count] for x in tiles]


def _ordered(left: list[tensor], right: list[tensor]) -> tuple[list[tensor], list[tensor]]:
    (x, *tie), (y, *other) = left, right
    low, high = [minimum(x, y)], [maximum(x, y)]
    for i, j in zip(tie, other, strict=True):
        stays = (x < y) | ((x == y) & (i < j))
        low.append(where(stays, i, j))
        high.append(where(stays, j, i))
    return low, high
