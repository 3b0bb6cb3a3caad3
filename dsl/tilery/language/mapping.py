"""Applies a function of scalars to every lane, by turning its ops into ops on tiles."""

from __future__ import annotations

from typing import Any

from tilery.language import arguments
from tilery.language.context import builder, builtin, current, error
from tilery.language.semantic import joint_shape, stretch, to_tensor
from tilery.language.shapes import cat, reshape
from tilery.language.values import Operand, tensor
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Block, Value
from tilery_compiler.ir.types import Shape, Type


@builtin
def map_elementwise(scalar_fn: Any, *args: Operand, pack: Any = 1) -> Any:
    """A function of scalars, which may branch, applied to `pack` lanes of each tile at a time."""
    tiles, (group,) = (
        [to_tensor(arg) for arg in args],
        arguments.shape(arguments.integer(pack, "`pack`")),
    )
    shape = joint_shape(*tiles)
    tiles = [stretch(tile, shape) for tile in tiles]
    inputs = tiles
    if group > 1:
        inputs = [reshape(x, -1, group)[:, i, None] for x in tiles for i in range(group)]
    with builder().inside(Block([Value(Type(x.element)) for x in inputs])) as body:
        returned = current().call(scalar_fn, [tensor(lane) for lane in body.params], {})
        results = returned if isinstance(returned, tuple) else (returned,)
        body.results = [to_tensor(result).handle for result in results]
    if not inputs or len(results) % group or any(result.shape for result in body.results):
        raise error("bad-call", f"the function must map scalars to groups of {group} scalars")
    given = dict(zip(body.params, (x.handle for x in inputs), strict=True))
    lanes = [tensor(value) for value in _on_tiles(body, given, inputs[0].shape)]
    outputs = []
    for first in range(0, len(lanes), group):
        packed = lanes[first]
        for following in lanes[first + 1 : first + group]:
            packed = cat(packed, following, dim=1)
        outputs.append(reshape(packed, shape))
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _on_tiles(block: Block, tiles: dict[Value, Value], shape: Shape) -> list[Value]:
    """Both sides of a branch are computed, which is safe since pure ops never trap."""
    b = builder()

    def tile(scalar: Value) -> Value:
        return b.broadcast(tiles.get(scalar, scalar), shape)

    for op in block.ops:
        inner = [_on_tiles(r, tiles, shape) for r in op.regions if op.kind in (ops.IF, ops.CALL)]
        if op.kind is ops.IF:
            pairs = zip(*inner, strict=True)
            results = [b.emit(ops.SELECT, tile(op.args[0]), *pair) for pair in pairs]
        elif op.kind is ops.CALL:
            (results,) = inner
        elif op.kind.elementwise or op.kind is ops.CONST:
            results = b.op(op.kind, list(map(tile, op.args)), **op.attrs)
        else:
            raise error("unsupported", f"a function for `map_elementwise` cannot use `{op.kind}`")
        tiles.update(zip(op.results, results, strict=True))
    return list(map(tile, block.results))
