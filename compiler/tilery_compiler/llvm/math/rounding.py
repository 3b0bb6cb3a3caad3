"""Rounding to whole numbers, on machines with and without the instructions."""

from __future__ import annotations

from tilery_compiler.llvm.emitter import Reg
from tilery_compiler.llvm.floats import FRACTION_BITS, magnitude, with_sign


def shifter(x: Reg) -> float:
    """Adding this to a small `x` rounds it to an integer, which the sum's low bits then hold."""
    return 1.5 * 2.0 ** FRACTION_BITS[x.bits]


def rint(x: Reg) -> Reg:
    e = x.emitter
    if e.features.rounding:
        return e.intrinsic("llvm.rint", x)
    size, always_whole = magnitude(x), 2.0 ** FRACTION_BITS[x.bits]
    return e.select(size < always_whole, with_sign(size + always_whole - always_whole, x), x)


def floor(x: Reg) -> Reg:
    if x.emitter.features.rounding:
        return x.emitter.intrinsic("llvm.floor", x)
    nearest = rint(x)
    return x.emitter.select(nearest > x, nearest - 1.0, nearest)


def ceil(x: Reg) -> Reg:
    return x.emitter.intrinsic("llvm.ceil", x) if x.emitter.features.rounding else -floor(-x)


def trunc(x: Reg) -> Reg:
    if x.emitter.features.rounding:
        return x.emitter.intrinsic("llvm.trunc", x)
    return with_sign(floor(magnitude(x)), x)
