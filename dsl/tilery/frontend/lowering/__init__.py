"""The one lowering, from the syntax tree of either language to tile IR."""

from __future__ import annotations

from tilery.frontend.definitions import Definition
from tilery.frontend.specialization import Specialization
from tilery_compiler.ir.core import Function


def lower(kernel: Definition, specialization: Specialization) -> Function:
    """The IR of a kernel for one specialisation. Raises `CompileError`."""
    from tilery.frontend.lowering.kernel import lower_kernel

    return lower_kernel(kernel, specialization)
