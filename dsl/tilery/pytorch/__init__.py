"""Ops and kernels as `torch.library` operators. Calls find their own way here when they need to."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilery.pytorch.operators import operators_of
from tilery.runtime.op import Op

__all__ = ["operator"]


def operator(op: Op, *outputs: str) -> Callable[..., Any]:
    """Registers an op in `torch.ops.tilery`, and returns it from there.

    It writes the `outputs` that are named in place, and allocates the others.
    """
    return operators_of(op).variant(outputs).overload
