"""Removes what no effect depends on: ops, results of branches, and values that loops carry."""

from __future__ import annotations

from collections.abc import Iterator

from tilery_compiler.graphs import reachable
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Block, Effect, Function, Operation, Value


def remove_dead(function: Function) -> None:
    needs: dict[Operation | Value, list[Operation | Value]] = {}
    effects: list[Operation | Value] = []

    def record(block: Block, owner: list[Operation | Value]) -> None:
        for op in block.ops:
            needs.update(_dependencies(op))
            needs[op] += owner
            if op.kind.effect > Effect.READ or op.kind is ops.PREFETCH or op.attrs.get("volatile"):
                effects.append(op)
            for region in op.regions:
                record(region, [op])

    record(function.body, [])
    _sweep(function.body, reachable(effects, lambda item: needs.get(item, ())))


def _dependencies(op: Operation) -> Iterator[tuple[Operation | Value, list[Operation | Value]]]:
    """What the op needs in order to run, and what each value that it defines needs."""
    if op.kind in ops.LOOPS:
        count, (body,) = len(op.results), op.regions
        yield op, [*op.args[: len(op.args) - count], *body.results[: len(body.results) - count]]
        for first, param, following, result in ops.carried(op):
            yield param, [op, first, following]
            yield result, [param]
    elif op.kind is ops.IF:
        yield op, [*op.args]
        for place, result in enumerate(op.results):
            yield result, [op, *(region.results[place] for region in op.regions)]
    else:
        yield op, [*op.args, *(result for region in op.regions for result in region.results)]
        for result in op.results:
            yield result, [op]


def _sweep(block: Block, live: set[Operation | Value]) -> None:
    block.ops = [op for op in block.ops if op in live]
    for op in block.ops:
        if op.kind in ops.LOOPS:
            (body,) = op.regions
            keep = [param in live for _, param, _, _ in ops.carried(op)]
            _thin(keep, op.args, op.results, body.params, body.results)
        elif op.kind is ops.IF:
            keep = [result in live for result in op.results]
            _thin(keep, op.results, *(region.results for region in op.regions))
        for region in op.regions:
            _sweep(region, live)


def _thin(keep: list[bool], *lists: list[Value]) -> None:
    """Drops from the end of each list the values that `keep` does not mark."""
    for values in lists:
        start = len(values) - len(keep)
        values[start:] = [value for value, kept in zip(values[start:], keep, strict=True) if kept]
