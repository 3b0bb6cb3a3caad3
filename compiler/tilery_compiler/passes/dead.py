"""Removes what no effect depends on: ops, results of branches, and values that loops carry."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from tilery_compiler.graphs import reachable
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Block, Effect, Function, Operation, Value


def remove_dead(function: Function) -> None:
    effects = [
        op
        for op in function.body.walk()
        if op.kind.effect > Effect.READ or op.kind is ops.PREFETCH or op.attrs.get("volatile")
    ]
    keep_only(function.body, effects)


def keep_only(block: Block, wanted: Iterable[Operation]) -> None:
    """Removes all that these ops do not depend on, even if it has effects."""
    _sweep(block, DependenceGraph(block).of(wanted))


class DependenceGraph:
    """The values that ops need, the ops that make those, and the control flow around them all."""

    def __init__(self, block: Block) -> None:
        self._needs: dict[Operation | Value, list[Operation | Value]] = {}
        self._record(block, [])

    def _record(self, block: Block, owner: list[Operation | Value]) -> None:
        for op in block.ops:
            self._needs.update(_dependencies(op))
            self._needs[op] += owner
            for region in op.regions:
                self._record(region, [op])

    def of(self, wanted: Iterable[Operation | Value]) -> set[Operation | Value]:
        return reachable(wanted, lambda item: self._needs.get(item, ()))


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
