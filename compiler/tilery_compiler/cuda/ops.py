"""The IR of the stage `cuda`: every side of a tile is a power of two, and every tile has a layout.

An op that makes tiles has the attribute `layout`. What a loop or a branch hands on keeps the layout
in which it came. `shared` is the address of an op's result, or of its scratch, in shared memory.
"""

from __future__ import annotations

from functools import lru_cache

from tilery_compiler.cuda.layout import Layout
from tilery_compiler.diagnostics import CompileError
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Block, Function, Op, OpDef, Value
from tilery_compiler.ir.rules import operands

CONVERT = OpDef(
    "cuda.convert",
    "The same tile in another layout.",
    lambda op: operands(op, 1),
    lambda _, args: args[0],
)

_parse = lru_cache(maxsize=1024)(Layout.parse)


class Layouts(dict[Value, Layout]):
    """Of every value in a function. Each thread has a copy of a scalar."""

    def __init__(self, function: Function, warps: int) -> None:
        self._read(function.body)
        #: Saved IR has its own number.
        self.warps = next((each.warps for each in self.values() if not each.is_shared), warps)

    def __missing__(self, scalar: Value) -> Layout:
        assert not scalar.shape
        return Layout.over_threads((), (), self.warps)

    def _read(self, block: Block) -> None:
        for op in block.ops:
            if op.kind in ops.LOOPS:
                for first, param, _, result in ops.carried(op):
                    if first.shape:
                        self[param] = self[result] = self[first]
            for region in op.regions:
                self._read(region)
            for place, result in enumerate(op.results):
                if result.shape and op.kind is ops.IF:
                    self[result] = self[op.regions[0].results[place]]
                elif result.shape and op.kind not in ops.LOOPS:
                    self[result] = _declared(op, result)


def _declared(op: Op, result: Value) -> Layout:
    try:
        return _parse(str(op.attrs.get("layout")), result.shape)
    except ValueError:
        raise CompileError("ir-invalid", f"`{op.kind}` lacks a valid `layout`", op.span) from None
