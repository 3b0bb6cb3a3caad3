"""macOS, which describes its machine through `sysctl`."""

from __future__ import annotations

import ctypes
import math
import os
from collections.abc import Mapping
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p

from tilery_compiler.system.base import CacheLevel, function
from tilery_compiler.system.posix import Posix, libc

_ARM_FEATURES = {
    "lse": "FEAT_LSE",
    "fullfp16": "FEAT_FP16",
    "rcpc": "FEAT_LRCPC",
    "dotprod": "FEAT_DotProd",
    "i8mm": "FEAT_I8MM",
    "bf16": "FEAT_BF16",
}


class MacOS(Posix):
    name = "macOS"
    object_magic = b"\xcf\xfa\xed\xfe"
    least_arm = "apple-m1"
    _native_files = ("posix.ll", "macos.ll")

    def cores(self) -> int:
        """Without the efficiency cores: a launch would wait for the programs that they take."""
        kinds = (f"hw.perflevel{level}" for level in range(_number("hw.nperflevels")))
        fast = (kind for kind in kinds if not sysctl(f"{kind}.name").startswith(b"Efficiency"))
        return sum(_number(f"{kind}.logicalcpu") for kind in fast) or os.cpu_count() or 1

    def caches(self) -> Mapping[int, CacheLevel]:
        """Those of the fastest cores. The names without a level are of the slowest."""
        levels = {}
        for level, name in enumerate(("l1d", "l2", "l3"), 1):
            if size := _number(f"hw.perflevel0.{name}cachesize") or _number(f"hw.{name}cachesize"):
                sharers = _number(f"hw.perflevel0.cpusper{name}") or 1
                levels[level] = CacheLevel(size, size * math.ceil(self.cores() / sharers))
        return levels

    def arm_features(self) -> set[str]:
        return {name for name, key in _ARM_FEATURES.items() if _number(f"hw.optional.arm.{key}")}

    def _environment_table(self) -> int | None:
        table: int | None = function(libc(), "_NSGetEnviron", POINTER(c_void_p))()[0]
        return table


def sysctl(name: str) -> bytes:
    """Empty if this version of macOS has no such value."""
    read = function(libc(), "sysctlbyname", c_int, c_char_p, *[c_void_p] * 3, c_size_t)
    value = ctypes.create_string_buffer(64)
    size = c_size_t(len(value))
    return b"" if read(name.encode(), value, byref(size), None, 0) else value.raw[: size.value]


def _number(name: str) -> int:
    return int.from_bytes(sysctl(name), "little")
