"""Has the driver encode a tensor map."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import lru_cache

from tilery_compiler.targets.nvidia.ptx.tensor_maps import MAP_BYTES, TensorMap
from tilery_compiler.targets.nvidia.runtime.api import address_of, bindings, failure
from tilery_compiler.targets.nvidia.runtime.device import CudaDevice

_ENCODE, _SINCE = "cuTensorMapEncodeTiled", 12000
#: That of `CUtensorMap` in the headers of CUDA 13. Earlier ones had 64.
_ALIGNMENT = 128
#: NVIDIA's notes on driver 595.71: on Blackwell, a small array's map may wrongly have bit 85 set,
#: and then faults now and again. Their advice is to clear it.
_BLACKWELL, _SMALL_BYTES, _WRONG_BIT = (10, 11, 12), 128 << 10, 85
_ROOM = ctypes.c_char * (MAP_BYTES + _ALIGNMENT)
_POINTER, _INT = ctypes.c_void_p, ctypes.c_int
_PROTOTYPE = ctypes.CFUNCTYPE(_INT, _POINTER, _INT, _INT, *[_POINTER] * 5, *[_INT] * 4)
#: Other types are only ever copied, as unsigned numbers of their size.
_TYPES = {
    "f16": "FLOAT16",
    "bf16": "BFLOAT16",
    "f32": "FLOAT32",
    "f64": "FLOAT64",
    "i32": "INT32",
    "i64": "INT64",
}


@lru_cache(maxsize=1024)
def encode_map(device: CudaDevice, map: TensorMap) -> bytes:
    return map_encoder(device, map)(map.address)


def map_encoder(device: CudaDevice, map: TensorMap) -> Callable[[int], bytes]:
    """What encodes the map for an array at any address.

    It calls the driver's function by its address: cuda-python's own `CUtensorMap` is not aligned.
    """
    driver, function = bindings(), _PROTOTYPE(address_of(_ENCODE, _SINCE))
    element = _TYPES.get(map.element.name, f"UINT{8 * map.element.size}")
    swizzle = f"{map.swizzle}B" if map.swizzle else "NONE"
    fill = "NAN_REQUEST_ZERO_FMA" if map.pads_with_nan else "NONE"
    wide, narrow = ctypes.c_uint64 * 5, ctypes.c_uint32 * 5
    kind = int(getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"))
    rest = (
        *(wide(*map.sizes), wide(*map.strides), narrow(*map.box), narrow(*[1] * 5)),
        int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}")),
        int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
        int(getattr(driver.CUtensorMapFloatOOBfill, f"CU_TENSOR_MAP_FLOAT_OOB_FILL_{fill}")),
    )
    steps = zip(map.sizes, (map.element.size, *map.strides), strict=True)
    is_small = sum((n - 1) * step for n, step in steps) < _SMALL_BYTES

    def encode(address: int) -> bytes:
        room = _ROOM()
        skip = -(start := ctypes.addressof(room)) % _ALIGNMENT
        with device.current():
            status = function(start + skip, kind, len(map.sizes), address, *rest)
        if status:
            raise failure(_ENCODE, status)
        encoded = bytearray(room)[skip : skip + MAP_BYTES]
        if is_small and device.generation in _BLACKWELL:
            encoded[_WRONG_BIT // 8] &= ~(1 << _WRONG_BIT % 8)
        return bytes(encoded)

    return encode
