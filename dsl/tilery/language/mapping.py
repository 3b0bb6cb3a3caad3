"""Applies a function of scalars to every lane, by turning its ops into ops on tiles."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tilery.language import arguments
from tilery.language.context import builder, builtin, current, error
from tilery.language.ranges import is_before
from tilery.language.repeating import repeat_lanes
from tilery.language.semantic import joint_shape, stretch, to_tensor, where
from tilery.language.shapes import cat, reshape
from tilery.language.values import Operand, tensor
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Block, Operation, Value
from tilery_compiler.ir.types import Shape, Type


@builtin
def map_elementwise(scalar_fn: Any, *args: Operand, pack: Any = 1) -> Any:
    """A function of scalars, which may branch, loop and load, applied to `pack` lanes at a time."""
    (group,) = arguments.shape(arguments.integer(pack, "`pack`"))
    tiles = [to_tensor(arg) for arg in args]
    shape = joint_shape(*tiles)
    inputs = [stretch(tile, shape) for tile in tiles]
    if group > 1:
        inputs = [reshape(x, -1, group)[:, i, None] for x in inputs for i in range(group)]
    with builder().inside(Block([Value(Type(x._element)) for x in inputs])) as body:
        returned = current().call(scalar_fn, [tensor(lane) for lane in body.params], {})
        results = returned if isinstance(returned, tuple) else (returned,)
        body.results = [to_tensor(result).handle for result in results]
    if not inputs or len(results) % group or any(result.shape for result in body.results):
        raise error("bad-call", f"the function must map scalars to groups of {group} scalars")
    lanes = _Lanes(inputs[0].shape).run(body, inputs, to_tensor(True))
    outputs = []
    for first in range(0, len(lanes), group):
        packed = lanes[first]
        for following in lanes[first + 1 : first + group]:
            packed = cat(packed, following, dim=1)
        outputs.append(reshape(packed, shape))
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


@dataclass
class _Lanes:
    """All lanes take every path, since pure ops never trap. Only `active` ones load or loop."""

    shape: Shape
    tiles: dict[Value, tensor] = field(default_factory=dict)

    def run(self, block: Block, inputs: Sequence[tensor], active: tensor) -> list[tensor]:
        self.tiles.update(zip(block.params, inputs, strict=True))
        for op in block.ops:
            self.tiles.update(zip(op.results, self._op(op, active), strict=True))
        return self._of(block.results)

    def _of(self, scalars: Sequence[Value]) -> list[tensor]:
        return [stretch(self.tiles.get(x, tensor(x)), self.shape) for x in scalars]

    def _op(self, op: Operation, active: tensor) -> Sequence[tensor]:
        if any(value.shape for value in (*op.args, *op.results)):
            raise error("unsupported", "a function for `map_elementwise` cannot use tiles")
        args = self._of(op.args)
        match op.kind:
            case ops.CALL:
                return self.run(op.regions[0], [], active)
            case ops.IF:
                then = self.run(op.regions[0], [], active & args[0])
                otherwise = self.run(op.regions[1], [], active & ~args[0])
                return [where(args[0], *pair) for pair in zip(then, otherwise, strict=True)]
            case ops.WHILE:
                return repeat_lanes(active & args[0], args[1:], partial(self.run, op.regions[0]))
            case ops.FOR:
                return self._for(op.regions[0], active, *args)
            case ops.HINT:
                return args
            case ops.LOAD:
                args[1] &= active
            case kind if args and not kind.elementwise:
                raise error("unsupported", f"a function for `map_elementwise` cannot use `{kind}`")
        return list(map(tensor, builder().op(op.kind, [x.handle for x in args], **op.attrs)))

    def _for(
        self, body: Block, active: tensor, start: tensor, stop: tensor, step: tensor, *first: tensor
    ) -> list[tensor]:
        def trip(state: Sequence[tensor], running: tensor) -> list[tensor]:
            index, following = state[0], state[0] + step
            # The second test ends a loop whose index would wrap.
            again = is_before(following, stop, step) & is_before(index, following, step)
            return [again, following, *self.run(body, state, running)]

        return repeat_lanes(active & is_before(start, stop, step), [start, *first], trip)[1:]
