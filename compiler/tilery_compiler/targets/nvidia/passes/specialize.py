"""Warp specialisation: a producer warp starts the TMA's loads, and the program's warps consume.

Each load gets a *pipe*: a buffer of slots, with a `full` and an `empty` mbarrier for each slot.

    producer                            consumers
    wait until the next slot is empty   wait until the next slot is full
    copy to it, which makes it full     use it
                                        arrive, which makes it empty once all warps have

The producer runs a copy of the program that keeps only the loads and the scalars that they need.
Nothing writes what TMA loads, so it may run as far ahead as the slots allow: into the next loop, or
into the next tile while the consumers store this one. It cannot block them, as they free a slot
before they wait for any load that follows its next filling.

A tile that all blocks of a cluster load is *multicast*. They take turns to copy it to them all, and
its slot is empty once all their consumers have arrived.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

from tilery_compiler.analysis.memory import MemoryAnalysis
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Block, Effect, Function, Operation, Value
from tilery_compiler.ir.rewrite import copy_block, inputs, rewrite_block
from tilery_compiler.ir.types import BOOL, I64, DType
from tilery_compiler.passes.dead import DependenceGraph, keep_only, remove_dead
from tilery_compiler.targets.nvidia import ops as gpu
from tilery_compiler.targets.nvidia import swizzle
from tilery_compiler.targets.nvidia.layout import TileLayout, row_major
from tilery_compiler.targets.nvidia.passes.builder import LayoutBuilder
from tilery_compiler.targets.nvidia.passes.pipeline import can_run_ahead

#: With the producer's, more would not fit in a block.
_MOST_WARPS = 16


def specialize_warps(function: Function, warps: int, blocks: int) -> None:
    """Leaves the function as it is unless some pipelined loop of `wgmma` can have a producer."""
    planner = _PipePlanner(function, blocks)
    if warps > _MOST_WARPS or not planner.is_worthwhile():
        return
    b, consumers = LayoutBuilder(function, warps), Block(ops=function.body.ops)
    function.body.ops = []
    plans = dict(planner.plans(consumers))
    opened = {plan: _Pipe(b, plan, warps) for plan in dict.fromkeys(plans.values())}
    pipes = {load: opened[plan] for load, plan in plans.items()}
    producer = _producer(b, consumers, pipes)
    rewrite_block(
        consumers, b, lambda op: [pipes[op].take(op)] if op in pipes else b.from_slot(op), {}
    )
    b.op(gpu.ROLES, [], [producer, consumers], cluster=any(plan.blocks > 1 for plan in opened))
    remove_dead(function)
    _hold_briefly(b, consumers, {pipe.full: pipe for pipe in opened.values()})


@dataclass(frozen=True)
class _PipePlan:
    """Loads with equal plans share a pipe, as the loops over the middle and the edges can."""

    dtype: DType
    layout: TileLayout
    slots: int
    #: Those that get each tile.
    blocks: int
    #: Tells apart loads whose tiles may be held at once: by depth, and by number in their block.
    place: tuple[int, int]


class _PipePlanner:
    def __init__(self, function: Function, blocks: int) -> None:
        self._ops, self._blocks = list(function.body.walk()), blocks
        self._memory, dependencies = MemoryAnalysis(function), DependenceGraph(function.body)
        needs = {op: dependencies.of([op]) - {op} for op in self._ops if op.kind is gpu.TMA_LOAD}
        self._loads = {op: each for op, each in needs.items() if all(map(self._can_repeat, each))}
        self._loops = []
        for loop in (op for op in self._ops if op.kind is ops.FOR):
            ahead = set(filter(can_run_ahead, loop.regions[0].ops))
            if not ahead <= self._loads.keys():
                # Its threads have copies to start anyway, so `pipeline` gets all of it.
                for op in loop.walk():
                    self._loads.pop(op, None)
            elif ahead:
                self._loops.append(loop)

    def _can_repeat(self, needed: Operation | Value) -> bool:
        """Whether the producer may work it out for itself, at any time."""
        if isinstance(needed, Value):
            return not needed.shape
        if needed.kind is ops.LOAD:
            writers = (op for op in self._ops if op.kind in ops.WRITERS)
            return not any(self._memory.may_alias(op.args[0], needed.args[0]) for op in writers)
        return needed.kind.effect is Effect.PURE

    def is_worthwhile(self) -> bool:
        """Consumers that left at an assertion would keep the producer waiting for ever."""
        fed = (op for loop in self._loops for op in loop.walk())
        has_products = any(op.attrs.get("unit") == "wgmma" for op in fed)
        return has_products and not any(op.kind is ops.ASSERT for op in self._ops)

    def plans(
        self, block: Block, stages: int = 1, depth: int = 0
    ) -> Iterator[tuple[Operation, _PipePlan]]:
        alike = Counter[Hashable]()
        for op in block.ops:
            for region in op.regions:
                yield from self.plans(region, op.attrs.get("stages", 1), depth + 1)
            if op in self._loads:
                tile, slots = op.result, stages if op.attrs.get("ahead") else 1
                layout = swizzle.banded(tile.shape, op.attrs["axis"], tile.dtype.size)
                assert layout is not None
                kinds = {each.kind for each in self._loads[op] if isinstance(each, Operation)}
                kind = tile.dtype, layout, slots, 1 if gpu.RANK in kinds else self._blocks
                yield op, _PipePlan(*kind, (depth, alike[kind]))
                alike[kind] += 1


class _Pipe:
    def __init__(self, b: LayoutBuilder, plan: _PipePlan, warps: int) -> None:
        self._b, self._slots, self._always = b, plan.slots, b.const(True, BOOL)
        self._multicast = {"blocks": plan.blocks} if plan.blocks > 1 else {}
        self._buffer = b.shared(gpu.STAGES, [], plan.dtype, plan.layout, slots=plan.slots)
        self.full, self._empty = (
            b.shared(gpu.MBARRIERS, [], I64, row_major((1,)), slots=plan.slots, count=count)
            for count in (1, warps * plan.blocks)
        )

    def _next_empty(self) -> Value:
        """A new mbarrier counts the phase before its first as over, so all slots start empty."""
        b = self._b
        slot, phase = b.op(gpu.ADVANCE, [self._empty])
        b.op(gpu.MBARRIER_WAIT, [self._empty, slot, b.apply(ops.XOR, phase, 1)])
        return slot

    def fill(self, load: Operation) -> None:
        b, slot = self._b, self._next_empty()
        attrs = {key: load.attrs[key] for key in ("axis", "map")} | self._multicast
        b.op(gpu.TMA_COPY, [self.full, self._buffer, slot, self._always, *load.args], (), **attrs)

    def drain(self) -> None:
        """A block must not exit while others may still arrive at its mbarriers."""
        for _ in range(self._slots if self._multicast else 0):
            self._next_empty()

    def take(self, load: Operation) -> Value:
        b, buffer = self._b, self._buffer
        slot, phase = b.op(gpu.ADVANCE, [self.full])
        b.op(gpu.MBARRIER_WAIT, [self.full, slot, phase])
        view = b.shared(gpu.SLOT, [buffer, slot], buffer.dtype, b.layouts[buffer])
        return b.tile(gpu.CONVERT, [view], b.layouts[load.result])

    def free(self, slot: Value) -> None:
        self._b.op(gpu.ARRIVE, [self._empty, slot, self._always], (), **self._multicast)


def _producer(b: LayoutBuilder, program: Block, pipes: Mapping[Operation, _Pipe]) -> Block:
    producer = copy_block(program, {})
    pairs = zip(program.walk(), producer.walk(), strict=True)
    own = {copy: pipes[op] for op, copy in pairs if op in pipes}
    keep_only(producer, own)

    def visit(op: Operation) -> list[Value] | None:
        if op not in own:
            return None
        own[op].fill(op)
        return op.results

    rewrite_block(producer, b, visit, {})
    with b.inside(producer):
        for pipe in dict.fromkeys(own.values()):
            pipe.drain()
    return producer


def _hold_briefly(b: LayoutBuilder, block: Block, pipes: Mapping[Value, _Pipe]) -> None:
    """Waits for each slot just before its first use, and frees it right after its last."""
    for op in list(block.ops):
        for region in op.regions:
            _hold_briefly(b, region, pipes)
        if op.kind is gpu.ADVANCE:
            (slot, _), taking = op.results, taking_of(op, block)
            held = {slot, *(each.result for each in taking if each.kind is gpu.SLOT)}
            others = [each for each in block.ops if each not in taking]
            uses = [n for n, each in enumerate(others) if not held.isdisjoint(inputs(each))]
            block.ops = [*others[: uses[0]], *taking, *others[uses[0] : uses[-1] + 1]]
            with b.inside(block):
                b.span = op.span
                pipes[op["mbarriers"]].free(slot)
            block.ops += others[uses[-1] + 1 :]


def taking_of(advance: Operation, block: Block) -> list[Operation]:
    """The ops with which consumers come by a slot: this one, the wait, and the views of it."""
    kinds, slot = (gpu.MBARRIER_WAIT, gpu.SLOT), advance.results[0]
    return [advance, *(op for op in block.ops if op.kind in kinds and op["slot"] is slot)]
