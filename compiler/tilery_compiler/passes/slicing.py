"""Program slicing: what is left of a kernel when only the places that it writes matter."""

from __future__ import annotations

from tilery_compiler.analysis.memory import MemoryAnalysis
from tilery_compiler.diagnostics import Span
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Block, Effect, Function, Operation, Value
from tilery_compiler.ir.rewrite import builder_position, clone, rewrite
from tilery_compiler.ir.types import BOOL
from tilery_compiler.passes import CLEAN_UP
from tilery_compiler.passes.arrays import lower_arrays
from tilery_compiler.passes.dead import remove_dead
from tilery_compiler.passes.fold import fold
from tilery_compiler.passes.inline import inline
from tilery_compiler.passes.offsets import carry_offsets

_ACCESSES = (*ops.READERS, *ops.WRITERS)


def write_slice(function: Function) -> Function:
    """A kernel that writes zeros wherever `function` writes, for `analysis.write_sets`.

    Before each parameter's first possible read, it has a volatile load through that parameter.
    """
    function = clone(function)
    _keep_only_writes(function)
    _mark_reads(function.body, MemoryAnalysis(function), builder_position(function)[1], set())
    for run in (inline, remove_dead, lower_arrays, fold, inline, carry_offsets, fold, *CLEAN_UP):
        run(function)
    return function


def _mark_reads(block: Block, memory: MemoryAnalysis, span: Span, marked: set[Value]) -> None:
    """A loop's reads are marked before it, since later trips have stored nothing yet."""
    b, old = Builder(block, span), block.ops
    block.ops = []
    for op in old:
        if op.kind in (ops.IF, ops.CALL):
            for region in op.regions:
                _mark_reads(region, memory, span, marked.copy())
        else:
            inner = [op, *(each for region in op.regions for each in region.walk())]
            reads = [x for x in inner if x.kind in _ACCESSES and x.kind.effect is not Effect.WRITE]
            for param in (param for x in reads for param in memory.origins(x.args[0])):
                if param is not None and param not in marked:
                    marked.add(param)
                    on, zero = b.const(True, BOOL), b.const(0, param.pointee)
                    b.emit(ops.LOAD, param, on, zero, volatile=True)
        block.ops.append(op)


def _keep_only_writes(function: Function) -> None:
    b = Builder(*builder_position(function))

    def visit(op: Operation) -> list[Value] | None:
        op.attrs.pop("volatile", None)
        if op.kind in ops.WRITERS:
            op["values"] = b.const(0, op["values"].dtype, op["values"].shape)
        elif op.kind is ops.HINT:
            return op.args
        return [] if op.kind.effect is Effect.ORDERED and not op.results else None

    rewrite(function, b, visit)
