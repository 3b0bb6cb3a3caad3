"""Leaves ops in the scalar IR whose results the second phase computes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilery.declared.building.site import COMPUTED, DECLARED
from tilery.declared.graph import apply
from tilery.frontend.lowering.state import Lowering
from tilery.language.context import builder, current
from tilery.language.values import tensor
from tilery_compiler.ir.core import Block, Operation, Value
from tilery_compiler.ir.types import DType, Type


def lowering() -> Lowering:
    low = current()
    assert isinstance(low, Lowering)
    return low


def defer(
    build: Callable[..., Any],
    operands: Sequence[tensor],
    types: Sequence[DType],
    regions: Sequence[Block] = (),
    *,
    is_elementwise: bool = False,
) -> list[tensor]:
    """The results of `build(site, *operands)`, which gives a list or a single one."""
    kind, args = COMPUTED if is_elementwise else DECLARED, [x.handle for x in operands]
    op = Operation(kind, args, {"build": build}, builder().span, list(regions))
    op.results = [Value(Type(dtype), op) for dtype in types]
    return [tensor(value) for value in builder().append(op)]


def applied(function: str, *operands: tensor) -> tensor:
    """A function of the graph, whose operands and result have one type."""
    types = [operands[0].handle.dtype]
    return defer(lambda _, *x: apply(function, *x), operands, types, is_elementwise=True)[0]
