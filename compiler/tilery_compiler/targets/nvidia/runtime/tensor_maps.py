"""Has the driver encode a tensor map.

A map is encoded once for each array, and passed as a grid constant. On Blackwell, that of an array
under 128 KiB gets NVIDIA's workaround for a fault in its drivers.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import lru_cache

from tilery_compiler.targets.nvidia.ptx.tensor_maps import (
    BLACKWELL,
    MAP_BYTES,
    SMALL_BYTES,
    WRONG_BIT,
    TensorMap,
    driver_names,
)
from tilery_compiler.targets.nvidia.runtime.api import address_of, bindings, failure
from tilery_compiler.targets.nvidia.runtime.device import CudaDevice

_ENCODE, _SINCE = "cuTensorMapEncodeTiled", 12000
#: That of `CUtensorMap` in the headers of CUDA 13. Earlier ones had 64.
_ALIGNMENT = 128
_ROOM = ctypes.c_char * (MAP_BYTES + _ALIGNMENT)
_POINTER, _INT = ctypes.c_void_p, ctypes.c_int
_PROTOTYPE = ctypes.CFUNCTYPE(_INT, _POINTER, _INT, _INT, *[_POINTER] * 5, *[_INT] * 4)


@lru_cache(maxsize=1024)
def encode_map(device: CudaDevice, map: TensorMap) -> bytes:
    return map_encoder(device, map)(map.address)


def map_encoder(device: CudaDevice, map: TensorMap) -> Callable[[int], bytes]:
    """What encodes the map for an array at any address.

    It calls the driver's function by its address: cuda-python's own `CUtensorMap` is not aligned.
    """
    driver, function = bindings(), _PROTOTYPE(address_of(_ENCODE, _SINCE))
    element, swizzle, fill = driver_names(map.element, map.swizzle, map.pads_with_nan)
    wide, narrow = ctypes.c_uint64 * 5, ctypes.c_uint32 * 5
    kind = int(getattr(driver.CUtensorMapDataType, element))
    rest = (
        *(wide(*map.sizes), wide(*map.strides), narrow(*map.box), narrow(*[1] * 5)),
        int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(getattr(driver.CUtensorMapSwizzle, swizzle)),
        int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
        int(getattr(driver.CUtensorMapFloatOOBfill, fill)),
    )
    steps = zip(map.sizes, (map.element.size, *map.strides), strict=True)
    is_small = sum((n - 1) * step for n, step in steps) < SMALL_BYTES

    def encode(address: int) -> bytes:
        room = _ROOM()
        skip = -(start := ctypes.addressof(room)) % _ALIGNMENT
        with device.current():
            status = function(start + skip, kind, len(map.sizes), address, *rest)
        if status:
            raise failure(_ENCODE, status)
        encoded = bytearray(room)[skip : skip + MAP_BYTES]
        if is_small and device.generation in BLACKWELL:
            encoded[WRONG_BIT // 8] &= ~(1 << WRONG_BIT % 8)
        return bytes(encoded)

    return encode
