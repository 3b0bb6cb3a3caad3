"""How the warps of a specialised program share out registers, which `setmaxnreg` moves."""

from __future__ import annotations

from typing import NamedTuple

from tilery_compiler.targets.nvidia.layout import WARP_SIZE

#: Only whole warpgroups can give up registers, so the producer has three idle warps beside it.
PRODUCER_WARPS = 4
_PER_MULTIPROCESSOR, _GRANULE = 1 << 16, 8
#: The fewest that `setmaxnreg` takes. The producer's scalars are mostly in uniform registers.
_PRODUCER = 24
#: What three warpgroups can have each, and the most that `setmaxnreg` takes.
_MOST_AT_ENTRY, _MOST = 168, 256


class RegisterSplit(NamedTuple):
    """Of each thread: as it is launched, and in either role."""

    entry: int
    producer: int
    consumer: int
    #: The blocks for which a multiprocessor then has room.
    resident: int


def split_registers(warps: int, room: int = 2, maxnreg: int | None = None) -> RegisterSplit:
    """A lone warpgroup leaves half of them to another block, if shared memory has `room` for it."""
    total, resident = warps + PRODUCER_WARPS, 2 if warps == PRODUCER_WARPS and room > 1 else 1
    entry = _PER_MULTIPROCESSOR // (WARP_SIZE * total * resident)
    entry = max(min(entry, maxnreg or entry, _MOST_AT_ENTRY), _PRODUCER) // _GRANULE * _GRANULE
    consumer = (entry * total - _PRODUCER * PRODUCER_WARPS) // warps // _GRANULE * _GRANULE
    return RegisterSplit(entry, _PRODUCER, min(consumer, _MOST), resident)
