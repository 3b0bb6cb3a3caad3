"""The fingerprint of an object that only gives an address. Python must ask it for that."""

from __future__ import annotations

import struct

from tilery.arrays.kinds import ANYWHERE, AddressKind
from tilery.arrays.layout import Layout
from tilery.launch.keys import DIVISORS

#: The words before those of the fingerprint: the address, and the start and stop of its reach.
LEADING_WORDS = 3
_pack = struct.Struct("6q").pack


def address_words(value: object) -> bytes:
    dtype, address, allocation, shape, strides = AddressKind.describe("", value)
    start, stop = allocation
    size, layout = stop - address, b""
    if allocation is ANYWHERE:
        stop, size = 2**63 - 1, -(2**63)  # Native code compares signed words.
    if shape is not None:
        numbers = len(shape), strides is None, *shape, *(strides or ())
        layout = struct.pack(f"{len(numbers)}q", *numbers)
    if shape is not None and strides is not None:
        first, last = Layout(dtype, shape, strides).extent
        size = min(size, 0)  # The shape takes its place.
        if first < last:
            start, stop = min(start, address + first), max(stop, address + last)
    divisor = address and DIVISORS[address & 15]
    return _pack(address, start, stop, id(dtype), divisor, size) + layout
