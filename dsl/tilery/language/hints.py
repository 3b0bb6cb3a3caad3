"""What a kernel's author may claim about its values. No true claim changes a result."""

from __future__ import annotations

import math
from typing import Any

from tilery.language import arguments
from tilery.language.context import builder, builtin, current, error
from tilery.language.debugging import device_assert
from tilery.language.places import place_of
from tilery.language.semantic import to_tensor
from tilery.language.values import Operand, is_runtime, tensor
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import constant


def _claim(name: str, input: Operand, values: object) -> Operand:
    if not isinstance(input, tensor) or input._element.kind == "float" or is_runtime(values):
        return input
    if constant(input.handle) is not None:
        return input
    rank, numbers = max(len(input.shape), 1), arguments.integers(values, "a hint")
    if len(numbers) not in (1, rank):
        message = f"a hint about {input} needs {rank} numbers, one an axis, not {len(numbers)}"
        raise error("bad-argument", message)
    subject, claims = input.handle, dict.fromkeys(ops.CLAIMS, (1,) * rank)
    if subject.op is not None and subject.op.kind is ops.HINT:
        claims, subject = dict(subject.op.attrs), subject.op.args[0]
    pairs = zip(claims[name], numbers * (rank // len(numbers)), strict=True)
    claims[name] = tuple(math.lcm(old, new or 1) for old, new in pairs)
    return tensor(builder().emit(ops.HINT, subject, **claims), widens=input._widens)


@builtin
def multiple_of(input: Operand, values: Any) -> Operand:
    """Claims what divides a scalar, or along each axis the first lane of each contiguous run."""
    return _claim("multiple", input, values)


@builtin
def max_contiguous(input: Operand, values: Any) -> Operand:
    """Claims that along each axis, runs of so many lanes count up by one."""
    return _claim("contiguous", input, values)


@builtin
def max_constancy(input: Operand, values: Any) -> Operand:
    """Claims that along each axis, runs of so many lanes are equal."""
    return _claim("constant", input, values)


@builtin
def assume(cond: Operand) -> None:
    """Claims that a condition holds. It is checked in debug mode."""
    if current().debug:
        device_assert(cond, "an assumption is false")


@builtin
def expect_zero(x: Operand, mask: Operand) -> Operand:
    """Gives `x`, and claims that it is 0 in the lanes of `mask`. It is checked in debug mode."""
    if current().debug:
        device_assert(to_tensor(x) == 0, "a lane that was expected to be 0 is not", mask)
    return x


@builtin
def prefetch(pointer: Operand) -> None:
    """Hints that these elements will soon be needed. They may be outside their array."""
    builder().op(
        ops.PREFETCH, place_of(pointer, "`prefetch`").by_pointers(is_hint=True).operands()[:1]
    )


prefetch.__dict__["takes_place"] = True


@builtin
def condition(arg1: Operand, disable_licm: Any = False) -> tensor | bool:
    """A hint on the condition of a `while`: gives the condition."""
    return arg1 if isinstance(arg1, bool) else to_tensor(arg1)
