"""Functions of f32 by the GPU's special function unit. docs/internals/nvidia.md has the errors."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from tilery_compiler.ir import ops
from tilery_compiler.ir.core import OpDef, Operation
from tilery_compiler.ir.types import F32
from tilery_compiler.llvm.emitter import Reg
from tilery_compiler.llvm.floats import BIAS, FRACTION_BITS, from_bits, to_bits
from tilery_compiler.llvm.math import constants, erf
from tilery_compiler.llvm.math.rounding import shifter
from tilery_compiler.targets.nvidia.codegen.thread import computed


def approximation(op: Operation) -> Callable[..., Reg] | None:
    """What computes one lane, if the op may be approximated."""
    accuracy = op.attrs.get("accuracy")
    if op.result.element is not F32 or op.attrs.get("exact") or accuracy == "rounded":
        return None
    return _BY_ACCURACY.get((op.kind, accuracy)) or _USUAL.get(op.kind)


def _instruction(name: str, *args: Reg) -> Reg:
    names = ", ".join(f"${place}" for place in range(len(args) + 1))
    return computed(f"{name}.f32 {names}", "float", *args)


_normal_exp2 = partial(_instruction, "ex2.approx.ftz")
_log2 = partial(_instruction, "lg2.approx")


def _close_exp(x: Reg) -> Reg:
    """Takes a whole power of two out first, so that `x * log2(e)` is rounded only when small."""
    e, (high, low), reach = x.emitter, constants.LOG2_E[32], BIAS[32] - 1
    # Saturating keeps that power a normal number. The sum's low bits are its exponent's field.
    share = _instruction("fma.rn.sat", *e.match(x, high / (2 * reach), 0.5))
    total = _instruction("fma.rm", *e.match(share, 2.0 * reach, shifter(x) + 1))
    rest = e.multiply_add(x, low, e.multiply_add(x, high, -(total - (shifter(x) + BIAS[32]))))
    return _normal_exp2(rest) * from_bits(to_bits(total) << FRACTION_BITS[32])


_USUAL: dict[OpDef, Callable[..., Reg]] = {
    ops.DIV: partial(_instruction, "div.full"),
    ops.SQRT: partial(_instruction, "sqrt.approx"),
    ops.RSQRT: partial(_instruction, "rsqrt.approx"),
    ops.EXP: lambda x: _normal_exp2(x * math.log2(math.e)),
    ops.EXP2: _normal_exp2,
    ops.ERF: partial(erf, exp2=_normal_exp2),
}
_BY_ACCURACY: dict[tuple[OpDef, object], Callable[..., Reg]] = {
    (ops.EXP, "close"): _close_exp,
    (ops.EXP2, "close"): partial(_instruction, "ex2.approx"),
    (ops.DIV, "rough"): lambda x, y: x * _instruction("rcp.approx.ftz", y),
    (ops.LOG, "rough"): lambda x: _log2(x) * math.log(2),
    (ops.LOG2, "rough"): _log2,
    (ops.SIN, "rough"): partial(_instruction, "sin.approx"),
    (ops.COS, "rough"): partial(_instruction, "cos.approx"),
}
