"""The sizes of this machine's data caches, as far as Linux describes them."""

from __future__ import annotations

import os
from functools import cache
from pathlib import Path


class Caches:
    """Takes every core to be like the first. A size that is not known is 0."""

    def __init__(self, first_core: Path, cores: int) -> None:
        self._cores = cores
        self._levels: dict[int, tuple[int, int]] = {}
        for entry in first_core.glob("index*"):
            try:
                kind, level, size, users = (
                    (entry / name).read_text().strip()
                    for name in ("type", "level", "size", "shared_cpu_map")
                )
                if kind != "Instruction":
                    sharers = int(users.replace(",", ""), 16).bit_count()
                    self._levels[int(level)] = int(size.removesuffix("K")) << 10, sharers or 1
            except (OSError, ValueError):
                continue

    def nearest(self, level: int) -> int:
        """The bytes that one core can reach at a level."""
        return self._levels.get(level, (0, 1))[0]

    def total(self, level: int) -> int:
        size, sharers = self._levels.get(level, (0, 1))
        return size * -(-self._cores // sharers)


@cache
def host_caches() -> Caches:
    return Caches(Path("/sys/devices/system/cpu/cpu0/cache"), os.cpu_count() or 1)
