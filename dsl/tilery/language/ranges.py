"""What a `for` loop runs over."""

from __future__ import annotations

import builtins
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

from tilery.language import arguments
from tilery.language.context import builtin, error
from tilery.language.semantic import convert, literal_type, of_kind, promote, where
from tilery.language.shapes import item
from tilery.language.values import Operand, describe, tensor
from tilery_compiler.ir import rules
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.types import I32, I64


@dataclass(frozen=True, eq=False)
class LoopRange:
    """The bounds of a run-time loop: scalars of one integer type."""

    start: tensor
    stop: tensor
    step: tensor
    #: How deep a GPU pipelines its loads, if the launch is not to decide.
    stages: int | None = None
    warp_specialize: bool = False

    def __iter__(self) -> Iterator[int]:
        return iter(static_range(self.start, self.stop, self.step))


def bounds_of(first: Operand, second: Operand, step: Operand) -> tuple[Operand, ...]:
    if type(step) is int and step == 0:
        raise error("bad-argument", "the step of a range cannot be 0")
    return *((0, first) if second is None else (first, second)), 1 if step is None else step


def _bound(x: Operand) -> Operand:
    if isinstance(x, int):
        return x
    value = of_kind(x, rules.BITS, "`range`", "`/` gives a float, and `//` or `cdiv` an integer")
    if value.numel != 1:
        raise error("bad-shape", f"a bound of `range` must be a scalar, not {describe(value)}")
    return item(value)


@builtin
def range(
    arg1: Operand,
    arg2: Operand = None,
    step: Operand = None,
    num_stages: Any = None,
    loop_unroll_factor: Any = None,
    disallow_acc_multi_buffer: Any = False,
    flatten: Any = False,
    warp_specialize: Any = False,
    disable_licm: Any = False,
) -> LoopRange:
    """Python's `range`, for a loop with a run-time index. The other keywords are hints."""
    bounds = [_bound(x) for x in bounds_of(arg1, arg2, step)]
    types = [x.handle.dtype if isinstance(x, tensor) else literal_type(x) for x in bounds]
    index = reduce(promote, types)
    if index.bits == 1:
        index = I32
    elif index.kind == "unsigned" and any(isinstance(x, int) and x < 0 for x in bounds):
        index = I64
    start, stop, by = (convert(x, index) for x in bounds)
    stages = num_stages if type(num_stages) is int else None
    return LoopRange(
        start, stop, by, stages, isinstance(warp_specialize, int) and warp_specialize > 0
    )


@builtin
def static_range(arg1: Any, arg2: Any = None, step: Any = None) -> builtins.range:
    """Python's `range`, for a loop that is unrolled and has a compile-time index."""
    bounds = arguments.integers(bounds_of(arg1, arg2, step), "a bound of `static_range`")
    return builtins.range(*bounds)


def is_before(x: tensor, y: tensor, step: tensor) -> tensor:
    """Whether `x` comes before `y` in a range with this step."""
    if known := constant(step.handle):
        return x < y if known > 0 else y < x
    return where(step > 0, x < y, (step < 0) & (y < x))
