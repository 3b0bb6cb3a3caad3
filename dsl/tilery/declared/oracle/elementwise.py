"""Operators, casts and built-ins, with the numerics of the IR.

A built-in has one definition, in `tilery.language`. It is lowered for scalars, and that IR runs on
whole arrays, in each element as if it were alone.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from tilery.declared import graph as g
from tilery.frontend.tile_names import tile_name
from tilery.language.context import Context, PaddingNotes
from tilery.language.semantic import convert, lanewise
from tilery.language.values import tensor
from tilery_compiler.diagnostics import CompileError, Source, Span
from tilery_compiler.ir import numerics, ops
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Block, Value
from tilery_compiler.ir.types import F64, Array, Type

_OPS = {
    "+": ops.ADD, "-": ops.SUB, "*": ops.MUL, "/": ops.DIV, "neg": ops.NEG, "normalized": ops.MUL,
    "<<": ops.SHL, ">>": ops.SHR, "&": ops.AND, "|": ops.OR, "^": ops.XOR, "~": ops.NOT,
    "<": ops.LT, "<=": ops.LE, "==": ops.EQ, "!=": ops.NE, "where": ops.SELECT,
}  # fmt: skip


def _modulo(x: Array, y: Array) -> Array:
    return np.where(y == 0, x, x % y) if x.dtype.kind in "iu" else x % y


def _power(x: Array, y: Array) -> Array:
    if x.dtype.kind not in "iu":
        return np.power(x.astype(np.float64), y.astype(np.float64))
    # The reciprocal of an integer is truncated.
    return np.where(y < 0, np.where(abs(x) == 1, x ** (y & 1), 0), x ** np.maximum(y, 0))


def _mirrored(index: Array, size: Array) -> Array:
    period = np.maximum(2 * size - 2, 1)
    return np.asarray(np.minimum(index % period, period - index % period))


#: What the IR has no op for.
_OWN: Mapping[str, Callable[[Array, Array], Array]] = {
    "//": np.floor_divide,
    "%": _modulo,
    "**": _power,
    "clamped": lambda index, size: np.maximum(np.minimum(index, size - 1), 0),
    "wrapped": lambda index, size: index % np.maximum(size, 1),
    "mirrored": _mirrored,
}


def applied(node: g.Apply, operands: Sequence[Array]) -> Array:
    if node.function == "cast":
        return numerics.cast(operands[0], node.children[0].dtype, node.dtype)
    if node.function == "bitcast":
        return operands[0].view(node.dtype.numpy)
    if node.function in _OWN:
        return np.asarray(_OWN[node.function](*operands)).astype(node.dtype.numpy, copy=False)
    return _run(_lowered(node.mapped(_stand_in)), operands, {})[0]


def _stand_in(operand: g.Node) -> g.Node:
    """So that calls with the same types are lowered once."""
    return g.Scalar(operand.dtype, "")


class _Lowering(Context):
    debug, in_tile_source = False, True

    def __init__(self, block: Block) -> None:
        self.builder = Builder(block, Span(Source("<built-in>"), 1, 1))
        self.padding = PaddingNotes()

    def call(
        self, function: Any, arguments: Sequence[object], keywords: Mapping[str, object]
    ) -> Any:
        return function(*arguments, **keywords)

    def error(self, code: str, message: str, help: str | None = None) -> CompileError:
        return CompileError(code, message, help=help)

    def require_f64(self) -> None:
        """No operand is an untyped float."""


@lru_cache(maxsize=1024)
def _lowered(call: g.Apply) -> Block:
    block = Block([Value(Type(operand.dtype)) for operand in call.children])
    params: Any = map(tensor, block.params)
    arguments = g.map_nodes(lambda _: next(params), call.arguments)
    lowering = _Lowering(block)
    if call.dtype is F64:
        lowering.default_float = F64
    with lowering.active():
        if call.function in _OPS:
            result = lanewise(_OPS[call.function], *arguments)
        else:
            name, *attributes = call.function.split(".")
            result = lowering.call(reduce(getattr, attributes, tile_name(name)), arguments, {})
        chosen = result if call.item is None else result[call.item]
        block.results = [convert(chosen, call.dtype).handle]
    return block


def _run(block: Block, params: Sequence[Array], values: dict[Value, Array]) -> list[Array]:
    values.update(zip(block.params, params, strict=True))
    for op in block.ops:
        args = [values[arg] for arg in op.args]
        if op.kind is ops.WHILE:
            results = _repeated(op.regions[0], args, values)
        else:
            assert op.kind.evaluate, f"`{op.kind}` is not elementwise"
            results = [np.asarray(op.kind.evaluate(op, args))]
        values.update(zip(op.results, results, strict=True))
    return [values[result] for result in block.results]


def _repeated(body: Block, state: list[Array], values: dict[Value, Array]) -> list[Array]:
    while (again := state[0]).any():
        following = _run(body, state[1:], values)
        state = [np.where(again, new, old) for new, old in zip(following, state, strict=True)]
    return state[1:]
