"""The state spaces. Each access is checked for alignment and bounds before it touches anything.

An access is given by `threads` (their numbers in the batch), an address for each, and a size.
Its data is one item of that size for each thread.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from tilery_compiler.host_memory import items_at
from tilery_compiler.ir.types import Array
from tilery_compiler.targets.nvidia.simulator.faults import ThreadFault

#: The dtype of one item, by its size.
ITEMS: dict[int, np.dtype[Any]] = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
ITEMS[16] = np.dtype("V16")

#: Where the other spaces lie among generic addresses: far above any of the host's.
WINDOWS = {
    name: (0x7F00 + number) << 48
    for number, name in enumerate(("shared", "local", "const", "param"))
}

_FAR = 1 << 36

#: What registers and memory hold before they are written: a NaN in every float type.
_POISON = np.array([0x7FF7_7FF7_7FF7_7FF7], np.uint64)


def poison(count: int, dtype: np.dtype[Any]) -> Array:
    if dtype == np.bool_:
        return np.zeros(count, np.bool_)
    return _POISON.repeat(count * dtype.itemsize // 8 + 1).view(dtype)[:count]


def aligned_zeros(size: int, alignment: int) -> Array:
    block = np.zeros(size + alignment, np.uint8)
    return block[-block.ctypes.data % alignment :][:size]


class Region(NamedTuple):
    """Host memory that a launch may reach. Messages count bytes from `origin`."""

    start: int
    stop: int
    name: str
    origin: int

    @classmethod
    def of(cls, array: Array, name: str) -> Region:
        """The memory of a contiguous array."""
        start = array.ctypes.data
        return cls(start, start + array.nbytes, name, start)


class StateSpace(ABC):
    name: str

    @abstractmethod
    def locate(self, threads: Array, addresses: Array, size: int) -> tuple[Array, Array]:
        """An array of items, and each thread's position in it."""

    def load(self, threads: Array, addresses: Array, size: int) -> Array:
        items, positions = self.locate(threads, addresses, size)
        return items.take(positions)

    def store(self, threads: Array, addresses: Array, data: Array) -> None:
        items, positions = self.locate(threads, addresses, data.itemsize)
        items[positions] = data

    def locate_atomic(self, threads: Array, addresses: Array, size: int) -> tuple[Array, Array]:
        return self.locate(threads, addresses, size)

    def check_alignment(self, threads: Array, addresses: Array, size: int) -> None:
        if size > 1 and np.count_nonzero(excess := addresses & (size - 1)):
            bad = excess.argmax()
            raise ThreadFault(
                "misaligned",
                f"accesses {size} bytes of {self.name} memory at {addresses[bad]:#x}, "
                f"which is not a multiple of {size}",
                threads[bad],
            )


class FixedSpace(StateSpace):
    """A space of `size` bytes, with one copy for every `sharers` threads."""

    def __init__(
        self, name: str, size: int, sharers: int, copies: int, initial: bytes | None = None
    ) -> None:
        self.name, self.size, self._sharers = name, size, sharers
        self.pitch = -(-size // 16) * 16
        self.bytes = poison(self.pitch * copies, ITEMS[1])
        if initial:
            self.bytes[: len(initial)] = np.frombuffer(initial, np.uint8)

    def offsets(self, threads: Array, addresses: Array, size: int) -> Array:
        """Where the accesses start in `bytes`."""
        self.check_alignment(threads, addresses, size)
        if addresses.min() < 0 or addresses.max() > self.size - size:
            bad = ((addresses < 0) | (addresses > self.size - size)).argmax()
            raise ThreadFault(
                "out-of-bounds",
                f"accesses {size} bytes at byte {addresses[bad]} of {self.name} memory, "
                f"which has {self.size}",
                threads[bad],
            )
        return np.asarray(threads // self._sharers * self.pitch + addresses)

    def locate(self, threads: Array, addresses: Array, size: int) -> tuple[Array, Array]:
        return self.bytes.view(ITEMS[size]), self.offsets(threads, addresses, size) // size


class GlobalMemory(StateSpace):
    """The host's own memory, within `regions`."""

    name = "global"

    def __init__(self, regions: Iterable[Region]) -> None:
        self._regions = sorted(regions)
        self._starts = [region.start for region in self._regions]
        #: How far the regions up to each one reach, since they may overlap.
        self._reach = [0, *np.maximum.accumulate([r.stop for r in self._regions]).tolist()]

    def locate(self, threads: Array, addresses: Array, size: int) -> tuple[Array, Array]:
        self.check_alignment(threads, addresses, size)
        low, high = int(addresses.min()), int(addresses.max())
        if low < 0 or high + size > self._reach[bisect_right(self._starts, low)]:
            self._check_each(threads, addresses, size)
        return _host_items(addresses, size, low, high)

    def locate_atomic(self, threads: Array, addresses: Array, size: int) -> tuple[Array, Array]:
        if size != 2:
            return self.locate(threads, addresses, size)
        # No atomic is narrower, so one on a byte must carry the byte's neighbour along.
        self.check_alignment(threads, addresses, size)
        self._check_each(threads, addresses + self._is_valid(addresses + 1, 1), 1)
        return _host_items(addresses, size, int(addresses.min()), int(addresses.max()))

    def _is_valid(self, addresses: Array, size: int) -> Array:
        reach = np.array(self._reach)[np.searchsorted(self._starts, addresses, side="right")]
        return np.asarray((addresses >= 0) & (addresses <= reach - size))

    def _check_each(self, threads: Array, addresses: Array, size: int) -> None:
        if not (valid := self._is_valid(addresses, size)).all():
            bad = valid.argmin()
            raise ThreadFault(
                "out-of-bounds",
                f"accesses {size} bytes at {self.describe(int(addresses[bad]))}",
                threads[bad],
                help="check the offsets, and mask off the lanes that lie outside the array",
            )

    def describe(self, address: int) -> str:
        def distance(region: Region) -> int:
            return max(region.start - address, address - region.stop + 1)

        if not (near := [region for region in self._regions if distance(region) < _FAR]):
            return f"the address {address:#x}, far from every array"
        start, stop, name, origin = min(near, key=distance)
        extent = f"spans bytes {start - origin} to {stop - origin - 1}"
        return f"byte {address - origin} of {name}, which {extent if start < stop else 'is empty'}"


def _host_items(addresses: Array, size: int, low: int, high: int) -> tuple[Array, Array]:
    items = items_at(low, (high - low) // size + 1, ITEMS[size], size)
    return items, (addresses - low) // size
