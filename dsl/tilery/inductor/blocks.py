"""The block sizes of Inductor's kernels, for a CPU. They never change a result, beyond rounding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

#: In elements. A tile of this size stays in the first-level cache, and hides a program's start.
_TILE = 8192
#: Fewer elements than this take less time than handing them to another core.
_LEAST_WORK = 1 << 14
#: The longest row that is kept whole, so that it is read and computed once.
_WHOLE_ROW = 1 << 15
#: Rounding errors grow with the number of steps in which one accumulator is added to.
_MOST_STEPS = 1 << 12
_PIECE = 1024
_SQUARE_SIDE = 64
_VECTOR = 16
_PROGRAMS_A_CORE = 4


@dataclass(frozen=True)
class InductorAxis:
    #: Where it is not fixed, that of the call which is being compiled.
    size: int
    is_fixed: bool
    #: How many of the kernel's largest arrays are contiguous along it.
    streams: int
    #: If it is several axes made one, the fixed size of the last of them.
    run: int | None = None


def pointwise(axes: Sequence[InductorAxis], cores: int) -> list[int]:
    """The last axis is the one that vectors run along."""
    elements = math.prod(axis.size for axis in axes)
    room = min(max(elements // (_PROGRAMS_A_CORE * cores), _PIECE), _TILE)
    *outer, last = range(len(axes))
    order = sorted(outer, key=lambda place: (not axes[place].streams, -place))
    longest = room
    if order and axes[order[0]].streams:
        # A transposition uses whole cache lines on both sides only if its tile is near to square.
        longest = max(room // max(axes[order[0]].size, 1), _SQUARE_SIDE)
    blocks = {last: _block(axes[last], longest, _VECTOR)}
    for place in order:
        blocks[place] = _block(axes[place], room // math.prod(blocks.values()))
    return [blocks[place] for place in range(len(axes))]


def reduction(axes: Sequence[InductorAxis], cores: int) -> list[int]:
    """Also for scans. A reduced block that is its whole, fixed axis needs no loop."""
    kept, reduced = axes
    if kept.streams > reduced.streams and kept.size >= _VECTOR:
        share = max(kept.size // cores, _SQUARE_SIDE)
        if kept.run and kept.run >= _VECTOR:
            # Within a block that divides the run, `//` is the same for all lanes and `%` counts up.
            kept = replace(kept, size=kept.run, is_fixed=True)
        return [_block(kept, min(share, _PIECE), _VECTOR), 1]
    is_whole = reduced.is_fixed and reduced.size <= _WHOLE_ROW
    length = _block(reduced, _WHOLE_ROW if is_whole else _PIECE, _VECTOR)
    rows = min(_PIECE // length, kept.size // (_PROGRAMS_A_CORE * cores))
    return [_block(kept, rows), length]


def splits(kept: int, reduced: int, is_contiguous: bool, cores: int) -> int:
    """Into how many pieces a reduction is cut, for a second kernel to combine."""
    programs = kept if is_contiguous else math.ceil(kept / _PIECE)
    steps = reduced // _PIECE if is_contiguous else reduced
    wanted = _PROGRAMS_A_CORE * cores // max(programs, 1) if programs < cores else 1
    worthwhile = min(kept * reduced // _LEAST_WORK, reduced // _SQUARE_SIDE)
    least = max(min(wanted, worthwhile), math.ceil(steps / _MOST_STEPS), 1)
    # Equal pieces need no mask.
    return next((n for n in range(least, 2 * least) if reduced % n == 0), least)


def _block(axis: InductorAxis, most: int, multiple: int = 1) -> int:
    """A block that divides a fixed axis needs no mask, so one of half the size is as good."""
    most = max(most, 1)
    power = 1 << most.bit_length() - 1
    if not axis.is_fixed:
        return min(power, max(1 << (axis.size - 1).bit_length(), multiple * _PROGRAMS_A_CORE))
    if axis.size <= most:
        return max(axis.size, 1)
    sizes = range(most - most % multiple, most // 2, -multiple)
    return next((size for size in sizes if axis.size % size == 0), power)
