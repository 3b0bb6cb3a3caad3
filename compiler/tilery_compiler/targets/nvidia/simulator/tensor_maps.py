"""The simulator's own spelling of a tensor map's 128 bytes. NVIDIA's is not documented."""

from __future__ import annotations

import struct

from tilery_compiler.ir.types import DTYPES
from tilery_compiler.targets.nvidia.ptx.tensor_maps import MAP_BYTES, TensorMap

_MARK = b"tilery"
#: The second word is left alone, since a launch may clear a bit there.
_FIELDS = struct.Struct("<6s10x8pQBB?5Q4Q5H")


def pack_map(map: TensorMap) -> bytes:
    def padded(values: tuple[int, ...], count: int) -> tuple[int, ...]:
        return values + (0,) * (count - len(values))

    return _FIELDS.pack(
        *(_MARK, str(map.element).encode(), map.address),
        *(len(map.sizes), map.swizzle, map.pads_with_nan),
        *(*padded(map.sizes, 5), *padded(map.strides, 4), *padded(map.box, 5)),
    ).ljust(MAP_BYTES, b"\0")


def unpack_map(data: bytes) -> TensorMap | None:
    """None if the bytes are not a map."""
    mark, element, address, rank, swizzle, pads_with_nan, *numbers = _FIELDS.unpack_from(data)
    if mark != _MARK:
        return None
    sizes, strides, box = numbers[:rank], numbers[5 : 4 + rank], numbers[9 : 9 + rank]
    dtype = DTYPES[element.decode()]
    return TensorMap(address, dtype, (*sizes,), (*strides,), (*box,), swizzle, pads_with_nan)
