"""The reciprocal square root, which would otherwise wait for the divider twice."""

from __future__ import annotations

from tilery_compiler.llvm.emitter import Reg

_LANES = 16


def rsqrt(x: Reg) -> Reg:
    e = x.emitter
    if not (e.features.root_estimates and x.bits == 32 and x.lanes >= _LANES):
        return 1.0 / e.intrinsic("llvm.sqrt", x)
    name = "llvm.x86.avx512.rsqrt14.ps.512"
    y = e.join([e.intrinsic(name, part, part, flag="i16 -1") for part in e.split(x, _LANES)])
    # One step of Newton's method. At 0 and infinity it gives NaN, and the estimate is exact.
    error = e.multiply_add(-(x * y), y, 1.0)
    return e.select(error.eq(error), e.multiply_add(y * 0.5, error, y), y)
