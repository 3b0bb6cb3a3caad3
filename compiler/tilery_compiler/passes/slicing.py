"""Program slicing: what is left of a kernel when only the places that it writes matter."""

from __future__ import annotations

from tilery_compiler.analysis.memory import MemoryAnalysis
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Effect, Function, Op, Value
from tilery_compiler.ir.rewrite import builder_position, clone, rewrite
from tilery_compiler.ir.types import BOOL
from tilery_compiler.passes import CLEAN_UP
from tilery_compiler.passes.arrays import lower_arrays
from tilery_compiler.passes.dead import remove_dead
from tilery_compiler.passes.fold import fold
from tilery_compiler.passes.inline import inline
from tilery_compiler.passes.offsets import carry_offsets


def write_slice(function: Function) -> Function:
    """A kernel that writes zeros wherever `function` writes, for `analysis.footprints`.

    It starts with a volatile load through each parameter that may be read before it is written.
    """
    function = clone(function)
    read_first = _read_first(function)
    _keep_only_writes(function)
    for run in (inline, remove_dead, lower_arrays, fold, inline, carry_offsets, fold, *CLEAN_UP):
        run(function)
    b, rest = Builder(*builder_position(function)), function.body.ops
    function.body.ops = []
    for param in read_first:
        b.emit(ops.LOAD, param, b.const(False, BOOL), b.const(0, param.pointee), volatile=True)
    function.body.ops += rest
    return function


def _read_first(function: Function) -> list[Value]:
    origins, first = MemoryAnalysis(function).origins, dict[Value | None, bool]()
    for op in function.body.walk():
        if op.kind in (*ops.READERS, *ops.WRITERS):
            for param in origins(op.args[0]):
                first.setdefault(param, op.kind.effect is not Effect.WRITE)
    return [param for param in function.params if first.get(param)]


def _keep_only_writes(function: Function) -> None:
    b = Builder(*builder_position(function))

    def visit(op: Op) -> list[Value] | None:
        op.attrs.pop("volatile", None)
        if op.kind in ops.WRITERS:
            op["values"] = b.const(0, op["values"].dtype, op["values"].shape)
        elif op.kind is ops.HINT:
            return op.args
        return [] if op.kind.effect is Effect.ORDERED and not op.results else None

    rewrite(function, b, visit)
