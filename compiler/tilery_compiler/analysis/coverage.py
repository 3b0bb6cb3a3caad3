"""Whether some boxes of elements cover a contiguous array, in time that follows their number.

The strides of the boxes split the array into axes. Each axis is cut wherever a box starts or ends
(coordinate compression), and prefix sums count the boxes over each cell.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from tilery_compiler.ir.types import Array

_MOST_CELLS = 2**24


class Box(NamedTuple):
    """Rectangular array sections, all with these strides. Arrays have an entry for each section.

    Starts, strides and the element's size are bytes.
    """

    start: Array
    element: int
    strides: Sequence[int]
    counts: Sequence[Array]


class Gaps(NamedTuple):
    """The elements that no box has: how many, and the place of the first in row-major order."""

    missed: int
    first: int = 0


def gaps(boxes: Sequence[Box], size: int, element: int) -> Gaps | None:
    """For an array of `size` elements of `element` bytes. None if the boxes are too irregular."""
    boxes = [box for box in boxes if box.start.size]
    if not boxes:
        return Gaps(size)
    sides = [
        [(stride, n) for stride, n in zip(box.strides, box.counts, strict=True) if n.max() > 1]
        for box in boxes
    ]
    strides = sorted({element, *(stride for side in sides for stride, _ in side)}, reverse=True)
    chain = list(pairwise([size * element, *strides]))
    if (
        any(outer % inner for outer, inner in chain)
        or any(box.element != element or (box.start % element).any() for box in boxes)
        or any(len(dict(side)) < len(side) for side in sides)
    ):
        return None

    shape = [outer // inner for outer, inner in chain]
    start = np.concatenate([box.start for box in boxes])
    cuts, ends = [], []
    for stride, length in zip(strides, shape, strict=True):
        low, start = np.divmod(start, stride)
        pairs = zip(sides, boxes, strict=True)
        counts = [dict(side).get(stride, np.ones_like(box.start)) for side, box in pairs]
        high = low + np.concatenate(counts)
        if low.min() < 0 or high.max() > length:
            return None
        cuts.append(_distinct(np.concatenate([[0, length], low, high])))
        ends.append([np.searchsorted(cuts[-1], end) for end in (low, high)])
    cells = [len(each) for each in cuts]
    if math.prod(cells) > _MOST_CELLS:
        return None

    depth = np.zeros(cells, np.int32)
    for corner in product((0, 1), repeat=len(cells)):
        places = tuple(end[side] for end, side in zip(ends, corner, strict=True))
        np.add.at(depth, places, np.int32(-1 if sum(corner) % 2 else 1))
    for axis in range(depth.ndim):
        depth = depth.cumsum(axis, np.int32)
    empty = np.nonzero(depth[(slice(-1),) * depth.ndim] == 0)
    if not empty[0].size:
        return Gaps(0)
    volumes = np.prod([np.diff(cut)[at] for cut, at in zip(cuts, empty, strict=True)], axis=0)
    first = [cut[at[0]] for cut, at in zip(cuts, empty, strict=True)]
    return Gaps(int(volumes.sum()), int(np.ravel_multi_index(first, shape)))


def _distinct(numbers: Array) -> Array:
    """`np.unique` imports `numpy.ma`, and hashes, which is slow for what is nearly sorted."""
    numbers.sort(kind="stable")
    return np.concatenate([numbers[:1], numbers[1:][numbers[1:] != numbers[:-1]]])
