"""`while` loops for built-ins to use."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilery.language.context import builder, current
from tilery.language.reductions import fold
from tilery.language.semantic import where
from tilery.language.values import tensor
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Block, Value


def any_lane(flags: tensor) -> tensor:
    """Whether any is true, also among the lanes that hold only padding."""
    start = len(builder().block.ops)
    found = fold(ops.OR, flags)
    current().padding.internal.update(builder().block.ops[start:])
    return found


def repeat(
    condition: tensor, state: Sequence[tensor], trip: Callable[..., Sequence[tensor]]
) -> list[tensor]:
    """`trip` maps a state to the next condition and state."""
    with builder().inside(Block([Value(x.handle.type) for x in state])) as body:
        body.results = [x.handle for x in trip(*map(tensor, body.params))]
    operands = [x.handle for x in (condition, *state)]
    return list(map(tensor, builder().op(ops.WHILE, operands, [body])))


def repeat_lanes(
    running: tensor,
    first: Sequence[tensor],
    trip: Callable[[Sequence[tensor], tensor], Sequence[tensor]],
) -> list[tensor]:
    """A loop in each lane. `trip` also gets the lanes that still run; the others stand still."""

    def step(running: tensor, *state: tensor) -> list[tensor]:
        again, *following = trip(state, running)
        kept = [where(running, new, old) for new, old in zip(following, state, strict=True)]
        return [any_lane(running & again), running & again, *kept]

    return repeat(any_lane(running), [running, *first], step)[1:]
