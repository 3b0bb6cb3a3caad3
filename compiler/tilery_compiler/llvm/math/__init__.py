"""Functions of `float` and `double`, scalar or vector, as inline code that calls no library.

docs/reference/numerics.md gives their errors.
"""

from tilery_compiler.llvm.math.exponential import erf, exp, exp2, log, log2
from tilery_compiler.llvm.math.fused import fma
from tilery_compiler.llvm.math.roots import rsqrt
from tilery_compiler.llvm.math.rounding import ceil, floor, rint, trunc
from tilery_compiler.llvm.math.trigonometric import cos, sin

__all__ = [
    "ceil", "cos", "erf", "exp", "exp2", "floor", "fma", "log", "log2", "rint", "rsqrt", "sin",
    "trunc",
]  # fmt: skip
