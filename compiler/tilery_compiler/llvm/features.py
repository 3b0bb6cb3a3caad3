"""What code that is written for one machine may count on."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Features:
    """What the machine does in an instruction. For the rest LLVM would call a library."""

    fma: bool
    #: floor, ceil, trunc and rint.
    rounding: bool
    #: Conversions between f16 and f32.
    half: bool
    #: `llvm.ldexp` on vectors.
    ldexp: bool
    #: Rounding f32 to bf16, subnormals included.
    bfloat: bool = False
    #: Narrowing integers as part of a masked store.
    truncating_stores: bool = False
    #: AVX-512's estimates of a reciprocal square root, to 14 bits.
    root_estimates: bool = False
    #: `llvm.minnum` and `llvm.maxnum` give NaN for a signalling NaN, whatever the other operand.
    minimum_signals: bool = False
    #: Where masks are ordinary vectors, the 32-bit lanes of one. Else 0.
    mask_lanes: int = 0
