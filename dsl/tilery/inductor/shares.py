"""Shares out a product's result among programs, whose tiles are compiled in at their largest."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from tilery import cdiv
from tilery_compiler.backend.target import DeviceProperties

#: Blocks of registers have this many rows, or a multiple.
_BLOCK_ROWS = 6
#: Reading a row or a column of an operand into a tile costs as much as this many results.
_EDGE = 8


class Shares(NamedTuple):
    grid: tuple[int, int]
    rows: int
    columns: int


@lru_cache(maxsize=4096)
def shared_out(rows: int, columns: int, most_rows: int, most_columns: int) -> Shares:
    """Those with which the busiest core finishes first."""
    device = DeviceProperties.of("cpu")

    def time(shares: Shares) -> int:
        (down, across), height, width = shares
        return int(cdiv(down * across, device.cores) * (height + _EDGE) * (width + _EDGE))

    heights = _sides(rows, most_rows, _BLOCK_ROWS, device.cores)
    # Blocks of registers are up to four vectors of `f32` wide.
    widths = _sides(columns, most_columns, device.vector_bytes, device.cores)
    options = (Shares((cdiv(rows, h), cdiv(columns, w)), h, w) for h in heights for w in widths)
    return min(options, key=time)


def _sides(size: int, most: int, multiple: int, cores: int) -> list[int]:
    counts = range(fewest := cdiv(size, most), fewest + 2 * cores)
    sides = (cdiv(size, count * multiple) * multiple for count in counts)
    return [min(side, most) for side in dict.fromkeys(sides)]
