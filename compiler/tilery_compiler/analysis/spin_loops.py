"""Finds the loops in which a program may wait for another, and what decides when they end.

If those values are the same on two trips, the loop goes on until someone else changes memory. A
count of the trips, which is only stored afterwards, is not among them.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tilery_compiler.analysis.memory import MemoryAnalysis
from tilery_compiler.graphs import reachable
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Block, Effect, Function, Operation, Value
from tilery_compiler.ir.rewrite import use_counts

_ACCESSES = (ops.LOAD, *ops.WRITERS)


@dataclass(frozen=True, eq=False)
class SpinLoop:
    #: The results of accesses within it, and the values that it carries, that decide.
    polled: frozenset[Value]
    carried: tuple[Value, ...]
    #: Whether it has no other accesses.
    only_polls: bool


def is_synchronizing(op: Operation) -> bool:
    return op.kind in (ops.ATOMIC, ops.ATOMIC_CAS) or bool(op.attrs.get("volatile"))


def spin_loops(function: Function) -> dict[Operation, SpinLoop]:
    loops = [_Slice(op) for op in function.body.walk() if op.kind is ops.WHILE]
    if not loops:
        return {}
    memory, uses = MemoryAnalysis(function), use_counts(function)

    def origins(accesses: Iterable[Operation]) -> set[Value | None]:
        return {origin for op in accesses for origin in memory.origins(op.args[0])}

    def may_wait(loop: _Slice) -> bool:
        writes = [op for op in loop.accesses if op.kind in ops.WRITERS]
        if loop.reads and any(is_synchronizing(op) and uses[op.result] for op in loop.accesses):
            return True
        if loop.carried:
            return False
        return origins(writes).isdisjoint(origins(loop.reads)) if loop.reads else not writes

    loops = list(filter(may_wait, loops))
    # A loop may also end itself, or another, through a failed assertion or through memory.
    watched = None
    while watched != (watched := origins(op for loop in loops for op in loop.reads)):
        for loop in loops:
            for op, guards in _effects(loop.body, []):
                if op.kind is ops.ASSERT or (op.kind in ops.WRITERS and origins([op]) & watched):
                    loop.add([*op.args, *guards])
    return {
        loop.op: SpinLoop(
            frozenset(op.result for op in loop.reads),
            loop.carried,
            only_polls=loop.reads == loop.accesses,
        )
        for loop in loops
    }


class _Slice:
    """A backward slice within a `while`, which starts as that of its condition."""

    def __init__(self, loop: Operation) -> None:
        self.op, (self.body,) = loop, loop.regions
        self.accesses = [op for op in self.body.walk() if op.kind in _ACCESSES]
        self._sources = dict(pair for op in loop.walk() for pair in _dependences(op))
        self._values: set[Value] = set()
        self.add(self.body.results[:1])

    def add(self, values: Iterable[Value]) -> None:
        self._values |= reachable(values, lambda value: self._sources.get(value, ()))

    @property
    def reads(self) -> list[Operation]:
        return [op for op in self.accesses if not self._values.isdisjoint(op.results)]

    @property
    def carried(self) -> tuple[Value, ...]:
        return tuple(param for param in self.body.params if param in self._values)


def _dependences(op: Operation) -> Iterator[tuple[Value, list[Value]]]:
    """Each value that `op` defines, with those that it depends on through data or control."""
    if op.kind in ops.LOOPS:
        (body,) = op.regions
        bounds = op.args[:3] if op.kind is ops.FOR else [op.args[0], body.results[0]]
        if op.kind is ops.FOR:
            yield body.params[0], bounds
        for first, param, following, result in ops.carried(op):
            yield param, [first, following]
            yield result, [param, *bounds]
    elif op.kind in (ops.IF, ops.CALL):
        for place, result in enumerate(op.results):
            yield result, [*op.args, *(region.results[place] for region in op.regions)]
    else:
        inner = [result for region in op.regions for result in region.results]
        for result in op.results:
            yield result, [*op.args, *inner]


def _effects(block: Block, guards: list[Value]) -> Iterator[tuple[Operation, list[Value]]]:
    """With what decides whether they run. How often a lock is tried decides nothing."""
    for op in block.ops:
        if op.kind.effect > Effect.READ:
            yield op, guards
        own = op.args[: {ops.IF: 1, ops.FOR: 3}.get(op.kind, 0)]
        for region in op.regions:
            yield from _effects(region, [*guards, *own])
