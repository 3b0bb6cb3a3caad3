"""Loop-invariant code motion: moves pure ops out of the loops on which they do not depend."""

from __future__ import annotations

from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Effect, Function, Operation
from tilery_compiler.ir.rewrite import builder_position, inputs, rewrite


def hoist_invariants(function: Function) -> None:
    b = Builder(*builder_position(function))

    def visit(loop: Operation) -> None:
        # A loop over whole programs has no registers to spare for what they have in common.
        if loop.kind not in ops.LOOPS or loop.attrs.get("persistent"):
            return
        (body,) = loop.regions
        varying, staying = set(body.params), []
        for op in body.ops:
            if is_speculable(op) and varying.isdisjoint(inputs(op)):
                b.append(op)
            else:
                staying.append(op)
                varying.update(op.results)
        body.ops = staying

    rewrite(function, b, visit)


def is_speculable(op: Operation) -> bool:
    """Whether `op` may run where it otherwise would not. A loop might never end there."""
    return all(
        inner.kind.effect is Effect.PURE and inner.kind not in ops.LOOPS for inner in op.walk()
    )
