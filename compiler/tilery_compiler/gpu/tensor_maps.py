"""Has the driver encode a tensor map."""

from __future__ import annotations

import ctypes
from functools import lru_cache

from tilery_compiler.gpu.api import bindings, call, failure
from tilery_compiler.gpu.device import Device
from tilery_compiler.ptx.tensor_maps import MAP_BYTES, TensorMap

_ENCODE, _SINCE = "cuTensorMapEncodeTiled", 12000
#: That of `CUtensorMap` in the headers of CUDA 13. Earlier ones had 64.
_ALIGNMENT = 128
#: NVIDIA's notes on driver 595.71: on Blackwell, a small array's map may wrongly have bit 85 set,
#: and then faults now and again. Their advice is to clear it.
_BLACKWELL, _SMALL_BYTES, _WRONG_BIT = (10, 11, 12), 128 << 10, 85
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
def encode_map(device: Device, map: TensorMap) -> bytes:
    """Calls the function by its address: cuda-python's own `CUtensorMap` is not aligned."""
    driver, room = bindings(), ctypes.create_string_buffer(MAP_BYTES + _ALIGNMENT)
    start = ctypes.addressof(room) + -ctypes.addressof(room) % _ALIGNMENT
    element = _TYPES.get(map.element.name, f"UINT{8 * map.element.size}")
    swizzle = f"{map.swizzle}B" if map.swizzle else "NONE"
    fill = "NAN_REQUEST_ZERO_FMA" if map.pads_with_nan else "NONE"
    wide, narrow = ctypes.c_uint64 * 5, ctypes.c_uint32 * 5
    with device.current():
        status = _PROTOTYPE(call("cuGetProcAddress", _ENCODE.encode(), _SINCE, 0)[0])(
            start,
            int(getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}")),
            len(map.sizes),
            map.address,
            *(wide(*map.sizes), wide(*map.strides), narrow(*map.box), narrow(*[1] * 5)),
            int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            int(getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}")),
            int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
            int(getattr(driver.CUtensorMapFloatOOBfill, f"CU_TENSOR_MAP_FLOAT_OOB_FILL_{fill}")),
        )
    if status:
        raise failure(_ENCODE, driver.CUresult(status))
    encoded = bytearray(ctypes.string_at(start, MAP_BYTES))
    steps = zip(map.sizes, (map.element.size, *map.strides), strict=True)
    if device.generation in _BLACKWELL and sum((n - 1) * step for n, step in steps) < _SMALL_BYTES:
        encoded[_WRONG_BIT // 8] &= ~(1 << _WRONG_BIT % 8)
    return bytes(encoded)
