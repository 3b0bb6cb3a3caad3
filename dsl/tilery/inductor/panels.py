"""Lays weights out in panels, and shares out a product of them among the cores.

A panel is a few vectors' worth of the result's columns, for the whole depth of the product, so a
kernel reads it from start to end. Constant weights are packed once. The kernel packs others, a
panel at a time. A task is a chunk of the rows and a panel, and each core takes a run of tasks.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilery import cdiv
from tilery.inductor.constants import PackedWeights
from tilery.inductor.tensors import allocator, viewer
from tilery_compiler.backend.target import DeviceProperties

#: As in `panels.tile`.
MOST_DEPTH, RUN = 16384, 32
#: Of a block. With fewer rows, it has too few sums to keep the vector units busy.
HEIGHTS = 6, 5, 4
MOST_CHUNK = 408
#: A chunk that is copied is at most so many numbers, unless it would have fewer rows than this.
_STRIP, _LEAST_CHUNK = 1 << 18, 108
#: In rows of a task: what it costs to read a packed panel, and to pack one.
_READING, _PACKING = 2, 12
#: In panels: what it costs to read a chunk's rows.
_GATHERING = 0.3
#: Fewer multiply-adds take less time than handing them to another core.
_LEAST_WORK = 1 << 17


class Tasks(NamedTuple):
    programs: int
    #: The rows of a task.
    chunk: int
    #: The sides of a block of sums. The second is a panel's too.
    height: int
    width: int


@lru_cache(maxsize=4096)
def shared_out(
    rows: int, length: int, columns: int, depth: int, most: int, is_packed: bool
) -> Tasks:
    """The tasks with which the busiest core finishes first.

    A row has `length` results in each column. A chunk has up to `most` such, or else one row.
    """
    device = DeviceProperties.of("cpu")
    width = _width(columns, device.vector_bytes // 4, is_one_row=rows * length == 1)
    panels, height = cdiv(columns, width), _height(rows * length)
    cores = max(min(device.cores, rows * length * columns * depth // _LEAST_WORK), 1)

    def time(chunk: int) -> float:
        tasks, results = cdiv(cdiv(rows, chunk) * panels, cores), chunk * length
        each = cdiv(results, height) * height + (_READING if is_packed else _PACKING)
        return float(tasks * each + cdiv(tasks, panels) * results * _GATHERING)

    multiple = height if length == 1 else 1
    counts = range(fewest := cdiv(rows, max(most // length, 1)), fewest + 2 * cores)
    chunk = min((cdiv(rows, count * multiple) * multiple for count in counts), key=time)
    return Tasks(min(cores, cdiv(rows, chunk) * panels), chunk, height, width)


def _height(rows: int) -> int:
    """Each is a variant to compile, so lower blocks are only for a few rows."""
    heights = HEIGHTS if rows < 4 * HEIGHTS[0] else HEIGHTS[:1]
    return min(min(heights, key=lambda height: -rows % height), rows)


def _width(columns: int, lanes: int, *, is_one_row: bool) -> int:
    """As wide as the registers allow, unless much of the last panel would be padding."""
    most = 8 if is_one_row else 4 if lanes >= 16 else 2
    options = (vectors for vectors in (8, 4, 2, 1) if vectors <= most)
    return lanes * min(options, key=lambda n: cdiv(columns, n * lanes) * (n + 1))


def most_copied(depth: int) -> int:
    """The rows of a chunk, if each is a copy of so many numbers."""
    return min(max(_STRIP // depth, _LEAST_CHUNK), MOST_CHUNK)


class PanelLaunch:
    """A kernel of `templates.py` with all but its first arguments, for calls of one shape.

    `weight` has a column of the result in each of its columns, or is a filter. `work` makes the
    kernel's further work arrays, and `totals` is how many rows of sums it keeps.
    """

    def __init__(
        self,
        kernel: Any,
        tasks: Tasks,
        weight: Tensor,
        packed: PackedWeights | None,
        work: Sequence[Callable[[], Tensor]] = (),
        totals: int = 0,
    ) -> None:
        programs, chunk, height, width = tasks
        depth = len(weight) if weight.ndim == 2 else math.prod(weight.shape[1:])
        self._kernel = kernel[programs,]
        self._rows, panels, places = None, None, None
        # Spare rows keep the cores from each other's cache lines.
        self._work = [allocator((programs, max(totals, height) + RUN, width)), *work]
        if packed is not None:
            panels = packed.get(width, lambda: _panels(_in_order(weight), width))
        else:
            is_in_order = weight.ndim == 2 or weight.permute(0, 2, 3, 1).is_contiguous()
            self._rows = viewer(_in_order if is_in_order else lambda x: x.flatten(1), weight)
            places = None if is_in_order else _places(weight.shape[1], depth // weight.shape[1])
            self._own = allocator((programs, depth, width))
        self._fixed = panels, places, chunk, height

    def __call__(self, weight: Tensor, *first: Any) -> list[Tensor]:
        """Gives the work arrays."""
        loose = (self._rows(weight), self._own()) if self._rows else (None, None)
        work = [make() for make in self._work]
        self._kernel(*first, *loose, *self._fixed, *work)
        return work


def _in_order(weight: Tensor) -> Tensor:
    """A row for each column of the result. A filter's has its channels last."""
    return weight.T if weight.ndim == 2 else weight.permute(0, 2, 3, 1).flatten(1)


def _panels(rows: Tensor, width: int) -> Tensor:
    if excess := -len(rows) % width:
        rows = torch.cat([rows, rows.new_zeros(excess, rows.shape[1])])
    return rows.reshape(-1, width, rows.shape[1]).mT.clone(memory_format=torch.contiguous_format)


@lru_cache(maxsize=256)
def _places(channels: int, taps: int) -> Tensor:
    """For each number of a filter whose taps are last, its place once the channels are."""
    places = torch.arange(taps * channels, dtype=torch.int32, device="cpu")
    return places.view(taps, channels).T.flatten()
