"""The fingerprint of an object that only gives an address. Python must ask it for that."""

from __future__ import annotations

import struct
from functools import lru_cache

from tilery.arrays.kinds import AddressKind, ArrayKey
from tilery.arrays.layout import Layout
from tilery.launch.keys import DIVISORS

#: The words before those of the fingerprint: the address, and the start and stop of its reach.
LEADING_WORDS = 3
_pack = struct.Struct("4q").pack
#: Native code compares signed words.
_LAST_ADDRESS = 2**63 - 1


def address_words(value: object) -> bytes:
    address, (start, stop), parts = AddressKind.describe("", value)
    words, first, last = _words_and_extent(parts)
    if first < last:
        # Calls of `min` and `max` would take a tenth of the launch.
        start = start if start < address + first else address + first
        stop = stop if stop > address + last else address + last
    stop = stop if stop < _LAST_ADDRESS else _LAST_ADDRESS
    return _pack(address, start, stop, address and DIVISORS[address & 15]) + words


@lru_cache(maxsize=1024)
def _words_and_extent(parts: tuple[object, ...]) -> tuple[bytes, int, int]:
    key, text = ArrayKey(*parts), repr(parts).encode()
    return text + bytes(-len(text) % 8), *Layout(key.dtype, key.shape, key.strides).extent
