"""Jumps, fences and the barriers of a block."""

from __future__ import annotations

import numpy as np

from tilery_compiler.ir.types import Array
from tilery_compiler.targets.nvidia.simulator.batch import Batch
from tilery_compiler.targets.nvidia.simulator.clocks import WARP
from tilery_compiler.targets.nvidia.simulator.faults import ThreadFault
from tilery_compiler.targets.nvidia.simulator.forms import (
    SCOPE,
    Action,
    Gate,
    Gated,
    Jump,
    Run,
    collective,
    form,
)
from tilery_compiler.targets.nvidia.simulator.operands import Operands

_DIVERGENT = "divergent-barrier", "waits at a barrier that not all threads of its block reach"


@form("bra uni?")
def _branch(operands: Operands, _uni: str) -> Action:
    return Jump(operands.label(operands.take(1)[0]))


@form("ret|exit")
def _exit(operands: Operands, _name: str) -> Action:
    return Jump(None)


@form("trap")
def _trap(operands: Operands) -> Action:
    def run(batch: Batch) -> None:
        raise ThreadFault("trap", "traps")

    return run


@form("membar cta|gl|sys")
@form("fence mbarrier_init release cluster", since="sm_90")
@form(f"fence sc|acq_rel|acquire|release? {SCOPE}")
def _fence(operands: Operands, *_: str) -> Action:
    return lambda batch: None


@form("nanosleep u32")
def _sleep(operands: Operands) -> Run:
    operands.reader(operands.take(1)[0], "u32")
    return lambda batch: setattr(batch, "polled", True)


def _count_by_block(batch: Batch, threads: Array) -> Array:
    """For each thread, how many of `threads` its block has."""
    size = batch.launch.threads
    return np.asarray(threads.reshape(-1, size).sum(axis=1).repeat(size))


def _barrier(expected: int | None, after: Run | None = None) -> Gated:
    """All its threads must reach this very instruction, and none may have exited instead."""

    def opens(batch: Batch, threads: Array) -> Array:
        return np.asarray(_count_by_block(batch, threads) == (expected or batch.launch.threads))

    def run(batch: Batch) -> None:
        batch.clocks.join_blocks(batch.mask[::WARP])
        if after:
            after(batch)

    return collective(Gate(opens, _DIVERGENT, opens_for_all=expected is None), run)


@form("bar|barrier cta? sync aligned?")
def _synchronise(operands: Operands, *_: str) -> Gated:
    number, *count = operands.take(1, optional=1)
    operands.number(number)
    return _barrier(operands.number(count[0]) if count else None)


@form("bar|barrier red and|or|popc pred|u32 cta? aligned?")
def _reduce_block(operands: Operands, _name: str, operation: str, type: str, *_: str) -> Gated:
    result, _number, condition = operands.take(3)
    write, read = operands.writer(result, type), operands.reader(condition, "pred")

    def reduce(batch: Batch) -> None:
        count = _count_by_block(batch, read(batch)).astype(np.uint32)
        results = {"and": count == batch.launch.threads, "or": count > 0, "popc": count}
        write(batch, results[operation])

    return _barrier(None, reduce)
